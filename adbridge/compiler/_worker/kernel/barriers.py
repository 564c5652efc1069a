"""Removes the barriers that order nothing, once a block's reductions are operations."""

from __future__ import annotations

from collections import defaultdict

from ..analysis.objects import Objects
from ..intrinsics.threads import ACTIVEMASK, BARRIER, REDUCTIONS, SYNCWARP
from ..ir import parser
from ..ir.nodes import Instruction
from .nodes import Kernel, Loop, Node, Region, instructions, is_pure, remove, walk
from .uniformity import Uniformity


def has_barrier(node: Node) -> bool:
    return any(x.callee == BARRIER for x in instructions([node]))


def merge_barriers(region: Region, uniformity: Uniformity) -> None:
    """What is left of a tree only synchronises, and one barrier does as much. All threads must come
    to the region, and none may vote."""

    def only_waits(node: Node) -> bool:
        code = [x for x in instructions([node]) if not (is_pure(x) or x.opcode == "phi")]
        is_closed = not (node.name if isinstance(node, Instruction) else node.results)
        calls = {x.callee for x in code}
        is_whole = not isinstance(node, Instruction) or node.callee == BARRIER
        if any(x.callee == BARRIER and x.operands[0].name != "1" for x in code):  # the grid's
            return False
        return is_closed and is_whole and set() < calls <= {BARRIER, SYNCWARP, ACTIVEMASK}

    nodes, region[:], has_waited = [*region], [], False
    for node in nodes:
        if only_waits(node):
            region += [parser.instruction(f"call void @{BARRIER}(i32 1)")] * (not has_waited)
            has_waited = True
            continue
        region.append(node)
        if isinstance(node, Instruction):
            has_waited &= is_pure(node) or node.callee in REDUCTIONS
            continue
        has_waited = False
        for inner in () if uniformity.diverges(node) else node.regions:
            merge_barriers(inner, uniformity)


def drop_idle_barriers(kernel: Kernel) -> None:
    """All of them, if none stands between two accesses to an array that is written. All threads
    must come to each, and none may vote."""
    objects = Objects(kernel)
    loops = (x for x in walk(kernel.body) if isinstance(x, Loop) and has_barrier(x))
    repeated = {x for loop in loops for x in instructions(loop.body)}
    barriers = list[Instruction]()
    epochs = defaultdict[str, set[int]](set)
    for x in kernel:
        barriers += [x] * (x.callee == BARRIER)
        for name in objects.touched(x):
            epochs[name] |= {len(barriers), -1 if x in repeated else len(barriers)}
    is_idle = all(len(epochs[name]) == 1 for name in objects.written() - objects.private())
    if is_idle and objects.is_complete() and all(x.operands[0].name == "1" for x in barriers):
        remove(kernel.body, barriers)
