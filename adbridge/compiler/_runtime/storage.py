"""How much of a GPU's memory a launch's threads get for what they store, and in which waves."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._base.errors import ArgumentError
from .._abi.indices import Allocation
from .._abi.jobs import WARP
from .affine import ENDLESS, Scope
from .launch import Launch

BUDGET_VARIABLE = "ADBRIDGE_GPU_HEAP_MB"
ALIGNMENT = 16
"""Each allocation is rounded up to this."""
_VAST = 2**31
"""So large a size is the range of some unknown 32-bit number, and no real bound."""


class Wave(NamedTuple):
    """A box of the grid, whose blocks are launched together."""

    first: tuple[int, ...]
    grid: tuple[int, ...]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def budget(owner: str) -> int:
    """In bytes."""
    given = os.environ.get(BUDGET_VARIABLE) or "512"
    if not given.strip().isdecimal() or not int(given):
        raise ArgumentError(
            f"{owner}: {BUDGET_VARIABLE} is {given!r}. Set it to a whole number of megabytes."
        )
    return int(given) << 20


def most_stored(root: Scope, allocations: Sequence[Allocation]) -> int:
    """A bound on the bytes of any one thread. From `ENDLESS` on, there is none."""
    total = 0
    for path, size, doubles, is_reused, _ in allocations:
        if not (scope := root.at(path)).is_reached:
            continue
        most = scope.range(scope.read(size, signed=False))[1]
        iterations = [counter.range[1] + 1 for counter in scope.counters.values()][is_reused:]
        if doubles:  # the sizes add up to less than twice the last, and only four can be uneven
            most, iterations = 2 * most + 4 * ALIGNMENT, iterations[:-1]
        total += aligned(most) * math.prod(iterations) if most < _VAST else ENDLESS
    return total


def lanes_per_block(launch: Launch) -> int:
    """A partial warp takes the room of a whole one."""
    return -(-math.prod(launch.block) // WARP) * WARP


def waves(grid: Sequence[int], most_blocks: int) -> Iterator[Wave]:
    """The first is the largest."""
    sizes: list[int] = []
    for length in grid:
        sizes.append(min(length, most_blocks // math.prod(sizes)))
    starts = (range(0, length, size) for length, size in zip(grid, sizes, strict=True))
    for first in itertools.product(*starts):
        left = (length - start for length, start in zip(grid, first, strict=True))
        yield Wave(first, tuple(map(min, sizes, left)))
