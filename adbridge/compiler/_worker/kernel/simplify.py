"""Removes dead code, and branches that need not be."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection

from ..analysis.objects import Objects, accesses
from ..intrinsics.table import primitive_of
from ..intrinsics.threads import REDUCTIONS, VOTES
from ..ir import parser
from ..ir.nodes import UNDEFINED, Instruction
from .nodes import (
    If,
    Kernel,
    Loop,
    Node,
    Region,
    defined_in,
    is_index_arithmetic,
    is_pure,
    phi,
    remove,
    substitute,
    substitute_own,
    walk,
    zero,
)


def _has_effect(x: Instruction) -> bool:
    is_passive = x.opcode in ("load", "alloca", "phi") or x.callee in ("malloc", VOTES)
    return not (is_passive or is_pure(x))


def remove_dead_code(kernel: Kernel, passive: Collection[str] = ()) -> None:
    """A loop with no effect is taken to end, as C++ takes it. The `passive` values have none."""
    live = _live(kernel, lambda x: _has_effect(x) and x.name not in passive)
    remove(kernel.body, {*walk(kernel.body)} - live)


def keep_only(kernel: Kernel, wanted: Collection[str]) -> None:
    """These values, and all that they need. Other effects go."""
    remove(kernel.body, {*walk(kernel.body)} - _live(kernel, lambda x: x.name in wanted))


def _live(kernel: Kernel, is_root: Callable[[Instruction], bool]) -> set[Node]:
    """The roots, and all that they need."""
    definitions: dict[str, Node] = {}
    parents: dict[Node, If | Loop | None] = {}

    def note(region: Region, parent: If | Loop | None) -> None:
        for node in region:
            parents[node] = parent
            if isinstance(node, Instruction):
                definitions[node.name] = node
                continue
            if isinstance(node, Loop):
                definitions[node.index] = node
                note([*node.carried], node)
            for inner in node.regions:
                note(inner, node)
            note([*node.results], node)

    note(kernel.body, None)
    live: set[Node] = set()
    due: list[Node | None] = [x for x in parents if isinstance(x, Instruction) and is_root(x)]
    while due:
        if (found := due.pop()) and found not in live:
            live.add(found)
            due += (parents[found], *map(definitions.get, found.uses))
    return live


def _starve_unused_reductions(kernel: Kernel) -> None:
    """Removes dead code. Threads still meet at a reduction that nobody needs, but bring a zero."""

    def starve(region: Region) -> bool:
        found = False
        for at, x in enumerate(region):
            if not isinstance(x, Instruction):
                found |= any([*map(starve, x.regions)])
            elif x.callee in REDUCTIONS and x.name not in used and x.operands[0].name[0] == "%":
                region[at], found = x.with_operand(0, zero(x.type)), True
        return found

    while True:
        remove_dead_code(kernel)
        used = {name for node in walk(kernel.body) for name in node.uses}
        if not starve(kernel.body):
            return


def drop_unread(kernel: Kernel, unwanted: set[str], rules: Collection[str] = ()) -> None:
    """Removes the writes to these arrays, and to the thread's own, if nothing reads them but for
    other such writes. So a sum that is kept in memory goes too."""
    objects = Objects(kernel, rules)
    while objects.is_complete():
        _starve_unused_reductions(kernel)
        writes = {x: objects(a.pointer) for x in kernel for a in accesses(x) if a.writes}
        unread = (unwanted | objects.private()) - objects.in_rules
        while True:
            dead = {x for x, reached in writes.items() if reached <= unread}
            live = _live(kernel, lambda x: _has_effect(x) and x not in dead)  # noqa: B023
            used = {name for node in live for name in node.uses}
            reading = (
                a for x in kernel if x in live for a in accesses(x) if a.reads or x.name in used
            )
            if unread.isdisjoint(read := {o for a in reading for o in objects(a.pointer)}):
                break
            unread -= read
        if not dead:
            return
        remove(kernel.body, {*walk(kernel.body)} - live)


def fold_results(kernel: Kernel) -> None:
    """Takes index arithmetic out of a branch, where that spares a result. The counter of a loop
    with a `break` then rises in every iteration, so it is an induction variable again. No undefined
    value is left in a result, as a derivative may compute with it."""
    _fold(kernel.body, {})


def _fold(region: Region, values: dict[str, str]) -> None:
    nodes, region[:] = [*region], []
    for node in nodes:
        if isinstance(node, Instruction):
            region.append(node.renamed(values))
            continue
        for inner in node.regions:
            _fold(inner, values)
        substitute_own(node, values)
        if isinstance(node, If):
            _fold_branch(node, region, values)
        else:
            node.carried = [*map(_defined, node.carried)]
            inside, results = defined_in([node]), [*map(_defined, node.results)]
            # Such as the next loop's first values, if that follows directly.
            values |= {x.name: x.operands[0].name for x in results if inside.isdisjoint(x.uses)}
            node.results = [x for x in results if x.name not in values]
            region.append(node)


def _defined(x: Instruction) -> Instruction:
    return phi(x.name, x.type, *(zero(t) if name in UNDEFINED else name for t, name in x.operands))


def _fold_branch(branch: If, region: Region, values: dict[str, str]) -> None:
    inside = {
        x.name: x
        for arm in branch.regions
        for node in arm
        for x in ([node] if isinstance(node, Instruction) else node.results)
    }
    movable: set[str] = set()
    for name, x in inside.items():
        if is_index_arithmetic(x) and all(n in movable or n not in inside for n in x.uses):
            movable.add(name)

    def hoist(name: str) -> None:
        if x := inside.pop(name, None):
            for operand in x.uses:
                hoist(operand)
            region.append(x)
            for arm in branch.regions:
                arm[:] = [node for node in arm if node is not x]

    results, branch.results = branch.results, []
    for x in results:
        choices = [*dict.fromkeys(v.name for v in x.operands if v.name not in UNDEFINED)]
        can_leave = all(name in movable or name not in inside for name in choices)
        if not (can_leave and (len(choices) < 2 or x.type == "i1" or not any(branch.regions))):
            branch.results.append(_defined(x))
            continue
        for name in choices:
            hoist(name)
        if len(choices) < 2:
            values[x.name] = choices[0] if choices else "undef"
        elif choices == ["true", "false"]:
            values[x.name] = branch.condition
        elif choices == ["false", "true"]:
            region.append(parser.instruction(f"{x.name} = xor i1 {branch.condition}, true"))
        else:
            chosen = f"select i1 {branch.condition}, {x.operands[0]}, {x.operands[1]}"
            region.append(parser.instruction(f"{x.name} = {chosen}"))
    region.append(branch)


def drop_detaches(kernel: Kernel) -> None:
    """After the last step they are copies. Each hands its label to the value that it copies."""
    values: dict[str, str] = {}
    for x in (detaches := [x for x in kernel if primitive_of(x) == "detach"]):
        source = values[x.name] = values.get(x.operands[0].name, x.operands[0].name)
        if x.name in kernel.labels:
            kernel.labels.setdefault(source, kernel.labels[x.name])
    remove(kernel.body, {*detaches})
    substitute(kernel.body, values)


def share_values(kernel: Kernel) -> None:
    """Common subexpression elimination, for what only computes."""

    def visit(region: Region, seen: ChainMap[str, str], values: dict[str, str]) -> None:
        nodes, region[:] = [*region], []
        for node in nodes:
            if not isinstance(node, Instruction):
                for inner in node.regions:
                    visit(inner, seen.new_child(), values)
                substitute_own(node, values)
            elif is_pure(node := node.renamed(values)):
                first = seen.setdefault(str(node).partition(" = ")[2], node.name)
                if first != node.name:
                    values[node.name] = first
                    continue
            region.append(node)

    visit(kernel.body, ChainMap(), {})


def fuse_branches(region: Region) -> None:
    """Two branches in a row with one condition become one. So where the forward sweep ends in
    `if (i < n)`, the reverse sweep goes on inside it."""
    nodes, region[:] = [*region], []
    for node in nodes:
        last = region[-1] if region else None
        if not (isinstance(node, If) and isinstance(last, If) and node.condition == last.condition):
            region.append(node)
            continue
        for side, arm in enumerate(node.regions):
            values = {x.name: x.operands[side].name for x in last.results}
            substitute(arm, values)
            last.regions[side].extend(arm)
            node.results = [
                x.with_operand(side, values.get(name := x.operands[side].name, name))
                for x in node.results
            ]
        last.results += node.results
    for node in region:
        for inner in () if isinstance(node, Instruction) else node.regions:
            fuse_branches(inner)
