"""Plain stores to addresses that come from data, which no launch can prove to be apart.

Each storing thread has a *ticket*: its block, how many barriers it has passed, and its number in
the block. Two stores to one element race if their blocks differ, or else only their threads do.

On the CPU, the kernel enters the ticket in a table with a digest of the value, and include/claims.h
raises an alarm at a race between different values. A GPU cannot stop to tell of one. There a first
launch finds the greatest ticket for each element, and in the kernel and all its derivatives only
that thread stores. So the derivative belongs to the value that was returned.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..._abi.checks import Region, Space
from ..analysis.objects import Objects, accesses
from ..intrinsics.guards import CLAIM, TICKET_AT
from ..intrinsics.threads import BARRIER, THREAD_ID
from ..ir import parser
from ..ir.function import Function, Line
from ..ir.nodes import Instruction
from ..ir.types import integer_of, is_scalar, size_of
from ..optimise.slots import separate_variables
from ..thread import Thread
from .regions import Locator, access_bytes, local_regions

THREAD_BITS, CPU_EPOCH_BITS, DIGEST_BITS = 10, 12, 24
"""From the lowest up, a ticket has the thread, the barriers passed, and the block. On the CPU, the
digest comes below those. include/claims.h gets these numbers."""
_GPU_EPOCH_BITS, _MOST_GRANULES = 22, 16
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
"""The high bits of a product with it depend on all of the other factor's."""


class _Tickets:
    """The thread's ticket is a local variable, which each barrier moves on."""

    def __init__(self, function: Function, epoch_bits: int) -> None:
        self._function, self._bits, self.variable = function, epoch_bits, function.fresh()

    def _start(self) -> Iterator[str]:
        t = self.variable
        yield f"{t} = alloca i64"
        for i in range(11):
            yield f"{t}.id{i} = call i32 @{THREAD_ID}(i32 {i})"
            yield f"{t}.{i} = zext i32 {t}.id{i} to i64"
        for name, first in ("thread", 0), ("block", 3):
            yield f"{t}.{name}.z = mul i64 {t}.{first + 2}, {t}.{first + 7}"
            yield f"{t}.{name}.y = add i64 {t}.{name}.z, {t}.{first + 1}"
            yield f"{t}.{name}.row = mul i64 {t}.{name}.y, {t}.{first + 6}"
            yield f"{t}.{name} = add i64 {t}.{name}.row, {t}.{first}"
        yield f"{t}.counted = add i64 {t}.block, 1"  # so that no ticket is 0
        yield f"{t}.high = shl i64 {t}.counted, {THREAD_BITS + self._bits}"
        yield f"{t}.first = add i64 {t}.high, {t}.thread"
        yield f"store i64 {t}.first, ptr {t}"

    def _passing(self, x: Instruction) -> list[Line] | None:
        if x.callee != BARRIER:
            return None
        t, epochs = self._function.fresh(), (1 << self._bits) - 1 << THREAD_BITS
        return [
            f"{t}.old = load i64, ptr {self.variable}",
            f"{t}.next = add i64 {t}.old, {1 << THREAD_BITS}",
            f"{t}.epoch = and i64 {t}.next, {epochs}",
            f"{t} = or i64 {t}.epoch, {self.variable}.first",
            f"store i64 {t}, ptr {self.variable}",
            x,
        ]

    def finish(self, thread: Thread) -> None:
        self._function.rewrite(self._passing)
        self._function.entry[:0] = map(parser.instruction, self._start())
        thread.optimise("sroa")


def _plain_stores(thread: Thread) -> Iterator[tuple[Instruction, str]]:
    for x in thread.function:
        if x.opcode in ("store", "call"):
            yield from ((x, access.pointer) for access in accesses(x) if access.writes)


def _digest(t: str, x: Instruction) -> list[str]:
    """A copy of a whole struct counts as a value of the thread's own."""
    if not x.stored or not is_scalar(x.type) or x.type == "ptr" or size_of(x.type) > 8:
        lines = [f"{t}.bits = bitcast i64 {t}.own to i64"]
        bits = 64
    else:
        lines = [f"{t}.word = bitcast {x.stored} to i{(bits := 8 * size_of(x.type))}"]
        widen = "bitcast" if bits >= 32 else "zext"
        lines += [f"{t}.bits = {widen} i{bits} {t}.word to i{(bits := max(bits, 32))}"]
    return [
        *lines,
        f"{t}.mixed = mul i{bits} {t}.bits, {_GOLDEN >> 64 - bits | 1}",
        f"{t}.short = lshr i{bits} {t}.mixed, {bits - DIGEST_BITS}",
        f"{t}.digest = {'bitcast' if bits == 64 else 'zext'} i{bits} {t}.short to i64",
        f"{t}.high = shl i64 {t}.own, {DIGEST_BITS}",
        f"{t}.ticket = or i64 {t}.high, {t}.digest",
    ]


