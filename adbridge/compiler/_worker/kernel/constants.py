"""Constant folding for integers, which are held as unsigned numbers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from ..ir.nodes import Instruction
from ..ir.types import element_of, integer_of, is_integer, is_scalar, signed


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_FUNCTIONS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in "add sub mul xor eq ne lt le gt ge".split()},
    **{"and": operator.and_, "or": operator.or_, "shl": operator.lshift, "shr": operator.rshift},
    **{"div": _quotient, "rem": lambda a, b: a - b * _quotient(a, b), "min": min, "max": max},
    **dict.fromkeys(["ext", "trunc", "freeze"], int),
    "select": lambda test, one, other: one if test else other,
}


def constant_of(name: str) -> int | None:
    return int(name == "true") if name in ("true", "false") else integer_of(name)


def is_on_integers(x: Instruction) -> bool:
    kinds = x.type, *(v.type for v in x.operands)
    return bool(x.name) and all(is_integer(kind) and is_scalar(kind) for kind in kinds)


def folded(x: Instruction, operands: Sequence[int | None]) -> int | None:
    """`None` if it is not defined, or not known."""
    name, is_signed = x.intrinsic or x.operation or x.opcode, False
    if name not in _FUNCTIONS:
        name, is_signed = name[1:], name[0] in "sa"
    if name not in _FUNCTIONS or not is_on_integers(x) or None in operands:
        return None
    numbers = []
    for v, number in zip(x.operands, operands, strict=True):
        least = -(1 << int(v.type[1:]) - 1) * is_signed
        numbers.append(((number or 0) - least) % (1 << int(v.type[1:])) + least)
    is_shift, bits = name in ("shl", "shr"), int(x.type[1:])
    if (name in ("div", "rem") and not numbers[1]) or (is_shift and not 0 <= numbers[1] < bits):
        return None
    return _FUNCTIONS[name](*numbers) % (1 << bits)


def offset_of(
    x: Instruction, operands: Sequence[int | None], size: Callable[[str], int]
) -> int | None:
    """Of a `getelementptr`, whose pointer is an offset too. `size` gives a type's bytes."""
    total, element = operands[0], x.element
    for (kind, _), index in zip(x.operands[1:], operands[1:], strict=True):
        if total is None or index is None or not element:
            return None
        total += signed(index, kind) * size(element)
        element = element_of(element)
    return total
