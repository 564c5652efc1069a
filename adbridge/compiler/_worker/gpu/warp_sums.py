"""Has a warp add up its lanes' terms for the elements that they all read. See sum_groups.py."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import partial

from ..._abi.indices import Parting
from ..._abi.jobs import WARP
from ..analysis.indices import Slicer
from ..checks.partings import parting_at
from ..intrinsics.threads import (
    SUMS_BY_WARPS,
    VOTES,
)
from ..ir.nodes import Instruction
from ..ir.types import is_integer
from ..kernel.dependence import Dependence
from ..kernel.lower import lower_body
from ..kernel.nodes import Builder, If, Kernel, Region, replace
from ..kernel.uniformity import Uniformity
from ..thread import Thread
from .sum_groups import Finder, Group, add_total, tree, with_broadcasts

_MOST_TESTS = 16


def sum_by_warps(thread: Thread) -> None:
    """For a function that is numbered by slots. A group keeps its old form too, for the warps whose
    lanes are not all there, or not at one address. A launch may prove that there are none, and
    NVRTC then drops it. Otherwise each warp looks."""
    if not (kernel := with_broadcasts(thread)):
        return
    function, finder = thread.function, Finder(thread, kernel)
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
        code = dict[Instruction, Region]()
        for group in stretch.groups:
            code |= _in_either_form(kernel, group, -1 if must_look else meeting(group.last))
            thread.lanes_own_sums.update(x.name for x in group.sums if not must_look)
        replace(stretch.region, code)
        has_changed = True
    if has_changed:
        lower_body(kernel, thread.function)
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


def _in_either_form(kernel: Kernel, group: Group, meeting: int) -> dict[Instruction, Region]:
    first, slot = Builder(kernel, []), kernel.parameter_names.index(group.array)
    may_look = str(len(group.sums) > 1).lower()  # one sum gains nothing from that
    given = f"i32 {meeting}, i32 {slot}, i1 {may_look}, {next(iter(group.sums)).operands[0]}"
    is_on, lane = first.value(f"call i1 @{SUMS_BY_WARPS}({given})"), _lane(first)
    code, total = tree(kernel, group, is_on, lane)
    for x, own in code.items():
        own.append(If(is_on, [], [x]))
    code[next(iter(code))][:0] = first.region
    build = Builder(kernel, code[group.last])
    has_one = build.value(f"icmp ult i32 {lane}, {len(group.offsets)}")
    matters = build.value(f"fcmp une {group.last.type} {total}, 0.0")
    build.region.append(adding := If(build.value(f"and i1 {has_one}, {matters}"), [], []))
    add_total(Builder(kernel, adding.then), group, lane, total)
    return code
