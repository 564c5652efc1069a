"""Spares a GPU the atomics that it does not need, and those that it cannot do."""

from __future__ import annotations

from collections import defaultdict

from ..analysis.objects import UNKNOWN, Objects, is_block_move
from ..intrinsics.guards import DISTANCE
from ..intrinsics.threads import COLLECT, PAIR_SUMS, THREAD_ID, WARP_SUMS
from ..ir import optimiser
from ..ir.cfg import closure
from ..ir.function import Line
from ..ir.nodes import Instruction
from ..ir.types import integer_of
from ..optimise.sums import is_sum, is_sum_or_exchange, without_atomic
from ..thread import Thread

_MADE_UP_BIT = 62
"""It marks an address in the storage; see `Storage` in include/printed.h."""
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
        tests = [
            f"{t}.address = ptrtoint {pointer} to i64",
            f"{t}.high = lshr i64 {t}.address, {_MADE_UP_BIT}",
            f"{t}.0 = trunc i64 {t}.high to i1",
        ]
        arrays = [y for y in function if y.opcode == "alloca" and reached & {y.name, UNKNOWN}]
        for n, y in enumerate(arrays, 1):
            size = optimiser.allocation_size(thread.module, y.type) * y.array_size
            tests += [
                f"{t}.offset{n} = call i64 @{DISTANCE}({pointer}, ptr {y.name})",
                f"{t}.within{n} = icmp ult i64 {t}.offset{n}, {size}",
                f"{t}.{n} = or i1 {t}.{n - 1}, {t}.within{n}",
            ]
        return [
            *tests,
            f"br i1 {t}.{len(arrays)}, label {t}.own, label {t}.shared",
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


def differing_by_lane(objects: Objects) -> set[str]:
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
    They compare the addresses, so a wrong guess here only costs time."""
    function, objects = thread.function, Objects(thread.function)
    by_lane, users, arrays = (
        differing_by_lane(objects),
        function.users(),
        {*function.parameter_names},
    )
    totals = {x.name for x in function if x.callee in (*PAIR_SUMS.values(), *COLLECT.values())}

    def reduced(x: Instruction) -> list[Line] | None:
        if not is_sum(x) or x.type not in WARP_SUMS or users[x.name] or x.address in by_lane:
            return None
        (pointer, term), t = x.operands, function.fresh()
        if term.name in totals:  # warp_sums.py has added it up already
            return None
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
