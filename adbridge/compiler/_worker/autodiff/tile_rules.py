"""The tangents of the operations on tiles, and the transposes of the linear ones."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping

from ..intrinsics import table
from ..intrinsics.tiles import DOTS, Kind, TileOperation, call
from ..ir.nodes import Instruction, Value
from ..kernel.nodes import Builder

_OPPOSITES = {Kind.REPEAT: Kind.SUM, Kind.GATHER: Kind.SCATTER}
_OPPOSITES |= {b: a for a, b in _OPPOSITES.items()}


def tangent(
    x: Instruction,
    operation: TileOperation,
    tangents: Mapping[str, str],
    build: Builder,
    linear: Callable[[str], str],
) -> str:
    """Empty if it is 0. `linear` writes an instruction that is linear in the tangents."""
    (kind, operands, numbers), element = operation, x.type

    def summed(terms: list[str]) -> str:
        """Of at most two."""
        total = f"fadd contract {element} {', '.join(terms)}"
        return linear(total) if terms[1:] else "".join(terms)

    if kind in DOTS:
        terms = [
            linear(call(Kind.STRONG_DOT, element, _with(operands, at, tangents[v.name]), *numbers))
            for at, v in enumerate(operands)
            if v.name in tangents
        ]
        return summed(terms)
    if kind is Kind.RECUR:
        terms = [tangents[v.name] for v in operands[:1] if v.name in tangents]
        if of_factors := tangents.get(operands[1].name):
            before = build.value(call(Kind.SHIFT, element, [Value(element, x.name)], *numbers))
            given = [Value(element, name) for name in (of_factors, before)]
            terms.append(linear(table.call("product", given)))
        total = summed(terms)
        return total and linear(call(kind, element, _with(operands, 0, total), *numbers))
    if kind is Kind.SHARES or not (term := tangents.get(operands[0].name)):
        return ""
    if kind not in (Kind.MAX, Kind.MIN):
        return linear(call(kind, element, _with(operands, 0, term), *numbers))
    shares = build.value(call(Kind.SHARES, element, operands, *numbers, kind is Kind.MIN))
    term = linear(table.call("product", [Value(element, term), Value(element, shares)]))
    return linear(call(Kind.SUM, element, [Value(element, term)], *numbers))


def transposed(
    operation: TileOperation, seed: Value, tangents: Container[str], build: Builder
) -> tuple[Value, str]:
    """The operand that is a tangent, and what its cotangent gains."""
    kind, operands, numbers = operation

    def swapped(x: Value, batch: int, rows: int, columns: int) -> Value:
        return Value(x.type, build.value(call(Kind.SWAP, x.type, [x], batch, rows, columns, 1)))

    if kind in DOTS:
        (left, right), (batch, rows, length, columns) = operands, numbers
        if left.name in tangents:
            given = seed, swapped(right, batch, length, columns)
            return left, build.value(call(kind, seed.type, given, batch, rows, columns, length))
        given = swapped(left, batch, rows, length), seed
        return right, build.value(call(kind, seed.type, given, batch, length, rows, columns))
    if kind is Kind.SWAP:
        numbers = numbers[0], numbers[2], numbers[1], numbers[3]
    elif kind in (Kind.CUMSUM, Kind.SHIFT, Kind.RECUR):
        numbers = *numbers[:3], not numbers[3]
    elif kind in (Kind.GATHER, Kind.SCATTER):
        numbers = numbers[::-1]
    if kind is Kind.RECUR:  # a factor belongs to the step into its element
        factors = build.value(call(Kind.SHIFT, seed.type, operands[1:], *numbers))
        operands = (*_with(operands, 1, factors),)
    opposite = _OPPOSITES.get(kind, kind)
    return operands[0], build.value(call(opposite, seed.type, [seed, *operands[1:]], *numbers))


def _with(operands: tuple[Value, ...], at: int, name: str) -> list[Value]:
    return [v._replace(name=name) if i == at else v for i, v in enumerate(operands)]
