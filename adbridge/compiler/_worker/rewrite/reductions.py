"""Raises a thread's reductions before it is differentiated, and expands them afterwards."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from ..._abi.jobs import WARP
from ..intrinsics.threads import BARRIER, FLOAT_SHUFFLES, REDUCTIONS, SYNCWARP, VOTES
from ..ir import optimiser
from ..ir.nodes import Instruction
from ..ir.types import size_of
from ..kernel import barriers, collectives, trees
from ..kernel.expansion import Scratch, expanded
from ..kernel.lower import lower
from ..kernel.nodes import walk
from ..kernel.structurise import structurise
from ..kernel.uniformity import Uniformity
from ..legalise.control import give_loops_one_entry, lower_switches
from ..thread import Thread
from .unrolling import unroll_ladders


def raise_reductions(thread: Thread) -> None:
    function, constant = thread.function, thread.constant_parameters
    may_reorder = thread.has_whole_warps and not thread.takes_slots
    if may_reorder and not FLOAT_SHUFFLES.isdisjoint(function.callees()):
        give_loops_one_entry(thread)
        kernel = structurise(function := thread.function)
        uniformity = Uniformity(kernel, function, constant, True, thread.instance.converges)
        if collectives.raise_reductions(kernel, uniformity):
            lower(kernel, function)
    if may_reorder and thread.instance.block[1:] == (1, 1) and thread.shared:
        give_loops_one_entry(thread)
        due, left = (
            list[int](),
            [*range(len(thread.instance.args), len(thread.function.parameters))],
        )
        while left != due:  # one variable may pass on what follows from another's total
            due, left = left, [at for at in left if not _raise_trees(thread, at)]


def _raise_trees(thread: Thread, position: int) -> bool:
    """Those in the shared variable that is this parameter. Gives whether that is now free."""
    function, array = thread.function, thread.function.parameter_names[position]
    if array not in thread.active() or array in thread.objects().in_rules | thread.extrema:
        return False
    kernel, threads = structurise(function), thread.instance.block[0]
    uniformity = partial(Uniformity, kernel, function, thread.constant_parameters, threads == WARP)
    size = cache(partial(optimiser.allocation_size, thread.module))
    if not (raised := trees.raise_trees(kernel, array, uniformity, threads, size)):
        return False
    variable = thread.shared[position - len(thread.instance.args)]
    needed = threads // WARP * max(map(size_of, raised.kinds), default=0)
    if variable.bytes is not None:
        variable.bytes = max(variable.bytes, needed)
    if (room := variable.bytes or raised.room) < needed:
        return False
    found = uniformity()
    if not (found.waits_apart or VOTES in function.callees()):
        barriers.merge_barriers(kernel.body, found)
    lower(kernel, function)
    thread.scratch |= dict.fromkeys(raised.kinds, (position, room))
    thread.needs_its_block = True
    return True


def unroll_other_ladders(thread: Thread) -> None:
    if thread.has_whole_warps and not FLOAT_SHUFFLES.isdisjoint(thread.function.callees()):
        give_loops_one_entry(thread)
        if unroll_ladders(kernel := structurise(thread.function)):
            lower(kernel, thread.function)


def drop_idle_barriers(thread: Thread) -> None:
    function = thread.function
    if not thread.needs_its_block or thread.rules or thread.guards.owners or thread.extrema:
        return
    found = Uniformity(kernel := structurise(function), function, thread.constant_parameters)
    if not (found.waits_apart or VOTES in function.callees()):
        barriers.drop_idle_barriers(kernel)
        lower(kernel, function)


def merge_barriers(thread: Thread) -> None:
    """Of a derivative. Where that needs none of the kernel's values, only the barriers are left of
    the forward sweep. And each sweep has one where the other begins or ends."""
    callees = thread.function.callees()
    if BARRIER not in callees or VOTES in callees or not thread.is_one_function():
        return
    thread.run(lower_switches, give_loops_one_entry)
    kernel = structurise(function := thread.function)
    if not (found := Uniformity(kernel, function, thread.constant_parameters)).waits_apart:
        before = [*walk(kernel.body)]
        barriers.merge_barriers(kernel.body, found)
        if len([*walk(kernel.body)]) < len(before):
            lower(kernel, function)


def expand_for_cpu(thread: Thread) -> None:
    _expand(thread, True, 1)


def expand_in_blocks(thread: Thread) -> None:
    """For a GPU, where warps shuffle at the same time, and a barrier costs more. Threads only meet
    at a reduction that nobody needs."""
    users = thread.function.users()

    def meeting(x: Instruction) -> list[str] | None:
        if x.callee not in REDUCTIONS or users[x.name]:
            return None
        is_wide = int(x.operands[1].name) > WARP
        return [f"call void @{BARRIER}(i32 1)" if is_wide else f"call void @{SYNCWARP}(i32 -1)"]

    thread.function.rewrite(meeting)
    _expand(thread, False, WARP + 1)


def expand_in_warps(thread: Thread) -> None:
    """For a GPU, once a gather has had the chance to do without them."""
    _expand(replace(thread, scratch={}), False, 1)


def _expand(thread: Thread, uses_all_room: bool, narrowest: int) -> None:
    function = thread.function
    scratch = {
        kind: Scratch(function.parameter_names[at], room * uses_all_room)
        for kind, (at, room) in thread.scratch.items()
    }

    def lines(x: Instruction) -> Iterator[str] | None:
        is_reduction = x.callee in REDUCTIONS and int(x.operands[1].name) >= narrowest
        return expanded(x, function.fresh(), scratch.get(x.type)) if is_reduction else None

    function.rewrite(lines)
