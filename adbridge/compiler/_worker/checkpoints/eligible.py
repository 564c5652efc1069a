"""The loops at which a thread can stop, and from which it can be run again."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..analysis.objects import Objects, accesses
from ..intrinsics.threads import BARRIER, COLLECTIVES
from ..ir import cfg
from ..ir.function import Function
from ..kernel.structurise import structurise
from ..kernel.uniformity import Uniformity
from ..thread import Thread
from .pointers import can_flatten


def obstacle(thread: Thread) -> str:
    """Why no loop can be run in segments, if that is so."""
    function = thread.function
    if thread.rules:
        return "it has rules="
    if thread.is_cooperative:
        return "it synchronises its grid"
    if thread.counters:
        return "it takes slots from an atomic counter"
    if "malloc" in function.callees():
        return "it has a local array of variable length, or an atomic maximum in shared memory"
    if any(len(cfg.entries(function, loop)) != 1 for loop in cfg.loops(function)):
        return "a loop has two entries"
    if not can_flatten(function, objects := Objects(function)):
        return "a pointer is chosen between arrays, or is stored"
    # A higher derivative writes the outputs before it runs the first segment again.
    is_overwritten = thread.instance.steps[1:] and objects.read() & _outputs(thread)
    if is_overwritten or _reads_what_it_wrote(thread, objects):
        return "it reads an array that it writes"
    return ""


def eligible_loops(thread: Thread) -> list[list[str]]:
    """For each outermost one, its header and then those of the eligible loops in it. They are in
    the order in which a thread may come to them. There must be no `obstacle`."""
    function = thread.function
    loops = [*cfg.cycles(function, function.blocks)]
    alike = _uniform_values(thread) if thread.has_barriers else None

    def heads(loop: list[str], around: Sequence[str] = ()) -> list[str]:
        (own,) = cfg.entries(function, loop)
        if alike is not None and not _stop_together(function, own, around, alike):
            return []
        inner = cfg.cycles(function, {*loop} - {own})
        return [own, *(head for x in inner for head in heads(x, [*around, own]))]

    loops.sort(key=lambda loop: -len(cfg.reached_from(function, loop)))
    return [*filter(None, map(heads, loops))]


def _outputs(thread: Thread) -> set[str]:
    named = zip(thread.function.parameter_names, thread.instance.args, strict=False)
    return {name for name, arg in named if arg.is_output}


def _reads_what_it_wrote(thread: Thread, objects: Objects) -> bool:
    """In an argument's array, of which no copies are kept."""
    function, outputs, users = thread.function, _outputs(thread), thread.function.users()
    read: dict[str, set[str]] = {block: set() for block in function.blocks}
    written: dict[str, set[str]] = {block: set() for block in function.blocks}
    for block, code in function.blocks.items():
        for x in code:
            for access in accesses(x):
                reached = objects(access.pointer) & outputs
                written[block] |= reached if access.writes else set()
                if access.reads or (x.name and users[x.name]):
                    read[block] |= reached
                    if reached & written[block]:
                        return True
    return any(
        written[block] & read[later]
        for block, code in function.blocks.items()
        if written[block]
        for later in cfg.reached_from(function, code[-1].labels)
    )


def _uniform_values(thread: Thread) -> set[str]:
    """Those that all threads of a block have in common."""
    kernel = structurise(thread.function)
    uniformity = Uniformity(kernel, thread.function, thread.constant_parameters)
    return {x.name for x in kernel if uniformity.is_uniform(x.name)}


def _stop_together(
    function: Function, head: str, around: Sequence[str], alike: Collection[str]
) -> bool:
    """No thread may wait for the next segment while another expects it at a collective. So threads
    that a branch parts must reconverge before they come to a *stop*, unless some come to none.

    Stops are barriers, the collectives that the loop no longer follows, and the headers whose
    iterations are counted: the loop's own, and those of the loops `around` it.
    """
    blocks, end = function.blocks, ""
    before: dict[str, list[str]] = {block: [] for block in blocks}
    for block, target in cfg.edges(function):
        before[target].append(block)
    ahead = cfg.closure([head], before.__getitem__)
    collectives = {b for b, code in blocks.items() if any(x.callee in COLLECTIVES for x in code)}
    stops = {head, *(b for b, code in blocks.items() if any(x.callee == BARRIER for x in code))}
    stops |= collectives - ahead
    if collectives & cfg.reached_from(function, [head]):
        stops |= {*around}
    back = {block: [b for b in sources if b not in stops] for block, sources in before.items()}
    post_dominators = cfg.dominators_from(end, back | {end: sorted(stops)})
    for *_, branch in (blocks[block] for block in ahead):
        if len(branch.labels) == 2 and branch.operands[0].name not in alike:
            sides = [{*post_dominators[x]} for x in branch.labels if x in post_dominators]
            if sides[1:] and sides[0] & sides[1] == {end}:
                return False
    return True
