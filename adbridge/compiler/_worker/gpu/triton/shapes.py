"""The axes of each tile. The kernel IR's are flat, and a tensor that Triton must reshape at each
step loses the layout that makes its loads and products fast.

An operation along an axis *cuts* its tiles there. A cut is the number of elements in the axes after
it. Cuts spread to all tiles whose elements correspond, and a tile's shape is what they leave.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from ...intrinsics.tiles import DOTS, SCANS, Kind, TileOperation, tile_operation
from ...ir.nodes import Instruction
from ...kernel.nodes import If, Kernel, Region, is_pure
from ...kernel.tiles import TileSizes
from .syntax import Shape

REDUCTIONS = Kind.SUM, Kind.MAX, Kind.MIN, Kind.REDUCE


class _Link(NamedTuple):
    """Some axes that two tiles have in common, by the cut after them in each."""

    one: Hashable
    one_cut: int
    other: Hashable
    other_cut: int
    size: int


class Shapes:
    """A tile is known by its name; an access by its instruction; and the operands of an operation
    on tiles by a pair, of the instruction and 0. The two factors of a product are 0 and 1."""

    def __init__(self, kernel: Kernel, sizes: TileSizes) -> None:
        self._sizes, self._links = sizes, list[_Link]()
        self._cuts: dict[Hashable, set[int]] = defaultdict(set)
        self._uniform: set[str] = set()
        """The tiles whose elements are all one scalar. That fits any shape."""
        self._visit(kernel.body, ())
        touching = defaultdict[Hashable, list[_Link]](list)
        for one, one_cut, other, other_cut, size in self._links:
            touching[one].append(_Link(one, one_cut, other, other_cut, size))
            touching[other].append(_Link(other, other_cut, one, one_cut, size))
        due = [(tile, cut) for tile, cuts in self._cuts.items() for cut in cuts]
        while due:
            tile, cut = due.pop()
            for link in (x for x in touching[tile] if x.one_cut < cut < x.one_cut * x.size):
                if (new := cut * link.other_cut // link.one_cut) not in self._cuts[link.other]:
                    self._cuts[link.other].add(new)
                    due.append((link.other, new))

    def of(self, tile: Hashable, size: int) -> Shape:
        cuts = sorted({size, 1, *(cut for cut in self._cuts[tile] if cut < size)}, reverse=True)
        return tuple(a // b for a, b in itertools.pairwise(cuts))

    def _link(
        self, one: Hashable, one_cut: int, other: Hashable, other_cut: int, size: int
    ) -> None:
        self._cuts[one] |= {one_cut, one_cut * size}
        self._cuts[other] |= {other_cut, other_cut * size}
        self._links.append(_Link(one, one_cut, other, other_cut, size))

    def _varies(self, name: str) -> bool:
        return self._sizes[name] > 1 and name not in self._uniform

    def _alike(self, tile: Hashable, *names: str) -> None:
        for name in filter(self._varies, names):
            self._link(tile, 1, name, 1, self._sizes[name])

    def _visit(self, region: Region, masks: tuple[str, ...]) -> None:
        for node in region:
            if isinstance(node, Instruction):
                self._instruction(node, masks)
                continue
            own = node.uses if isinstance(node, If) else []
            for inner in node.regions:
                self._visit(inner, (*masks, *own))
            for x in (*getattr(node, "carried", ()), *node.results):
                self._alike(x.name, *x.uses, *own)

    def _instruction(self, x: Instruction, masks: tuple[str, ...]) -> None:
        operation = tile_operation(x)
        only_copies = operation.kind in (Kind.REPEAT, Kind.SWAP) if operation else is_pure(x)
        if only_copies and not any(map(self._varies, x.uses)):
            self._uniform.add(x.name)
        elif operation:
            self._operation(x, operation)
        elif is_pure(x):
            self._alike(x.name, *x.uses)
        else:
            self._alike(x, x.name, *x.uses, *masks)

    def _operation(self, x: Instruction, operation: TileOperation) -> None:
        (kind, operands, numbers), given, result = operation, (x, 0), x.name
        if kind in DOTS:
            _, rows, length, columns = numbers
            self._cuts[result] |= {columns, rows * columns}
            for at, (height, width) in enumerate([(rows, length), (length, columns)]):
                self._cuts[x, at] |= {width, height * width}
                self._alike((x, at), operands[at].name)
            return
        if kind in (Kind.GATHER, Kind.SCATTER):
            self._alike(given, operands[0].name)
            self._alike(result if kind is Kind.GATHER else given, operands[1].name)
            return
        self._alike(given, *(v.name for v in operands))
        if kind is Kind.SWAP:
            outer, rows, columns, inner = numbers
            self._link(given, 1, result, 1, inner)
            self._link(given, inner, result, inner * rows, columns)
            self._link(given, inner * columns, result, inner, rows)
            self._link(given, size := math.prod(numbers[1:]), result, size, outer)
        elif kind in (*SCANS, Kind.SHIFT):
            self._cuts[given] |= {numbers[2], numbers[1] * numbers[2]}
            self._link(given, 1, result, 1, operation.size)
        elif kind is Kind.REPEAT or kind in REDUCTIONS:
            outer, length, inner = numbers[:3]
            small, large = (given, result) if kind is Kind.REPEAT else (result, given)
            self._link(small, 1, large, 1, inner)
            self._link(small, inner, large, inner * length, outer)


def axes_before(shape: Shape, size: int) -> int:
    """How many of the first axes have so many elements together."""
    return [math.prod(shape[:count]) for count in range(len(shape) + 1)].index(size)
