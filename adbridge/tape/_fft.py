"""Rules for Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._base.spec import Array, Spec
from ._forms import OnLastAxes, conj, xp_of
from ._indexing import along
from ._joining import pad_axis

Sizes = Sequence[int] | None


def _other(norm: str | None) -> str:
    """The scaling under which the inverse transform is the adjoint."""
    return {"forward": "backward", "ortho": "ortho"}.get(norm or "", "forward")


def _resized(x: Array, n: int, axis: int) -> Array:
    missing = n - x.shape[axis]
    return pad_axis(x, axis, (0, missing), "constant") if missing >= 0 else along(x, axis, slice(n))


def _transform(
    name: str, x: Array, /, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Array:
    axis = normalize_axis_index(axis, x.ndim) - x.ndim
    n = n if n is not None else 2 * (x.shape[axis] - 1) if name == "irfft" else x.shape[axis]

    def adjoint(g: Array, a: Spec) -> Array:
        inverse = {"ifft": "fft", "irfft": "rfft"}.get(name, "ifft")
        back = _transform(inverse, g, n, axis, _other(norm))
        if name == "irfft":  # all but the first and Nyquist's frequency stand for two
            k = xp_of(g).arange(n // 2 + 1).reshape(-1, *[1] * (-1 - axis))
            back = back * (2 - (2 * k % n == 0)).astype(g.dtype)
        return _resized(back, a.shape[axis], axis)

    return OnLastAxes(lambda a: getattr(xp_of(a).fft, name)(a, n, axis, norm), adjoint)(x)


def _several(name: str, default: Sizes) -> Callable[..., Array]:
    """One axis after another. A real transform is along the last of them."""

    def function(x: Array, /, s: Sizes = None, axes: Sizes = default, norm: Any = None) -> Array:
        axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
        sizes = [None] * len(axes) if s is None else s
        names = [name if i == len(axes) - 1 else name.replace("r", "") for i in range(len(axes))]
        steps = [*zip(names, sizes, axes, strict=True)]
        for each, n, axis in steps if name == "irfft" else reversed(steps):
            x = _transform(each, x, x.shape[axis] if n == -1 else n, axis, norm)
        return x

    return function


def hfft(x: Array, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    return _transform("irfft", conj(x), n, axis, _other(norm))


def ihfft(x: Array, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    return conj(_transform("rfft", x, n, axis, _other(norm)))


def _shift(sign: int, x: Array, /, axes: Any = None) -> Array:
    axes = tuple(range(x.ndim) if axes is None else np.atleast_1d(axes).tolist())
    return np.roll(x, tuple(sign * (x.shape[axis] // 2) for axis in axes), axes)


_NAMES = "fft", "ifft", "rfft", "irfft"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"fft.{name}": partial(_transform, name) for name in _NAMES},
    **{f"fft.{name}2": _several(name, (-2, -1)) for name in _NAMES},
    **{f"fft.{name}n": _several(name, None) for name in _NAMES},
    "fft.hfft": hfft,
    "fft.ihfft": ihfft,
    "fft.fftshift": partial(_shift, 1),
    "fft.ifftshift": partial(_shift, -1),
}
