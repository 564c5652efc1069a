"""`tl.sort`, `tl.topk` and `tl.flip` exchange pairs of floats by arithmetic on their bits.

Each of a pair takes `own ^ (own ^ other)`, where the bracket is a reduction along an axis of two.
That has no derivative, so it is raised to a move of the floats themselves.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...._abi.ttir import Operation
from . import shapes
from .writer import FLOATS, Tensor, Writer


class Exchanges:
    """It follows the translated values by their names, which a reshape keeps."""

    def __init__(self) -> None:
        self._floats: dict[str, Tensor] = {}
        """The floats whose bits these integers are."""
        self._pairs: dict[str, tuple[str, int, tuple[int, ...]]] = {}
        """For the `xor` of each pair: the integers, their pairs' distance, and their shape."""

    def raised(self, build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
        """The operation's result, if it is a part of an exchange; or else nothing."""
        if x.name == "tt.bitcast" and (floats := self._floats.get(given[0].name)):
            is_same = floats.type.element == x.types[0].element
            return [floats._replace(type=x.types[0])] * is_same
        for own, both in (given, given[::-1]) if x.name == "arith.xori" else ():
            name, distance, shape = self._pairs.get(both.name, ("", 0, ()))
            if (name, shape) == (own.name, both.type.shape):
                moved = shapes.exchanged(build, own, distance)
                if floats := self._floats.get(name):
                    self._floats[moved.name] = shapes.exchanged(build, floats, distance)
                return [moved]
        return []

    def note(self, x: Operation, given: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        if x.name == "tt.bitcast" and given[0].type.element in FLOATS:
            if x.types[0].element not in FLOATS:
                self._floats[results[0].name] = given[0]
        elif x.name == "tt.reduce" and _is_xor(x):
            shape, axis = given[0].type.shape, int(x.attribute("axis"))
            if shape[axis] == 2:
                self._pairs[results[0].name] = given[0].name, math.prod(shape[axis + 1 :]), shape
        elif x.name in ("tt.broadcast", "tt.splat") and (pair := self._pairs.get(given[0].name)):
            _, distance, shape = pair
            before = given[0].type.shape or (1,) * len(shape)
            axes = [
                a for a, sizes in enumerate(zip(before, shape, strict=False)) if len({*sizes}) > 1
            ]
            if x.types[0].shape == shape and [math.prod(shape[a + 1 :]) for a in axes] == [
                distance
            ]:
                self._pairs[results[0].name] = pair


def _is_xor(x: Operation) -> bool:
    ((code,),) = x.regions
    first, last = code.operations[0], code.operations[-1]
    is_plain = sorted(first.operands) == sorted(code.arguments) and last.operands == first.results
    return is_plain and first.name == "arith.xori"
