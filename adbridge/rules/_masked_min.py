"""The least of the elements that a mask selects. It is piecewise linear in them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

import adbridge
from adbridge import Spec, namespace

Axis = int | tuple[int, ...] | None


def _axes(ndim: int, axis: Axis) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def _reduced(x: Spec, mask: Spec, *, axis: Axis) -> Spec:
    sizes = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    if mask.ndim > x.ndim or any(m != n and m != 1 for m, n in sizes):
        raise adbridge.ArgumentError(
            f"masked_min: 'mask' is {mask}. It must broadcast to 'x', {x}."
        )
    if x.dtype.kind in "biuc":
        raise adbridge.ArgumentError(f"masked_min: 'x' is {x}. Cast it to a real float type.")
    try:
        axes = _axes(x.ndim, axis)
    except (np.exceptions.AxisError, ValueError, TypeError) as error:
        raise adbridge.ArgumentError(
            f"masked_min: axis={axis!r} does not fit {x}: {error}."
        ) from None
    return Spec([n for i, n in enumerate(x.shape) if i not in axes], x.dtype)


def _samples() -> Iterator[Any]:
    yield (np.array([[3.0, 1, 2], [5, 6, 4]]), np.array([1.0, 0, 1])), {"axis": 1}


@adbridge.op(
    out=_reduced, strides="any", zeroed=False, samples=_samples, name="adbridge.rules.masked_min"
)
def masked_min(x: Any, mask: Any, out: Any, *, axis: Axis = None) -> None:
    """The minimum of `x` where `mask` is not zero, over `axis`; infinity where it selects nothing.

    Ties share the derivative evenly. A selected NaN is the result. The mask has no derivative.
    """
    out[...] = _least(x, mask, axis).reshape(out.shape)


def _least(x: Any, mask: Any, axis: Axis) -> Any:
    xp, axes = namespace(x), _axes(x.ndim, axis)
    if x.size == 0:
        return xp.full_like(x.sum(axis=axes, keepdims=True), np.inf)
    return xp.where(mask != 0, x, x.dtype.type(np.inf)).min(axis=axes, keepdims=True)


def _winners(x: Any, mask: Any, axis: Axis) -> tuple[Any, Any]:
    """Where the minimum is, and how many places share it."""
    values = x.value
    hits = (mask.value != 0) & ((values == _least(values, mask.value, axis)) | (values != values))
    count = hits.sum(axis=_axes(values.ndim, axis), keepdims=True)
    return hits, namespace(x).maximum(count, 1)


def _push(x: Any, mask: Any, tangent: Any, axis: Axis) -> Any:
    hits, count = _winners(x, mask, axis)
    axes = _axes(len(x.shape), axis)
    total = namespace(x).where(hits, tangent / count, 0).sum(axis=axes)
    return total.astype(x.dtype)


@masked_min.pullback(reads=("x", "mask"))
def _(x: Any, mask: Any, out: Any, *, axis: Axis) -> None:
    hits, count = _winners(x, mask, axis)
    x.grad = namespace(x).where(hits, out.grad.reshape(count.shape) / count, 0)


@masked_min.pushforward(reads=("x", "mask"))
def _(x: Any, mask: Any, out: Any, *, axis: Axis) -> Any:
    return _push(x, mask, x.tangent, axis)


@masked_min.vjp_op.pullback
def _(x: Any, mask: Any, g: Any, out: Any, *, axis: Axis) -> None:
    for_x = out[0] if isinstance(out, tuple) else out  # a float mask has a gradient too, of zero
    g.grad = _push(x, mask, for_x.grad, axis)


@masked_min.jvp_op.pushforward
def _(x: Any, mask: Any, *tangents: Any, out: Any, axis: Axis) -> Any:
    return _push(x, mask, tangents[0].tangent, axis)
