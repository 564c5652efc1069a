"""A running maximum or minimum needs no tape.

Its slopes compare each new element with the extreme so far. After the last iteration that changed
it, that is the final extreme. In that iteration the element won, and before it no cotangent is
left. So the forward sweep notes only that iteration.
"""

from __future__ import annotations

import math
from collections.abc import Container

from ..intrinsics.table import primitive_of
from ..ir.nodes import Instruction
from ..ir.types import literal
from ..kernel.induction import note_last
from ..kernel.nodes import Builder, Loop, phi, walk


def compare_with_final_extremes(
    loop: Loop, linear: Container[Instruction], reverse: Builder
) -> None:
    """The new comparisons read the loop's own results, so only the reverse sweep can make them."""
    known = {x.name: x for x in loop.body if isinstance(x, Instruction)}
    for running in [*loop.carried]:
        step = known.get(running.operands[1].name)
        if (
            not step
            or primitive_of(step) not in ("maxnum", "minnum")
            or step.uses.count(running.name) != 1
        ):
            continue
        users = [x for x in (*walk(loop.body), *loop.carried) if x is not step and x is not running]
        slopes = [x for x in users if running.name in x.uses or step.name in x.uses]
        (element,) = {v.name for v in step.operands} - {running.name}
        if not slopes or any(running.name in x.uses for x in loop.results):
            continue
        if not all(_is_slope(x, {running.name, element}, loop, linear) for x in slopes):
            continue
        build, kind = Builder(reverse.kernel, loop.body), step.type
        last = note_last(
            loop, build.value(f"fcmp une {kind} {step.name}, {running.name}"), True, reverse, -1
        )
        loop.results.append(final := phi(build.fresh(), kind, step.name))
        first = Builder(reverse.kernel, [])
        is_later = first.value(f"icmp sgt i64 {loop.index}, {last}")
        other = first.value(
            f"select i1 {is_later}, {kind} {final.name}, {kind} {literal(kind, math.nan)}"
        )
        renamed = (
            x.renamed({running.name: other}) if x in slopes and isinstance(x, Instruction) else x
            for x in loop.body
        )
        loop.body[:] = [*first.region, *renamed]


def _is_slope(x: object, operands: set[str], loop: Loop, linear: Container[Instruction]) -> bool:
    if not isinstance(x, Instruction) or primitive_of(x) not in ("larger", "smaller"):
        return False
    users = (y for y in (*walk(loop.body), *loop.carried, *loop.results) if x.name in y.uses)
    return (
        x in loop.body
        and {v.name for v in x.operands} == operands
        and all(y in linear for y in users)
    )
