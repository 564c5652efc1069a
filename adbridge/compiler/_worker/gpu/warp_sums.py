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

from ..._abi.indices import Parting
from ..._abi.jobs import WARP
from ..analysis.addresses import Addresses
from ..analysis.indices import Slicer
from ..analysis.objects import Objects
from ..checks.partings import parting_at
from ..intrinsics.threads import (
    BARRIER,
    COLLECT,
    COLLECTIVES,
    PAIR_SUMS,
    PARK,
    SUMS_BY_WARPS,
    VOTES,
)
from ..ir import optimiser
from ..ir.nodes import Instruction
from ..ir.types import is_integer, size_of
from ..kernel.dependence import Dependence
from ..kernel.nodes import Builder, If, Kernel, Node, Region, instructions
from ..kernel.uniformity import Uniformity
from ..optimise.sums import is_sum
from ..thread import Thread
from .atomics import differing_by_lane
from .regions import as_kernel, put_back

_ROUNDS = WARP.bit_length() - 1
_MOST_PARKED = 4096
"""Bytes of shared memory."""
_MOST_TESTS = 16


@dataclass(eq=False)
class _Group:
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
class _Stretch:
    """A part of a region in which the sums may be put off, as nothing looks at their arrays."""

    region: Region
    groups: list[_Group]
    end: Node | None
    """The first that is not in it."""


