"""Functions of sampled data: interpolation, slopes and integrals."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._base.spec import Array
from ._elementwise import where
from ._engine import constant
from ._filters import padding_for, result_dtype
from ._forms import arrays, is_complex, xp_of
from ._indexing import along, getitem
from ._joining import pad_axis

_MARGIN = 12
"""Samples that `ndimage` adds to each side, for the modes that no spline has exactly."""


def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Array:
    x, knots, values = (a.astype(np.promote_types(a.dtype, float)) for a in arrays(x, xp, fp))
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ValueError("interp: xp and fp must be vectors of one length, with elements.")
    if period is not None:
        x, knots, left, right = x % abs(period), knots % abs(period), None, None
        order = np.argsort(knots)
        knots, values = getitem(knots, order), pad_axis(getitem(values, order), 0, (1, 1), "wrap")
        knots = np.concatenate([knots[-1:] - abs(period), knots, knots[:1] + abs(period)])
    is_below, is_above = x < knots[0], x > knots[-1]
    upper = np.minimum(np.maximum(_searchsorted(knots, x), 1), len(knots) - 1)
    start, first = getitem(knots, upper - 1), getitem(values, upper - 1)
    width, way = getitem(knots, upper) - start, where(is_below | is_above, start, x) - start
    share = where(width == 0, 1, way / where(width == 0, 1, width))
    found = first + share * (getitem(values, upper) - first)
    found = where(is_below, values[0] if left is None else left, found)
    return where(is_above, values[-1] if right is None else right, found)


def _searchsorted(knots: Array, x: Array) -> Array:
    return np.searchsorted(knots, x.reshape(x.size), "right").reshape(x.shape)


def gradient(f: Array, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = arrays(f, *spacings)[0]
    axes = normalize_axis_tuple(range(f.ndim) if axis is None else axis, f.ndim)
    if not spacings or (len(spacings) == 1 and not np.ndim(spacings[0])):
        spacings = (spacings or (1,)) * len(axes)
    if len(spacings) != len(axes) or edge_order not in (1, 2):
        raise ValueError("gradient: give a spacing for each axis, and an edge_order of 1 or 2.")
    found = [_slopes(f, *pair, edge_order) for pair in zip(spacings, axes, strict=True)]
    return found[0] if len(found) == 1 else tuple(found)


def _slopes(f: Array, spacing: Any, axis: int, edge_order: int) -> Array:
    """Those of the parabola through each three neighbours, by divided differences."""
    y = np.moveaxis(f, axis, -1)
    if y.shape[-1] <= edge_order or np.shape(spacing) not in ((), y.shape[-1:]):
        raise ValueError(f"gradient: axis {axis} is too short, or differs from its coordinates.")
    spacing, dtype = arrays(f, spacing)[1], (y[..., :0] / 1).dtype
    h = np.diff(spacing) if spacing.ndim else np.broadcast_to(spacing, y.shape[-1] - 1)
    first = np.diff(y.astype(dtype)) / h
    second = (first[..., 1:] - first[..., :-1]) / (h[1:] + h[:-1])
    start, end = first[..., :1], first[..., -1:]
    if edge_order == 2:
        start, end = start - h[0] * second[..., :1], end + h[-1] * second[..., -1:]
    found = np.concatenate([start, first[..., :-1] + h[:-1] * second, end], -1)
    return np.moveaxis(found, -1, axis).astype(dtype)


def trapezoid(y: Array, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Array:
    y = np.moveaxis(arrays(y, x if x is not None else dx)[0], axis, -1)
    if x is not None:
        x = arrays(y, x)[1]
        dx = np.diff(x if x.ndim == 1 else np.moveaxis(x, axis, -1))
    return (dx * (y[..., 1:] + y[..., :-1]) / 2).sum(-1)


def polyval(p: Any, x: Any) -> Array:
    p, x = arrays(p, x)
    found = np.zeros_like(x)
    for coefficient in p:
        found = found * x + coefficient
    return found


def _spline_weights(t: Any, order: int) -> list[Any]:
    """The B-splines that are not zero at the fraction `t` of an interval, after de Boor."""
    weights: list[Any] = [1]
    for k in range(1, order + 1):
        pairs = enumerate(itertools.pairwise([0, *weights, 0]))
        weights = [((t + k - j) * low + (j + 1 - t) * high) / k for j, (low, high) in pairs]
    return weights


def _period(n: int, padding: str) -> int:
    return {"symmetric": 2 * n, "reflect": max(2 * n - 2, 1), "wrap": n}[padding]


def _coefficients(x: Array, order: int, padding: str) -> Array:
    """Those of the spline through `x`. With its padding `x` is periodic, so this is a division of
    Fourier transforms."""
    taps = _spline_weights(0.5 * (1 - order % 2), order)
    for axis, n in enumerate(x.shape):
        period = _period(n, padding)
        angles = 2 * np.pi * np.arange(period) / period
        response = sum(w * np.cos(angles * (j - order // 2)) for j, w in enumerate(taps))
        response = np.reshape(response, (-1, *[1] * (x.ndim - 1 - axis)))
        response = xp_of(x).asarray(response, x.real.dtype)
        spectrum = np.fft.fft(pad_axis(x, axis, (0, period - n), padding), axis=axis) / response
        found = along(np.fft.ifft(spectrum, axis=axis), axis, slice(n))
        x = found if is_complex(x) else found.real
    return x


def _folded(index: Array, n: int, padding: str) -> Array:
    """The place inside that an index stands for."""
    if padding in ("edge", "constant"):
        return np.minimum(np.maximum(index, 0), n - 1)
    index = index % (period := _period(n, padding))
    return np.where(index < n, index, period - index - (padding == "symmetric"))


def map_coordinates(
    input: Array,
    coordinates: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Array:
    x, *points = arrays(input, *coordinates)
    if len(points) != x.ndim or order not in range(6) or not x.size:
        raise ValueError(
            f"map_coordinates: an input of shape {x.shape} needs elements, {x.ndim} arrays of "
            "coordinates, and an order from 0 to 5."
        )
    x = x.astype(dtype := result_dtype(x, output))
    # Two modes first bring each point inside, and then mirror the spline at the edges.
    padding = "reflect" if mode in ("constant", "wrap") else padding_for(mode)
    margin = _MARGIN * (prefilter and order > 1 and padding in ("edge", "constant"))
    for axis in range(x.ndim):
        x = pad_axis(x, axis, (margin, margin), padding, (cval, cval))
    if prefilter and order > 1:
        x = _coefficients(
            x, order, {"edge": "symmetric", "constant": "reflect"}.get(padding, padding)
        )
    is_outside, taps = False, []
    for point, n in zip(points, x.shape, strict=True):
        point = point.astype(np.promote_types(point.dtype, x.real.dtype)) + float(margin)
        is_beyond = (point < 0) | (point > n - 1)
        if mode == "constant":
            is_outside, point = is_outside | is_beyond, where(is_beyond, 0, point)
        elif mode == "wrap":
            point = where(is_beyond, point % max(n - 1, 1), point)
        point = point + 0.5 * (1 - order % 2)
        cell = constant(np.floor(point))
        places = (cell.astype(int) + j - order // 2 for j in range(order + 1))
        weights = _spline_weights(point - cell, order)
        taps.append(
            [
                (_folded(i, n, padding), w, (i < 0) | (i >= n))
                for i, w in zip(places, weights, strict=True)
            ]
        )
    found = 0
    for corner in itertools.product(*taps):
        index, weights, beyond = zip(*corner, strict=True)  # type: ignore[assignment]
        sample = getitem(x, index)
        if padding == "constant":
            sample = where(sum(beyond) > 0, cval, sample)
        found = found + math.prod(weights) * sample
    return (where(is_outside, cval, found) if mode == "constant" else found).astype(dtype)  # type: ignore[union-attr]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (interp, gradient, trapezoid, polyval)},
    "ndimage.map_coordinates": map_coordinates,
}
