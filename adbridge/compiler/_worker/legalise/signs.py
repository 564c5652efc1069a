"""Raises a mask that changes only a float's sign to the operation on floats that it stands for.

That covers `bits & 0x7fffffff`, `bits ^ 0x80000000`, and a sign taken from other bits. The mask
itself stays, but only to say which sign the result has.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from ..._abi.dtypes import FLOATS
from ..analysis.provenance import Provenance
from ..intrinsics.table import call
from ..ir.function import Line
from ..ir.nodes import Instruction, Value
from ..ir.types import integer_of, literal, size_of
from ..thread import Thread
from .activity import given_kinds

_BITWISE = "and", "or", "xor"


class _Magnitude(NamedTuple):
    """All of an integer's bits but the highest."""

    source: int | Value
    """A constant, or the value that has the same ones."""
    has_own_sign: bool = True
    """Whether that value's highest bit still counts."""


def _as_primitive(x: Instruction) -> list[str] | None:
    """The optimiser has raised some itself."""
    if x.intrinsic in ("copysign", "fabs") and x.type in FLOATS:
        return [f"{x.name} = {call(x.intrinsic, x.operands)}"]
    return None


def raise_sign_masks(thread: Thread) -> None:
    thread.function.rewrite(_as_primitive)
    function, known = thread.function, thread.function.definitions()
    masks = [x for x in function if x.opcode in _BITWISE and x.type in ("i16", "i32", "i64")]

    @cache
    def magnitude(value: Value) -> _Magnitude:
        low, x = (1 << 8 * size_of(value.type) - 1) - 1, known.get(value.name)
        if (number := integer_of(value.name)) is not None:
            return _Magnitude(number & low)
        if x and x.opcode == "shl" and integer_of(x.operands[1].name) == low.bit_length():
            return _Magnitude(0)
        if x and x.opcode == "select" and magnitude(x.operands[1]) == magnitude(x.operands[2]):
            return magnitude(x.operands[1])
        if not x or x.opcode not in _BITWISE:
            return _Magnitude(value)
        for one, other in x.operands, x.operands[::-1]:
            own, mask = magnitude(one), magnitude(other).source
            if x.opcode == "and" and mask == 0:
                return _Magnitude(0)
            if mask == (low if x.opcode == "and" else 0):
                return own._replace(has_own_sign=own.has_own_sign and x.opcode == "xor")
        return _Magnitude(value)

    found = {x: own for x in masks if (own := magnitude(Value(x.type, x.name))).source}
    found = {x: own for x, own in found.items() if own.source != Value(x.type, x.name)}
    if not found:
        return
    provenance, users = Provenance(thread.objects(), given_kinds(thread)), function.users()

    def float_type(x: Instruction) -> str | None:
        if isinstance(source := found[x].source, Value):
            kinds = provenance.kinds(source, 0) | provenance.kinds(source, size_of(x.type) - 1)
        else:
            kinds = {y.type for y in users[x.name] if y.opcode == "bitcast"}
        kind = min(kinds, default="")
        return (
            kind
            if kinds == {kind} and kind in FLOATS and size_of(kind) == size_of(x.type)
            else None
        )

    kinds = {x: kind for x in found if (kind := float_type(x))}
    loaded = {found[x].source: kind for x, kind in kinds.items()}

    def raised(x: Instruction) -> list[Line] | None:
        if x.opcode == "load" and (kind := loaded.get(Value(x.type, x.name))):
            load = x.but(name=function.fresh(), type=kind)
            return [load, f"{x.name} = bitcast {kind} {load.name} to {x.type}"]
        if not (kind := kinds.get(x)):
            return None
        t, (source, has_own_sign) = function.fresh(), found[x]
        bits = source if isinstance(source, Value) else Value(x.type, str(source))
        number, mask = Value(kind, f"{t}.number"), Value(x.type, f"{t}.mask")
        lines: list[Line] = [x.but(name=mask.name), f"{number.name} = bitcast {bits} to {kind}"]
        if has_own_sign and isinstance(source, Value):  # this has a slope at 0 too
            lines += [
                f"{t}.changed = xor {mask}, {bits.name}",
                f"{t}.flips = icmp slt {x.type} {t}.changed, 0",
                f"{t}.negated = fneg {number}",
                f"{t} = select i1 {t}.flips, {kind} {t}.negated, {number}",
            ]
        else:
            signs = ", ".join(f"{kind} {literal(kind, sign)}" for sign in (-1, 1))
            lines += [
                f"{t}.is_negative = icmp slt {mask}, 0",
                f"{t}.sign = select i1 {t}.is_negative, {signs}",
                f"{t} = {call('copysign', [number, Value(kind, f'{t}.sign')])}",
            ]
        return [*lines, f"{x.name} = bitcast {kind} {t} to {x.type}"]

    function.rewrite(raised)
