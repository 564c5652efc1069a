"""What a gather needs to compute one term of a pullback's sum, in another thread's place.

It computes most values again. It cannot repeat a shuffle or a recurrence, and should not repeat a
whole loop for each term. So a first launch *hands* such values *over*, in a table.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ..._abi.dtypes import FLOATS
from ..._abi.jobs import HANDED_DEPTH
from ..analysis.objects import Objects
from ..intrinsics.threads import HAND_OVER, TAKE_OVER
from ..ir.cfg import closure
from ..ir.nodes import Instruction
from ..kernel.induction import inductions
from ..kernel.nodes import Builder, Kernel, Loop, Node, Region, is_pure, substitute

_LONGEST_IF_LIGHT = 128
"""Instructions. To run many more again for each term would cost more than its atomic."""
_Due: TypeAlias = tuple[Instruction, str, Builder]
"""A handed value; the operands that give its place in the table; and where the code goes."""


class Place(NamedTuple):
    loops: tuple[Loop, ...]
    conditions: tuple[str, ...]


class Slice(NamedTuple):
    handed: frozenset[str]
    is_heavy: bool


def _places(region: Region, place: Place) -> Iterator[tuple[Node, Place]]:
    for node in region:
        yield node, place
        if isinstance(node, Instruction):
            continue
        yield from ((x, place) for x in node.results)
        if isinstance(node, Loop):
            inside = place._replace(loops=(*place.loops, node))
            yield from ((x, inside) for x in node.carried)
        else:
            inside = place._replace(conditions=(*place.conditions, node.condition))
        for inner in node.regions:
            yield from _places(inner, inside)


class Slicing:
    def __init__(self, kernel: Kernel, changing: Collection[str], seeds: Collection[str]) -> None:
        """Threads write to the `changing` objects. The `seeds` are exchanges that only read."""
        self.places, objects = dict(_places(kernel.body, Place((), ()))), Objects(kernel)
        self.known = {x.name: x for x in kernel if x.name}
        self._inputs: dict[str, Sequence[str]] = {name: x.uses for name, x in self.known.items()}
        self._states: dict[str, Loop] = {}
        """The carried values that do not follow from an index."""
        self._counters: dict[str, tuple[Loop, Sequence[str]]] = {}
        self._results: set[str] = set()
        for node in (x for x in self.places if not isinstance(x, Instruction)):
            self._inputs |= {x.name: [*x.uses, *node.uses] for x in node.results}
            if isinstance(node, Loop):
                found = inductions(node)
                self._counters |= {n: (node, [x.start.name, x.step.name]) for n, x in found.items()}
                self._states |= {x.name: node for x in node.carried if x.name not in found}
                self._results |= {x.name for x in node.results}

        def can_repeat(x: Instruction) -> bool:
            is_read = x.opcode == "load" and not (x.ordering or x.flags)
            is_steady = is_read and objects.touched(x).isdisjoint(changing)
            return is_steady or is_pure(x) or x.opcode == "phi" or x.name in seeds

        self._own = {name for name, x in self.known.items() if not can_repeat(x)}
        """What only the thread itself can find."""
        users = defaultdict[str, list[str]](list)
        for name, inputs in self._inputs.items():
            for used in inputs:
                users[used].append(name)
        self._costly = closure([*self._own, *self._states, *self._results], users.__getitem__)

    def depth(self, name: str) -> int:
        return len(self.places[self.known[name]].loops)

    def slices(self, sums: Iterable[Instruction]) -> dict[Instruction, Slice]:
        """Of those whose terms follow from their loops' indices and from what is handed over. If
        there is a first launch at all, it spares the other terms their loops too."""

        def least(x: Instruction) -> Slice | None:
            depth = len(self.places[x].loops)
            return self._slice(x, depth - 1) or self._slice(x, depth)

        def deepest(*slices: Slice) -> int:
            return max((self.depth(name) for x in slices for name in x.handed), default=-1)

        found = {x: own for x in sums if (own := least(x))}
        depth = deepest(*found.values())
        return {
            x: (own.is_heavy and deepest(own) < depth and self._slice(x, depth)) or own
            for x, own in found.items()
        }

    def _slice(self, x: Instruction, depth: int, hands_floats: bool = False) -> Slice | None:
        """Values within at most `depth` of its loops are handed over."""
        loops, conditions = self.places[x]

        def is_outside(name: str) -> bool:
            around = self.places[self.known[name]].loops
            return len(around) <= min(depth, HANDED_DEPTH) and around == loops[: len(around)]

        def is_handed(name: str) -> bool:
            kind = self.known[name].result_type if name in self.known else ""
            is_due = name in self._costly or (hands_floats and kind in FLOATS)
            return kind in HAND_OVER and is_due and is_outside(name)

        def inputs(name: str) -> Sequence[str]:
            loop, given = self._counters.get(name, (None, ()))
            return () if is_handed(name) else given if loop in loops else self._inputs.get(name, ())

        start = [x.operands[1].name, *conditions, *(loop.count for loop in loops)]
        needed = closure(start, inputs) & self.known.keys()
        repeated = needed - (handed := frozenset(filter(is_handed, needed)))
        is_stuck = any(name in self._own or self._states.get(name) in loops for name in repeated)
        if is_stuck or not all(loop.count for loop in loops):
            return None
        invariant = sum(self.depth(name) < len(loops) for name in repeated)
        has_loops = any(self.depth(name) < len(loops) for name in repeated & self._results)
        if has_loops or invariant > max(_LONGEST_IF_LIGHT, len(repeated) - invariant):
            return None if hands_floats else self._slice(x, depth, True)
        is_heavy = len(repeated) > _LONGEST_IF_LIGHT or not self._results.isdisjoint(repeated)
        return Slice(handed, is_heavy)


def _after_definitions(
    kernel: Kernel, region: Region, numbers: Mapping[str, int], indices: Sequence[str]
) -> Iterator[_Due]:

    def found(
        values: Iterable[Instruction], build: Builder, around: Sequence[str]
    ) -> Iterator[_Due]:
        padded = ", ".join(f"i64 {name}" for name in [*around, *"0" * HANDED_DEPTH][:HANDED_DEPTH])
        return ((x, f"i32 {numbers[x.name]}, {padded}", build) for x in values if x.name in numbers)

    nodes, region[:], build = [*region], [], Builder(kernel, region)
    for node in nodes:
        region.append(node)
        if isinstance(node, Instruction):
            yield from found([node], build, indices)
            continue
        inside = [*indices, node.index] if isinstance(node, Loop) else indices
        for inner in node.regions:
            yield from _after_definitions(kernel, inner, numbers, inside)
        if isinstance(node, Loop):
            yield from found(node.carried, first := Builder(kernel, []), inside)
            node.body[:0] = first.region
        yield from found(node.results, build, indices)


def hand_over(kernel: Kernel, numbers: Mapping[str, int]) -> None:
    """In the first launch. `numbers` has each value's place among the table's."""
    for x, place, build in _after_definitions(kernel, kernel.body, numbers, ()):
        build.effect(f"call void @{HAND_OVER[x.type]}({place}, {x.type} {x.name})")


def take_over(kernel: Kernel, numbers: Mapping[str, int]) -> None:
    """In a gather."""
    names = {
        x.name: build.value(f"call {x.type} @{TAKE_OVER[x.type]}({place})")
        for x, place, build in _after_definitions(kernel, kernel.body, numbers, ())
    }
    substitute(kernel.body, names)
