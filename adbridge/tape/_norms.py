"""Norms of vectors and matrices."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._base.spec import Array
from ._factorisations import svdvals
from ._reductions import Axes, root, squared


def vector_norm(x: Array, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    if math.isinf(ord):
        return (np.max if ord > 0 else np.min)(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return (x != 0).astype(x.real.dtype).sum(axis, keepdims=keepdims)
    return root((squared(x) if ord == 2 else abs(x) ** ord).sum(axis, keepdims=keepdims), ord)


def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=(-2, -1), keepdims=keepdims)
    if ord not in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f"Invalid norm order {ord!r} for matrices.")
    parts = svdvals(x) if ord in ("nuc", 2, -2) else abs(x).sum(-2 if abs(ord) == 1 else -1)
    is_sum = ord == "nuc" or not parts.shape[-1]
    found = parts.sum(-1) if is_sum else parts.max(-1) if ord > 0 else parts.min(-1)
    return found[..., None, None] if keepdims else found


def norm(x: Array, /, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Array:
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError("Improper number of dimensions to norm.")
    found = matrix_norm(np.moveaxis(x, axes, (-2, -1)), ord=ord)
    return np.expand_dims(found, axes) if keepdims else found


FUNCTIONS: dict[str, Callable[..., Any]] = {
    f"linalg.{f.__name__}": f for f in (vector_norm, matrix_norm, norm)
}
