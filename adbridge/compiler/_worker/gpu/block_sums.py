"""Where all of a block's threads read one element of shared memory, its adjoint needs no atomic.
Each warp *parks* its totals, and one collects them between two barriers."""

from __future__ import annotations

from collections.abc import Sequence

from ..._abi.jobs import WARP
from ..analysis.objects import Objects
from ..intrinsics.threads import (
    BARRIER,
    COLLECT,
    PARK,
    VOTES,
)
from ..ir.nodes import Instruction
from ..ir.types import size_of
from ..kernel.lower import lower_body
from ..kernel.nodes import Builder, If, Kernel, Region, replace
from ..kernel.uniformity import Uniformity
from ..thread import Thread
from .sum_groups import Finder, Stretch, add_total, tree, with_broadcasts

_MOST_PARKED = 4096
"""Bytes of shared memory."""


def sum_by_blocks(thread: Thread) -> None:
    block, count = thread.instance.block, len(thread.instance.args)
    is_known = block and thread.has_whole_warps and VOTES not in thread.function.callees()
    if not (is_known and thread.shared and (kernel := with_broadcasts(thread))):
        return
    uniformity = Uniformity(kernel, thread.function, thread.constant_parameters)
    if uniformity.waits_apart:
        return
    each = count + len(thread.shared)
    shared = {name for at, name in enumerate(kernel.parameter_names) if at % each >= count}
    finder, objects, has_changed = Finder(thread, kernel), Objects(kernel), False

    def is_of_the_block(x: Instruction) -> bool:
        is_alike = x not in uniformity.controlled and finder.address(x.address or "").is_constant
        return is_alike and objects.touched(x) <= shared

    threads, parked = block[0] * block[1] * block[2], dict[tuple[str, int], int]()
    for stretch in [*finder.stretches(kernel.body, is_of_the_block)]:
        own = {(x.last.type, n): size_of(x.last.type) for n, x in enumerate(stretch.groups)}
        if threads * sum((parked | own).values()) <= _MOST_PARKED:
            _park_and_collect(kernel, stretch, block)
            parked, has_changed = parked | own, True
    if has_changed:
        lower_body(kernel, thread.function)


def _park_and_collect(kernel: Kernel, stretch: Stretch, block: Sequence[int]) -> None:
    code, end = dict[Instruction, Region](), Builder(kernel, [])
    end.effect(barrier := f"call void @{BARRIER}(i32 1)")
    x, y, z = map(end.thread_id, range(3))
    row = end.value(f"or i32 {y}, {z}")  # the first one's warps take turns to collect
    rank = end.value(f"add i32 {x}, {end.value(f'mul i32 {row}, {block[0]}')}")
    for number, group in enumerate(stretch.groups):
        first = Builder(kernel, [])
        own, total = tree(kernel, group, "true", first.thread_id(0))
        own[next(iter(own))][:0] = first.region
        kind = group.last.type
        park = f"call void @{PARK[kind]}(i32 {number}, {kind} {total})"
        Builder(kernel, own[group.last]).effect(park)
        code |= own
        lane = end.value(f"sub i32 {rank}, {number * WARP % block[0]}")
        has_one = end.value(f"icmp ult i32 {lane}, {len(group.offsets)}")
        end.region.append(adding := If(has_one, [], []))
        build = Builder(kernel, adding.then)
        add_total(build, group, lane, build.value(f"call {kind} @{COLLECT[kind]}(i32 {number})"))
    end.effect(barrier)
    region = stretch.region
    at = region.index(stretch.end) if stretch.end else len(region)
    region[at:at] = end.region
    replace(region, code)
