"""Rules for convolutions: NumPy's, and those of SciPy's `signal` and `ndimage`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._base.errors import NoRuleError
from .._base.spec import Array, accumulator, is_inexact
from ._engine import Box
from ._forms import Function, arrays, conj, like, xp_of
from ._joining import pad_axis

PADDING = {
    **dict.fromkeys(("reflect", "grid-mirror"), "symmetric"),
    **dict.fromkeys(("constant", "grid-constant"), "constant"),
    **dict.fromkeys(("wrap", "grid-wrap"), "wrap"),
    "mirror": "reflect",
    "nearest": "edge",
}
"""From a mode of `ndimage` to that of `pad`."""


def _slide(x: Array, w: Array, rank: int) -> Array:
    """The sums of x[i + j] * w[j] along the last `rank` axes, wherever all of `w` fits."""
    xp, window = xp_of(x, w), w.shape[w.ndim - rank :]
    size = [m - n + 1 for m, n in zip(x.shape[x.ndim - rank :], window, strict=True)]
    batch = np.broadcast_shapes(x.shape[: x.ndim - rank], w.shape[: w.ndim - rank])
    if x.ndim == w.ndim == rank == 1 and w.size and size[0] and xp is np:
        return np.convolve(x, w[::-1], "valid")
    dtype = np.result_type(x.dtype, w.dtype)
    wide = accumulator(dtype, math.prod(window))
    out, x, w = xp.zeros((*batch, *size), wide), x.astype(wide, copy=False), w.astype(wide)

    def part(start: Sequence[int], shape: Sequence[int]) -> Array:
        return x[(..., *(slice(i, i + n) for i, n in zip(start, shape, strict=True)))]

    if math.prod(window) <= math.prod(size):  # the shorter loop
        for j in np.ndindex(*window):
            out += part(j, size) * w[(..., *j, *[None] * rank)]
    else:
        for i in np.ndindex(*size):
            out[(..., *i)] = (part(i, window) * w).sum(tuple(range(-rank, 0)))
    return out.astype(dtype, copy=False)


def _sliding(rank: int) -> Function:
    axes = tuple(range(-rank, 0))

    def pull(i: int, g: Array, out: Array, x: Array, w: Array) -> Array:
        if i:
            return like(_sliding(rank)(conj(x), g), w)
        for axis in axes:
            g = pad_axis(g, axis, [w.shape[axis] - 1] * 2, "constant")
        return like(_sliding(rank)(g, np.flip(conj(w), axes)), x)

    return Function(
        lambda x, w: _slide(x, w, rank),
        pull,
        lambda i, t, out, x, w: _sliding(rank)(*((x, t) if i else (t, w))),
    )


def signal_convolve(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    x, w = arrays(in1, in2)
    if mode not in ("full", "same", "valid") or x.ndim != w.ndim or not (x.size and w.size):
        raise ValueError(
            "convolve needs arrays with elements and equally many axes, and the mode 'full', "
            f"'same' or 'valid'. It got {x.shape}, {w.shape} and {mode!r}."
        )
    if mode != "same" and x.size < w.size:
        x, w = w, x
    if mode == "valid" and any(m < n for m, n in zip(x.shape, w.shape, strict=True)):
        raise ValueError("For 'valid' mode, one must be at least as large in every dimension.")
    for axis, n in enumerate(w.shape):
        width = {"full": (n - 1, n - 1), "same": (n // 2, (n - 1) // 2), "valid": (0, 0)}[mode]
        x = pad_axis(x, axis, width, "constant")
    return _sliding(x.ndim)(x, np.flip(w))


def convolve(a: Array, v: Array, mode: str = "full") -> Array:
    a, v = map(np.atleast_1d, arrays(a, v))
    if a.ndim > 1:
        raise ValueError("convolve takes vectors. For more axes, use signal.convolve.")
    return signal_convolve(*((a, v) if a.size >= v.size else (v, a)), mode)


def correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    a, v = map(np.atleast_1d, arrays(a, v))
    if a.size < v.size:
        return conj(correlate(v, a, mode))[::-1]
    return convolve(a, conj(v)[::-1], mode)


def for_each(value: Any, count: int) -> list[Any]:
    """An option of `ndimage` that is given once, or for each axis."""
    values = [value] * count if isinstance(value, str) or not np.iterable(value) else [*value]
    if len(values) != count:
        raise ValueError(f"ndimage: {value!r} needs one entry for each of {count} axes.")
    return values


def result_dtype(x: Array, output: Any, *others: Any) -> Any:
    """`ndimage` gives the input's dtype. Here integers become floats, to carry a derivative."""
    if isinstance(output, Box) or (hasattr(output, "flags") and not isinstance(output, np.dtype)):
        raise NoRuleError("adbridge.tape: output= can be a dtype, but not an array to write to.")
    dtype = np.dtype(output or (x.dtype if is_inexact(x.dtype) else float))
    return np.result_type(dtype, *(1j for y in others if np.iscomplexobj(y)))


