"""Where a tensor's elements lie in its memory. A complex number counts as two elements.

All moves between a tensor and a flat window are PyTorch's own ops, so they have every derivative.
"""

from __future__ import annotations

import math
import weakref
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_originals = WeakIdKeyDictionary()


class Place(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    span: range
    is_complex: bool

    @classmethod
    def of(cls, x: Tensor) -> Place:
        shape, strides, start = tuple(x.shape), x.stride(), int(x.storage_offset())
        if is_complex := x.is_complex():
            shape, strides, start = (*shape, 2), (*(2 * n for n in strides), 1), 2 * start
        return cls(shape, strides, range(start, start + reach(shape, strides)), is_complex)

    @property
    def is_injective(self) -> bool:
        """Whether each element surely has memory of its own."""
        covered = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < covered:
                return False
            covered += stride * (size - 1)
        return True

    @property
    def is_dense(self) -> bool:
        """For one that is injective: whether it has no gaps."""
        return math.prod(self.shape) == len(self.span)

    @property
    def is_contiguous(self) -> bool:
        strides = [
            stride for stride, size in zip(self.strides, self.shape, strict=True) if size > 1
        ]
        return self.is_dense and strides == sorted(strides, reverse=True)

    def covers(self, window: range) -> bool:
        return self.is_dense and self.span.start <= window.start and window.stop <= self.span.stop

    def within(self, flat: Tensor, start: int) -> Tensor:
        """Its real elements, as a view of contiguous memory that begins at `start`."""
        part = flat[self.span.start - start : self.span.stop - start]
        return (
            part.view(self.shape)
            if self.is_contiguous
            else part.as_strided(self.shape, self.strides)
        )


def reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """From the first element to the end of the last."""
    steps = ((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else int(1 + sum(steps))


def hull(*spans: range) -> range:
    return range(min(x.start for x in spans), max(x.stop for x in spans))


def part(flat: Tensor, span: range, window: range) -> Tensor:
    """Of memory that has the `span`."""
    return flat if span == window else flat[window.start - span.start : window.stop - span.start]


def real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def spread(x: Tensor, place: Place, window: range, gaps: float = 0) -> Tensor:
    """The window's contents, if `x` lay at that place. It may be a view of `x`."""
    if place.is_contiguous and place.covers(window):
        return part(real(x).reshape(-1), place.span, window)
    whole = hull(place.span, window)
    flat = real(x).new_full((len(whole),), gaps)
    place.within(flat, whole.start).copy_(real(x))
    return part(flat, whole, window)


def gather(flat: Tensor, window: range, place: Place) -> Tensor:
    """The tensor that lies at this place. Outside the window, it has zeros."""
    if (whole := hull(place.span, window)) != window:
        ends = window.start - whole.start, whole.stop - window.stop
        flat = torch.nn.functional.pad(flat, ends)
    found = place.within(flat.contiguous(), whole.start)
    return torch.complex(found[..., 0], found[..., 1]) if place.is_complex else found


def distinct(x: Tensor) -> Tensor:
    """Without the repeats that `expand` made."""
    for axis, (size, stride) in enumerate(zip(x.shape, x.stride(), strict=True)):
        x = x.narrow(axis, 0, 1) if size > 1 and not stride else x
    return x


def root_of(x: Tensor) -> Tensor:
    """The tensor whose history changes if `x` is written. A view can be a leaf of its own."""
    base = x._base
    return x if base is None or (x.requires_grad and not base.requires_grad) else base


def note_alias(detached: Tensor, original: Tensor) -> Tensor:
    _originals[detached] = weakref.ref(root_of(original))
    return detached


def has_detached_aliases() -> bool:
    return bool(_originals)


def is_detached_alias(x: Tensor) -> bool:
    """Whether host code still has the tensor that it detached this one from."""
    return x in _originals and _originals[x]() is not None


def owners(x: Tensor, window: range) -> list[Tensor]:
    """The tensors whose elements a kernel reads through a pointer into `x`. An element of both
    belongs to the first: a gradient by a view must have all that passes through that view."""
    own, root = distinct(x), root_of(x)
    if root is x:
        return [own]
    if not (place := Place.of(own)).is_injective:
        return [distinct(root)]
    return [own] if place.covers(window) else [own, distinct(root)]


def on_memory(x: Tensor, dtype: torch.dtype, window: range) -> Tensor:
    """A flat tensor on the memory of `x`, with no history and a version counter of its own."""
    made = torch.empty(0, dtype=dtype, device=x.device)
    return made.set_(x.untyped_storage(), window.start, (len(window),), (1,))
