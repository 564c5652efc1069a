"""Which of a pullback's sums on tiles another program could compute, and from what.

A sum's *keys* are the scalars through which its addresses and its masks depend on the program.
Programs with equal keys add to the same elements in the same iteration.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from ...analysis.indices import Slicer
from ...intrinsics.threads import THREAD_ID
from ...intrinsics.tiles import DOTS, Kind, tile_operation
from ...ir.cfg import closure
from ...ir.nodes import Instruction, Value
from ...ir.types import is_integer
from ...kernel.dependence import Dependence
from ...kernel.nodes import If, Kernel, Loop, Node, Region, walk
from ...kernel.tiles import TileSizes
from ...optimise.sums import is_sum
from .shapes import REDUCTIONS

PROGRAM_IDS = "3", "4", "5"
"""The operands of `THREAD_ID`."""
_MOST_SUMS, _MOST_PARTS = 4, 6
"""Each sum of a part takes a tile of registers, and each part computes some values again."""


class Level(NamedTuple):
    """A loop, or a branch on a scalar, around a sum."""

    before: Region
    """What precedes it in its own region."""
    node: If | Loop
    side: int


class Part(NamedTuple):
    """Sums that stand in one region, and have the same keys."""

    levels: tuple[Level, ...]
    region: Region
    sums: list[Instruction]
    keys: frozenset[int]
    counts: tuple[int, ...]
    """These two are the slicer's nodes. The counts are of the loops among the levels."""
    needed: set[str]
    """By the terms, and by the levels' conditions."""
    saved: dict[str, Instruction]
    """Those of them that are costly, and the same in all iterations."""
    alike: int
    """All programs take so many of the first levels alike."""


def _regions(
    region: Region, levels: tuple[Level, ...], sizes: TileSizes
) -> Iterator[tuple[tuple[Level, ...], Region]]:
    yield levels, region
    for at, node in enumerate(region):
        if not isinstance(node, Instruction) and not _is_mask(node, sizes):
            for side, inner in enumerate(node.regions):
                yield from _regions(inner, (*levels, Level(region[:at], node, side)), sizes)


def _is_mask(node: Node, sizes: TileSizes) -> bool:
    return isinstance(node, If) and sizes[node.condition] > 1


def _sums(region: Region, sizes: TileSizes) -> Iterator[tuple[Instruction, list[str]]]:
    """With their masks."""
    for node in region:
        if isinstance(node, Instruction):
            yield from [(node, [])] * is_sum(node)
        elif _is_mask(node, sizes):
            for x, masks in (y for arm in node.regions for y in _sums(arm, sizes)):
                yield x, [*node.uses, *masks]


def _costly(nodes: Sequence[Node], in_loop: bool) -> dict[str, Instruction]:
    """The values of those with a loop or a reduction; or with a product that a loop repeats."""
    kinds = (*REDUCTIONS, Kind.SCAN, Kind.RECUR, *DOTS * in_loop)

    def is_costly(x: Node) -> bool:
        operation = isinstance(x, Instruction) and tile_operation(x)
        return isinstance(x, Loop) or bool(operation and operation.kind in kinds)

    found = (node for node in nodes if any(map(is_costly, walk([node]))))
    return {x.name: x for y in found for x in ([y] if isinstance(y, Instruction) else y.results)}


def find_parts(kernel: Kernel, sizes: TileSizes, slicer: Slicer) -> list[Part]:
    """The `slicer` has the kernel's function."""
    finder = _Finder(kernel, slicer)
    found = [
        part
        for levels, region in _regions(kernel.body, (), sizes)
        for part in finder.parts(levels, region, [*_sums(region, sizes)])
    ]
    return found * (len(found) <= _MOST_PARTS)


class _Finder:
    def __init__(self, kernel: Kernel, slicer: Slicer) -> None:
        self._slicer, self._known = slicer, {x.name: x for x in kernel}
        self._inputs = {x.name: x.uses for x in kernel}
        self._of_loops = set[str]()
        for node in (x for x in walk(kernel.body) if not isinstance(x, Instruction)):
            self._inputs |= {x.name: [*x.uses, *node.uses] for x in node.results}
            if isinstance(node, Loop):
                self._of_loops |= {x.name for x in (*node.carried, *node.results)}
        ids = (x for x in kernel if x.callee == THREAD_ID)
        self._ids = {x.name for x in ids if x.operands[0].name in PROGRAM_IDS}
        self._by_program = Dependence(kernel, self._ids).values
        self._can_evaluate = cache(slicer.is_exact)

    def _node(self, name: str, kind: str = "") -> int | None:
        """If a launch can work the value out for each program."""
        kind = self._known[name].result_type if name in self._known else kind
        found = self._slicer.node(Value(kind, name)) if is_integer(kind) else None
        return found if found is not None and self._can_evaluate(found) else None

    def _slice(self, names: Sequence[str], ends: Mapping[str, object]) -> set[str]:
        return closure(names, lambda name: () if name in ends else self._inputs.get(name, ()))

    def _keys(self, names: Sequence[str], costly: Mapping[str, object]) -> frozenset[int] | None:
        reached = closure(names, lambda x: self._inputs.get(x, ()) if self._node(x) is None else ())
        if not reached.isdisjoint({*costly, *self._of_loops}):
            return None
        nodes = map(self._node, sorted(reached & self._by_program))
        return frozenset(x for x in nodes if x is not None)

    def parts(
        self,
        levels: tuple[Level, ...],
        region: Region,
        sums: Sequence[tuple[Instruction, list[str]]],
    ) -> Iterator[Part]:
        loops = [x.node for x in levels if isinstance(x.node, Loop)]
        counts = [self._node(x.count, "i64") if x.count and not x.again else None for x in loops]
        if not sums or None in counts:
            return
        first = next((n for n, x in enumerate(levels, 1) if x.node in loops), len(levels))
        outside = [node for x in levels[:first] for node in x.before] + region * (not loops)
        costly = _costly(outside, bool(loops))
        tests = [name for x in levels for name in x.node.uses]
        barred = {x.name for loop in loops for x in loop.carried}
        barred |= {name for name, x in costly.items() if x.result_type == "ptr"}
        groups = defaultdict[frozenset[int], list[Instruction]](list)
        for x, masks in sums:
            address, term = (v.name for v in x.operands)
            is_free = barred.isdisjoint(self._slice([term, *tests], costly)) and term not in costly
            if is_free and (keys := self._keys([address, *masks], costly)) is not None:
                groups[keys].append(x)
        differ = (self._slice(x.node.uses, costly) & {*self._ids, *costly} for x in levels)
        alike = next((at for at, found in enumerate(differ) if found), len(levels))
        known = tuple(x for x in counts if x is not None)
        for keys, own in groups.items():
            needed = self._slice([*(x.operands[1].name for x in own), *tests], costly)
            saved = {name: x for name, x in costly.items() if name in needed}
            if len(own) <= _MOST_SUMS:
                yield Part(levels, region, own, keys, known, needed, saved, alike)
