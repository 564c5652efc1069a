"""Whether a launch's pullback runs its long loops in segments, and in how many."""

from __future__ import annotations

import math

from .._abi.indices import Footprint, Loop, Path
from .._abi.jobs import Checkpoints, Nest
from .affine import Scope
from .launch import Launch

_FEWEST_ITERATIONS = 256
_UNBOUNDED = 1 << 26
"""So many iterations are no real bound."""


def checkpoints_for(
    root: Scope, footprint: Footprint, launch: Launch, bits: int = 1
) -> Checkpoints | None:
    """Each loop's length is rounded up to a power of `2**bits`."""
    loops, narrowed = [], root.with_narrow_data(_UNBOUNDED.bit_length() - 1)
    for number, nest in enumerate(footprint.nests):
        counts = [_trip_counts(root, narrowed, path) for path in nest]
        # A long inner loop joins the outermost one, and so do the loops between them.
        long = [p for p, n in zip(nest, counts, strict=True) if n[1:] and _is_long(n)]
        around = {step for path in long for step in path if isinstance(step, Loop)}
        inner = tuple(at for at, path in enumerate(nest) if at and path[-1] in around)
        iterations = sum(math.prod(counts[at]) for at in (0, *inner))
        if counts[0] and _FEWEST_ITERATIONS <= iterations < _UNBOUNDED:
            loops.append(Nest(number, inner, *_split(iterations, bits)))
    return Checkpoints(tuple(loops), math.prod(launch.block), launch.shared) if loops else None


def _trip_counts(root: Scope, narrowed: Scope, path: Path) -> list[int]:
    """The most for each loop on the path; none if no thread comes there.

    Every segment is run, even after its loop has ended. So a count that only follows from the width
    of a number in an array will not do. Such a one is less in the `narrowed` scope.
    """
    scope, other = root.at(path), narrowed.at(path).counters
    return [
        1 + x.range[1] if at in other and other[at].range == x.range else _UNBOUNDED
        for at, x in scope.counters.items()
    ] * scope.is_reached


def _is_long(counts: list[int]) -> bool:
    """Whether a loop's own iterations, and not those of the loops around it, decide the storage."""
    total = math.prod(counts)
    return (
        total // counts[0] >= _FEWEST_ITERATIONS
        and counts[0] < total // counts[0]
        and total < _UNBOUNDED
    )


def _split(iterations: int, step: int) -> tuple[int, int]:
    """The iterations in a segment, and the segments. Both are powers of two, so that launches of
    about one length share their code. A segment is shorter than the root, as its iterations each
    store more than a checkpoint does."""
    bits = -(-(iterations - 1).bit_length() // step) * step
    return 1 << (bits - 1) // 2, 1 << bits - (bits - 1) // 2
