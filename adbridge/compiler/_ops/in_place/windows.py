"""What a kernel touches through each pointer, and the windows that hold it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...._base.spec import Spec, as_dtype
from ..._abi.checks import Summary, Use
from ..._abi.jobs import KernelArg
from ..._runtime.affine import ENDLESS, Range, Scope
from ..._runtime.launch import Launch
from ..._runtime.plan import bits_of

_WORTH_CUTTING = 1 << 16
"""Bytes. A window that starts elsewhere than its pointer does takes code of its own."""
_VECTOR = 16


class Span(NamedTuple):
    """A pointer. All but `memory` and `strides` count bytes from its memory's beginning."""

    dtype: str
    memory: int
    """The same for all pointers whose bounds may overlap."""
    start: int
    end: int
    """Of the array that it was taken from."""
    low: int
    high: int
    """Its bounds."""
    strides: tuple[int, ...] = ()
    """In elements, for an accessor of an array that is not contiguous."""


class Window(NamedTuple):
    members: tuple[int, ...]
    """The arguments that point into it."""
    start: int
    """In bytes from the first one's pointer."""
    spec: Spec
    is_read: bool
    is_written: bool
    hides_floats: bool
    """The kernel stores floats in it, but it has integers, which have no derivative."""

    @property
    def size(self) -> int:
        """In bytes."""
        return self.spec.size * self.spec.dtype.itemsize


class Usage(NamedTuple):
    """Of one pointer, by a launch."""

    is_read: bool
    is_written: bool
    hides_floats: bool
    touched: Range
    """Bytes from the pointer, as for a slice. It may be wider than the truth."""


def usages(
    summary: Summary | None,
    args: Sequence[KernelArg],
    launch: Launch,
    numbers: Sequence[np.generic | None],
) -> list[Usage]:
    """For each argument. With no summary, all that is not const is taken to be written."""
    if summary is None:
        return [Usage(True, not x.const and x.width > 0, False, (-ENDLESS, ENDLESS)) for x in args]
    root, touched = Scope(summary.nodes, launch, [*map(bits_of, numbers)]), dict[int, Range]()
    for reach in summary.reaches if launch.blocks else ():
        if reach.region < len(args) and (scope := root.at(reach.path)).is_reached:
            low, high = scope.range(scope.read(reach.offset, signed=True))
            high += scope.range(scope.read(reach.bytes, signed=False))[1]
            known = touched.get(reach.region, (low, high))
            touched[reach.region] = min(low, known[0]), max(high, known[1])
    uses = [{x.use for x in summary.sites if x.region == at} for at in range(len(args))]
    return [
        Usage(
            any(use is Use.UPDATE or not use.is_plain_store for use in own),
            any(use.writes for use in own),
            at in summary.hides_floats,
            touched.get(at, (0, 0)),
        )
        for at, own in enumerate(uses)
    ]


def windows_for(spans: Mapping[int, Span], used: Sequence[Usage], cuts: bool) -> list[Window]:
    """`spans` are by position. With `cuts`, a launch that writes to a small part of a large
    memory gets windows on just that part."""
    written = {x.memory for at, x in spans.items() if used[at].is_written}
    extents = {
        at: _extent(x, used[at].touched, cuts and x.memory in written) for at, x in spans.items()
    }
    groups: list[list[int]] = []
    end, memory = 0, None
    for at in sorted(spans, key=lambda at: (spans[at].memory, extents[at])):
        low, high = extents[at]
        if spans[at].memory != memory or low >= end:
            groups.append([])
            end, memory = high, spans[at].memory
        groups[-1].append(at)
        end = max(end, high)
    apart = (
        part
        for group in groups
        for part in ([group] if any(used[at].is_written for at in group) else zip(group))
    )

    def window(members: Sequence[int]) -> Window:
        low, high = min(extents[at][0] for at in members), max(extents[at][1] for at in members)
        first, *others = (spans[at] for at in members)
        dtype = as_dtype(first.dtype)
        if any(x.dtype != first.dtype or (x.start - low) % dtype.itemsize for x in others):
            dtype = np.dtype(np.uint8)
        flags = (any(used[at][flag] for at in members) for flag in range(3))
        spec = Spec((high - low) // dtype.itemsize, dtype)
        return Window(tuple(members), low - first.start, spec, *flags)

    return [window(members) for members in sorted(map(sorted, apart))]


def _extent(x: Span, touched: Range, cuts: bool) -> Range:
    """In bytes from its memory's beginning, and in whole elements from the pointer."""
    item = as_dtype(x.dtype).itemsize
    least, most = -((x.start - x.low) // item) * item, (x.high - x.start) // item * item
    low = min(max(touched[0] // _VECTOR * _VECTOR, least), most)
    high = min(max(-(-touched[1] // item) * item, low), most)
    whole = min(low, 0), max(high, min(-((x.start - x.end) // item) * item, most))
    if not cuts or whole[1] - whole[0] < max(2 * (high - low), _WORTH_CUTTING):
        low, high = whole
    return x.start + low, x.start + high
