"""The control-flow graph: edges and loops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import TypeVar

from .function import Function

T = TypeVar("T")
Edge = tuple[str, str]
LATCH = "latch:"
"""Before the name of a loop's header, it names the latch that goes back there."""


class Irreducible(Exception):
    """A loop has two entries."""


def closure(start: Iterable[T], following: Callable[[T], Iterable[T]]) -> set[T]:
    """All that can be reached from `start`, which is included."""
    seen: set[T] = set()
    due = list(start)
    while due:
        if (name := due.pop()) not in seen:
            seen.add(name)
            due += following(name)
    return seen


def reached_from(function: Function, blocks: Iterable[str]) -> set[str]:
    return closure(blocks, lambda block: function.blocks[block][-1].labels)


def cycles(function: Function, blocks: Collection[str]) -> Iterator[list[str]]:
    """The strongly connected parts of these blocks: the outermost loops among them."""
    onward = {b: [t for t in function.blocks[b][-1].labels if t in blocks] for b in blocks}
    back: dict[str, list[str]] = {b: [] for b in blocks}
    for b, targets in onward.items():
        for target in targets:
            back[target].append(b)
    placed: set[str] = set()
    for b in [b for b in function.blocks if b in blocks]:
        if b not in placed and b in (after := closure(onward[b], onward.__getitem__)):
            placed |= (loop := after & closure([b], back.__getitem__))
            yield [member for member in function.blocks if member in loop]


def edges(function: Function) -> list[Edge]:
    return [(b, t) for b, code in function.blocks.items() for t in dict.fromkeys(code[-1].labels)]


def entries(function: Function, loop: Collection[str]) -> list[str]:
    return [*dict.fromkeys(t for b, t in edges(function) if t in loop and b not in loop)]


def exits(function: Function, loop: Collection[str]) -> list[Edge]:
    return [(b, t) for b, t in edges(function) if b in loop and t not in loop]


def loops(function: Function, blocks: Collection[str] | None = None) -> Iterator[list[str]]:
    """All loops, each before those inside it."""
    for loop in cycles(function, set(function.blocks if blocks is None else blocks)):
        yield loop
        yield from loops(function, set(loop) - set(entries(function, loop)[:1] or loop))


def back_edges(function: Function, loop: Collection[str]) -> list[Edge]:
    heads = entries(function, loop)
    return [(b, t) for b, t in edges(function) if t in heads and b in loop]


def looping_blocks(function: Function) -> set[str]:
    return {block for loop in cycles(function, function.blocks.keys()) for block in loop}


def dominators(function: Function) -> dict[str, tuple[str, ...]]:
    """For each block that can be reached, those on every path to it, in order, and last itself."""
    onward = {block: code[-1].labels for block, code in function.blocks.items()}
    return dominators_from(next(iter(onward)), onward)


def dominators_from(first: str, onward: Mapping[str, Sequence[str]]) -> dict[str, tuple[str, ...]]:
    found: dict[str, tuple[str, ...]] = {first: (first,)}
    due = [first]
    while due:
        above = found[block := due.pop()]
        for target in onward[block]:
            earlier = set(found.get(target, above))
            common = (*(b for b in above if b in earlier and b != target), target)
            if found.get(target) != common:
                found[target] = common
                due.append(target)
    return found


def control_dependences(function: Function) -> dict[str, set[Edge]]:
    """For each block, the edges out of the branches that decide whether it runs; and likewise for
    the blocks of those branches, and so on."""
    blocks, end = function.blocks, ""
    back: dict[str, list[str]] = {block: [] for block in (end, *blocks)}
    for block, code in blocks.items():
        for target in code[-1].labels or [end]:
            back[target].append(block)
    after = dominators_from(end, back)
    direct: dict[str, set[Edge]] = {block: set() for block in blocks}
    for source, target in edges(function):
        if len(set(blocks[source][-1].labels)) > 1:
            certain = {end, *after.get(source, ())[:-1]}
            for block in set(after.get(target) or reached_from(function, [target])) - certain:
                direct[block].add((source, target))
    deciding = {block: [source for source, _ in found] for block, found in direct.items()}
    return {
        block: {edge for b in closure([block], deciding.__getitem__) for edge in direct[b]}
        for block in blocks
    }


def arrange(members: Sequence[str], first: str, edges: Mapping[str, Sequence[str]]) -> list[str]:
    """The blocks in an order in which a loop's are together, and end with a name for its latch.
    `first` is the function's entry, or the head of the loop that `members` make up."""
    inside = set(members) - {first}
    onward = {b: [s for s in edges[b] if s in inside] for b in members}
    reached = {b: closure(onward[b], onward.__getitem__) for b in members}
    loop = {b: tuple(m for m in members if m in reached[b] and b in reached[m]) for b in members}
    sorter: TopologicalSorter[tuple[str, ...]] = TopologicalSorter({(first,): ()})
    heads: dict[tuple[str, ...], str] = {}
    for b in members:
        for s in onward[b]:
            if s not in loop[b]:
                sorter.add(loop[s] or (s,), loop[b] or (b,))
                if heads.setdefault(loop[s] or (s,), s) != s:
                    raise Irreducible
    order: list[str] = []
    for part in sorter.static_order():
        is_loop = loop[part[0]]
        order += [*arrange(part, heads[part], edges), LATCH + heads[part]] if is_loop else part
    return order
