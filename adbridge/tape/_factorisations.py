"""Rules for determinants, eigenvalues, the SVD, QR and the pseudoinverse.

Each is a pushforward alone, whose transpose is the pullback. `t` is the tangent of the matrix `a`.
"""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._base.errors import NoRuleError
from .._base.spec import Array, epsilon
from ._engine import constant
from ._forms import OfMatrices, adjoint, arrays, conj, hermitian, identity, is_complex, xp_of
from ._indexing import take_along_axis
from ._reductions import cumulative_prod, squared
from ._solvers import as_hermitian, from_triangle, inv, solve_triangular

EigResult = namedtuple("EigResult", "eigenvalues eigenvectors")
QRResult = namedtuple("QRResult", "Q R")
SlogdetResult = namedtuple("SlogdetResult", "sign logabsdet")
SVDResult = namedtuple("SVDResult", "U S Vh")


def _diagonal(a: Array) -> Array:
    return np.diagonal(a, 0, -2, -1)


def _trace_of_product(a: Array, b: Array) -> Array:
    return (np.swapaxes(a, -1, -2) * b).sum((-2, -1))


def _over_gaps(values: Array) -> Array:
    """1 / (values[j] - values[i]), with 0 on the diagonal. Where two values are equal, their
    vectors have no derivative, and the infinity here makes that show."""
    same = identity(values[..., None])
    return (1 - same) / (values[..., None, :] - values[..., None] + same)


def _cofactors(a: Array) -> tuple[Array]:
    """The adjugate, which a singular matrix has too."""
    xp = xp_of(a)
    is_singular = (size := xp.linalg.det(a)[..., None, None]) == 0
    found = size * xp.linalg.inv(xp.where(is_singular, identity(a), a))
    if xp is np and not is_singular.any():  # to ask a GPU would be to wait for it
        return (found,)
    u, s, vh = xp.linalg.svd(xp.where(is_singular, a, 0))
    others = xp.where(identity(a) == 1, 1, s[..., None, :]).prod(-1)
    signs = (xp.linalg.det(u) * xp.linalg.det(vh))[..., None, None]
    return (xp.where(is_singular, signs * adjoint(u * others[..., None, :] @ vh), found),)


def _is_false(condition: Array) -> bool:
    """Whether that is known to hold for all. On a GPU or under vmap it is not."""
    return isinstance(condition, np.ndarray | np.generic) and not condition.any()


def _svd_where(is_wanted: Array, a: Array) -> Any:
    """Other matrices get distinct singular values, so that no derivative of theirs is infinite."""
    xp, (rows, columns) = xp_of(a), a.shape[-2:]
    distinct = xp.eye(rows, columns, dtype=a.dtype) * xp.arange(1, columns + 1).astype(a.dtype)
    return svd(np.where(is_wanted, a, distinct), False)


def _push_adjugate(t: Array, a: Array, out: Array) -> list[Array]:
    """The terms of the formula by the inverse cancel as the matrix nears a singular one. There it
    is differentiated in the basis of its singular vectors, with no division."""
    s = svdvals(np.where(np.isfinite(value := constant(a)), value, 0))[..., None, :]
    is_near = s[..., -1:] <= epsilon(s.dtype) ** (1 / 3) * s[..., :1] if a.size else np.False_
    b = inv(np.where(is_near, identity(a), a))
    usual = _trace_of_product(out, t)[..., None, None] * b - b @ t @ out
    if _is_false(is_near):
        return [usual]
    (u, s, vh), same = _svd_where(is_near, a), identity(a) == 1
    factors = np.where(same, 1, s[..., None, :])
    before, after = (
        cumulative_prod(x, axis=-1, include_initial=True)[..., :-1]
        for x in (factors, factors[..., ::-1])
    )
    others = np.where(same, 0, before * after[..., ::-1])  # of all but the two at its indices
    inner = adjoint(u) @ t @ adjoint(vh)
    change = identity(a) * (others @ _diagonal(inner)[..., None]) - others * inner
    signs = (_det(u)[0] * _det(vh)[0])[..., None, None]
    return [np.where(is_near, signs * adjoint(vh) @ change @ adjoint(u), usual)]


