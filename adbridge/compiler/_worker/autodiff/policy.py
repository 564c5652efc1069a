"""Which of the forward sweep's values are saved for the reverse sweep. The rest is computed again.

In a loop, a saved value costs memory in every iteration. So the choice is a minimum cut between
the values that cannot be computed again and those that the reverse sweep reads.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from ..analysis.objects import Objects, accesses
from ..intrinsics.threads import BARRIER, COLLECTIVES
from ..ir.cfg import closure
from ..ir.nodes import Instruction
from ..ir.types import float_in, is_scalar, size_of
from ..kernel.induction import Induction, inductions
from ..kernel.nodes import (
    If,
    Kernel,
    Loop,
    Node,
    Region,
    copied,
    defined_in,
    instructions,
    is_pure,
    walk,
)
from ..kernel.tiles import TileSizes, has_tiles
from .exits import Exit
from .products import Product, only_scales

Path: TypeAlias = tuple[tuple[If | Loop, int], ...]
"""The branches and loops around a value, the outermost first, each with which of its regions."""
_ITERATIONS = 16
"""A guess, to weigh a value in an inner loop against one in an outer loop."""


class Repetition(NamedTuple):
    loop: Loop
    """A copy, which has no tapes."""
    inputs: list[str]


class Forward:
    """Where the forward sweep defines each value, and what it could be computed again from."""

    def __init__(
        self,
        kernel: Kernel,
        objects: Objects,
        constant: Collection[str],
        restored: Collection[str] = (),
    ) -> None:
        """The `constant` objects are never written. The reverse sweep finds memory as the
        `restored` loads did."""
        self._restored = restored
        self.repeated: dict[Loop, Repetition] = {}
        """The loops that the reverse sweep may run again for their results."""
        self.shuffles: Collection[str] = ()
        """Those that it may make again, as all lanes come to them together."""
        self.products: Mapping[str, Product] = {}
        """The carried values that the reverse sweep recovers by dividing."""
        self._quotients: set[str] = set()
        self.exits: Mapping[str, Exit] = {}
        self.definitions: dict[str, Instruction] = {}
        self.paths: dict[str, Path] = {}
        self.owners: dict[str, If | Loop] = {}
        """For an index, a carried value or a result."""
        self.places: dict[Node, Path] = {}
        self.inductions: dict[str, Induction] = {}
        self._order: dict[Node, int] = {}
        self._note(kernel.body, ())
        self._last = {*_last_branches(kernel.body)}
        self.objects, self._private = objects, objects.private()
        code = [x for x in self._order if isinstance(x, Instruction)]
        self.writes: dict[str, list[Instruction]] = defaultdict(list)
        for x in code:
            written = {o for a in accesses(x) if a.writes for o in objects(a.pointer)}
            if x.callee and not is_pure(x) and any(objects(n) & objects.in_rules for n in x.uses):
                written |= objects.in_rules
            for name in written.difference(constant):
                self.writes[name].append(x)
        self.sizes = TileSizes(kernel, objects) if has_tiles(kernel) else None
        self._barriers = [x for x in code if x.callee == BARRIER]
        self._synchronises = any(x.callee in COLLECTIVES for x in code)

    def _note(self, region: Region, path: Path) -> None:
        for node in region:
            self._order[node], self.places[node] = len(self._order), path
            if isinstance(node, Instruction):
                self.define(node, path)
                continue
            if isinstance(node, Loop):
                self.inductions |= inductions(node)
                self.paths[node.index], self.owners[node.index] = (*path, (node, 0)), node
                for x in node.carried:
                    self.define(x, (*path, (node, 0)), node)
            for side, inner in enumerate(node.regions):
                self._note(inner, (*path, (node, side)))
            for x in node.results:
                self.define(x, path, node)

    def define(self, x: Instruction, path: Path, owner: If | Loop | None = None) -> None:
        if x.name:
            self.definitions[x.name], self.paths[x.name] = x, path
        if owner:
            self.owners[x.name] = owner

    def loops(self, name: str) -> list[Loop]:
        return [node for node, _ in self.paths.get(name, ()) if isinstance(node, Loop)]

    def divide_back(self, products: Mapping[str, Product]) -> None:
        users = defaultdict[str, list[str]](list)
        for name in self.definitions.keys() - self.exits.keys() if products else ():
            for used in self._inputs(name) or ():
                users[used].append(name)
        self.products = products
        self._quotients = closure(products, lambda name: users[name])

    def inputs(self, name: str) -> list[str] | None:
        """`None` if it cannot be computed again."""
        if name in self.products:
            return [*self.products[name]]
        if name in self.exits:
            return [self.exits[name].last]
        if name not in self._quotients:
            return self._inputs(name)
        is_factor = any(name == x.factor for x in self.products.values())
        if is_factor or isinstance(self.owners.get(name), Loop):
            return None
        return self._inputs(name) if only_scales(self.definitions[name], self._quotients) else None

    def _inputs(self, name: str) -> list[str] | None:
        x, owner = self.definitions.get(name), self.owners.get(name)
        if x is None:  # a loop's index
            return []
        if found := self.inductions.get(name):
            return [found.start.name, found.step.name]
        if isinstance(owner, If):
            return [owner.condition, *x.uses]
        if owner:
            again = self.repeated.get(owner)
            return (
                again.inputs if again and any(y.name == name for y in again.loop.results) else None
            )
        is_steady = x.opcode == "load" and (name in self._restored or self._is_final(x))
        return x.uses if is_steady or is_pure(x) or name in self.shuffles else None

    def repeatable(self, kernel: Kernel) -> dict[Loop, Repetition]:
        """The inner loops that would give the same results later."""

        def is_steady(x: Instruction) -> bool:
            is_plain_load = x.opcode == "load" and not (x.flags or x.ordering)
            return x.opcode == "phi" or is_pure(x) or (is_plain_load and self._is_final(x))

        def repetition(loop: Loop) -> Repetition:
            (copy,) = copied(kernel, [loop], {}, False)
            assert isinstance(copy, Loop)
            used = {name for x in walk([loop]) for name in x.uses}
            return Repetition(copy, sorted(used - defined_in([loop])))

        return {
            node: repetition(node)
            for node, path in self.places.items()
            if isinstance(node, Loop) and node.results and any(isinstance(x, Loop) for x, _ in path)
            if all(map(is_steady, instructions([node])))
        }

    def is_worth_keeping(self, x: Instruction) -> bool:
        """For a value outside all loops, which costs a register. An address is better computed
        again, as later passes must see how it follows from the thread's index. So is a load, unless
        the reverse sweep goes on inside its branch."""
        if x.opcode in ("load", "fpext") and self.paths[x.name][-1][0] not in self._last:
            return False
        return x.type == "i1" or any(float_in(v) for v in (x.type, *(v.type for v in x.operands)))

    def _is_final(self, load: Instruction) -> bool:
        """Whether the memory that it reads is never written afterwards."""
        return all(
            self._precedes(write, load, name in self._private)
            for name in self.objects.touched(load)
            for write in self.writes[name]
        )

    def _around(self, one: Instruction, other: Instruction) -> Path:
        pairs = zip(self.places[one], self.places[other], strict=False)
        return tuple(a for a, b in pairs if a == b)

    def has_barrier_between(self, write: Instruction, load: Instruction) -> bool:
        first, last, common = self._order[write], self._order[load], self._around(write, load)
        between = (x for x in self._barriers if first < self._order[x] < last)
        return any(self.places[x] == common for x in between)

    def _precedes(self, write: Instruction, load: Instruction, is_private: bool) -> bool:
        is_looping = any(isinstance(node, Loop) for node, _ in self._around(write, load))
        if is_looping or self._order[write] > self._order[load]:
            return False
        if is_private or not (self._synchronises or write.opcode != "store"):
            return True
        # Other threads write it too. A barrier on the way keeps them all behind this load.
        return write.opcode == "store" and self.has_barrier_between(write, load)


def _last_branches(region: Region) -> Iterator[If]:
    """Those after which the forward sweep does nothing."""
    if region and isinstance(last := region[-1], If):
        yield last
        for arm in last.regions:
            yield from _last_branches(arm)


def choose_taped(forward: Forward, needed: Iterable[str]) -> set[str]:
    """Among the values in loops. Of the cheapest choices, it is the one with least to compute."""
    inputs: dict[str, list[str] | None] = {}

    def before(name: str) -> list[str]:
        found = forward.inputs(name)
        inputs[name] = found and [other for other in found if forward.loops(other)]
        return inputs[name] or []

    wanted = sorted(name for name in needed if forward.loops(name))
    closure(wanted, before)
    costs = {name: _cost(forward, name) for name in sorted(inputs)}
    return _minimum_cut(costs, inputs, wanted)


def recomputed(forward: Forward, needed: Iterable[str], taped: Collection[str]) -> set[str]:
    """The values in loops that the reverse sweep computes again."""

    def is_computed(name: str) -> bool:
        return bool(forward.loops(name)) and name not in taped

    inputs = lambda name: filter(is_computed, forward.inputs(name) or ())  # noqa: E731
    return closure(filter(is_computed, needed), inputs)


def total_cost(forward: Forward, taped: Iterable[str]) -> float:
    return sum(_cost(forward, name) for name in taped)


def _cost(forward: Forward, name: str) -> float:
    if not (x := forward.definitions.get(name)):
        return math.inf
    # A taped address hides its array and its stride from later passes.
    size = 32 if x.type == "ptr" or not is_scalar(x.type) else max(size_of(x.type), 4)
    size *= forward.sizes[name] if forward.sizes else 1
    return float(size * _ITERATIONS ** len(forward.loops(name)))


def _minimum_cut(
    costs: Mapping[str, float], inputs: Mapping[str, list[str] | None], wanted: Iterable[str]
) -> set[str]:
    """Edmonds and Karp's algorithm, from the `wanted` values back to those with no `inputs`. Each
    value is an edge from its use to its definition, with its cost as the capacity."""
    start, end = ("start", False), ("end", False)
    room: dict[tuple[str, bool], dict[tuple[str, bool], float]] = defaultdict(dict)
    room[start] = {(name, False): math.inf for name in wanted}
    for name, cost in costs.items():
        room[name, False][name, True] = cost
        found = inputs[name]
        onward = [end] if found is None else [(other, False) for other in found]
        room[name, True] |= dict.fromkeys(onward, math.inf)
    while True:
        reached, due = {start: start}, deque([start])
        while due and end not in reached:
            for other, left in room[node := due.popleft()].items():
                if left and other not in reached:
                    reached[other] = node
                    due.append(other)
        if end not in reached:
            return {name for name, _ in reached if name in costs and (name, True) not in reached}
        path, node = [], end
        while node != start:
            path.append((reached[node], node))
            node = reached[node]
        flow = min(room[a][b] for a, b in path)
        for a, b in path:
            room[a][b] -= flow
            room[b][a] = room[b].get(a, 0) + flow
