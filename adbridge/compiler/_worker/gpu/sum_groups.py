"""The transpose of a broadcast: where a warp's lanes all read one element, their terms for its
adjoint are added up by shuffles, and one lane adds the total to memory.

The sums to neighbouring elements form a *group*, which shares its shuffles: in each round, a lane
keeps one of two partial sums and sends the other. So 32 sums take 31 shuffles and not 160, and end
with one total in each lane, for one coalesced atomic.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from ..._abi.jobs import WARP
from ..analysis.addresses import Addresses
from ..analysis.objects import Objects
from ..intrinsics.threads import (
    COLLECTIVES,
    PAIR_SUMS,
)
from ..ir import optimiser
from ..ir.nodes import Instruction
from ..kernel.nodes import Builder, Kernel, Node, Region, instructions
from ..optimise.sums import is_sum
from ..thread import Thread
from .atomics import differing_by_lane
from .regions import as_kernel

_ROUNDS = WARP.bit_length() - 1


@dataclass(eq=False)
class Group:
    array: str
    sums: dict[Instruction, int] = field(default_factory=dict)
    """In their order, each with its offset from their common base."""

    @property
    def last(self) -> Instruction:
        return next(reversed(self.sums))

    @property
    def offsets(self) -> list[int]:
        """Each lane ends with the total for one."""
        return sorted({*self.sums.values()})


@dataclass
class Stretch:
    """A part of a region in which the sums may be put off, as nothing looks at their arrays."""

    region: Region
    groups: list[Group]
    end: Node | None
    """The first that is not in it."""


class Finder:
    def __init__(self, thread: Thread, kernel: Kernel) -> None:
        self._objects, self._arrays = Objects(kernel), {*kernel.parameter_names}
        known, size = {x.name: x for x in kernel}, partial(optimiser.allocation_size, thread.module)
        self.address, self._used = Addresses(known, size), {n for x in kernel for n in x.uses}

    def is_simple(self, x: Instruction) -> bool:
        if not (is_sum(x) and x.type in PAIR_SUMS and x.name not in self._used):
            return False
        return len(reached := self._objects.touched(x)) == 1 and reached <= self._arrays

    def _ends(self, node: Node, arrays: set[str]) -> bool:
        """Other threads may look at an array once they have met this one."""
        others = (x for x in instructions([node]) if not self.is_simple(x))
        return any(x.callee in COLLECTIVES or self._objects.touched(x) & arrays for x in others)

    def stretches(
        self, region: Region, is_wanted: Callable[[Instruction], bool]
    ) -> Iterator[Stretch]:
        found = defaultdict[Hashable, list[tuple[Instruction, int]]](list)
        arrays = set[str]()
        for node in [*region, None]:
            if found and (node is None or self._ends(node, arrays)):
                groups = [x for own in found.values() for x in self._split(own)]
                yield Stretch(region, groups, node)
                found.clear()
                arrays.clear()
            if not isinstance(node, Instruction):
                for inner in node.regions if node else ():
                    yield from self.stretches(inner, is_wanted)
            elif self.is_simple(node) and is_wanted(node):
                base, offset, _ = self.address(node.address or "")
                found[node.type, base].append((node, offset))
                arrays |= self._objects.touched(node)

    def _split(self, sums: Sequence[tuple[Instruction, int]]) -> list[Group]:
        """So that no group has more elements than a warp has lanes."""
        ranks = {at: rank for rank, at in enumerate(sorted({at for _, at in sums}))}
        array = min(self._objects.touched(sums[0][0]))
        groups = [Group(array) for _ in range(0, len(ranks), WARP)]
        for x, at in sums:
            groups[ranks[at] // WARP].sums[x] = at
        return groups


def tree(
    kernel: Kernel, group: Group, is_on: str, lane: str
) -> tuple[dict[Instruction, Region], str]:
    """The code for each sum's place, and the lanes' totals. Two partial sums are joined as soon as
    both are there, so that few wait in registers."""
    kind, offsets, code = group.last.type, group.offsets, dict[Instruction, Region]()
    last = {at: x for x, at in group.sums.items()}
    waiting = dict[tuple[int, int], str]()
    for x, at in group.sums.items():
        build, place, value = Builder(kernel, []), offsets.index(at), x.operands[1].name
        code[x] = build.region
        value = build.value(f"fneg {kind} {value}") if x.operation == "fsub" else value
        if earlier := waiting.get((0, place)):
            value = build.value(f"fadd {kind} {earlier}, {value}")
        waiting[0, place] = value
        for done in range(_ROUNDS if last[at] is x else 0):
            other = place ^ 1
            if other << done >= len(offsets):
                other = place
            elif (done, other) not in waiting or (not done and last[offsets[other]] not in code):
                break
            pair = ", ".join(f"{kind} {waiting[done, n]}" for n in sorted([place, other]))
            given, place = f"i1 {is_on}, i32 {lane}, i32 {1 << done}, {pair}", place // 2
            waiting[done + 1, place] = build.value(f"call {kind} @{PAIR_SUMS[kind]}({given})")
    return code, waiting[_ROUNDS, 0]


def add_total(build: Builder, group: Group, lane: str, total: str) -> None:
    """Of one lane's total, to its element."""
    offsets, own = group.offsets, group.sums[group.last]
    if len(steps := {b - a for a, b in itertools.pairwise(offsets)}) < 2:
        wide = build.value(f"zext i32 {lane} to i64")
        gone = build.value(f"mul nuw nsw i64 {wide}, {min(steps, default=0)}")
        offset = build.value(f"add nsw i64 {gone}, {offsets[0] - own}")
    else:
        offset = str(offsets[0] - own)
        for place, at in enumerate(offsets[1:], 1):
            is_own = build.value(f"icmp eq i32 {lane}, {place}")
            offset = build.value(f"select i1 {is_own}, i64 {at - own}, i64 {offset}")
    address = build.value(f"getelementptr i8, ptr {group.last.address}, i64 {offset}")
    build.copy(group.last.but(operation="fadd").with_operand(0, address).with_operand(1, total))


def with_broadcasts(thread: Thread) -> Kernel | None:
    """Its kernel, if it may have any such sums."""
    by_lane = differing_by_lane(objects := thread.objects())
    has_any = any(is_sum(x) and x.address not in by_lane for x in thread.function)
    is_whole = thread.is_one_function() and objects.is_complete()
    return as_kernel(thread) if has_any and is_whole else None