def padding_for(mode: str) -> str:
    if mode not in PADDING:
        raise ValueError(f"ndimage: the mode {mode!r} is not one of {', '.join(PADDING)}.")
    return PADDING[mode]


def _filter(is_convolution: bool) -> Callable[..., Array]:
    def function(
        input: Array,
        weights: Array,
        output: Any = None,
        mode: str = "reflect",
        cval: Any = 0.0,
        origin: Any = 0,
        *,
        axes: Any = None,
    ) -> Array:
        x, w = arrays(input, weights)
        axes = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
        if w.ndim != len(axes) or not w.size:
            raise ValueError(f"ndimage: weights of shape {w.shape} do not fit {len(axes)} axes.")
        last, dtype = tuple(range(-len(axes), 0)), result_dtype(x, output, w)
        x = np.moveaxis(x if is_inexact(x.dtype) else x.astype(dtype), sorted(axes), last)
        shifts = dict(zip(axes, for_each(origin, len(axes)), strict=True))
        for axis, n, shift in zip(last, w.shape, map(shifts.get, sorted(axes)), strict=True):
            if not 0 <= (before := n // 2 + shift) < n:
                raise ValueError(f"ndimage: the origin {origin} lies outside the weights.")
            width = (before, n - 1 - before)[:: -1 if is_convolution else 1]
            x = pad_axis(x, axis, width, padding_for(mode) if x.size else "constant", (cval, cval))
        found = _sliding(len(axes))(x, np.flip(w) if is_convolution else conj(w))
        return np.moveaxis(found, last, sorted(axes)).astype(dtype)

    return function


_convolve, _correlate = _filter(True), _filter(False)


def _along_one_axis(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda input, weights, axis=-1, *args, **options: function(
        input, weights, *args, axes=(axis,), **options
    )


def gaussian_filter1d(
    input: Array,
    sigma: Any,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    radius = int(truncate * sigma + 0.5) if radius is None else radius
    z = xp_of(input, sigma).arange(-radius, radius + 1.0) / sigma
    bell, previous, hermite = np.exp(-z * z / 2), 0, 1
    for n in range(order):
        previous, hermite = hermite, z * hermite - n * previous
    weights = bell / bell.sum() * hermite * (-1 / sigma) ** order
    weights = weights.astype(np.finfo(result_dtype(input, None)).dtype)
    return _convolve(input, weights, output, mode, cval, axes=(axis,))


def gaussian_filter(
    input: Array,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Array:
    axes = normalize_axis_tuple(range(input.ndim) if axes is None else axes, input.ndim)
    options = (for_each(option, len(axes)) for option in (sigma, order, mode, radius))
    x = input.astype(result_dtype(input, output))
    for axis, width, n, edges, reach in zip(axes, *options, strict=True):
        if isinstance(width, Box) or width > 1e-15:
            x = gaussian_filter1d(x, width, axis, n, None, edges, cval, truncate, radius=reach)
    return x


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "convolve": convolve,
    "correlate": correlate,
    "signal.convolve": signal_convolve,
    "ndimage.convolve": _convolve,
    "ndimage.correlate": _correlate,
    "ndimage.convolve1d": _along_one_axis(_convolve),
    "ndimage.correlate1d": _along_one_axis(_correlate),
    "ndimage.gaussian_filter": gaussian_filter,
    "ndimage.gaussian_filter1d": gaussian_filter1d,
}
