"""Rules for linear systems, and for the Cholesky factor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._base.spec import Array, epsilon
from ._engine import constant
from ._forms import Function, adjoint, arrays, hermitian, identity, like, operand, scipy_of, xp_of
from ._products import product_like


def _solver(function: Callable[..., Array], for_adjoint: Callable[[], Function]) -> Function:
    """`for_adjoint` gives the solver of the conjugate transpose."""

    def pull(i: int, g: Array, out: Array, a: Array, b: Array) -> Array:
        back = for_adjoint()(adjoint(a), g)
        return like(back, b) if i else product_like(-back, adjoint(out), a)

    def evaluate(a: Array, b: Array) -> Array:
        """One matrix for a whole batch is factorised once."""
        if b.ndim == 2 or math.prod(a.shape[:-2]) != 1 or not b.size:
            return function(a, b)
        columns = np.moveaxis(b[(None,) * (a.ndim - b.ndim)], -2, 0)
        found = function(a.reshape(a.shape[-2:]), columns.reshape(len(columns), -1))
        return np.moveaxis(found.reshape(columns.shape), 0, -2)

    made: Function = Function(evaluate, pull, lambda i, t, out, a, b: made(a, t if i else -t @ out))
    return made


def _solve_arrays(a: Array, b: Array) -> Array:
    """CuPy's `solve` does not broadcast the batch axes."""
    xp, batch = xp_of(a, b), np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return xp.linalg.solve(*(xp.broadcast_to(m, batch + m.shape[-2:]) for m in (a, b)))


def _substitute(a: Array, b: Array, lower: bool) -> Array:
    if a.ndim > 2 or b.ndim > 2 or not b.size:  # not every SciPy takes these
        return _solve_arrays(a, b)
    a, b = (x.astype(np.result_type(a.dtype, b.dtype), copy=False) for x in (a, b))
    return scipy_of(xp_of(a), "linalg").solve_triangular(a, b, lower=lower, check_finite=False)


_solve: Function = _solver(_solve_arrays, lambda: _solve)
_lower: Function = _solver(lambda a, b: _substitute(a, b, True), lambda: _upper)
_upper: Function = _solver(lambda a, b: _substitute(a, b, False), lambda: _lower)


def solve(a: Array, b: Array, /) -> Array:
    b = operand(b)
    return _solve(a, b[:, None])[..., 0] if b.ndim == 1 else _solve(a, b)


def solve_triangular(
    a: Array,
    b: Array,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    a, b = arrays(a, b)
    a = np.tril(a, -unit_diagonal) if lower else np.triu(a, int(unit_diagonal))
    a = a + identity(a) if unit_diagonal else a
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"solve_triangular: trans is 0, 1, 2, 'N', 'T' or 'C', not {trans!r}.")
    if trans not in (0, "N"):
        a, lower = adjoint(a) if trans in (2, "C") else np.swapaxes(a, -1, -2), not lower
    solver = _lower if lower else _upper
    return solver(a, b[:, None])[..., 0] if b.ndim == 1 else solver(a, b)


def inv(a: Array) -> Array:
    return _solve(a, xp_of(a).broadcast_to(identity(a), a.shape))


def matrix_power(a: Array, n: int) -> Array:
    if n < 0:
        return matrix_power(inv(a), -n)
    if n < 2:
        return a if n else np.zeros_like(a) + identity(a)
    half = matrix_power(a @ a, n // 2)
    return half @ a if n % 2 else half


def _lower_half(a: Array) -> Array:
    return (np.tril(a) + np.tril(a, -1)) / 2


def _between(factor: Array, a: Array) -> Array:
    """`inv(factor) @ a @ inv(factor)ᴴ`, for a Hermitian `a`."""
    return _solve(factor, adjoint(_solve(factor, a)))


_cholesky = Function(
    lambda a: xp_of(a).linalg.cholesky(a),
    pull=lambda _, g, out, a: _between(adjoint(out), hermitian(_lower_half(adjoint(out) @ g))),
    push=lambda _, t, out, a: out @ _lower_half(_between(out, t)),
)


def from_triangle(a: Array, upper: bool) -> Array:
    """The Hermitian matrix that one triangle stands for."""
    return hermitian(np.triu(a) + np.triu(a, 1) if upper else np.tril(a) + np.tril(a, -1))


def as_hermitian(a: Array, upper: bool = False) -> Array:
    """NumPy reads one triangle. Where the other agrees with it, both share the derivative, so that
    a Hermitian matrix has a Hermitian gradient, as in PyTorch and JAX."""
    value = constant(a).astype(np.promote_types(a.dtype, np.float32))
    gap, size = (abs(x).sum((-2, -1), keepdims=True) for x in (value - adjoint(value), value))
    return np.where(gap <= 16 * epsilon(size.dtype) * size, hermitian(a), from_triangle(a, upper))


def cholesky(a: Array, /, *, upper: bool = False) -> Array:
    lower = _cholesky(as_hermitian(a, upper))
    return adjoint(lower) if upper else lower


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"linalg.{f.__name__}": f for f in (solve, solve_triangular, inv, matrix_power, cholesky)},
    "linalg.diagonal": lambda a, *, offset=0: np.diagonal(a, offset, -2, -1),
    "linalg.trace": lambda a, *, offset=0: np.diagonal(a, offset, -2, -1).sum(-1),
    "linalg.matrix_transpose": lambda a: np.swapaxes(a, -1, -2),
}
