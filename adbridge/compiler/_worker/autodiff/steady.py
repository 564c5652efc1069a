"""Finds the adjoints that a reversed loop carries, but never changes.

An online softmax rescales its sums by `exp(earlier - maximum)`. Once the maximum has its last value
throughout, that is 1 in every iteration but the first. The reverse sweep comes to that one last, so
no iteration sees its effect. With no adjoint carried, a gather can take any iteration alone.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from functools import cache

from ..intrinsics.table import primitive_of
from ..intrinsics.tiles import Kind, tile_operation
from ..ir.nodes import Instruction
from ..ir.types import float_in, number_of
from ..kernel.nodes import Kernel, Loop, is_pure, substitute, walk

_DEEPEST = 12
_EXPONENTIALS = "exp", "exp2", "fast_exp", "fast_exp2"


def drop_steady_adjoints(kernel: Kernel) -> bool:
    """Gives whether there were any."""
    known, found = {x.name: x for x in kernel if is_pure(x)}, False
    for loop in [x for x in walk(kernel.body) if isinstance(x, Loop) and x.is_reversed]:
        last = {name for x in loop.results for name in x.uses}
        floats = (x for x in loop.carried if float_in(x.type) and x.operands[1].name not in last)
        steady = {x.name: x.operands[0].name for x in floats if _is_steady(x, loop, known)}
        loop.carried = [x for x in loop.carried if x.name not in steady]
        substitute([loop], steady)
        found |= bool(steady)
    return found


def _is_steady(variable: Instruction, loop: Loop, known: Mapping[str, Instruction]) -> bool:
    """Whether its next value is its own, wherever the index is not 0. It takes `x - x` for 0. If
    the maximum is not finite, each term of the sums is a NaN anyway."""

    @cache
    def value(name: str, depth: int = _DEEPEST) -> Hashable:
        """A number, or something that equal values share."""
        if not (depth and (x := known.get(name))):
            return name if name[0] == "%" or (number := number_of(name)) is None else number
        if (x.opcode, x.operation, *x.uses) == ("icmp", "eq", loop.index):
            return "false" if x.operands[1].name == "0" else name
        given = [value(v.name, depth - 1) for v in x.operands]
        operation, tiles = primitive_of(x) or x.opcode, tile_operation(x)
        if operation in ("detach", "identity", "freeze"):
            return given[0]
        if tiles and tiles.kind is Kind.REPEAT and isinstance(given[0], float):
            return given[0]
        if operation == "select" and given[0] == "false":
            return given[2]
        if operation == "fsub" and given[0] == given[1]:
            return 0.0
        if operation in _EXPONENTIALS and given == [0.0]:
            return 1.0
        is_product = operation in ("fmul", "mul", "product")
        for one, other in (given, given[::-1]) if is_product or operation == "fadd" else ():
            if one == (1.0 if is_product else 0.0):
                return other
            if is_product and one == 0.0 and isinstance(other, float) and math.isfinite(other):
                return 0.0
        return x.opcode, x.callee, x.operation, x.type, x.options, x.element, *given

    return value(variable.operands[1].name) == variable.name
