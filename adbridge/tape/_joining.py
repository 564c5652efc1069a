"""Functions that build, join, split and pad arrays, in terms of those that have rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._base.errors import NoRuleError
from .._base.spec import Array, Spec
from ._elementwise import where
from ._forms import arrays, xp_of
from ._indexing import along, scatter
from ._shapes import concatenate


def _stacker(shaped: Callable[[Array], Array], axis: int) -> Callable[..., Array]:
    def function(tup: Sequence[Array], *, dtype: Any = None) -> Array:
        parts = [*map(shaped, arrays(*tup))]
        joined = concatenate(parts, min(axis, parts[0].ndim - 1))
        return joined if dtype is None else joined.astype(dtype)

    return function


def _splitter(name: str, default: int) -> Callable[..., list[Array]]:
    """NumPy works out the pieces' bounds, and whether the split is allowed."""

    def function(x: Array, /, indices_or_sections: Any, axis: int | None = None) -> list[Array]:
        axis = (default if x.ndim > 1 or name != "hsplit" else 0) if axis is None else axis
        if x.ndim < 2 and name == "vsplit":
            raise ValueError("vsplit only works on arrays of 2 or more dimensions")
        split = np.array_split if name == "array_split" else np.split
        rows = np.arange(x.shape[normalize_axis_index(axis, x.ndim)])
        cuts = getattr(indices_or_sections, "tolist", lambda: indices_or_sections)()
        spans = (slice(p[0], p[-1] + 1) if len(p) else slice(0) for p in split(rows, cuts))
        return [along(x, axis, span) for span in spans]

    return function


def block(parts: Any) -> Array:
    def depth(x: Any) -> int:
        return 1 + depth(x[0]) if isinstance(x, list) else 0

    def joined(x: Any) -> Array:
        if not isinstance(x, list):
            return x
        items = arrays(*map(joined, x))
        rank = max(depth(x), *(item.ndim for item in items))
        return concatenate([y[(*[None] * (rank - y.ndim), ...)] for y in items], -depth(x))

    return joined(parts)


def append(arr: Array, values: Array, axis: int | None = None) -> Array:
    return concatenate([arr, values], axis)


def pad(array: Array, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Array:
    x = arrays(array)[0]
    ndim = x.ndim
    if isinstance(pad_width, dict):
        named = {normalize_axis_index(axis, ndim): n for axis, n in pad_width.items()}
        pad_width = [np.broadcast_to(named.get(axis, 0), 2) for axis in range(ndim)]
    widths = np.broadcast_to(pad_width, (ndim, 2)).tolist()
    fills = np.broadcast_to(arrays(x, constant_values)[1].astype(x.dtype), (ndim, 2))
    for axis, width in enumerate(widths):
        x = pad_axis(x, axis, width, mode, fills[axis])
    return x


def pad_axis(x: Array, axis: int, width: Sequence[int], mode: str, fills: Any = (0, 0)) -> Array:
    if not any(width):
        return x
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return along(x, axis, np.pad(np.arange(x.shape[axis]), width, mode))  # type: ignore[call-overload]
    if mode in ("mean", "maximum", "minimum"):
        fill = getattr(x, {"mean": mode}.get(mode, mode[:3]))(axis, keepdims=True)
        fills = [np.round(fill) if x.dtype.kind in "iu" else fill] * 2
    elif mode != "constant":
        raise NoRuleError(f"adbridge.tape has no rule for pad with mode={mode!r}.")
    shapes = ((*x.shape[:axis], n, *x.shape[axis:][1:]) for n in width)
    before, after = map(np.broadcast_to, (y.astype(x.dtype) for y in arrays(x, *fills)[1:]), shapes)
    return concatenate([before, x, after], axis)


def diag(v: Array, k: int = 0) -> Array:
    if v.ndim == 2:
        return np.diagonal(v, k)
    if v.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    places, size = xp_of(v).arange(len(v)), len(v) + abs(k)
    return scatter(v, (places + max(-k, 0), places + max(k, 0)), Spec((size, size), v.dtype))


def rot90(m: Array, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    for _ in range(k % 4):
        m = np.swapaxes(np.flip(m, axes[1]), *axes)
    return m


def full(shape: Any, fill_value: Array, dtype: Any = None) -> Array:
    return np.broadcast_to(fill_value.astype(dtype or fill_value.dtype), shape).copy()


def full_like(x: Array, /, fill_value: Any, dtype: Any = None) -> Array:
    return full(x.shape, arrays(x, fill_value)[1], dtype or x.dtype)


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    span, steps = np.subtract(stop, start), max(num - endpoint, 1)
    shares = xp_of(span).linspace(0, 1, num, endpoint, dtype=(span * 1.0).real.dtype)
    shares = shares.reshape(num, *[1] * span.ndim)
    points = np.moveaxis(np.multiply(start, 1 - shares) + np.multiply(stop, shares), 0, axis)
    points = points.astype(dtype or points.dtype)
    return (points, span / steps) if retstep else points


def meshgrid(*xs: Array, indexing: str = "xy", sparse: bool = False) -> tuple[Array, ...]:
    axes = [*range(len(xs))]
    axes[:2] = axes[:2][:: -1 if indexing == "xy" else 1]
    lines = [
        x.reshape([math.prod(x.shape) if i == axis else 1 for i in range(len(xs))])
        for x, axis in zip(arrays(*xs), axes, strict=True)
    ]
    return tuple(lines if sparse else np.broadcast_arrays(*lines))


def select(condlist: Sequence[Array], choicelist: Sequence[Any], default: Any = 0) -> Array:
    for condition, choice in reversed([*zip(condlist, choicelist, strict=True)]):
        default = where(condition, choice, default)
    return default


def partition(a: Array, kth: Any, axis: int | None = -1) -> Array:
    return np.take_along_axis(a, np.argpartition(a, kth, axis), axis)


_SPLITS = {"split": 0, "array_split": 0, "vsplit": 0, "hsplit": 1, "dsplit": 2}
_WRITTEN_OUT = append, diag, full, full_like, linspace, meshgrid, pad, partition, rot90, select
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in _WRITTEN_OUT},
    **{name: _splitter(name, axis) for name, axis in _SPLITS.items()},
    **dict.fromkeys(("vstack", "row_stack"), _stacker(np.atleast_2d, 0)),
    "hstack": _stacker(np.atleast_1d, 1),
    "dstack": _stacker(np.atleast_3d, 2),
    "column_stack": _stacker(lambda x: np.atleast_2d(x).T if x.ndim < 2 else x, 1),
    "block": block,
    "fliplr": lambda m: np.flip(m, 1),
    "flipud": lambda m: np.flip(m, 0),
}
