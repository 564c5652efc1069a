"""An expression in Triton's Python, with its type and its shape."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple, TypeAlias

from ...ir.nodes import UNDEFINED, Value
from ...ir.types import integer_of, is_integer, narrow_number_of, number_of, signed

Shape: TypeAlias = tuple[int, ...]
_FLOATS = {"half": "float16", "bfloat": "bfloat16", "float": "float32", "double": "float64"}
_LEVELS = ["< <= > >= == !=", "|", "^", "&", "<< >>", "+ -", "* / // %"]
_BINDING = {operator: level for level, own in enumerate(_LEVELS) for operator in own.split()}
_UNARY, _ATOM = len(_LEVELS), len(_LEVELS) + 1


class NoTileForm(Exception):
    """The derivative cannot be written in Triton. The message is the reason, for `explain`."""


class Expression(NamedTuple):
    text: str
    type: str
    """LLVM's. Integers are signed, and a pointer is an i64: its offset."""
    shape: Shape = ()
    """It may have 1 for an axis along which the tile only repeats, or be empty if all do."""
    binding: int = _ATOM
    """How tightly its outermost operator binds."""
    number: float | None = None
    """If it is a constant. Its text is then Python's literal, which has no type."""
    is_parameter: bool = False
    """Triton's interpreter may pass it as a plain number, which has no methods."""

    def __str__(self) -> str:
        return self.text

    def within(self, binding: int = _ATOM) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def dtype(kind: str, is_unsigned: bool = False) -> str:
    if kind not in _FLOATS and kind not in ("i1", "i8", "i16", "i32", "i64"):
        raise NoTileForm(f"it has a value of the type {kind}")
    return f"tl.{_FLOATS.get(kind) or 'u' * (is_unsigned and kind != 'i1') + 'int' + kind[1:]}"


def _as_float32(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0]) if abs(number) < 3e38 else number


def constant(number: float, kind: str) -> Expression:
    if is_integer(kind):
        text = str(number := bool(number) if kind == "i1" else signed(int(number), kind))
    elif not math.isfinite(number):
        text = f'float("{number}")'
    else:
        shorter = (float(f"{number:.{digits}g}") for digits in range(1, 10) if kind != "double")
        text = repr(next((x for x in shorter if _as_float32(x) == number), float(number)))
    return Expression(text, kind, (), _UNARY if text[0] == "-" else _ATOM, number)


def literal(x: Value) -> Expression:
    if x.name in ("null", "false", "true", *UNDEFINED):
        return constant(x.name == "true", "i64" if x.type == "ptr" else x.type)
    readers = [integer_of] if is_integer(x.type) else [narrow_number_of, number_of]
    for number in (found for read in readers if (found := read(x.name)) is not None):
        return constant(number, x.type)
    raise NoTileForm("it uses a constant in memory")


def typed(x: Expression, shape: Shape = ()) -> Expression:
    """A constant as a tensor."""
    if x.number is None:
        return x
    return Expression(f"tl.full({[*shape]}, {x}, {dtype(x.type)})", x.type, shape)


def beside_a_tensor(x: Expression) -> Expression:
    """A literal stays one if Triton, which may first make it an int32 or a float32, keeps it."""
    if x.number is None or x.type in ("i32", "i64"):
        return x if abs(x.number or 0) < 2**31 else typed(x)
    is_normal = not math.isfinite(x.number) or not x.number or 1e-37 < abs(x.number) < 1e38
    is_exact = x.type == "float" or (x.type == "double" and x.number == _as_float32(x.number))
    return x if is_normal and is_exact else typed(x)


def broadcast_shape(*given: Expression) -> Shape:
    return tuple(map(max, zip(*(x.shape for x in given if x.shape), strict=True)))


def call(name: str, kind: str, *given: Expression | str, shape: Shape | None = None) -> Expression:
    """By default it acts on each element."""
    if shape is None:
        shape = broadcast_shape(*(x for x in given if isinstance(x, Expression)))
    return Expression(f"{name}({', '.join(map(str, given))})", kind, shape)


def pair(a: Expression, b: Expression) -> tuple[Expression, Expression]:
    """Two operands of one type, of which one at least says which."""
    return beside_a_tensor(a) if b.number is None else typed(a), beside_a_tensor(b)


def binary(a: Expression, operator: str, b: Expression) -> Expression:
    if is_integer(a.type) and a.type != "i1" and operator in "+*":
        for one, other in (a, b), (b, a):
            if one.number == (operator == "*"):
                return other
    (a, b), level = pair(a, b), _BINDING[operator]
    text = f"{a.within(max(level, 1))} {operator} {b.within(level + 1)}"
    return Expression(text, a.type if level else "i1", broadcast_shape(a, b), level)


def unary(operator: str, x: Expression) -> Expression:
    return Expression(operator + typed(x).within(), x.type, x.shape, _UNARY)


def where(condition: Expression, a: Expression, b: Expression) -> Expression:
    if condition.number is not None:
        return a if condition.number else b
    return call("tl.where", a.type, condition, *pair(a, b))


def cast(x: Expression, kind: str, is_unsigned: bool = False) -> Expression:
    if x.type == kind and not is_unsigned:
        return x
    is_exact = is_integer(x.type) == is_integer(kind) and (is_integer(kind) or x.number == 0)
    if x.number is not None and is_exact and not is_unsigned:
        return constant(x.number, kind)
    return converted(x, kind, dtype(kind, is_unsigned))


def converted(x: Expression, kind: str, how: str) -> Expression:
    if x.is_parameter:
        return Expression(f"tl.cast({x}, {how})", kind)
    return Expression(f"{typed(x).within()}.to({how})", kind, x.shape)


def spread(x: Expression, shape: Shape) -> Expression:
    """As a tensor that has all its elements."""
    if x.number is not None:
        return typed(x, shape)
    x = converted(x, x.type, dtype(x.type)) if x.is_parameter else x
    return x if x.shape == shape else call("tl.broadcast_to", x.type, x, str([*shape]), shape=shape)


def reshaped(x: Expression, shape: Shape) -> Expression:
    return x if x.shape == shape else call("tl.reshape", x.type, x, str([*shape]), shape=shape)


def with_axes(x: Expression, first: int, count: int) -> Expression:
    """With so many new axes of size 1."""
    if not (x.shape and count):
        return x
    index = [":"] * first + ["None"] * count + [":"] * (len(x.shape) - first)
    shape = *x.shape[:first], *[1] * count, *x.shape[first:]
    return Expression(f"{x.within()}[{', '.join(index)}]", x.type, shape)


def positions(shape: Shape) -> Expression:
    """Of a tile's elements, in row-major order."""
    total = constant(0, "i32")
    for axis, length in enumerate(shape):
        along = Expression(f"tl.arange(0, {length})", "i32", (length,))
        along = with_axes(with_axes(along, 1, len(shape) - axis - 1), 0, axis)
        total = binary(
            total, "+", binary(along, "*", constant(math.prod(shape[axis + 1 :]), "i32"))
        )
    return total
