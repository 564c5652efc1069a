"""Rules for products of matrices, and for linear algebra."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .._base.errors import NoRuleError
from .._base.spec import Array
from ._forms import Function, conj, operand, sum_to, xp_of
from ._reductions import Axes, root, squared


def _adjoint(a: Array) -> Array:
    return conj(np.swapaxes(a, -1, -2))


def _like(g: Array, x: Array) -> Array:
    return sum_to(g, x.shape, x.dtype)


_product: Function = Function(
    lambda a, b: a @ b,
    pull=lambda i, g, out, a, b: _like(_adjoint(a) @ g, b) if i else _like(g @ _adjoint(b), a),
    push=lambda i, t, out, a, b: a @ t if i else t @ b,
)


def _pull_solve(i: int, g: Array, out: Array, a: Array, b: Array) -> Array:
    back = _solve(_adjoint(a), g)
    return _like(back, b) if i else _like(-back @ _adjoint(out), a)


def _solve_arrays(a: Array, b: Array) -> Array:
    """CuPy's `solve` does not broadcast the batch axes."""
    xp, batch = xp_of(a, b), np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return xp.linalg.solve(*(xp.broadcast_to(m, batch + m.shape[-2:]) for m in (a, b)))


_solve: Function = Function(
    _solve_arrays,
    pull=_pull_solve,
    push=lambda i, t, out, a, b: _solve(a, t if i else -t @ out),
)


def _lower_half(a: Array) -> Array:
    return (np.tril(a) + np.tril(a, -1)) / 2


def _hermitian(a: Array) -> Array:
    return (a + _adjoint(a)) / 2


def _between(factor: Array, a: Array) -> Array:
    """`inv(factor) @ a @ inv(factor)ᴴ`, for a Hermitian `a`."""
    return _solve(factor, _adjoint(_solve(factor, a)))


_cholesky = Function(
    lambda a: xp_of(a).linalg.cholesky(a),
    pull=lambda _, g, out, a: _between(_adjoint(out), _hermitian(_lower_half(_adjoint(out) @ g))),
    push=lambda _, t, out, a: out @ _lower_half(_between(out, t)),
)


def matmul(a: Array, b: Array, /) -> Array:
    a, b = operand(a), operand(b)
    if not (np.ndim(a) and np.ndim(b)):
        raise ValueError("matmul: a scalar has no matrix product. Use *.")
    result = _product(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    return result[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)]


def tensordot(a: Array, b: Array, /, axes: Any = 2) -> Array:
    a, b = operand(a), operand(b)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    if (inner := [a.shape[i] for i in left]) != [b.shape[i] for i in right]:
        raise ValueError(f"tensordot: axes {axes} of {a.shape} and {b.shape} differ in size.")
    a, b = np.moveaxis(a, left, range(-len(left), 0)), np.moveaxis(b, right, range(len(right)))
    rows, columns, size = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(inner)
    flat = _product(a.reshape(math.prod(rows), size), b.reshape(size, math.prod(columns)))
    return flat.reshape(rows + columns)


def dot(a: Array, b: Array, /) -> Array:
    if not (np.ndim(a) and np.ndim(b)):
        return np.multiply(a, b)
    return tensordot(a, b, (-1, -min(2, np.ndim(b))))


def vecdot(a: Array, b: Array, /, *, axis: int = -1) -> Array:
    return matmul(
        conj(np.moveaxis(a, axis, -1))[..., None, :], np.moveaxis(b, axis, -1)[..., None]
    )[..., 0, 0]


def solve(a: Array, b: Array, /) -> Array:
    b = operand(b)
    return _solve(a, b[:, None])[..., 0] if b.ndim == 1 else _solve(a, b)


def cholesky(a: Array, /, *, upper: bool = False) -> Array:
    """Of the Hermitian part of `a`, as in JAX, so that the gradient is Hermitian and exact."""
    lower = _cholesky(_hermitian(a))
    return _adjoint(lower) if upper else lower


def vector_norm(x: Array, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    if math.isinf(ord):
        return (np.max if ord > 0 else np.min)(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return (x != 0).astype(x.real.dtype).sum(axis, keepdims=keepdims)
    return root((squared(x) if ord == 2 else abs(x) ** ord).sum(axis, keepdims=keepdims), ord)


def norm(x: Array, /, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Array:
    of_matrices = x.ndim > 1 if axis is None else np.size(axis) > 1
    if of_matrices and ord not in (None, "fro"):
        raise NoRuleError(f"adbridge.tape: of matrix norms, only 'fro' has a rule; not {ord!r}.")
    return vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord in (None, "fro") else ord)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (matmul, tensordot, dot, vecdot)},
    **{
        f"linalg.{f.__name__}": f
        for f in (matmul, tensordot, vecdot, solve, cholesky, vector_norm, norm)
    },
    **dict.fromkeys(("outer", "linalg.outer"), lambda a, b: np.ravel(a)[:, None] * np.ravel(b)),
    "trace": lambda a, *args, **options: np.diagonal(a, *args, **options).sum(-1),
    "linalg.diagonal": lambda a, *, offset=0: np.diagonal(a, offset, -2, -1),
    "linalg.trace": lambda a, *, offset=0: np.diagonal(a, offset, -2, -1).sum(-1),
    "linalg.matrix_transpose": lambda a: np.swapaxes(a, -1, -2),
    "linalg.inv": lambda a: _solve(
        a, xp_of(a).broadcast_to(xp_of(a).eye(a.shape[-1], dtype=a.dtype), a.shape)
    ),
}
