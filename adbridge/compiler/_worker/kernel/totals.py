"""What a float is known to be in each thread of a block, while a tree is run step by step."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple, TypeAlias

from ..ir.nodes import Value
from ..ir.types import number_of

OPERATIONS = "fadd", "maxnum", "minnum"


class Total(NamedTuple):
    """It combines several threads' values of one float."""

    source: Value
    """For a constant alone, it has no name."""
    threads: int
    """A bit for each thread whose value it has."""
    operation: str = ""
    """Empty while nothing has been combined."""
    constant: str = ""
    """One that it has too, such as the padding of the lanes that have nothing to read."""


class Broadcast(NamedTuple):
    """A float that all threads could compute, and that one has stored for the others."""

    source: Value


Totals: TypeAlias = tuple[Total | None, ...]
"""It has an item for each thread, or is empty."""


def combined(operation: str, a: Total | None, b: Total | None) -> Total | None:
    if not (a and b and {a.operation, b.operation} <= {"", operation}):
        return None
    source, *others = {x.source for x in (a, b) if x.threads} or {a.source}
    constants = [x.constant for x in (a, b) if x.constant]
    if operation == "fadd":
        if a.threads & b.threads or any(map(number_of, constants)):
            return None
        constants = []
    elif any((number := number_of(x)) != number for x in constants):  # a NaN
        return None
    extreme = max if operation == "maxnum" else min
    constant = extreme(constants, key=lambda x: number_of(x) or 0.0, default="")
    return None if others else Total(source, a.threads | b.threads, operation, constant)


def reduced(operation: str, totals: Totals, width: int) -> Totals:
    """Each thread gets what its group of neighbours has together."""
    groups = (totals[first : first + width] for first in range(0, len(totals), width))
    found = (reduce(lambda a, b: combined(operation, a, b), group) for group in groups)
    return tuple(total for total in found for _ in range(width))
