"""A launch as its derived op, between PyTorch's own copies. Every transform knows all of those."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adbridge import ArgumentError
from adbridge.compiler.host_code import InPlaceLaunch, Window

from .._autograd import torch_ops
from .._exchange import TORCH_DTYPE
from .places import Place, gather, hull, owners, part, real, root_of, spread
from .pointers import elements_of


def launch(plan: InPlaceLaunch, values: Sequence[Any]) -> None:
    spans = [elements_of(x, values[x.members[0]]) for x in plan.windows]
    holders = [_holders(plan, x, span, values) for x, span in zip(plan.windows, spans, strict=True)]
    if not any(x.is_written for x in plan.windows):
        return
    call, windows = plan.as_call((True,) * len(spans))
    old = [*map(_contents, plan.windows, spans, holders)]
    for at, new in zip(windows, torch_ops.apply(call, old), strict=True):
        for x in () if at is None else holders[at]:
            _write(x, new, spans[at or 0])


def _holders(
    plan: InPlaceLaunch, window: Window, span: range, values: Sequence[Any]
) -> list[Tensor]:
    tensors = [values[at].tensor for at in window.members]
    found = owners(tensors[0], span)
    if window.is_written:
        found = [*{id(root): root for root in map(root_of, tensors)}.values()]
    if not all(Place.of(x).is_injective for x in found) or len({real(x).dtype for x in found}) > 1:
        raise ArgumentError(
            f"{plan.kernel.owner}: '{plan.kernel.args[window.members[0]].name}' overlaps itself, "
            "or a tensor of another dtype. Under this transform, pass a copy."
        )
    return found


def _contents(window: Window, span: range, holders: Sequence[Tensor]) -> Tensor:
    """A copy, as the op keeps it and a later launch may overwrite the tensors. Under `vmap` a view
    does not know its base, so a kernel that reads between its elements finds NaN."""
    *views, last = holders
    flat = spread(last, Place.of(last), span, math.nan if real(last).is_floating_point() else 0)
    for x in reversed(views):
        whole = hull((place := Place.of(x)).span, span)
        flat = torch.nn.functional.pad(flat, (span.start - whole.start, whole.stop - span.stop))
        place.within(flat, whole.start).copy_(real(x))
        flat = part(flat, whole, span)
    flat, dtype = flat.clone(), TORCH_DTYPE[window.spec.dtype]
    return (flat if flat.dtype is dtype else flat.view(dtype)).reshape(window.spec.shape)


def _write(x: Tensor, new: Tensor, span: range) -> None:
    place = Place.of(x)
    new = new if new.dtype is real(x).dtype else new.view(x.dtype)
    if hull(place.span, span) == span:
        x.copy_(gather(new, span, place))
    elif place.is_contiguous and place.covers(span):
        part(real(x).view(-1), place.span, span).copy_(new)
    else:
        flat = spread(x, place, whole := hull(place.span, span)).clone()
        part(flat, whole, span).copy_(new)
        x.copy_(gather(flat, whole, place))
