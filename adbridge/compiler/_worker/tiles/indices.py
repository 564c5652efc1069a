"""An element's index, bit by bit.

A tile's sizes are powers of two, so moving its elements only moves the bits of their indices. Done
here, that leaves a sum of parts of the thread's number and of loop counters. The checks can bound
such a sum, and the SIMD lanes can see which of its terms they share.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import groupby, zip_longest
from typing import NamedTuple


class _Bit(NamedTuple):
    variable: str
    position: int
    width: int
    """The variable has no higher bits."""


@dataclass(frozen=True)
class Index:
    """An i32 that is never negative. It can be multiplied and divided by powers of two."""

    write: Callable[[str], str] = field(compare=False)
    """Takes an instruction's text, and gives its name."""
    bits: tuple[_Bit | None, ...] = ()
    """The lowest first."""
    constant: int = 0
    """It has none of those bits."""

    def variable(self, name: str, end: int) -> Index:
        """Another index, which is known to be below `end`."""
        width = (end - 1).bit_length()
        return Index(self.write, tuple(_Bit(name, at, width) for at in range(width)))

    @property
    def _mask(self) -> int:
        """The bits that may be set, which is also its greatest value."""
        return self.constant + sum(1 << at for at, bit in enumerate(self.bits) if bit)

    @property
    def name(self) -> str:
        total = str(self.constant)
        placed = ((at, bit) for at, bit in enumerate(self.bits) if bit)
        runs = groupby(placed, lambda x: (x[1].variable, x[0] - x[1].position, x[1].width))
        for (term, _, width), run in runs:
            bits = dict(run)
            at, low = min(bits), bits[min(bits)].position
            mask = sum(1 << n - at for n in bits)
            term = self.write(f"lshr i32 {term}, {low}") if low else term
            term = self.write(f"and i32 {term}, {mask}") if mask + 1 < 1 << width - low else term
            term = self.write(f"shl nuw nsw i32 {term}, {at}") if at else term
            total = term if total == "0" else self.write(f"add nuw nsw i32 {term}, {total}")
        return total

    def _index(self, x: Index | int) -> Index:
        return x if isinstance(x, Index) else Index(self.write, (), x)

    def _computed(self, opcode: str, other: Index, most: int) -> Index:
        return self.variable(self.write(f"{opcode} i32 {self.name}, {other.name}"), most + 1)

    def __add__(self, other: Index | int) -> Index:
        other = self._index(other)
        if self._mask & other._mask:
            return self._computed("add nuw nsw", other, self._mask + other._mask)
        bits = tuple(a or b for a, b in zip_longest(self.bits, other.bits))
        return Index(self.write, bits, self.constant + other.constant)

    def __sub__(self, other: Index | int) -> Index:
        return self._computed("sub nuw nsw", self._index(other), self._mask)

    def __xor__(self, other: int) -> Index:
        return self._computed("xor", self._index(other), 2 * (self._mask | other))

    def __mul__(self, factor: int) -> Index:
        bits = (None,) * (factor.bit_length() - 1) + self.bits
        return replace(self, bits=bits, constant=self.constant * factor)

    def __floordiv__(self, divisor: int) -> Index:
        bits = self.bits[divisor.bit_length() - 1 :]
        return replace(self, bits=bits, constant=self.constant // divisor)

    def __mod__(self, divisor: int) -> Index:
        bits = self.bits[: divisor.bit_length() - 1]
        return replace(self, bits=bits, constant=self.constant % divisor)

    def __lt__(self, other: Index | int) -> str:
        """The name of the test's result."""
        other = self._index(other)
        if self._mask < other.constant:
            return "true"
        return self.write(f"icmp ult i32 {self.name}, {other.name}")
