"""The tangent of a scan or a reduction with a function of its own. combiners.py has the idea."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Protocol

from ..intrinsics.tiles import Kind, TileOperation, call
from ..ir.nodes import Instruction, Value
from ..kernel.nodes import Builder
from .combiners import Part


class Through(Protocol):
    def __call__(
        self, code: Sequence[Instruction], given: Mapping[str, str], is_linear: bool
    ) -> str:
        """Writes the code, and gives its last value's tangent; or nothing, if that is 0."""


def tangent(
    operation: TileOperation,
    parts: Sequence[Part],
    tangents: Mapping[str, str],
    build: Builder,
    linear: Callable[[str], str],
    through: Through,
) -> str:
    """Empty if it is 0. `linear` writes an instruction that is linear in the `tangents`."""
    (kind, operands, numbers), count = operation, len(parts)
    (_, length, inner), (number, wanted) = numbers[:3], numbers[-2:]
    is_reversed = kind is Kind.SCAN and numbers[3]
    axis = *numbers[:3], is_reversed
    position = build.value(call(Kind.RANGE, "i32", [], math.prod(numbers[:3])))
    along = build.value(f"urem i32 {build.value(f'udiv i32 {position}, {inner}')}, {length}")
    is_first, is_last = (
        build.value(f"icmp eq i32 {along}, {(length - 1) * (is_reversed != end)}") for end in (0, 1)
    )

    def shifted(x: Value) -> str:
        return call(Kind.SHIFT, x.type, [x], *axis)

    results = (
        build.value(call(Kind.SCAN, x.type, operands, *axis, number, at))
        for at, x in enumerate(operands)
    )
    before = [
        Value(x.type, build.value(shifted(Value(x.type, y))))
        for x, y in zip(operands, results, strict=True)
    ]

    def slope(at: int, given: Mapping[int, str], is_linear: bool) -> str:
        """Of one result, where the parameters at these positions have the `given` tangents."""
        part, inlined = parts[at], Builder(build.kernel, [])
        copies = [inlined.value(f"freeze {x}") for x in (*before, *operands)]
        build.region += inlined.region
        names = dict(zip(part.parameters, copies, strict=True))
        names |= {x.name: build.fresh() for x in part.code}
        inlined.region = [x.renamed(names).but(name=names[x.name]) for x in part.code]
        inlined.value(f"freeze {operands[at].type} {names.get(part.result, part.result)}")
        code = [x for x in inlined.region if isinstance(x, Instruction)]
        return through(code, {copies[i]: name for i, name in given.items() if name}, is_linear)

    @cache
    def of_scan(at: int) -> str:
        reads, element = sorted(parts[at].reads - {at}), operands[at].type
        given = {i: tangents.get(operands[i - count].name, "") for i in reads if i >= count}
        for i in (i for i in reads if i < count and of_scan(i)):
            given[i] = linear(shifted(Value(operands[i].type, of_scan(i))))
        first, later = tangents.get(operands[at].name), slope(at, given, True)
        if not (first or later):
            return ""
        terms = linear(f"select i1 {is_first}, {element} {first or 0.0}, {element} {later or 0.0}")
        if not (factors := slope(at, {at: "1.0"}, False)):
            return terms
        return linear(
            call(Kind.RECUR, element, [Value(element, x) for x in (terms, factors)], *axis)
        )

    if not (found := of_scan(wanted)) or kind is Kind.SCAN:
        return found
    element = operands[wanted].type
    last = linear(f"select i1 {is_last}, {element} {found}, {element} 0.0")
    return linear(call(Kind.SUM, element, [Value(element, last)], *numbers[:3]))
