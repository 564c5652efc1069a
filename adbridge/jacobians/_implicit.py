"""The derivatives of the roots that `newton` found, by the implicit function theorem."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from .._base.errors import ArgumentError
from .._base.memory import namespace
from .._base.spec import Array
from .._frameworks.calculus import Function
from .._ops.python_kernel import op
from ._failed_rows import without_failed_rows
from ._passes import Passes
from ._solver import Solver

_WHO = "adbridge.newton"
_SINGULAR, _COUPLED = 1, 2


def differentiable_root(solver: Solver, f: Function, x: Array, converged: Array) -> Array:
    """Give the root its derivatives, and leave its value.

    Each Newton step from the root, with the Jacobian held fixed, makes one more order right. So
    there are two steps, through an op that refuses a third derivative.
    """
    calculus, xp = solver.calculus, solver.xp
    if not calculus.varies(first := f(x)):
        return x
    unit = calculus.constant(np.eye(x.shape[1], dtype=solver.start.source.dtype), x)
    blocks = solver.blocks(x)
    finite = xp.isfinite(blocks).all(2).all(1)
    singular = converged & ~(finite & xp.isfinite(calculus.solve(blocks, xp.ones_like(x))).all(1))
    zero = xp.zeros_like(x[:, :1])
    status = xp.where(singular[:, None], zero + _SINGULAR, zero)
    status = xp.where((converged & _coupled(solver, x, blocks))[:, None], zero + _COUPLED, status)
    if (function := without_failed_rows(solver, f, x, converged)) is not f:
        first = function(x)
    blocks = xp.where((converged & ~singular)[:, None, None], blocks, unit)

    def correction(residual: Array) -> Array:
        change = calculus.solve(blocks, xp.where(converged[:, None], residual, 0))
        return calculus.vanishing(_derivatives_only, xp.concatenate([change, status], 1))[:, :-1]

    x = x - correction(first)
    return x - correction(function(x))


def _coupled(solver: Solver, x: Array, blocks: Array) -> Array:
    """The rows whose own Jacobians do not explain what a seed that differs by row gives."""
    source, xp = solver.start.source, solver.xp
    values = np.random.default_rng(0).uniform(1, 2, source.shape).astype(source.dtype)
    seed = solver.calculus.constant(values, x)
    found = Passes(_WHO, solver.start.f, x).run(solver.mode, seed[None]).reshape(source.shape)
    terms = (blocks if solver.mode == "forward" else xp.moveaxis(blocks, 1, 2)) * seed[:, None]
    slack = float(ml_dtypes.finfo(source.dtype).eps) ** 0.5 * xp.amax(abs(terms).sum(2), 1)
    return xp.amax(abs(solver.calculus.stop(found) - terms.sum(2)), 1) > slack


@op(out=lambda x: x, batched=True, strides="any", name=_WHO)
def _derivatives_only(x: Any, out: Any) -> None:
    """Zero, with the first and second derivatives of the identity. The last column has a status."""


def _passed(x: Any, derivative: Array) -> Array:
    """A singular row has no derivative. It gives NaN, but only where it is asked for one."""
    status = x.value[..., -1:]
    if (status == _COUPLED).any():
        raise ArgumentError(
            f"{_WHO}: a row of f(x) depends on other rows of x, so its derivative would be wrong. "
            "Make the coupled unknowns one row, by reshaping 'x0'."
        )
    xp = namespace(derivative)
    return xp.where((status == _SINGULAR) & (derivative != 0), xp.nan, derivative)


_derivatives_only.pullback(lambda x, out: _passed(x, out.grad))
_derivatives_only.pushforward(lambda x, out: _passed(x, x.tangent))
_derivatives_only.vjp_op.pullback(lambda x, g, out: (None, _passed(x, out.grad)))
_derivatives_only.jvp_op.pushforward(lambda x, v, out: _passed(x, v.tangent))
