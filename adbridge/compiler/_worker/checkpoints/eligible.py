"""The loops at which a thread can stop, and from which it can be run again."""

from __future__ import annotations

from collections.abc import Collection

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

    def heads(loop: list[str]) -> list[str]:
        own = cfg.entries(function, loop)
        if alike is not None and not _stop_together(function, loop, alike):
            return []
        return own + [
            head for inner in cfg.cycles(function, {*loop} - {*own}) for head in heads(inner)
        ]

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


def _stop_together(function: Function, loop: Collection[str], alike: Collection[str]) -> bool:
    """No thread may wait for the next segment while another expects it at a collective. So threads
    that a branch parts must come to the same barrier or to the loop's head next, or never
    reconverge."""
    blocks, (head,) = function.blocks, cfg.entries(function, loop)
    stops = {head, *(b for b, code in blocks.items() if any(x.callee == BARRIER for x in code))}
    collectives = {b for b, code in blocks.items() if any(x.callee in COLLECTIVES for x in code)}

    def next_stops(block: str) -> set[str]:
        return stops & cfg.closure([block], lambda b: () if b in stops else blocks[b][-1].labels)

    for *_, branch in blocks.values():
        if len(branch.labels) == 2 and branch.operands[0].name not in alike:
            ahead = [cfg.reached_from(function, [side]) for side in branch.labels]
            if head not in ahead[0] | ahead[1]:
                continue
            one, other = map(next_stops, branch.labels)
            if one and other and one != other:
                return False
            if any(head not in side and side & collectives for side in ahead):
                return False
    return True
