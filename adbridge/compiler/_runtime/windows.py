"""Lets a launch on the CPU ready its arrays a piece at a time, while that is in the cache.

A *slab* is the blocks that have one index on the grid's last axis that has several. In most
kernels, slab `i` keeps to the bytes from `i * window` up to the next slab's. Such an array can be
zeroed, copied or converted just before a few slabs run, and its scratch memory is used again.
"""

from __future__ import annotations

from .._abi.indices import Access
from .affine import Affine, Scope, Variable
from .launch import Launch

_FEWEST_SLABS = 16
"""The cores share whole slabs out, so that they must be many."""


def slabs_of(launch: Launch) -> tuple[int, int]:
    """Their axis, and how many there are."""
    return next(((axis, n) for axis, n in [*enumerate(launch.grid)][::-1] if n > 1), (0, 1))


def window_of(root: Scope, accesses: list[Access], launch: Launch) -> int:
    """In bytes, or 0 if there is none. `accesses` are all those to one array."""
    (axis, count), windows = slabs_of(launch), set[int]()
    slab = Variable("id", 3 + axis, (0, count - 1))
    for x in accesses if count >= _FEWEST_SLABS else ():
        if (scope := root.at(x.path)).is_reached:
            offset = scope.read(x.offset, True)
            window = dict(offset.terms).get(slab, 0)
            low, high = scope.range(offset.plus(Affine(frozenset([(slab, window)])), -1))
            windows.add(window if low >= 0 and high + x.bytes <= window else 0)
    return windows.pop() if len(windows) == 1 else 0
