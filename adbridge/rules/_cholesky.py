"""The Cholesky factor L of A = L Lᴴ.

Write Φ for the lower triangle with its diagonal halved. For a change V of A, the factor changes by
L P(V), where P(V) = Φ(L⁻¹ V L⁻ᴴ). Differentiating A = L Lᴴ once more gives the second derivative,
-L Φ(P(V) P(W)ᴴ + P(W) P(V)ᴴ). The pullbacks are the adjoints of these.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

import adbridge
from adbridge import Spec, namespace


class NotPositiveDefiniteError(adbridge.Error, np.linalg.LinAlgError):
    """`cholesky` was given a matrix that has no such factor."""


def _like_input(a: Spec) -> Spec:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or a.dtype.char not in "fdFD":
        raise adbridge.ArgumentError(
            f"cholesky: 'a' is {a}. Pass square matrices, real or complex, of 32 or 64 bits."
        )
    return a


def _samples() -> Iterator[Any]:
    yield np.array([[4.0, 1], [1, 3]])
    yield (np.array([[[4, 1j], [-1j, 3]]], np.complex64),), {"upper": True}


@adbridge.op(out=_like_input, strides="any", samples=_samples, name="adbridge.rules.cholesky")
def cholesky(a: Any, *, upper: bool = False, check: bool = True) -> Any:
    """The Cholesky factor of the Hermitian part of each matrix in `a`.

    A matrix that is not positive definite is an error. With `check=False` its factor is NaN, and
    nothing waits for the device.
    """
    xp = namespace(a)
    factor = _factorise(_hermitian(a))
    good = (factor.diagonal(0, -2, -1).real > 0).all(-1) & xp.isfinite(factor).all((-2, -1))
    if check and not good.all():
        index = tuple(xp.argwhere(~good)[0].tolist()) if good.ndim else ()
        which = f"the matrix at batch index {index}" if index else "the matrix"
        raise NotPositiveDefiniteError(
            f"cholesky: {which} in 'a' is not positive definite. Add a little to its diagonal, "
            "or pass check=False to get NaN."
        )
    return _flip(xp.where(good[..., None, None], factor, xp.nan), upper)


def _factorise(a: Any) -> Any:
    """CuPy goes on past a bad matrix. NumPy gives up on the batch, so halve it to find the rest."""
    with contextlib.suppress(np.linalg.LinAlgError):
        return namespace(a).linalg.cholesky(a)
    matrices = a.reshape(-1, *a.shape[-2:])
    if len(matrices) == 1:
        return namespace(a).full_like(a, np.nan)
    halves = namespace(a).array_split(matrices, 2)
    return namespace(a).concatenate([_factorise(half) for half in halves]).reshape(a.shape)


def _adjoint(a: Any) -> Any:
    return a.swapaxes(-1, -2).conj()


def _flip(a: Any, upper: bool) -> Any:
    return _adjoint(a) if upper else a


def _hermitian(a: Any) -> Any:
    return (a + _adjoint(a)) / 2


def _phi(a: Any) -> Any:
    xp = namespace(a)
    return (xp.tril(a) + xp.tril(a, -1)) / 2


def _solve(triangle: Any, b: Any, lower: bool) -> Any:
    """A batched triangular solve. SciPy's would loop over the batch in Python."""
    xp, half = namespace(b), triangle.shape[-1] // 2
    if not b.size:  # CuPy's solver refuses an empty batch
        return b
    if xp is not np:
        from cupyx.scipy.linalg import solve_triangular

        return solve_triangular(*xp.broadcast_arrays(triangle, b), lower=lower)
    if half == 0:
        with np.errstate(invalid="ignore"):  # a factor of NaN, from check=False
            return b / triangle
    first, second = (slice(half), slice(half, None))[:: 1 if lower else -1]
    known = _solve(triangle[..., first, first], b[..., first, :], lower)
    rest = b[..., second, :] - triangle[..., second, first] @ known
    parts = [known, _solve(triangle[..., second, second], rest, lower)]
    return np.concatenate(parts[:: 1 if lower else -1], -2)


def _p(factor: Any, change: Any) -> Any:
    return _phi(_solve(factor, _adjoint(_solve(factor, _hermitian(change), True)), True))


def _p_adjoint(factor: Any, seed: Any) -> Any:
    upper = _adjoint(factor)
    return _hermitian(_solve(upper, _adjoint(_solve(upper, _phi(seed), False)), False))


def _pull(factor: Any, cotangent: Any, upper: bool) -> Any:
    return _p_adjoint(factor, _adjoint(factor) @ _flip(cotangent, upper))


@cholesky.pullback(reads=("out",))
def _(a: Any, out: Any, *, upper: bool) -> Any:
    return _pull(_flip(out.value, upper), out.grad, upper)


@cholesky.pushforward(reads=("out",))
def _(a: Any, out: Any, *, upper: bool) -> Any:
    factor = _flip(out.value, upper)
    return _flip(factor @ _p(factor, a.tangent), upper)


@cholesky.vjp_op.pullback(reads=("a", "g"))
def _(a: Any, g: Any, out: Any, *, upper: bool) -> Any:
    factor = cholesky(a.value, check=False)
    p, m = _p(factor, out.grad), _phi(_adjoint(factor) @ _flip(g.value, upper))
    return _p_adjoint(factor, -(m + _adjoint(m)) @ p), _flip(factor @ p, upper)


@cholesky.jvp_op.pushforward(reads=("a", "v"))
def _(a: Any, v: Any, out: Any, *, upper: bool) -> Any:
    factor = cholesky(a.value, check=False)
    cross = _p(factor, v.value) @ _adjoint(_p(factor, a.tangent))
    return _flip(factor @ (_p(factor, v.tangent) - _phi(cross + _adjoint(cross))), upper)


@cholesky.batching
def _(a: Any, *, upper: bool, check: bool) -> Any:
    return cholesky(a, upper=upper, check=check)


@cholesky.vjp_op.batching
def _(a: Any, g: Any, *, upper: bool) -> Any:
    return _pull(cholesky(a, check=False), g, upper)


@cholesky.jvp_op.batching
def _(a: Any, v: Any, *, upper: bool) -> Any:
    factor = cholesky(a, check=False)
    return _flip(factor @ _p(factor, v), upper)
