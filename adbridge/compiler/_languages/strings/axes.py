"""Broadcasting, and the fewest axes that describe how a call walks its arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...._base.errors import ArgumentError


class Axis(NamedTuple):
    size: int
    is_reduced: bool
    strides: tuple[int, ...]
    """In elements, for each array that is walked."""


def broadcast(owner: str, shapes: Mapping[str, Sequence[Any]]) -> tuple[Any, ...]:
    """The sizes may be symbolic, which NumPy's function does not take."""
    found = []
    for axis in range(-max(map(len, shapes.values()), default=0), 0):
        sizes = [x[axis] for x in shapes.values() if len(x) >= -axis and x[axis] != 1]
        if any(size != sizes[0] for size in sizes):
            listed = ", ".join(f"'{name}' is {list(shape)}" for name, shape in shapes.items())
            raise ArgumentError(f"{owner}: the shapes do not broadcast: {listed}. Reshape one.")
        found.append(sizes[0] if sizes else 1)
    return tuple(found)


def reduced_axes(owner: str, axis: Any, rank: int) -> tuple[int, ...]:
    given = range(rank) if axis is None else axis if isinstance(axis, tuple) else [axis]
    try:
        found = [range(rank)[operator.index(a)] for a in given]
    except (TypeError, IndexError):
        found = [0, 0]
    if len(set(found)) < len(found):
        raise ArgumentError(
            f"{owner}: axis={axis!r} does not name different axes of the inputs, which have {rank}."
        )
    return tuple(sorted(found))


def contiguous(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def stretched(shape: Sequence[int], strides: Sequence[int], rank: int) -> list[int]:
    """The strides after broadcasting."""
    own = (stride * (size != 1) for size, stride in zip(shape, strides, strict=True))
    return [*[0] * (rank - len(shape)), *own]


def merged(
    shape: Sequence[int], reduced: Sequence[int], walks: Sequence[Sequence[int]]
) -> list[Axis]:
    """Neighbouring axes become one where every array allows. `walks` has each array's strides."""
    axes: list[Axis] = []
    for at, size in enumerate(shape):
        axis = Axis(size, at in reduced, tuple(walk[at] for walk in walks))
        if size == 1:
            continue
        if axes and axes[-1][1:] == (axis.is_reduced, tuple(size * x for x in axis.strides)):
            axis = axis._replace(size=size * axes.pop().size)
        axes.append(axis)
    return axes
