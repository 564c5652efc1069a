"""Triton's operations that move or combine elements, as those of intrinsics/tiles.py."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ...._abi.ttir import Operation, Type
from ...intrinsics.tiles import Kind, call
from ...ir.nodes import Value
from .writer import FLOATS, Tensor, Unsupported, Writer, held_as

_REDUCTIONS = {"arith.addf": Kind.SUM, "arith.maxnumf": Kind.MAX, "arith.minnumf": Kind.MIN}


def sizes_around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def positions(build: Writer, size: int) -> str:
    return build.value(call(Kind.RANGE, "i32", [], size)) if size > 1 else "0"


def indices(build: Writer, kind: Type) -> list[str]:
    """Of each element, along each axis."""
    own, axes = (
        positions(build, kind.size),
        (sizes_around(kind.shape, a) for a in range(len(kind.shape))),
    )
    return [build.value(f"urem i32 {build.value(f'udiv i32 {own}, {i}')}, {n}") for _, n, i in axes]


def repeated(build: Writer, x: Value, outer: int, length: int, inner: int) -> Value:
    if length == 1:
        return x
    return Value(x.type, build.on_tiles(Kind.REPEAT, [x], outer, length, inner))


def _gathered(build: Writer, x: Tensor, indices: str, kind: Type) -> Tensor:
    given = x.value, Value("i32", indices)
    return Tensor(kind, build.on_tiles(Kind.GATHER, given, x.type.size, kind.size), x.base)


def same_order(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    return [given[0]._replace(type=x.types[0])]


def splat(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    """A plain integer may stay a scalar. Offsets may not, as they give an access its size."""
    (kind,), (scalar,) = x.types, given
    size = kind.size if kind.pointee or kind.element in FLOATS else 1
    return [Tensor(kind, repeated(build, scalar.value, 1, size, 1).name, scalar.base)]


def make_range(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    counted = positions(build, x.types[0].size)
    return [Tensor(x.types[0], build.value(f"add i32 {counted}, {x.attribute('start')}"))]


def broadcast(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    (kind,), shape, value = x.types, [*given[0].type.shape], given[0].value
    for axis, length in enumerate(kind.shape):
        if shape[axis] != length:
            shape[axis] = length
            value = repeated(build, value, *sizes_around(shape, axis))
    return [Tensor(kind, value.name, given[0].base)]


def trans(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    """Each axis in turn moves in front of those that are left."""
    shape, value = given[0].type.shape, given[0].value
    left, outer = [*range(len(shape))], 1
    for axis in map(int, x.attribute("order").split(",")):
        passed, length, inner = sizes_around([shape[a] for a in left], left.index(axis))
        if passed > 1 and length > 1:
            name = build.on_tiles(Kind.SWAP, [value], outer, passed, length, inner)
            value = value._replace(name=name)
        left.remove(axis)
        outer *= length
    return [Tensor(x.types[0], value.name, given[0].base)]


def _side_by_side(
    build: Writer, x: Operation, given: Sequence[Tensor], outer: int, inner: int
) -> list[Tensor]:
    if given[0].base != given[1].base:
        raise Unsupported(f"{x.name} of pointers into different arrays")
    one, other = (repeated(build, y.value, outer, 2, inner) for y in given)
    side = build.value(f"and i32 {positions(build, 2 * outer * inner)}, {inner}")
    chosen = build.value(f"select i1 {build.value(f'icmp eq i32 {side}, 0')}, {one}, {other}")
    return [Tensor(x.types[0], chosen, given[0].base)]


def join(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    return _side_by_side(build, x, given, given[0].type.size, 1)


def cat(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    return _side_by_side(build, x, given, 1, given[0].type.size)


def split(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    even = build.value(f"mul nuw nsw i32 {positions(build, x.types[0].size)}, 2")
    odd = build.value(f"add nuw nsw i32 {even}, 1")
    return [_gathered(build, given[0], at, x.types[0]) for at in (even, odd)]


def gather(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    """An index outside the axis wraps around."""
    (source, indices), (kind,), axis = given, x.types, int(x.attribute("axis"))
    chosen = build.cast("trunc" if indices.type.element == "i64" else "zext", indices.value, "i32")
    own, flat = positions(build, kind.size), "0"
    for a in range(len(kind.shape)):
        (_, length, inner), (_, most, step) = (
            sizes_around(kind.shape, a),
            sizes_around(source.type.shape, a),
        )
        at = chosen.name if a == axis else build.value(f"udiv i32 {own}, {inner}")
        at = build.value(f"urem i32 {at}, {most if a == axis else length}")
        flat = build.value(
            f"add nuw nsw i32 {flat}, {build.value(f'mul nuw nsw i32 {at}, {step}')}"
        )
    return [_gathered(build, source, flat, kind)]


def histogram(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    """It counts in floats, which are exact for a tile of any size. Other numbers count nowhere."""
    (kind,), source = x.types, given[0]
    counts = build.value(f"icmp ult {build.cast('zext', source.value, 'i64')}, {kind.size}")
    for mask in given[1:]:
        counts = build.value(f"and i1 {counts}, {mask.name}")
    one = build.typed("float", f"select i1 {counts}, float 1.0, float 0.0")
    index = build.cast("trunc" if source.type.element == "i64" else "zext", source.value, "i32")
    bins = build.typed("i32", f"and {index}, {kind.size - 1}")
    totals = build.on_tiles(Kind.SCATTER, [one, bins], source.type.size, kind.size)
    return [Tensor(kind, build.value(f"fptosi float {totals} to {held_as(kind)}"))]


def exchanged(build: Writer, x: Tensor, distance: int) -> Tensor:
    """Each element changes places with the one whose position differs in this bit."""
    others = build.value(f"xor i32 {positions(build, x.type.size)}, {distance}")
    return _gathered(build, x, others, x.type)


def dot(build: Writer, x: Operation, given: Sequence[Tensor]) -> list[Tensor]:
    """In the accumulator's full precision."""
    (kind,), length, is_float = x.types, given[0].type.shape[-1], x.types[0].element in FLOATS
    *batch, rows, columns = kind.shape
    factors = [build.cast("fpext" if is_float else "sext", y.value, held_as(kind)) for y in given]
    product = build.on_tiles(Kind.DOT, factors[:2], math.prod(batch), rows, length, columns)
    total = build.typed(held_as(kind), f"{'f' * is_float}add {factors[2]}, {product}")
    return [Tensor(kind, (build.rounded(total, kind) if is_float else total).name)]


