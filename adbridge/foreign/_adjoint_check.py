"""A quick test of an adjoint against finite differences, which a kink must not fail."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base.memory import namespace
from .._base.spec import Array
from .._frameworks.convert import convert

_STEPS = np.array([3, 8, 13, 21])
"""The test is at the second point, as the caller's own often lies on a kink. The last gap differs,
so that a fast oscillation does not look straight."""


class Mismatch(NamedTuple):
    """Two slopes of one weighted sum of the results, in one direction."""

    by_adjoint: float
    by_differences: float


def find_mismatch(
    x: Array,
    results: Callable[[Array], Sequence[Array]],
    gradient: Callable[[Array, Sequence[Array]], Array],
) -> Mismatch | None:
    """`results(x)` gives the float results, and `gradient(x, cotangents)` runs the adjoint.

    It takes two tries that both fail, with different steps and directions.
    """
    rng, first = np.random.default_rng(0), None
    with np.errstate(all="ignore"):
        for share in 1, 1 / 8:
            if (found := _try(x, results, gradient, rng, share)) is None:
                return None
            first = first or found
    return first


def _on_host(x: Array) -> Array:
    return np.asarray(convert(x, "numpy"), float)


def _step(x: Array, dtype: Any, rng: np.random.Generator, share: float) -> Array:
    """It points to the middle of the values' range. A kernel may make an index of a value, and one
    outside that range could take it outside an array."""
    finite = x[np.isfinite(x)]
    low, high = finite.min(), finite.max()
    size = np.finfo(dtype).eps ** 0.4 * (abs(finite).mean() or 1)
    size = share / 5 * (min(size, (high - low) / 16) if high > low else size)
    signs = np.where((x < (low + high) / 2) | ((low == high) & (x <= 0)), 1, -1)
    moved = (x + size * signs * rng.uniform(0.5, 1, x.shape)).astype(dtype)
    return np.where(np.isfinite(x), moved - x, 0)


def _try(
    x: Array,
    results: Callable[[Array], Sequence[Array]],
    gradient: Callable[[Array, Sequence[Array]], Array],
    rng: np.random.Generator,
    share: float,
) -> Mismatch | None:
    xp, start = namespace(x), _on_host(x)
    if not np.isfinite(start).any():
        return None
    step = _step(start, x.dtype, rng, share)
    points = [xp.asarray((start + k * step).astype(x.dtype)) for k in _STEPS]
    cotangents, expected, doubt = [], 0.0, 0.0
    for ys in zip(*map(results, points), strict=True):
        values = np.stack([*map(_on_host, ys)])
        changes = (np.diff(values, axis=0).T / np.diff(_STEPS)).T
        slope = (changes[0] + changes[1]) / 2
        error = np.ptp(changes, axis=0) + 2 * np.finfo(ys[0].dtype).eps * abs(values).max(0)
        # A result that bends, jumps or is lost in rounding gets no weight. The others' follow their
        # slopes, so that the terms of the sum do not cancel.
        is_clear = np.asarray((error <= abs(slope) / 4) | ~changes.any(0))
        if 2 * is_clear[slope != 0].sum() < np.count_nonzero(slope):  # those may be by chance
            is_clear = np.zeros_like(is_clear)
        weights = np.where(is_clear, np.copysign(rng.uniform(0.5, 1, slope.shape), slope), 0)
        cotangents.append(xp.asarray(weights := weights.astype(ys[0].dtype)))
        expected += (weights * slope)[is_clear].sum()
        doubt += (abs(weights) * error)[is_clear].sum()
    terms = _on_host(gradient(points[1], cotangents)) * step
    slack = 3 * doubt + 0.01 * abs(expected) + 100 * np.finfo(x.dtype).eps * abs(terms).sum()
    length = np.linalg.norm(step)
    if abs(terms.sum() - expected) > slack:  # never so for a NaN, which is no silent fault
        return Mismatch(terms.sum() / length, expected / length)
    return None
