"""Which float32 gradients a launch sums in float64, so that a long sum does not stall."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

_MANY = 4096
"""A float32 sum of this many terms is still right to about five digits."""
_TOO_MANY = 1 << 24
"""At this many, a float32 sum of equal terms stops growing."""
_MOST_ELEMENTS = 1 << 28
"""Lanes must reach all of the float64 array with 32-bit offsets."""


def needing_float64(
    candidates: Mapping[int, Sequence[str]], sizes: Sequence[int], threads: int
) -> list[int]:
    """`candidates` has each slot's traits, from _worker/sums.py; `sizes` its elements."""
    work = max(threads, *sizes)

    def may_be_long(size: int, traits: Sequence[str]) -> bool:
        return (
            (work >= _MANY and ("uniform" in traits or 64 * size <= work))
            or work >= _MANY * threads
            or ("loop" in traits and (size <= _MANY or "uniform" in traits))
            or ("indirect" in traits and work >= _TOO_MANY)
        )

    return [
        slot
        for slot, traits in candidates.items()
        if 0 < sizes[slot] < _MOST_ELEMENTS and may_be_long(sizes[slot], traits)
    ]