_adjugate = OfMatrices(_cofactors, _push_adjugate)
_det = OfMatrices(
    lambda a: [xp_of(a).linalg.det(a)], lambda t, a, out: [_trace_of_product(_adjugate(a)[0], t)]
)


def _push_slogdet(t: Array, a: Array, sign: Array, _: Array) -> list[Array | None]:
    change = _trace_of_product(inv(a), t)
    return [1j * change.imag * sign if is_complex(a) else None, change.real]


def _push_eigh(t: Array, a: Array, w: Array, v: Array) -> list[Array]:
    inner = adjoint(v) @ t @ v
    return [_diagonal(inner).real, v @ (_over_gaps(w) * inner)]


def _push_eig(t: Array, a: Array, w: Array, v: Array) -> list[Array]:
    inner = inv(v) @ t @ v
    change = v @ (_over_gaps(w) * inner)
    change = change - v * (conj(v) * change).real.sum(-2, keepdims=True)  # each keeps its length,
    if is_complex(v) and v.size:  # and its largest element stays real
        largest = np.argmax(abs(v), -2)[..., None, :]
        turn = take_along_axis(change, largest, -2) / take_along_axis(v, largest, -2)
        change = change - 1j * v * turn.imag
    return [_diagonal(inner), change]


def _push_svd(t: Array, a: Array, whole_u: Array, s: Array, whole_vh: Array) -> list[Array]:
    count, row = s.shape[-1], s[..., None, :]
    u, v = whole_u[..., :count], adjoint(whole_vh)[..., :count]
    inner, gaps = adjoint(u) @ t @ v, _over_gaps(s * s)
    du = u @ (2 * gaps * hermitian(inner * row))
    dv = v @ (2 * gaps * hermitian(s[..., None] * inner))
    if is_complex(a):
        du = du + 1j * u * (_diagonal(inner).imag / s)[..., None, :]
    if a.shape[-2] > count:
        du = du + (t @ v - u @ inner) / row
    if a.shape[-1] > count:
        dv = dv + (adjoint(t) @ u - v @ adjoint(inner)) / row

    def completed(thin: Array, change: Array, whole: Array) -> Array:
        """The other columns turn just enough to stay orthogonal."""
        return np.concatenate([change, -thin @ (adjoint(change) @ whole[..., count:])], -1)

    dvh = adjoint(completed(v, dv, adjoint(whole_vh)))
    return [completed(u, du, whole_u), _diagonal(inner).real, dvh]


def _push_qr(t: Array, a: Array, q: Array, r: Array) -> list[Array]:
    """For a matrix that is not wide."""
    t_over_r = adjoint(solve_triangular(r, adjoint(t), "C"))
    inner = adjoint(q) @ t_over_r
    turn = np.tril(inner, -1) - adjoint(np.tril(inner, -1))
    if is_complex(a):
        turn = turn + 1j * identity(r) * inner.imag
    return [q @ (turn - inner) + t_over_r, (inner - turn) @ r]


def _push_pinv(cutoff: Any, t: Array, a: Array, p: Array) -> list[Array]:
    """At a constant rank. No product is larger than `a`."""
    if a.shape[-2] < a.shape[-1]:
        return [adjoint(_push_pinv(cutoff, adjoint(t), adjoint(a), adjoint(p))[0])]
    if np.max(cutoff) > 10 * max(a.shape[-2:]) * epsilon(p.dtype):  # more than rounding errors
        t = t + _truncation(cutoff, t, a)
    left, right = p @ adjoint(p) @ adjoint(t), adjoint(p @ t) @ p
    return [left - left @ a @ p + right - p @ a @ right - p @ t @ p]