class _Finder:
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
    ) -> Iterator[_Stretch]:
        found = defaultdict[Hashable, list[tuple[Instruction, int]]](list)
        arrays = set[str]()
        for node in [*region, None]:
            if found and (node is None or self._ends(node, arrays)):
                groups = [x for own in found.values() for x in self._split(own)]
                yield _Stretch(region, groups, node)
                found.clear()
                arrays.clear()
            if not isinstance(node, Instruction):
                for inner in node.regions if node else ():
                    yield from self.stretches(inner, is_wanted)
            elif self.is_simple(node) and is_wanted(node):
                base, offset, _ = self.address(node.address or "")
                found[node.type, base].append((node, offset))
                arrays |= self._objects.touched(node)

    def _split(self, sums: Sequence[tuple[Instruction, int]]) -> list[_Group]:
        """So that no group has more elements than a warp has lanes."""
        ranks = {at: rank for rank, at in enumerate(sorted({at for _, at in sums}))}
        array = min(self._objects.touched(sums[0][0]))
        groups = [_Group(array) for _ in range(0, len(ranks), WARP)]
        for x, at in sums:
            groups[ranks[at] // WARP].sums[x] = at
        return groups


def _tree(
    kernel: Kernel, group: _Group, is_on: str, lane: str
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


def _addition(build: Builder, group: _Group, lane: str, total: str) -> None:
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


def _in_regions(region: Region, code: dict[Node, Region]) -> None:
    region[:] = [x for node in region for x in code.get(node, [node])]


def _structurised(thread: Thread) -> Kernel | None:
    """If it may have any such sums."""
    by_lane = differing_by_lane(objects := thread.objects())
    has_any = any(is_sum(x) and x.address not in by_lane for x in thread.function)
    is_whole = thread.is_one_function() and objects.is_complete()
    return as_kernel(thread) if has_any and is_whole else None


def sum_by_warps(thread: Thread) -> None:
    """For a function that is numbered by slots. A group keeps its old form too, for the warps whose
    lanes are not all there, or not at one address. A launch may prove that there are none, and
    NVRTC then drops it. Otherwise each warp looks."""
    if not (kernel := _structurised(thread)):
        return
    function, finder = thread.function, _Finder(thread, kernel)
    analysed = partial(Uniformity, kernel, function, thread.constant_parameters, True)
    slicer = Slicer(thread.module, function, thread.scalar_parameters, thread.footprint.nodes)
    tests = _early_tests(kernel, known := analysed(thread.instance.converges), slicer)
    hoped = analysed(thread.instance.converges, tests)
    reached = {name: Dependence(kernel, [name]) for name in tests}
    meetings, has_changed = dict[tuple[Parting, ...], int](), False
    # Unless it looks, a lane could wait at a new shuffle for one that waits for it at a barrier.
    must_look = known.waits_apart or VOTES in function.callees()

    def is_alike(x: Instruction) -> bool:
        return x not in hoped.controlled and hoped.is_uniform(x.address or "")

    def meeting(x: Instruction) -> int:
        """The number of the set of tests on which its lanes must agree."""
        own = (n for n, y in reached.items() if x in y.controlled or x.address in y.values)
        return meetings.setdefault(tuple(tests[name] for name in own), len(meetings))

    for stretch in [*finder.stretches(kernel.body, is_alike)]:
        code = dict[Node, Region]()
        for group in stretch.groups:
            code |= _in_either_form(kernel, group, -1 if must_look else meeting(group.last))
            thread.lanes_own_sums.update(x.name for x in group.sums if not must_look)
        _in_regions(stretch.region, code)
        has_changed = True
    if has_changed:
        put_back(kernel, thread)
        thread.footprint = thread.footprint._replace(nodes=(*slicer.nodes,), meetings=(*meetings,))


def _early_tests(kernel: Kernel, uniformity: Uniformity, slicer: Slicer) -> dict[str, Parting]:
    """The comparisons outside all loops on which the lanes may or may not agree."""

    def visit(region: Region) -> Iterator[Instruction]:
        for node in region:
            if isinstance(node, If):
                yield from (x for arm in node.regions for x in visit(arm))
            elif isinstance(node, Instruction) and node.opcode == "icmp":
                yield node

    tests = (x for x in visit(kernel.body) if is_integer(x.operands[0].type))
    doubtful = (x for x in tests if x.name in slicer.known and not uniformity.is_uniform(x.name))
    first = itertools.islice(doubtful, _MOST_TESTS)
    return {x.name: parting_at(slicer, slicer.known[x.name]) for x in first}


def _lane(build: Builder) -> str:
    """In a block of any shape."""
    x, y, z, width, height = map(build.thread_id, (0, 1, 2, 6, 7))
    row = build.value(f"add i32 {build.value(f'mul i32 {z}, {height}')}, {y}")
    rank = build.value(f"add i32 {build.value(f'mul i32 {row}, {width}')}, {x}")
    return build.value(f"and i32 {rank}, {WARP - 1}")


def _in_either_form(kernel: Kernel, group: _Group, meeting: int) -> dict[Node, Region]:
    first, slot = Builder(kernel, []), kernel.parameter_names.index(group.array)
    may_look = str(len(group.sums) > 1).lower()  # one sum gains nothing from that
    given = f"i32 {meeting}, i32 {slot}, i1 {may_look}, {next(iter(group.sums)).operands[0]}"
    is_on, lane = first.value(f"call i1 @{SUMS_BY_WARPS}({given})"), _lane(first)
    code, total = _tree(kernel, group, is_on, lane)
    for x, own in code.items():
        own.append(If(is_on, [], [x]))
    code[next(iter(code))][:0] = first.region
    build = Builder(kernel, code[group.last])
    has_one = build.value(f"icmp ult i32 {lane}, {len(group.offsets)}")
    matters = build.value(f"fcmp une {group.last.type} {total}, 0.0")
    build.region.append(adding := If(build.value(f"and i1 {has_one}, {matters}"), [], []))
    _addition(Builder(kernel, adding.then), group, lane, total)
    return dict[Node, Region](code.items())


def sum_by_blocks(thread: Thread) -> None:
    """Where all of a block's threads read one element of shared memory. Each warp *parks* its
    totals, and one collects them between two barriers. So that needs no atomic."""
    block, count = thread.instance.block, len(thread.instance.args)
    is_known = block and thread.has_whole_warps and VOTES not in thread.function.callees()
    if not (is_known and thread.shared and (kernel := _structurised(thread))):
        return
    uniformity = Uniformity(kernel, thread.function, thread.constant_parameters)
    each = count + len(thread.shared)
    shared = {name for at, name in enumerate(kernel.parameter_names) if at % each >= count}
    finder, objects, has_changed = _Finder(thread, kernel), Objects(kernel), False

    def is_of_the_block(x: Instruction) -> bool:
        is_alike = x not in uniformity.controlled and finder.address(x.address or "").is_constant
        return is_alike and objects.touched(x) <= shared and not uniformity.waits_apart

    threads, parked = block[0] * block[1] * block[2], dict[tuple[str, int], int]()
    for stretch in [*finder.stretches(kernel.body, is_of_the_block)]:
        own = {(x.last.type, n): size_of(x.last.type) for n, x in enumerate(stretch.groups)}
        if threads * sum((parked | own).values()) <= _MOST_PARKED:
            _park_and_collect(kernel, stretch, block)
            parked, has_changed = parked | own, True
    if has_changed:
        put_back(kernel, thread)


def _park_and_collect(kernel: Kernel, stretch: _Stretch, block: Sequence[int]) -> None:
    code, end = dict[Node, Region](), Builder(kernel, [])
    end.effect(barrier := f"call void @{BARRIER}(i32 1)")
    x, y, z = map(end.thread_id, range(3))
    row = end.value(f"or i32 {y}, {z}")  # the first one's warps take turns to collect
    rank = end.value(f"add i32 {x}, {end.value(f'mul i32 {row}, {block[0]}')}")
    for number, group in enumerate(stretch.groups):
        first = Builder(kernel, [])
        own, total = _tree(kernel, group, "true", first.thread_id(0))
        own[next(iter(own))][:0] = first.region
        kind = group.last.type
        park = f"call void @{PARK[kind]}(i32 {number}, {kind} {total})"
        Builder(kernel, own[group.last]).effect(park)
        code.update(own.items())
        lane = end.value(f"sub i32 {rank}, {number * WARP % block[0]}")
        has_one = end.value(f"icmp ult i32 {lane}, {len(group.offsets)}")
        end.region.append(adding := If(has_one, [], []))
        build = Builder(kernel, adding.then)
        _addition(build, group, lane, build.value(f"call {kind} @{COLLECT[kind]}(i32 {number})"))
    end.effect(barrier)
    region = stretch.region
    at = region.index(stretch.end) if stretch.end else len(region)
    region[at:at] = end.region
    _in_regions(region, code)
