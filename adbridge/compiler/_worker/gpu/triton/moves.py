"""The operations that move or combine a tile's elements, in Triton."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...._abi.ttir import TritonProgram
from ...intrinsics.tiles import DOTS, Kind, TileOperation
from ...ir.nodes import Instruction
from ...ir.types import is_integer
from .shapes import REDUCTIONS, Shapes, axes_before
from .syntax import (
    Expression,
    NoTileForm,
    Shape,
    binary,
    call,
    cast,
    constant,
    positions,
    reshaped,
    spread,
    where,
    with_axes,
)

_SHORTEST_DOT = 16
"""Tensor cores need so many elements along each axis."""
_MOST_PAIRS = 1 << 15
"""Of elements, in a tensor that stands in for an operation that Triton lacks."""


def precision_of(program: TritonProgram) -> str:
    """For products of float32: the highest that the kernel itself asks for. TF32 is as precise as
    a product of 16-bit floats, and has the range that cotangents need."""
    dots = (x for x in program.operations() if x.name == "tt.dot" and "xf32> *" in x.text)
    asked = {x.attribute("inputPrecision", "ieee") for x in dots} - {"tf32"}
    return "ieee" if "ieee" in asked else "tf32x3" if asked else "tf32"


class Moves:
    def __init__(self, shapes: Shapes, precision: str, combiner: Callable[[int, int], str]) -> None:
        """`combiner` gives the name of a helper function, from its number and its results'."""
        self._shapes, self._precision, self._combiner = shapes, precision, combiner

    def __call__(
        self, x: Instruction, operation: TileOperation, given: Sequence[Expression]
    ) -> Expression:
        """16-bit operands have not been widened."""
        kind, numbers = operation.kind, operation.numbers
        shape = self._shapes.of(x.name, operation.size)
        if kind is Kind.RANGE:
            return positions(shape)
        if kind is Kind.MAP:
            raise NoTileForm("it calls one of libdevice's rarer functions")
        if kind in (Kind.REPEAT, Kind.SWAP) and not given[0].shape:
            return given[0]
        if kind is Kind.REPEAT:
            first, last = (axes_before(shape, math.prod(numbers[:n])) for n in (1, 2))
            return with_axes(given[0], first, last - first)
        if kind is Kind.SWAP:
            return _swapped(given[0], self._shapes.of((x, 0), operation.size), numbers)
        if kind in DOTS:
            return self._dot(x, operation, given, shape)
        given = [cast(y, v.type) for y, v in zip(given, operation.operands, strict=True)]
        if kind in (Kind.GATHER, Kind.SCATTER):
            return _indexed(kind, given, self._shapes.of((x, 0), numbers[0]), shape)
        return self._along_an_axis(x, operation, given, shape)

    def _along_an_axis(
        self, x: Instruction, operation: TileOperation, given: Sequence[Expression], shape: Shape
    ) -> Expression:
        kind, numbers = operation.kind, operation.numbers
        whole = self._shapes.of((x, 0), math.prod(numbers[:3]))
        given, name = [spread(y, whole) for y in given], f"tl.{kind.name.lower()}"
        if kind in REDUCTIONS and kind is not Kind.REDUCE and not shape:
            return call(name, x.type, given[0], shape=())
        axis, last = (axes_before(whole, math.prod(numbers[:n])) for n in (1, 2))
        merged = *whole[:axis], numbers[1], *whole[last:]
        if kind is Kind.SHIFT:
            return reshaped(_shifted(reshaped(given[0], merged), axis, numbers[3]), shape)
        tiles = ", ".join(reshaped(y, merged).text for y in given)
        words, picked = [f"({tiles})" if given[1:] else tiles, str(axis)], ""
        if kind in (Kind.REDUCE, Kind.SCAN):
            words.append(self._combiner(numbers[-2], len(given)))
            name, picked = (
                name.replace("scan", "associative_scan"),
                f"[{numbers[-1]}]" * bool(given[1:]),
            )
        if kind is Kind.RECUR:
            name, words, picked = "tl.associative_scan", [*words, "recurrence"], "[0]"
        if kind in REDUCTIONS:
            return Expression(f"{name}({', '.join(words)}){picked}", x.type, shape)
        words += ["reverse=True"] * numbers[3]
        return reshaped(Expression(f"{name}({', '.join(words)}){picked}", x.type, merged), shape)

    def _dot(
        self, x: Instruction, operation: TileOperation, given: Sequence[Expression], shape: Shape
    ) -> Expression:
        batch, rows, length, columns = operation.numbers
        first, is_strong = (batch,) * (batch > 1), operation.kind is Kind.STRONG_DOT
        is_small = min(rows, length, columns) < _SHORTEST_DOT or is_integer(x.type)
        if is_small or given[0].type != given[1].type:
            given = [cast(y, x.type) for y in given]
        a, b = (
            _as(spread(y, self._shapes.of((x, at), batch * math.prod(own))), (*first, *own))
            for at, (y, own) in enumerate(
                zip(given, [(rows, length), (length, columns)], strict=True)
            )
        )
        plain = *first, rows, columns
        if not is_small:
            precision = f'"{self._precision if a.type == "float" else "ieee"}"'
            words = precision if is_strong else f"input_precision={precision}"
            return _as(
                call("strong_dot" if is_strong else "tl.dot", x.type, a, b, words, shape=plain),
                shape,
            )
        if math.prod(operation.numbers) > _MOST_PAIRS:
            raise NoTileForm("a large product has integers, or an axis that is shorter than 16")
        a, b = with_axes(a, len(plain), 1), with_axes(b, len(first), 1)
        terms = call("product", x.type, a, b) if is_strong else binary(a, "*", b)
        return _as(call("tl.sum", x.type, terms, str(len(first) + 1), shape=plain), shape)