def _truncation(cutoff: Any, t: Array, a: Array) -> Array:
    """What cutting off singular values other than 0 adds to the tangent of the rest."""
    s = svdvals(constant(a))
    is_kept = s > xp_of(a).asarray(cutoff)[..., None] * s[..., :1]
    is_pair = is_kept[..., None] != is_kept[..., None, :]
    if _is_false(is_pair):
        return 0
    u, s, vh = _svd_where(np.any(is_pair, (-2, -1), keepdims=True), a)
    large, small = (f(s[..., None], s[..., None, :]) for f in (np.maximum, np.minimum))
    share = np.where(is_pair, small / np.where(is_pair, large**2 - small**2, 1), 0)
    inner = adjoint(u) @ t @ adjoint(vh)
    return u @ (share * (small * inner + large * adjoint(inner))) @ vh


_slogdet = OfMatrices(lambda a: xp_of(a).linalg.slogdet(a), _push_slogdet)
_eigh = OfMatrices(lambda a: xp_of(a).linalg.eigh(a), _push_eigh)
_eig = OfMatrices(lambda a: xp_of(a).linalg.eig(a), _push_eig)
_qr = OfMatrices(lambda a: xp_of(a).linalg.qr(a), _push_qr)


def eigh(a: Array, UPLO: str | None = None) -> Any:
    if UPLO not in (None, "L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return EigResult(*_eigh(from_triangle(a, UPLO == "U") if UPLO else as_hermitian(a)))


def svd(
    a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    is_full = full_matrices and compute_uv
    found = OfMatrices(lambda a: xp_of(a).linalg.svd(a, is_full), _push_svd)(a)
    return SVDResult(*found) if compute_uv else found[1]


def svdvals(x: Array, /) -> Array:
    return svd(x, compute_uv=False)


def qr(a: Array, mode: str = "reduced") -> Any:
    rows, columns = a.shape[-2:]
    if mode not in ("reduced", "r") and (mode != "complete" or rows > columns):
        raise NoRuleError(
            f"adbridge.tape has no rule for qr with mode={mode!r} at this shape. Use 'reduced'."
        )
    q, r = _qr(a[..., :rows])
    if columns > rows:
        r = np.concatenate([r, adjoint(q) @ a[..., rows:]], -1)
    return r if mode == "r" else QRResult(q, r)


def pinv(a: Array, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    cutoff = next(x for x in (rcond, rtol, 1e-15) if x is not None)
    function = OfMatrices(lambda a: [xp_of(a).linalg.pinv(a, cutoff)], partial(_push_pinv, cutoff))
    return function(a)[0]


def lstsq(a: Array, b: Array, rcond: float | None = None) -> tuple[Array, ...]:
    a, b = arrays(a, b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(f"lstsq: the shapes {a.shape} and {b.shape} do not fit.")
    dtype = np.result_type(*(x.dtype if x.dtype.kind in "fc" else float for x in (a, b)))
    a, b = a.astype(dtype), b.astype(dtype)
    s = svdvals(a)
    rcond = np.finfo(s.dtype).eps * max(a.shape) if rcond is None or rcond < 0 else rcond
    x, rank = pinv(a, rcond) @ b, constant(s > rcond * s[:1]).sum(dtype=np.int32)
    residuals = np.atleast_1d(squared(b - a @ x).sum(0))
    # On a GPU or under vmap, the rank is not known here.
    is_deficient = isinstance(rank, np.integer) and rank < a.shape[1]
    return x, residuals[:0] if len(a) <= a.shape[1] or is_deficient else residuals, rank, s


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"linalg.{f.__name__}": f for f in (eigh, lstsq, pinv, qr, svd, svdvals)},
    "linalg.det": lambda a: _det(a)[0],
    "linalg.slogdet": lambda a: SlogdetResult(*_slogdet(a)),
    "linalg.eig": lambda a: EigResult(*_eig(a)),
    "linalg.eigvals": lambda a: _eig(a)[0],
    "linalg.eigvalsh": lambda a, UPLO=None: eigh(a, UPLO)[0],
}
