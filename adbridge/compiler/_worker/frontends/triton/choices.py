"""A reduction that only chooses among its floats, as `tl.max` with `return_indices` does.

For a derivative it also chooses among their positions. The result is then the one element at the
winner's position, and the reduction itself needs no rule.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ...._abi.ttir import Type
from ...intrinsics.tiles import Kind
from ...ir.nodes import Instruction, Value
from ...kernel.nodes import Kernel
from .shapes import positions, repeated
from .writer import FLOATS, Tensor, Writer

Body: TypeAlias = Callable[[Writer, list[Tensor]], Sequence[Tensor]]
"""Writes a combining function, of the left operands and then the right ones."""
POSITION = Type((), "i32")


def _choice(build: Writer, result: Tensor, sides: Sequence[Tensor]) -> Instruction | None:
    x = next((x for x in build.kernel if x.name == result.name and x.opcode == "select"), None)
    return x if x and {v.name for v in x.operands[1:]} == {y.name for y in sides} else None


def chosen_results(kinds: Sequence[Type], body: Body) -> list[int]:
    """The floats that are always one of their own two operands."""
    numbers = itertools.count()
    build = Writer(kernel := Kernel([], [], lambda: f"%trial{next(numbers)}"), kernel.body)
    given = [Tensor(kind, build.fresh()) for kind in (*kinds, *kinds)]
    return [
        at
        for at, x in enumerate(body(build, given))
        if x.type.element in FLOATS and _choice(build, x, given[at :: len(kinds)])
    ]


def with_positions(body: Body, chosen: Sequence[int]) -> Body:
    """Each side has one more operand for each of those."""

    def extended(build: Writer, given: list[Tensor]) -> list[Tensor]:
        half = len(given) // 2
        count = half - len(chosen)
        results = [*body(build, given[:count] + given[half : half + count])]
        for own, at in enumerate(chosen, count):
            x = _choice(build, results[at], given[at::half])
            assert x
            one, other = given[own::half][:: 1 if x.operands[1].name == given[at].name else -1]
            name = build.value(f"select {x.operands[0]}, {one.value}, {other.value}")
            results.append(Tensor(POSITION, name))
        return results

    return extended


def element_at(build: Writer, x: Tensor, winners: Tensor, axis: Sequence[int]) -> str:
    """Of each line along the `axis`."""
    winner = repeated(build, winners.value, *axis)
    wins = build.value(f"icmp eq {winner}, {positions(build, x.type.size)}")
    term = build.value(f"select i1 {wins}, {x.value}, {x.value.type} -0.0")
    return build.on_tiles(Kind.SUM, [Value(x.value.type, term)], *axis)