def _as(x: Expression, shape: Shape) -> Expression:
    """`reshaped`, from a scalar and to one too."""
    if not x.shape or not shape:
        return call("tl.sum", x.type, x, shape=()) if x.shape else spread(x, shape)
    return reshaped(x, shape)


def _swapped(x: Expression, shape: Shape, sizes: Sequence[int]) -> Expression:
    first, middle, last = (axes_before(shape, math.prod(sizes[:n])) for n in (1, 2, 3))
    axes = [*range(len(shape))]
    order = axes[:first] + axes[middle:last] + axes[first:middle] + axes[last:]
    text = f"tl.trans({x})" if len(order) == 2 else f"tl.permute({x}, {order})"
    return Expression(text, x.type, tuple(x.shape[axis] for axis in order))


def _shifted(x: Expression, axis: int, is_reversed: int) -> Expression:
    length, shape = x.shape[axis], x.shape
    along = with_axes(with_axes(positions((length,)), 1, len(shape) - axis - 1), 0, axis)
    end, step = (constant(n, "i32") for n in ((length - 1) * is_reversed, 1))
    source = binary(
        binary(along, "+" if is_reversed else "-", step), "&", constant(length - 1, "i32")
    )
    wide = cast(x, "i32") if x.type == "i1" else x
    found = call("tl.gather", wide.type, wide, spread(source, shape), str(axis), shape=shape)
    return where(binary(along, "==", end), constant(0, x.type), cast(found, x.type))


def _indexed(kind: Kind, given: Sequence[Expression], old: Shape, new: Shape) -> Expression:
    """A gather or a scatter."""
    (source, indices), before, after = given, (math.prod(old),), (math.prod(new),)
    source = _as(spread(source, old), before)
    if kind is Kind.GATHER:
        indices = _as(spread(indices, new), after)
        return _as(call("tl.gather", source.type, source, indices, "0", shape=after), new)
    if before[0] * after[0] > _MOST_PAIRS:
        raise NoTileForm(
            "the transpose of a large gather, split, sort or flip scatters within a tile"
        )
    indices = with_axes(_as(spread(indices, old), before), 1, 1)
    meets = binary(indices, "==", with_axes(positions(after), 0, 1) if new else constant(0, "i32"))
    terms = where(meets, with_axes(source, 1, 1), constant(0, source.type))
    return _as(call("tl.sum", source.type, terms, "0", shape=after), new)