def claim_on_cpu(thread: Thread) -> None:
    _claim(thread, is_for_gpu=False)


def claim_on_gpu(thread: Thread) -> None:
    _claim(thread, is_for_gpu=True)


def _claim(thread: Thread, is_for_gpu: bool) -> None:
    """In the kernel itself, numbered by slots. Each store is by then in bounds."""
    if not (guards := thread.guards).claims:
        return
    function, objects = thread.function, Objects(thread.function)
    locator, claimed = Locator(thread, objects), set()
    for name, region in local_regions(thread).items():
        locator.add(name, region, "0", 0)
    for i, name in enumerate(function.parameter_names[: len(thread.instance.args)]):
        if thread.instance.args[i].is_array:
            table = locator.slot(thread.guard_slots.tickets(i))
            locator.add(name, Region(Space.ARGUMENT, "", None, 1), table, i)
            claimed.update([name] * (thread.argument_place(i) in guards.claims))
    for name, (variable, start) in separate_variables(thread).items():
        is_claimed = variable.region.place in guards.claims
        label = "-1" if is_claimed else "0"
        locator.add(name, variable.region, label, len(thread.instance.args), start)
        claimed.update([name] * is_claimed)
    tickets = _Tickets(function, _GPU_EPOCH_BITS if is_for_gpu else CPU_EPOCH_BITS)
    replacements, read = {}, objects.read()
    for x, pointer in _plain_stores(thread):
        lines: list[Line] = []
        size, t = integer_of(access_bytes(x)), function.fresh()
        if not (size and objects(pointer) & claimed and (at := locator.locate(pointer, lines))):
            continue
        lines += [f"{t}.own = load i64, ptr {tickets.variable}"]
        lines += [f"{t}.ticket = bitcast i64 {t}.own to i64"] if is_for_gpu else _digest(t, x)
        lines += [f"{t}.first = udiv i64 {at.offset}, {guards.granule}"]
        for i in range(min(size // guards.granule, _MOST_GRANULES)):
            lines.append(f"{t}.{i} = add i64 {t}.first, {i}")
            lines.append(f"call void @{CLAIM}(i64 {at.label}, i64 {t}.{i}, i64 {t}.ticket)")
        # On a GPU only the tickets are kept, so a store matters only if it is read back.
        replacements[x] = lines if is_for_gpu and read.isdisjoint(objects(pointer)) else [*lines, x]
    locator.rewrite(replacements)
    tickets.finish(thread)


def store_only_as_owner(thread: Thread) -> None:
    """For a GPU, in the kernel itself, before any differentiation. An element with no ticket is
    anybody's, and lanes that may have synchronised keep their own order."""
    function, objects, guards = thread.function, Objects(thread.function), thread.guards
    locator, tickets, owned = Locator(thread, objects), _Tickets(function, _GPU_EPOCH_BITS), set()
    for i, name in enumerate(function.parameter_names[: len(thread.instance.args)]):
        if thread.argument_place(i) in guards.owners:
            locator.add(name, Region(Space.ARGUMENT, "", 0, 1), str(i), i)
            owned.add(name)
    lanes = 31 * thread.has_warp_barriers
    replacements = {}
    for x, pointer in _plain_stores(thread):
        lines: list[Line] = []
        if len(objects(pointer)) != 1 or not objects(pointer) <= owned:
            continue
        if not (at := locator.locate(pointer, lines)):
            continue
        t, slots = function.fresh(), thread.guard_slots
        replacements[x] = [
            *lines,
            f"{t}.index = udiv i64 {at.offset}, {guards.granule}",
            f"{t}.best = call i64 @{TICKET_AT}(i32 {slots.tickets(int(at.label))}, "
            f"i64 {t}.index, i32 {slots.extent(int(at.label))}, i64 {at.offset})",
            f"{t}.own = load i64, ptr {tickets.variable}",
            f"{t}.differs = xor i64 {t}.best, {t}.own",
            f"{t}.other_block = icmp uge i64 {t}.differs, {1 << THREAD_BITS + _GPU_EPOCH_BITS}",
            f"{t}.same_phase = icmp ult i64 {t}.differs, {1 << THREAD_BITS}",
            f"{t}.other_thread = icmp ugt i64 {t}.differs, {lanes}",
            f"{t}.rival = and i1 {t}.same_phase, {t}.other_thread",
            f"{t}.races = or i1 {t}.rival, {t}.other_block",
            f"{t}.is_claimed = icmp ne i64 {t}.best, 0",
            f"{t}.loses = and i1 {t}.races, {t}.is_claimed",
            f"br i1 {t}.loses, label {t}.done, label {t}.store",
            *(f"{t}.store:", x, f"br label {t}.done", f"{t}.done:"),
        ]
    locator.rewrite(replacements)
    tickets.finish(thread)