def combined(
    build: Writer, x: Operation, given: Sequence[Tensor], helper: Callable[[], int]
) -> list[Tensor]:
    """A reduction or a scan. `helper` defines its function, and gives that one's number."""
    axis, is_scan = sizes_around(given[0].type.shape, int(x.attribute("axis"))), x.name == "tt.scan"
    types = [Type(x.types[0].shape, y.type.element) for y in given]
    if axis[1] == 1:
        return [y._replace(type=kind) for y, kind in zip(given, types, strict=True)]
    if any(y.base for y in given):
        raise Unsupported(f"{x.name} of pointers")
    numbers = (*axis, x.attribute("reverse") == "true") if is_scan else axis
    values, (code,) = [y.value for y in given], x.regions[0]
    first, last = code.operations[0], code.operations[-1]
    is_plain = sorted(first.operands) == sorted(code.arguments) and last.operands == first.results
    kind = _REDUCTIONS.get(first.name) if is_plain else None
    if kind and (kind is Kind.SUM or not is_scan):
        name = build.on_tiles(Kind.CUMSUM if is_scan else kind, values, *numbers)
        total = Value(values[0].type, name)
        return [Tensor(x.types[0], build.rounded(total, x.types[0]).name)]
    kind, number = Kind.SCAN if is_scan else Kind.REDUCE, helper()
    return [
        Tensor(result, build.value(call(kind, held_as(result), values, *numbers, number, at)))
        for at, result in enumerate(types)
    ]


OPERATIONS = {
    f"tt.{f.__name__}": f
    for f in (splat, make_range, broadcast, trans, join, cat, split, gather, histogram, dot)
}
OPERATIONS |= dict.fromkeys(["tt.expand_dims", "tt.reshape", "tt.unsplat"], same_order)
