"""How an integer changes from lane to lane.

Most offsets rise by a constant, their *stride*. A value with a stride of 1 or -1 that stays between
two neighbouring multiples of the vector's width is a *tile*, as `threadIdx.x` is. All its lanes
then agree in a comparison with such a multiple, and in a division by one.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ..._abi.jobs import LARGEST_GRID, WARP
from ..intrinsics.threads import COLLECTIVES, REDUCTIONS, SHUFFLES, THREAD_ID, UNSHUFFLES
from ..ir.function import Function
from ..ir.nodes import Instruction, Value
from ..ir.types import integer_of

INTEGERS = "i32", "i64"
_MOST_CASES = 3
_MOST_IDS = (1023,) * 3 + (LARGEST_GRID,) * 3 + (1024,) * 3 + (LARGEST_GRID,) * 3
_BLOCK_WIDTH = "6"


class Line(NamedTuple):
    stride: int
    residue: int | None
    """Of the first lane's value, modulo the width. Without one, the stride of a 64-bit value holds
    only for its low half."""


Pattern: TypeAlias = frozenset[Line] | None
"""The value follows one of these lines. `None` is no pattern."""
UNIFORM: Pattern = frozenset([Line(0, None)])


def is_uniform(pattern: Pattern) -> bool:
    return pattern is not None and not any(line.stride for line in pattern)


def merged(*patterns: Pattern) -> Pattern:
    """What holds of a value that has one of these."""
    residues: dict[int, int | None] = {}
    for pattern in patterns:
        if pattern is None:
            return None
        for stride, residue in pattern:
            residues[stride] = residue if residues.get(stride, residue) == residue else None
    return frozenset(map(Line._make, residues.items())) if len(residues) <= _MOST_CASES else None


class Patterns:
    def __init__(
        self, function: Function, width: int, is_whole: bool, of: Callable[[Value], Pattern]
    ) -> None:
        """If it `is_whole`, the launch has `width` as its unit, in the sense of `CpuForm`. `of`
        gives an operand's pattern."""
        self._width, self._is_full, self._of = width, is_whole, of
        self._never_negative = _never_negative(function) if is_whole else ()

    def constant(self, number: int) -> Pattern:
        return frozenset([Line(0, number % self._width)])

    def computed(self, x: Instruction) -> Pattern:
        """For what its operands alone decide, among the lanes that run it."""
        if x.callee == THREAD_ID:
            which = x.operands[0].name
            is_multiple = which == "0" or (which == _BLOCK_WIDTH and self._is_full)
            return frozenset([Line(int(which == "0"), 0 if is_multiple else None)])
        given = [*map(self._of, x.operands)]
        if x.callee in COLLECTIVES:
            return UNIFORM if _is_shared(x, given) else None
        if x.opcode == "select" and is_uniform(given[0]):
            return merged(*given[1:])
        known = [pattern for pattern in given if pattern is not None]
        if len(known) < len(given):
            return None
        found = None
        if all(v.type in INTEGERS for v in x.operands) and x.type in (*INTEGERS, "i1"):
            found = merged(*(self._case(x, *lines) for lines in itertools.product(*known)))
        return found or (UNIFORM if all(map(is_uniform, known)) else None)

    def _is_tile(self, line: Line) -> bool:
        return line in ((1, 0), (-1, self._width - 1))

    def _case(self, x: Instruction, *lines: Line) -> Pattern:
        name = x.intrinsic or x.opcode
        if name in ("smin", "smax", "umin", "umax"):
            agree = self._agree("lt", *lines) or self._agree("le", *lines)
            return merged(*(frozenset([line]) for line in lines)) if agree else None
        if name == "usub.sat":
            difference = self._arithmetic(x.but(opcode="sub"), *lines)
            agree = self._agree("lt", *lines) or self._agree("le", *lines)
            return (
                merged(frozenset([difference]), self.constant(0)) if agree and difference else None
            )
        if name == "icmp":
            return UNIFORM if self._agree(x.operation[1:], *lines) else None
        is_arithmetic = 0 < len(lines) < 3 and x.type in INTEGERS
        line = self._arithmetic(x, lines[0], lines[-1]) if is_arithmetic else None
        return None if line is None else frozenset([line])

    def _agree(self, order: str, left: Line, right: Line) -> bool:
        """Whether this comparison has one result in all lanes."""
        if left.stride == right.stride:
            return not left.stride or (self._is_tile(left) and self._is_tile(right))
        if order not in ("lt", "ge", "le", "gt") or (left.stride and right.stride):
            return False
        tile, limit = (left, right) if left.stride else (right, left)
        is_start = (order in ("lt", "ge")) == (tile is left)
        return self._is_tile(tile) and limit.residue == (0 if is_start else self._width - 1)

    def _arithmetic(self, x: Instruction, a: Line, b: Line) -> Line | None:
        name, width, number = x.opcode, self._width, integer_of(x.operands[-1].name)
        if name in ("trunc", "freeze"):
            return a
        if name in ("sext", "zext"):
            return a if not a.stride or self._is_tile(a) else Line(a.stride, None)
        if name == "xor" and number == -1:
            name, a, b = "sub", Line(0, width - 1), a
        if name == "shl" and number is not None:
            name, number = "mul", 2 ** (number % 64)
            b = Line(0, number % width)
        if name in ("add", "sub"):
            sign = 1 if name == "add" else -1
            stride = a.stride + sign * b.stride
            if a.residue is not None and b.residue is not None:
                return Line(stride, (a.residue + sign * b.residue) % width)
            return Line(stride, None) if stride or not a.stride or x.type == "i32" else None
        if name == "mul" and not b.stride and (number or not a.stride):
            if a.residue is not None and b.residue is not None:
                return Line(a.stride * (number or 0), a.residue * b.residue % width)
            is_multiple = not a.stride and 0 in (a.residue, b.residue)
            return Line(a.stride * (number or 0), 0 if is_multiple else None)
        if name == "and" and b == Line(0, 0) and (not a.stride or self._is_tile(a)):
            return b
        if name == "and" and b == (0, width - 1) and (not a.stride or self._is_tile(a)):
            return a
        if name in ("lshr", "ashr") and number is not None and 2**number >= width:
            name, b = "udiv", Line(0, 0)
        if name in ("sdiv", "srem") and x.operands[0].name in self._never_negative:
            name = f"u{name[1:]}"
        if name in ("udiv", "urem") and b == (0, 0) and self._is_tile(a):
            return a if name == "urem" else Line(0, None)
        return None if a.stride or b.stride else Line(0, None)


