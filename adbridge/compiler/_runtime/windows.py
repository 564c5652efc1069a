"""Lets a launch on the CPU ready its arrays a piece at a time, while that is in the cache.

A *slab* is the blocks that have one index on the grid's last axis that has several. In most
kernels, slab `i` keeps to the bytes from `i * window` up to the next slab's. Such an array can be
zeroed, copied or converted just before a few slabs run, and its scratch memory is used again.

If a thread goes through layers or time steps, the same holds within each *plane* of the array.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .._abi.indices import Access
from .affine import Affine, Scope, Variable
from .launch import Launch

_FEWEST_SLABS = 16
"""The cores share whole slabs out, so that they must be many."""
_LEAST_PLANE = 4096
"""In bytes. Each part of a plane costs a call."""


class Window(NamedTuple):
    """In bytes."""

    size: int = 0
    plane: int = 0
    """0 if the whole array is one."""


def slabs_of(launch: Launch) -> tuple[int, int]:
    """Their axis, and how many there are."""
    return next(((axis, n) for axis, n in [*enumerate(launch.grid)][::-1] if n > 1), (0, 1))


def window_of(root: Scope, accesses: list[Access], launch: Launch) -> Window:
    """Its size is 0 if there is none. `accesses` are all those to one array."""
    axis, count = slabs_of(launch)
    slab, scopes = (
        Variable("id", 3 + axis, (0, count - 1)),
        ((root.at(x.path), x) for x in accesses),
    )
    sites = [(at, at.read(x.offset, True), x.bytes) for at, x in scopes if at.is_reached]
    size, *others = {dict(offset.terms).get(slab, 0) for _, offset, _ in sites} or {0}
    if count < _FEWEST_SLABS or others or size <= 0:
        return Window()
    steps = [n for _, x, _ in sites for v, n in x.terms if abs(n) >= size and v != slab]

    def fits(scope: Scope, offset: Affine, length: int, plane: int) -> bool:
        if plane:
            terms = frozenset(term for term in offset.terms if term[1] % plane)
            offset = Affine(terms, offset.constant % plane)
        low, high = scope.range(offset.plus(Affine(frozenset([(slab, size)])), -1))
        is_in_plane = not plane or (
            max(size + 1, _LEAST_PLANE) <= plane and scope.range(offset)[1] + length <= plane
        )
        return low >= 0 and high + length <= size and is_in_plane

    planes = (plane for plane in (0, math.gcd(*steps)) if all(fits(*x, plane) for x in sites))
    return next((Window(size, plane) for plane in planes), Window())
