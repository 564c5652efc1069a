"""Rules for reductions and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._base.spec import Array, DType, accumulator
from ._engine import constant
from ._forms import Function, Linear, OnLastAxes, arrays, conj, to_dtype, wide_sum, xp_of
from ._precision import widened
from ._shapes import broadcast_to, concatenate, reshape, stack

Axes = int | tuple[int, ...] | None


def _axes(x: Array, axis: Axes) -> tuple[int, ...]:
    """Counted from the end."""
    chosen = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return tuple([a - x.ndim for a in chosen])


def _kept(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape, -len(shape)))


def _count(x: Array, axis: Axes) -> int:
    return math.prod(x.shape[a] for a in _axes(x, axis))


def _total(t: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    return sum(t, axes, accumulator(t.dtype, _count(t, axes)), keepdims=keepdims)


def sum(
    x: Array, /, axis: Axes = None, dtype: DType | None = None, *, keepdims: bool = False
) -> Array:
    axes = _axes(x, axis)
    return OnLastAxes(
        lambda a: a.sum(axis=axes, dtype=dtype, keepdims=keepdims),
        lambda g, a: broadcast_to(reshape(g, _kept(a.shape, axes)), a.shape),
        for_tangents=lambda t: _total(t if dtype is None else t.astype(dtype), axes, keepdims),
    )(x)


def mean(
    x: Array, /, axis: Axes = None, dtype: DType | None = None, *, keepdims: bool = False
) -> Array:
    axes, count = _axes(x, axis), _count(x, axis) or 1

    def share(g: Array) -> Array:
        """A half cannot hold a large count."""
        return to_dtype(g, np.promote_types(g.dtype, np.float32)) / count

    return OnLastAxes(
        lambda a: a.mean(axis=axes, dtype=dtype, keepdims=keepdims),
        lambda g, a: broadcast_to(
            to_dtype(share(reshape(g, _kept(a.shape, axes))), a.dtype), a.shape
        ),
        for_tangents=lambda t: share(_total(t, axes, keepdims)),
    )(x)


def average(a: Array, axis: Axes = None, weights: Any = None, *, keepdims: bool = False) -> Array:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    (a, weights), axes = arrays(a, weights), _axes(a, axis)
    if weights.shape != a.shape:
        if axis is None or weights.shape != tuple(a.shape[i] for i in axes):
            raise ValueError("average: the weights need the array's shape, or that of its axis.")
        spread = weights[(*[None] * (a.ndim - weights.ndim), ...)]
        weights = np.moveaxis(spread, range(-len(axes), 0), axes)
    return sum(a * weights, axes, keepdims=keepdims) / sum(weights, axes, keepdims=keepdims)


def squared(x: Array) -> Array:
    return (x * conj(x)).real


def root(x: Array, power: float = 2) -> Array:
    """At zero its derivative is taken to be zero, which for a norm is a subgradient."""
    safe = np.where(x == 0, 1, x)
    return np.where(x == 0, 0, np.sqrt(safe) if power == 2 else safe ** (1 / power))


def var(
    x: Array,
    /,
    axis: Axes = None,
    *,
    ddof: float = 0,
    correction: float = 0,
    keepdims: bool = False,
) -> Array:
    total = sum(squared(x - mean(x, axis, keepdims=True)), axis, keepdims=keepdims)
    return total / max(_count(x, axis) - (ddof or correction), 0)


def std(x: Array, /, axis: Axes = None, **options: Any) -> Array:
    return root(var(x, axis, **options))


def nansum(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return sum(np.where(x != x, 0, x), axis, keepdims=keepdims)


def nanmean(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    count = sum(x == x, axis, keepdims=keepdims).astype(x.real.dtype)
    return nansum(x, axis, keepdims=keepdims) / count


def _extreme(name: str) -> Callable[..., Array]:
    """Ties share the derivative evenly. If there are NaNs, they are the result, and share it."""

    def function(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
        axes = _axes(x, axis)

        def kept(y: Array, a: Array) -> Array:
            return reshape(y, _kept(a.shape, axes))

        def weights(a: Array, out: Array) -> Array:
            a = constant(a)
            hits = ((a == kept(constant(out), a)) | np.isnan(a)).astype(a.dtype)
            return to_dtype(hits / wide_sum(hits, axes), a.dtype)

        return Function(
            lambda a: getattr(a, name)(axis=axes, keepdims=keepdims),
            pull=lambda _, g, out, a: kept(g, a) * weights(a, out),
            push=lambda _, t, out, a: _total(t * weights(a, out), axes, keepdims),
        )(x)

    return function


def _as_totalled(x: Array, dtype: DType | None) -> Array:
    """NumPy totals small integers as large ones."""
    return x.astype(dtype or np.zeros(0, x.dtype).sum().dtype)


def _product(x: Array, axis: Axes, keepdims: bool) -> Array:
    """By neighbouring pairs, with no division, so that zeros are right at every order."""
    axes = _axes(x, axis)
    rest = [n for a, n in enumerate(x.shape, -x.ndim) if a not in axes]
    rows = reshape(np.moveaxis(x, axes, range(len(axes))), (_count(x, axis), *rest))
    while len(rows) > 1:
        even = len(rows) // 2 * 2
        rows = concatenate([rows[:even:2] * rows[1::2], rows[even:]])
    result = rows[0] if len(rows) else sum(rows, 0, x.dtype) + x.dtype.type(1)
    return reshape(result, _kept(x.shape, axes)) if keepdims else result


_wide_product = widened("prod", _product, keeps_integers=True, always=True)


def prod(
    x: Array, /, axis: Axes = None, dtype: DType | None = None, *, keepdims: bool = False
) -> Array:
    x = _as_totalled(x, dtype)
    return to_dtype(_wide_product(x, axis=axis, keepdims=keepdims), x.dtype)


def _running_sum(x: Array) -> Array:
    def exactly(t: Array) -> Array:
        return _running_sum(to_dtype(t, accumulator(t.dtype, len(t))))

    return Linear(
        lambda a: a.cumsum(0, a.dtype),
        lambda g, a: exactly(g[::-1])[::-1],
        lambda a: np.swapaxes(_running_sum(np.swapaxes(a, 0, 1)), 0, 1),
        exactly,
    )(x)


def _products_so_far(x: Array, axis: int = 0) -> Array:
    """Those of neighbouring pairs give every other one, so the work is linear."""
    if len(x) < 2:
        return x
    odd = _products_so_far(x[:-1:2] * x[1::2])
    even = concatenate([x[:1], odd[: (len(x) - 1) // 2] * x[2::2]])
    pairs = reshape(stack([even[: len(odd)], odd], 1), (2 * len(odd), *x.shape[1:]))
    return concatenate([pairs, even[len(odd) :]])


_wide_products_so_far = widened("cumprod", _products_so_far, keeps_integers=True, always=True)


def _running_product(x: Array) -> Array:
    return to_dtype(_wide_products_so_far(x, 0), x.dtype)


def _running(along_first: Callable[[Array], Array], initial: int) -> Callable[..., Array]:
    def function(
        x: Array,
        /,
        axis: int | None = None,
        dtype: DType | None = None,
        *,
        include_initial: bool = False,
    ) -> Array:
        x = reshape(x, -1) if axis is None else np.moveaxis(x, axis, 0)
        x = along_first(_as_totalled(x, dtype))
        if include_initial:
            x = concatenate([xp_of(x).full((1, *x.shape[1:]), initial, x.dtype), x])
        return np.moveaxis(x, 0, axis or 0)

    return function


cumulative_prod = _running(_running_product, 1)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (sum, mean, nansum, nanmean, average, var, std, prod)},
    **dict.fromkeys(("max", "amax"), _extreme("max")),
    **dict.fromkeys(("min", "amin"), _extreme("min")),
    "ptp": lambda x, *args, **options: x.max(*args, **options) - x.min(*args, **options),
    **dict.fromkeys(("cumsum", "cumulative_sum"), _running(_running_sum, 0)),
    **dict.fromkeys(("cumprod", "cumulative_prod"), cumulative_prod),
}
