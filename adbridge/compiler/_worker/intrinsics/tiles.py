"""The operations that move a tile's elements, or combine them.

A *tile* is an array that all threads of a block hold together, as a tensor in Triton is. Its value
has the type of one element, and every other instruction acts on it element by element. A branch on
a tile is a mask. A scalar beside a tile counts for all its elements; but a scalar with a derivative
is first repeated, so that the transpose has a sum there.

A tile is flat, in row-major order. So an operation along an axis names three sizes: the elements
before that axis, along it, and after it.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..ir.nodes import Instruction, Value
from .entry import PURE

_PREFIX = "adbridge_tile."


class Kind(enum.Enum):
    """Each comment has the operation's sizes."""

    RANGE = enum.auto()  # size
    REPEAT = enum.auto()  # the result's axis
    SUM = enum.auto()  # the operand's axis
    MAX = enum.auto()  # likewise; it passes over NaNs
    MIN = enum.auto()
    SHARES = enum.auto()  # the axis, and whether of a minimum; each element's part of its slope
    REDUCE = enum.auto()  # the axis, then a helper's number, and which of its results
    CUMSUM = enum.auto()  # the axis, and whether it runs backwards
    SCAN = enum.auto()  # likewise, then a helper's number, and which of its results
    SHIFT = enum.auto()  # as for CUMSUM; each element takes the one before it, and the first 0
    RECUR = enum.auto()  # likewise; y[t] = terms[t] + factors[t] * y[t - 1], with strong zeros
    SWAP = enum.auto()  # the operand's elements before two axes, along each, and after them
    GATHER = enum.auto()  # of the operand and of the result; the second operand has flat indices
    SCATTER = enum.auto()  # likewise; it sums the elements that meet
    DOT = enum.auto()  # the batch, the rows, the axis that is summed, and the columns
    STRONG_DOT = enum.auto()  # likewise, with strong zeros
    MAP = enum.auto()  # a helper's number; it is called element by element


_NUMBERS = {Kind.RANGE: 1, Kind.MAP: 1, Kind.GATHER: 2, Kind.SCATTER: 2, Kind.REDUCE: 5}
_NUMBERS |= dict.fromkeys([Kind.REPEAT, Kind.SUM, Kind.MAX, Kind.MIN], 3) | {Kind.SCAN: 6}
_NUMBERS |= dict.fromkeys([Kind.SHARES, Kind.CUMSUM, Kind.SWAP, Kind.DOT, Kind.STRONG_DOT], 4)
_NUMBERS |= dict.fromkeys([Kind.SHIFT, Kind.RECUR], 4)
SCANS = Kind.CUMSUM, Kind.SCAN, Kind.RECUR
DOTS = Kind.DOT, Kind.STRONG_DOT
WITH_HELPERS = Kind.REDUCE, Kind.SCAN, Kind.MAP


class TileOperation(NamedTuple):
    kind: Kind
    operands: tuple[Value, ...]
    numbers: tuple[int, ...]

    @property
    def size(self) -> int:
        """Of the result, unless that is the size of the operands."""
        kind, numbers = self.kind, self.numbers
        if kind in (Kind.SUM, Kind.MAX, Kind.MIN, Kind.REDUCE):
            return numbers[0] * numbers[2]
        if kind in (Kind.GATHER, Kind.SCATTER):
            return numbers[1]
        if kind in DOTS:
            return math.prod(numbers) // numbers[2]
        return 1 if kind is Kind.MAP else math.prod(numbers[: 4 if kind is Kind.SWAP else 3])


def call(kind: Kind, result: str, operands: Sequence[Value], *numbers: int) -> str:
    """The text of one."""
    given = ", ".join([*map(str, operands), *(f"i32 {number:d}" for number in numbers)])
    return f"call {result} (...) @{_PREFIX}{kind.name.lower()}.{result}({given})"


def helper(number: int, result: int = 0) -> str:
    """The name of a function of scalars."""
    return f"adbridge_helper_{number}_{result}"


def helper_call(kind: str, operands: Sequence[Value], number: int, result: int = 0) -> str:
    return f"call {kind} @{helper(number, result)}({', '.join(map(str, operands))})"


def is_tile_operation(x: Instruction) -> bool:
    return x.callee.startswith(_PREFIX)


def tile_operation(x: Instruction) -> TileOperation | None:
    if not is_tile_operation(x):
        return None
    kind = Kind[x.callee.split(".")[1].upper()]
    operands, numbers = x.operands[: -_NUMBERS[kind]], x.operands[-_NUMBERS[kind] :]
    return TileOperation(kind, operands, tuple(int(number.name) for number in numbers))


def declaration(symbol: str) -> str | None:
    result = symbol.rpartition(".")[2]
    return f"declare {result} @{symbol}(...) {PURE}" if symbol.startswith(_PREFIX) else None