def fits_32_bits(name: str, known: Mapping[str, Instruction]) -> bool:
    """As most trip counts do, though they have 64."""
    if not (x := known.get(name)):
        return name.isdigit() and int(name) < 2**32
    if x.opcode in ("select", "xor") or x.intrinsic == "umax":
        return all(fits_32_bits(v.name, known) for v in x.operands[-2:])
    if x.intrinsic == "umin":
        return any(fits_32_bits(v.name, known) for v in x.operands)
    return x.opcode == "zext" and x.operands[0].type == "i32"


def _is_shared(collective: Instruction, given: Sequence[Pattern]) -> bool:
    """Whether all lanes get one result from it."""
    if collective.callee in REDUCTIONS:
        return int(collective.operands[1].name) >= WARP
    deciding = given[::2] if collective.callee in SHUFFLES.values() else given[:1]  # mask, source
    return collective.callee not in UNSHUFFLES.values() and all(map(is_uniform, deciding))


def _never_negative(function: Function) -> Collection[str]:
    """A signed division rounds towards 0, which would cut a negative tile in two."""
    known, users = function.definitions(), function.users()
    bounds: dict[str, int | None] = {}

    def most(name: str) -> int | None:
        """For what comes from a thread's indices alone, and does not overflow."""
        if name not in known:
            return int(name) if name.isdigit() else None
        if name not in bounds:
            x, found = known[name], None
            if x.callee == THREAD_ID:
                found = _MOST_IDS[int(x.operands[0].name)]
            elif x.opcode in ("add", "mul", "shl", "sext", "zext", "trunc") and x.type in INTEGERS:
                a, b = most(x.operands[0].name), most(x.operands[-1].name)
                if a is not None and b is not None:
                    found = {"add": a + b, "mul": a * b, "shl": a << b % 64}.get(x.opcode, a)
            bounds[name] = found if found is not None and found < 2**31 else None
        return bounds[name]

    def is_loop_index(x: Instruction) -> bool:
        """As in a grid-stride loop. If that overflowed, the loop would leave its array."""
        is_tested = any(y.operation == "slt" and y.uses[0] == x.name for y in users[x.name])
        return x.opcode == "add" and is_tested and any(most(v.name) for v in x.operands)

    def keeps_sign(x: Instruction) -> bool:
        is_exact = x.opcode in ("add", "mul", "shl") and "nsw" in x.flags
        return is_exact or x.opcode in ("phi", "sext", "zext", "sdiv", "srem") or is_loop_index(x)

    integers = [x for x in function if x.name and x.type in INTEGERS]
    certain = {x.name for x in integers if most(x.name) is not None}
    found = certain | {x.name for x in integers if keeps_sign(x)}
    while doubtful := {
        name
        for name in found - certain
        if not all(v.name in found or v.name.isdigit() for v in known[name].operands)
    }:
        found -= doubtful
    return found
