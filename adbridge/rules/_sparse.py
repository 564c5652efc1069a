"""The product of a sparse matrix with a vector or a matrix. It is linear in each."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

import adbridge
from adbridge import ArgumentError, Spec, namespace

Shape = tuple[int, int]


def sparse_matvec(a: Any, x: Any, *, values: Any = None) -> Any:
    """`a @ x`, for a SciPy or CuPy sparse matrix `a` and an array `x` of any framework.

    `values` stands in for `a.data` of a CSR, CSC or COO matrix, and has a derivative.
    """
    if not hasattr(a, "tocsr") or len(a.shape) != 2:
        raise ArgumentError(
            f"sparse_matvec: 'a' is a {type(a).__name__}. Pass a 2-d sparse matrix."
        )
    if not hasattr(x, "dtype"):
        raise ArgumentError(f"sparse_matvec: 'x' is a {type(x).__name__}. Pass an array.")
    if values is not None and (
        a.format not in ("csr", "csc", "coo") or values.shape != a.data.shape
    ):
        raise ArgumentError(
            f"sparse_matvec: 'values' has shape {tuple(values.shape)}, and 'a' is {a.format} with "
            f"{a.nnz} stored values. Pass one for each, of a CSR, CSC or COO matrix."
        )
    by_columns = a.format == "csc"
    if values is not None and a.format == "coo":  # converting it would merge repeated entries
        xp = namespace(a.row)
        order = xp.argsort(a.row)
        indices, starts = a.col[order], xp.searchsorted(a.row[order], xp.arange(a.shape[0] + 1))
        values = values[_beside(x, order)]
    else:
        a = a if by_columns or a.format == "csr" else a.tocsr()
        indices, starts = a.indices, a.indptr
    if values is None:
        values = _beside(x, a.data, like=True)
    shape = int(a.shape[0]), int(a.shape[1])
    return product(
        values, _beside(x, indices), _beside(x, starts), x, shape=shape, by_columns=by_columns
    )


def _beside(x: Any, array: Any, like: bool = False) -> Any:
    """A copy in the framework of `x`; with `like`, in its precision.

    A copy, because SciPy sorts a matrix in place at times, which would change its gradient.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        tensor = torch.as_tensor(array, device=x.device)
        if like and (x.is_floating_point() or x.is_complex()):
            dtype = (
                torch.promote_types(x.dtype, torch.complex64) if tensor.is_complex() else x.dtype
            )
            return tensor.to(dtype, copy=True)
        return tensor.clone()
    if not like:
        array = array.astype(np.int32 if max(array.size, *x.shape) < 2**31 else np.int64)
    elif x.dtype.kind in "fc":
        array = array.astype(
            np.result_type(x.dtype, np.complex64) if array.dtype.kind == "c" else x.dtype
        )
    if isinstance(x, adbridge.tape.Variable):
        x = x.value
    library = type(x).__module__.partition(".")[0]
    if library in ("numpy", "cupy"):
        return adbridge.convert(array, library)
    if isinstance(array, np.ndarray):
        return x.__array_namespace__().array(array)  # JAX then puts it wherever `x` is
    return adbridge.convert(array, "jax")


def _result(values: Spec, indices: Spec, starts: Spec, x: Spec, *, shape: Shape) -> Spec:
    if x.ndim not in (1, 2) or x.shape[0] != shape[1]:
        raise ArgumentError(
            f"sparse_matvec: 'a' is {shape[0]} x {shape[1]}, but 'x' is {x}. "
            f"Pass a vector or a matrix with {shape[1]} rows."
        )
    if x.dtype.char not in "fdFD" or values.dtype.char not in "fdFD":
        raise ArgumentError(
            f"sparse_matvec: 'x' is {x} and the values are {values}. "
            "Cast both to floats of 32 or 64 bits."
        )
    return Spec((shape[0], *x.shape[1:]), np.result_type(values.dtype, x.dtype))


class _Pattern:
    """The stored positions of a compressed matrix, and the three products over them."""

    def __init__(self, indices: Any, starts: Any, shape: Shape, by_columns: bool) -> None:
        self.indices, self.starts, self.shape, self.by_columns = indices, starts, shape, by_columns
        self.xp = namespace(indices)

    def matrix(self, values: Any) -> Any:
        if self.xp is np:
            from scipy import sparse
        else:
            from cupyx.scipy import sparse
        make = sparse.csc_matrix if self.by_columns else sparse.csr_matrix
        # CuPy merges repeated entries in place.
        return make((values, self.indices, self.starts), self.shape, copy=self.xp is not np)

    def forward(self, values: Any, x: Any) -> Any:
        return self.matrix(values) @ x

    def adjoint(self, values: Any, g: Any) -> Any:
        return self.matrix(values.conj()).T @ g

    def sample(self, g: Any, x: Any) -> Any:
        """`g xᴴ` at the stored positions; a column at a time, to stay within their memory."""
        xp = self.xp
        runs = xp.searchsorted(self.starts, xp.arange(self.indices.size), side="right") - 1
        rows, columns = (self.indices, runs) if self.by_columns else (runs, self.indices)
        total = xp.zeros(self.indices.size, xp.result_type(g, x))
        for left, right in zip(xp.atleast_2d(g.T), xp.atleast_2d(x.T), strict=True):
            total += left[rows] * right[columns].conj()
        return total


def _add(dual: Any, gradient: Any) -> None:
    dual.grad += gradient if dual.dtype.kind == "c" else gradient.real


@adbridge.op(out=_result, name="adbridge.rules.sparse_matvec")
def product(
    values: Any, indices: Any, starts: Any, x: Any, *, shape: Shape, by_columns: bool
) -> Any:
    return _Pattern(indices, starts, shape, by_columns).forward(values, x)


@product.pullback(reads=("values", "indices", "starts", "x"))
def _(values: Any, indices: Any, starts: Any, x: Any, out: Any, **static: Any) -> None:
    pattern = _Pattern(indices.value, starts.value, **static)
    if values.active:
        _add(values, pattern.sample(out.grad, x.value))
    if x.active:
        _add(x, pattern.adjoint(values.value, out.grad))


@product.pushforward(reads=("values", "indices", "starts", "x"))
def _(values: Any, indices: Any, starts: Any, x: Any, out: Any, **static: Any) -> None:
    pattern = _Pattern(indices.value, starts.value, **static)
    if values.active:
        out.tangent += pattern.forward(values.tangent, x.value)
    if x.active:
        out.tangent += pattern.forward(values.value, x.tangent)


@product.vjp_op.pullback
def _(values: Any, indices: Any, starts: Any, x: Any, g: Any, out: Any, **static: Any) -> None:
    pattern, u, v = _Pattern(indices.value, starts.value, **static), out[0].grad, out[1].grad
    if values.active:
        _add(values, pattern.sample(g.value, v))
    _add(x, pattern.adjoint(u, g.value))
    _add(g, pattern.forward(u, x.value) + pattern.forward(values.value, v))


@product.jvp_op.pushforward
def _(
    values: Any, indices: Any, starts: Any, x: Any, u: Any, v: Any, out: Any, **static: Any
) -> None:
    pattern = _Pattern(indices.value, starts.value, **static)
    for left, right in [
        (u.tangent, x.value),
        (u.value, x.tangent),
        (values.tangent, v.value),
        (values.value, v.tangent),
    ]:
        out.tangent += pattern.forward(left, right)
