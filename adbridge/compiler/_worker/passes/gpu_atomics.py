"""Spares a GPU the atomics that it does not need, and those that it cannot do."""

from __future__ import annotations

from collections import defaultdict

from ..._abi import marks
from ..analysis.objects import UNKNOWN, Objects, is_block_move
from ..intrinsics.threads import THREAD_ID, WARP_SUMS
from ..ir.cfg import closure
from ..ir.function import Line
from ..ir.nodes import Instruction
from ..ir.types import integer_of
from ..thread import Thread
from .sums import is_sum, is_sum_or_exchange, simple_atomics, without_atomic

_PTX_TYPES = {"float": ("32", "f"), "double": ("64", "d")}
"""The bits, and the constraint for inline assembly."""
_EFFECTS = "nounwind memory(argmem: readwrite)"
_MADE_UP_BIT = 62
"""It marks an address in the storage; see include/gpu_storage.h."""
_FEWEST_LANES = 8
"""It pays to reduce if this many neighbours may add to one address."""


def guard_private_atomics(thread: Thread) -> None:
    """A GPU has no atomics on local memory, and a thread's storage needs none. Where a pointer may
    lead to either, test it."""
    function, objects = thread.function, Objects(thread.function)
    private = objects.private()

    def guarded(x: Instruction) -> list[Line] | None:
        if not is_sum_or_exchange(x):
            return None
        pointer, t = x.operands[0], function.fresh()
        reached = objects(pointer.name) or {UNKNOWN}
        if reached <= private:
            return [*without_atomic(x, t)]
        if not private or reached.isdisjoint({*private, UNKNOWN}):
            return None
        return [
            f"{t}.local = call i1 @llvm.nvvm.isspacep.local({pointer})",
            f"{t}.address = ptrtoint {pointer} to i64",
            f"{t}.high = lshr i64 {t}.address, {_MADE_UP_BIT}",
            f"{t}.stored = trunc i64 {t}.high to i1",
            f"{t} = or i1 {t}.local, {t}.stored",
            f"br i1 {t}, label {t}.own, label {t}.shared",
            f"{t}.own:",
            *without_atomic(x.but(name=f"{t}.old"), f"{t}.new"),
            f"br label {t}.done",
            f"{t}.shared:",
            x.but(name=f"{t}.found", metadata={}),
            f"br label {t}.done",
            f"{t}.done:",
            f"{x.name} = phi {x.type} [ {t}.old, {t}.own ], [ {t}.found, {t}.shared ]",
        ]

    function.rewrite(guarded)


def _gathers_lanes(x: Instruction) -> bool:
    """Whether neighbouring numbers often give it one result."""
    by = integer_of(x.operands[-1].name) if x.operands else None
    if x.opcode in ("udiv", "sdiv"):
        return by is None or by >= _FEWEST_LANES
    if x.opcode in ("lshr", "ashr"):
        return by is None or 2**by >= _FEWEST_LANES
    return x.opcode == "and" and by is not None and by % _FEWEST_LANES == 0


def _differing_by_lane(objects: Objects) -> set[str]:
    """The values that follow `threadIdx.x`, through the thread's own memory too."""
    flows, private = defaultdict[str, set[str]](set), objects.private()
    for x in objects.function:
        held = {f"in {name}" for name in objects.touched(x) & private}
        if x.stored:
            flows[x.stored.name] |= held
        for name in held:
            flows[name] |= held if is_block_move(x) else {x.name} if x.opcode == "load" else set()
        for name in x.uses if x.name and x.callee != "malloc" and not _gathers_lanes(x) else ():
            flows[name].add(x.name)
    ids = (x for x in objects.function if x.callee == THREAD_ID)
    return closure([x.name for x in ids if x.operands[0].name == "0"], flows.__getitem__)


def reduce_in_warps(thread: Thread) -> None:
    """Where lanes are likely to add to one address, those that do send one of them with the total.
    include/gpu_sums.h compares the addresses, so a wrong guess here only costs time."""
    function, objects = thread.function, Objects(thread.function)
    by_lane, users, arrays = (
        _differing_by_lane(objects),
        function.users(),
        {*function.parameter_names},
    )

    def reduced(x: Instruction) -> list[Line] | None:
        if not is_sum(x) or x.type not in WARP_SUMS or users[x.name] or x.address in by_lane:
            return None
        (pointer, term), t = x.operands, function.fresh()
        if len(reached := objects(pointer.name)) != 1 or not reached <= arrays:
            return None
        absent = f"icmp eq ptr {min(reached)}, null"
        if min(reached) in function.parameter_names[thread.instance.slots.count :]:
            absent = "freeze i1 false"  # in shared memory, 0 is an address like any other
        return [
            f"{t}.absent = {absent}",
            f"br i1 {t}.absent, label {t}.done, label {t}.reduce",
            f"{t}.reduce:",
            f"{t} = call {x.type} @{WARP_SUMS[x.type]}({pointer}, {term})",
            f"{t}.adds = fcmp une {x.type} {t}, 0.0",
            f"br i1 {t}.adds, label {t}.add, label {t}.done",
            f"{t}.add:",
            x.with_operand(1, t),
            f"br label {t}.done",
            f"{t}.done:",
        ]

    function.rewrite(reduced)


def mark_atomics(thread: Thread) -> None:
    """As lines of PTX that name their slot, so that a launch can put plain accesses there."""
    function, slots = thread.function, simple_atomics(thread)

    def marked(x: Instruction) -> list[str] | None:
        if x not in slots:
            return None
        (pointer, term), t = x.operands, function.fresh()
        (bits, register), mark = _PTX_TYPES[x.type], f"{marks.SLOT}{slots[x]}"
        if is_sum(x):
            call = (
                f'call void asm sideeffect "red.relaxed.gpu.global.add.f{bits} [$0], $1; {mark}", "'
            )
        else:
            line = f"atom.relaxed.gpu.global.exch.b{bits} $0, [$1], $2; {mark}"
            call = f'{x.name} = call {x.type} asm sideeffect "{line}", "={register},'
        return [
            f"{t} = addrspacecast {pointer} to ptr addrspace(1)",
            f"{t}.term = {'fneg' if x.operation == 'fsub' else 'freeze'} {term}",
            f'{call}l,{register}"(ptr addrspace(1) {t}, {x.type} {t}.term) {_EFFECTS}',
        ]

    function.rewrite(marked)


def use_device_scope(thread: Thread) -> None:
    """The threads of one GPU need no more, and it has a native instruction."""
    ordering = 'syncscope("device") monotonic'
    thread.function.rewrite(
        lambda x: [x.but(ordering=ordering)] if x.opcode == "atomicrmw" else None
    )
