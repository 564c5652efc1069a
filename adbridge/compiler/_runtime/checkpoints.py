"""Whether a launch's pullback runs its long loops in segments, and in how many."""

from __future__ import annotations

import math

from .._abi.indices import Footprint
from .._abi.jobs import Checkpoints
from .affine import Scope
from .launch import Launch

_FEWEST_PASSES = 256
_UNBOUNDED = 1 << 26
"""So many passes are the range of some number from an array, and no real bound."""


def checkpoints_for(root: Scope, footprint: Footprint, launch: Launch) -> Checkpoints | None:
    loops = []
    for number, path in enumerate(footprint.loops):
        if (scope := root.at(path)).is_reached:
            passes = 1 + [*scope.counters.values()][-1].range[1]
            if _FEWEST_PASSES <= passes < _UNBOUNDED:
                loops.append((number, *_split(passes)))
    return Checkpoints(tuple(loops), math.prod(launch.block), launch.shared) if loops else None


def _split(passes: int) -> tuple[int, int]:
    """The passes in a segment, and the segments. Both are powers of two, so that launches of about
    one length share their code. A segment is shorter than the root, as its passes each store more
    than a checkpoint does."""
    bits = (passes - 1).bit_length()
    return 1 << (bits - 1) // 2, 1 << bits - (bits - 1) // 2
