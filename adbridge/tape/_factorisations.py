"""Rules for determinants, eigenvalues, the SVD, QR and the pseudoinverse.

Each is a pushforward alone, whose transpose is the pullback. `t` is the tangent of the matrix `a`.
"""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable
from typing import Any

import numpy as np

from .._base.errors import NoRuleError
from .._base.spec import Array
from ._forms import OfMatrices, adjoint, arrays, conj, hermitian, identity, is_complex, xp_of
from ._indexing import take_along_axis
from ._reductions import squared
from ._solvers import inv, solve_triangular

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


_adjugate = OfMatrices(
    _cofactors,
    lambda t, a, out: [_trace_of_product(out, t)[..., None, None] * (b := inv(a)) - b @ t @ out],
)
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


def _push_pinv(t: Array, a: Array, p: Array) -> list[Array]:
    """At a constant rank."""
    left, right = p @ adjoint(t @ p), adjoint(p @ t) @ p
    return [left - (left @ a) @ p + right - p @ (a @ right) - p @ t @ p]


_slogdet = OfMatrices(lambda a: xp_of(a).linalg.slogdet(a), _push_slogdet)
_eigh = OfMatrices(lambda a: xp_of(a).linalg.eigh(a), _push_eigh)
_eig = OfMatrices(lambda a: xp_of(a).linalg.eig(a), _push_eig)
_qr = OfMatrices(lambda a: xp_of(a).linalg.qr(a), _push_qr)


def eigh(a: Array, UPLO: str | None = None) -> Any:
    """Of the Hermitian part of `a`, as in JAX; or of the matrix that one triangle stands for."""
    if UPLO not in (None, "L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    if UPLO:
        a = np.tril(a) + np.tril(a, -1) if UPLO == "L" else np.triu(a) + np.triu(a, 1)
    return EigResult(*_eigh(hermitian(a)))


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
    return OfMatrices(lambda a: [xp_of(a).linalg.pinv(a, cutoff)], _push_pinv)(a)[0]


def lstsq(a: Array, b: Array, rcond: float | None = None) -> tuple[Array, ...]:
    a, b = arrays(a, b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(f"lstsq: the shapes {a.shape} and {b.shape} do not fit.")
    s = svdvals(a)
    rcond = np.finfo(s.dtype).eps * max(a.shape) if rcond is None or rcond < 0 else rcond
    x, rank = pinv(a, rcond) @ b, np.count_nonzero(s > rcond * s[:1])
    residuals = np.atleast_1d(squared(b - a @ x).sum(0))
    # On a GPU or under vmap, the rank is not known here.
    is_deficient = isinstance(rank, int | np.integer) and rank < a.shape[1]
    return x, residuals[:0] if len(a) <= a.shape[1] or is_deficient else residuals, rank, s


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"linalg.{f.__name__}": f for f in (eigh, lstsq, pinv, qr, svd, svdvals)},
    "linalg.det": lambda a: _det(a)[0],
    "linalg.slogdet": lambda a: SlogdetResult(*_slogdet(a)),
    "linalg.eig": lambda a: EigResult(*_eig(a)),
    "linalg.eigvals": lambda a: _eig(a)[0],
    "linalg.eigvalsh": lambda a, UPLO=None: eigh(a, UPLO)[0],
}
