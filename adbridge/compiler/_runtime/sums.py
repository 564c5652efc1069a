"""Which float32 gradients a launch sums in float64, so that a long sum does not stall."""

from __future__ import annotations

from collections.abc import Sequence

from .._abi.jobs import LongSum

_MANY = 4096
"""A float32 sum of this many terms is still right to about five digits."""
_TOO_MANY = 1 << 24
"""At this many, a float32 sum of equal terms stops growing."""
_MOST_ELEMENTS = 1 << 28
"""Lanes must reach all of the float64 array with 32-bit offsets."""


def needing_float64(candidates: Sequence[LongSum], sizes: Sequence[int], threads: int) -> set[int]:
    """The slots among the `candidates`. `sizes` has each slot's number of elements."""
    work = max(threads, *sizes)

    def may_be_long(one: LongSum, size: int) -> bool:
        return (
            (work >= _MANY and (one.is_uniform or 64 * size <= work))
            or work >= _MANY * threads
            or (one.is_in_loop and (size <= _MANY or one.is_uniform))
            or (one.is_indirect and work >= _TOO_MANY)
        )

    sized = ((one, sizes[one.slot]) for one in candidates)
    return {one.slot for one, size in sized if 0 < size < _MOST_ELEMENTS and may_be_long(one, size)}
