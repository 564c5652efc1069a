"""The derivatives of the roots that `newton` found, by the implicit function theorem."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from .._base.errors import ArgumentError
from .._base.memory import namespace
from .._base.spec import Array
from .._frameworks.dispatch import adapter_of
from .._frameworks.trees import flatten
from .._ops.python_kernel import op
from ._passes import Passes
from ._solver import Solver

_WHO = "adbridge.newton"
_SINGULAR, _COUPLED = 1, 2
_MOST_BY_FORWARD_MODE = 16
"""The most elements of a parameter that `_isolating` differentiates one by one."""


def differentiable_root(
    solver: Solver,
    f: Callable[..., Array],
    params: Sequence[Any],
    x: Array,
    residual: Array,
    converged: Array,
) -> Array:
    """Give the root its derivatives, and leave its value.

    Each Newton step from the root, with the Jacobian held fixed, makes one more order right. So
    there are two steps, through an op that refuses a third derivative.
    """
    calculus, xp = solver.calculus, solver.xp
    if not calculus.varies(first := f(x, *params)):
        return x
    unit = calculus.constant(np.eye(x.shape[1], dtype=solver.start.source.dtype), x)
    blocks = solver.blocks(x)
    finite = xp.isfinite(blocks).all(2).all(1)
    singular = converged & ~(finite & xp.isfinite(calculus.solve(blocks, xp.ones_like(x))).all(1))
    zero = xp.zeros_like(x[:, :1])
    status = xp.where(singular[:, None], zero + _SINGULAR, zero)
    status = xp.where((converged & _coupled(solver, x, blocks))[:, None], zero + _COUPLED, status)

    def plain(x: Array) -> Array:
        return f(x, *params)

    function: Callable[[Array], Array] = plain
    if solver.mode == "forward" and _is_known_true(~(finite & xp.isfinite(residual).all(1)).all()):
        function = _isolating(solver, f, params, x, converged)
        first = function(x)
    blocks = xp.where((converged & ~singular)[:, None, None], blocks, unit)

    def correction(residual: Array) -> Array:
        change = calculus.solve(blocks, xp.where(converged[:, None], residual, 0))
        return calculus.vanishing(_derivatives_only, xp.concatenate([change, status], 1))[:, :-1]

    x = x - correction(first)
    return x - correction(function(x))


def _is_known_true(condition: Array) -> bool:
    try:
        return bool(condition)
    except TypeError:  # JAX is tracing it
        return False


def _coupled(solver: Solver, x: Array, blocks: Array) -> Array:
    """The rows whose own Jacobians do not explain what a seed that differs by row gives."""
    source, xp = solver.start.source, solver.xp
    values = np.random.default_rng(0).uniform(1, 2, source.shape).astype(source.dtype)
    seed = solver.calculus.constant(values, x)
    found = Passes(_WHO, solver.start.f, x).run(solver.mode, seed[None]).reshape(source.shape)
    terms = (blocks if solver.mode == "forward" else xp.moveaxis(blocks, 1, 2)) * seed[:, None]
    slack = float(ml_dtypes.finfo(source.dtype).eps) ** 0.5 * xp.amax(abs(terms).sum(2), 1)
    return xp.amax(abs(solver.calculus.stop(found) - terms.sum(2)), 1) > slack


def _isolating(
    solver: Solver,
    f: Callable[..., Array],
    params: Sequence[Any],
    x: Array,
    converged: Array,
) -> Callable[[Array], Array]:
    """`f`, such that a failed row's NaN cannot reach the gradients of the parameters.

    Reverse mode would add 0 × NaN to a parameter that all rows share. So a small parameter enters
    by its Taylor series, whose terms forward mode finds row by row. A large one with an entry for
    each row is constant in the failed rows.
    """
    calculus, xp, (given, structure) = solver.calculus, solver.xp, flatten(params)
    adapter = solver.start.adapter
    varying = [
        i
        for i, p in enumerate(given)
        if adapter_of(p) is adapter and adapter.spec(p).dtype.kind == "f"
        if calculus.varies(p)
    ]
    small = [i for i in varying if 0 < adapter.spec(given[i]).size <= _MOST_BY_FORWARD_MODE]

    def call(x: Array, changed: dict[int, Array]) -> Array:
        return f(x, *structure.unflatten(changed.get(i, p) for i, p in enumerate(given)))

    for i in (i for i in varying if i not in small and given[i].shape[0] == x.shape[0]):
        fixed = calculus.stop(given[i])
        kept = converged.reshape((-1, *[1] * (fixed.ndim - 1)))
        seed = xp.where(kept, xp.zeros_like(fixed), xp.ones_like(fixed))
        reach = calculus.pushforwards(lambda p, i=i: call(x, {i: p}), fixed)(seed[None])[0]  # type: ignore[misc]
        if not (xp.where(converged[:, None], calculus.stop(reach), 0) != 0).any():
            given[i] = xp.where(kept, given[i], fixed)
    if not small:
        return lambda x: call(x, {})
    theta = xp.concatenate([given[i].reshape(-1) for i in small])
    centre = calculus.stop(theta)
    step, units = (
        theta - centre,
        calculus.constant(np.eye(len(centre), dtype=adapter.spec(theta).dtype), x),
    )

    def at(x: Array, theta: Array) -> Array:
        changed, start = {}, 0
        for i in small:
            end = start + adapter.spec(given[i]).size
            changed[i], start = theta[start:end].reshape(given[i].shape), end
        return call(x, changed)

    def slopes(x: Array, theta: Array) -> Array:
        return calculus.pushforwards(lambda theta: at(x, theta), theta)(units)

    def along(terms: Array) -> Array:
        masked = xp.where(converged[:, None], terms, 0)
        return (masked * step.reshape((-1, *[1] * (masked.ndim - 1)))).sum(0)

    curvature = calculus.stop(calculus.pushforwards(lambda theta: slopes(x, theta), centre)(units))
    return lambda x: at(x, centre) + along(slopes(x, centre) + along(curvature) / 2)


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
