"""Rules for the linear functions: those that move, pick and add up elements."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._spec import Array, DType
from ._engine import plain
from ._forms import Linear, sum_to, xp_of

Axes = int | tuple[int, ...] | None


def axes_of(x: Array, axis: Axes) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def kept_shape(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape))


def reshape(x: Array, /, shape: Any, *, copy: bool | None = None) -> Array:
    return Linear(lambda a: a.reshape(shape), lambda g, a: reshape(g, a.shape))(x)


def broadcast_to(x: Array, /, shape: Any) -> Array:
    return Linear(
        lambda a: xp_of(a).broadcast_to(a, shape), lambda g, a: sum_to(g, a.shape, a.dtype)
    )(x)


def astype(x: Array, dtype: Any, /, *, copy: bool = True) -> Array:
    return Linear(lambda a: a.astype(dtype, copy=False), lambda g, a: g)(x)


def real(x: Array, /) -> Array:
    return Linear(lambda a: a.real, lambda g, a: g)(x)


def sum(
    x: Array, /, axis: Axes = None, dtype: DType | None = None, *, keepdims: bool = False
) -> Array:
    axes = axes_of(x, axis)
    return Linear(
        lambda a: a.sum(axis=axes, dtype=dtype, keepdims=keepdims),
        lambda g, a: broadcast_to(reshape(g, kept_shape(a.shape, axes)), a.shape),
    )(x)


def mean(
    x: Array, /, axis: Axes = None, dtype: DType | None = None, *, keepdims: bool = False
) -> Array:
    axes = axes_of(x, axis)
    count = math.prod(x.shape[a] for a in axes)
    return Linear(
        lambda a: a.mean(axis=axes, dtype=dtype, keepdims=keepdims),
        lambda g, a: broadcast_to(
            reshape(g, kept_shape(a.shape, axes)) * (1 / (count or 1)), a.shape
        ),
    )(x)


def getitem(x: Array, index: Any) -> Array:
    parts = tuple(map(_frozen, index if isinstance(index, tuple) else (index,)))
    return Linear(lambda a: a[parts], lambda g, a: _scatter(g, parts, a.shape))(x)


def _frozen(part: Any) -> Any:
    """A copy of an index array or list, which the caller may refill before the backward pass."""
    part = plain(part)
    if isinstance(part, list):
        return np.array(part) if part else np.empty(0, int)
    return part.copy() if hasattr(part, "ndim") else part


def _scatter(x: Array, parts: tuple[Any, ...], shape: tuple[int, ...]) -> Array:
    def scatter(values: Array) -> Array:
        xp = xp_of(values)
        result = xp.zeros(shape, values.dtype)
        if any(getattr(part, "ndim", 0) or isinstance(part, tuple | range) for part in parts):
            xp.add.at(result, parts, values)  # an index may repeat
        else:
            result[parts] = values
        return result

    return Linear(scatter, lambda g, a: getitem(g, parts))(x)
