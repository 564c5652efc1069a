"""Damped Newton for a batch of small, independent systems."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._base.errors import ArgumentError
from .._base.spec import Array
from .._frameworks.dispatch import adapter_of
from .._frameworks.trees import flatten
from ._implicit import differentiable_root
from ._passes import Passes
from ._solver import Solver

_WHO = "adbridge.newton"


class NewtonResult(NamedTuple):
    x: Array
    """The root of each row; where there is none, the best point found."""
    converged: Array
    steps: Array


def newton(
    f: Callable[..., Array],
    x0: Array,
    *params: Any,
    tol: float | None = None,
    max_steps: int = 50,
    mode: str | None = None,
) -> NewtonResult:
    """Solve `f(x, *params) = 0` for each row of `x`, until no residual exceeds `tol`.

    The result has first and second derivatives in `params`, by the implicit function theorem.
    """
    start = Passes(_WHO, f, x0)
    calculus, xp = start.calculus, start.xp
    if start.source.ndim != 2 or not start.source.shape[1]:
        raise ArgumentError(f"{_WHO}: 'x0' is {start.source}. Give it the shape (rows, n).")
    tol = (1e-10 if start.source.dtype.itemsize == 8 else 1e-5) if tol is None else tol
    for name, limit in ("tol", tol), ("max_steps", max_steps):
        if isinstance(limit, int | float) and not limit >= 0:  # JAX may be tracing it
            raise ArgumentError(f"{_WHO}: {name}={limit}. Give a number of 0 or more.")
    leaves, structure = flatten(params)
    fixed = structure.unflatten(
        calculus.stop(p) if adapter_of(p) is start.adapter else p for p in leaves
    )
    solver = Solver(Passes(_WHO, lambda x: f(x, *fixed), calculus.stop(x0)), mode)
    with np.errstate(all="ignore"):  # a row that diverges is reported, not warned about
        x, residual, steps = solver.iterate(tol, max_steps)
        converged = xp.amax(abs(residual), 1) <= tol
        root = differentiable_root(solver, lambda x: f(x, *params), x, converged)
        return NewtonResult(root, converged, steps)
