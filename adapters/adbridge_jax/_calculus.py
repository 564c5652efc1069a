"""JAX's transforms, as the Jacobian tools use them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, subjaxprs

from adbridge.adapter import Array, Calculus

from ._primitive import call_p

Function = Callable[[Array], Array]
_MOST_UNROLLED = 8


class JaxCalculus(Calculus):
    def namespace(self, like: Array) -> Any:
        return jnp

    def constant(self, values: Array, like: Array) -> Array:
        with jax.ensure_compile_time_eval():
            return jnp.array(values)

    def pushforwards(self, f: Function, x: Array) -> Function:
        return jax.vmap(lambda tangent: jax.jvp(f, (x,), (tangent,))[1])

    def pullbacks(self, f: Function, x: Array) -> tuple[Array, Function]:
        value, pull = jax.vjp(f, x)
        return value, jax.vmap(lambda cotangent: pull(cotangent)[0])

    def rehearse(self, f: Function, x: Array) -> None:
        if not isinstance(jnp.add(x, 0), jax.core.Tracer):
            return
        due = [jax.make_jaxpr(f)(x).jaxpr]
        for jaxpr in due:
            due += subjaxprs(jaxpr)
            for equation in jaxpr.eqns:
                if equation.primitive is call_p:
                    call = equation.params["call"]
                    call.require(call.op.devices[0])

    def stop(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def varies(self, x: Array) -> bool:
        return isinstance(x, jax.core.Tracer)

    def vanishing(self, f: Function, x: Array) -> Array:
        """Under jit nobody knows yet whether a derivative is wanted. If none is, XLA drops `x`."""
        zero = jax.custom_jvp(lambda y: jnp.zeros_like(y))
        zero.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
        return zero(x)

    def with_operands(self, change: Function, f: Function, x: Array) -> Array:
        try:
            traced = jax.make_jaxpr(f)(x)
        except jax.errors.JAXTypeError:  # an eager `f` that branches on values
            return f(x)
        return _evaluate(traced, [x], [False], change)[0]

    def solve(self, a: Array, b: Array) -> Array:
        n = a.shape[-1]
        if n > _MOST_UNROLLED:
            return jnp.linalg.solve(a, b[..., None])[..., 0]
        # For small systems LAPACK's cost is in its calls. Factoring [a | b] makes one of three.
        upper = jax.lax.linalg.lu(jnp.concatenate([a, b[..., None]], -1))[0]
        x: dict[int, Array] = {}
        for i in reversed(range(n)):
            x[i] = (upper[:, i, n] - sum(upper[:, i, j] * x[j] for j in x)) / upper[:, i, i]
        return jnp.stack([x[i] for i in range(n)], -1)

    def while_loop(self, go_on: Any, step: Any, state: Any) -> Any:
        if any(isinstance(x, jax.core.Tracer) for x in (*state, go_on(state))):
            return jax.lax.while_loop(go_on, step, state)
        return super().while_loop(go_on, step, state)  # an eager call compiles no loop

    def sparse(self, pattern: Any, like: Array) -> Function:
        from jax.experimental.sparse import BCOO

        places = self.constant(np.stack(pattern.tocoo().coords, axis=1), like)
        return lambda values: BCOO(
            (values, places), shape=pattern.shape, indices_sorted=True, unique_indices=True
        )


def _evaluate(traced: Any, args: Any, are_outside: Any, change: Function) -> list[Array]:
    """As `eval_jaxpr`, with `change` on each float that does not depend on the arguments."""
    jaxpr, values, outside = traced.jaxpr, dict[Any, Array](), set[Any]()

    def read(atom: Any) -> Array:
        return atom.val if isinstance(atom, Literal) else values[atom]

    def write(variable: Any, value: Array, is_outside: bool) -> None:
        is_float = is_outside and jnp.issubdtype(variable.aval.dtype, jnp.inexact)
        values[variable] = change(jnp.asarray(value)) if is_float else value
        outside.update([variable] * is_outside)

    for variable, value in zip(jaxpr.constvars, traced.consts, strict=True):
        write(variable, value, True)
    for variable, value, is_outside in zip(jaxpr.invars, args, are_outside, strict=True):
        write(variable, value, False)
        outside.update([variable] * is_outside)
    for equation in jaxpr.eqns:
        operands, primitive = [*map(read, equation.invars)], equation.primitive
        flags = [isinstance(x, Literal) or x in outside for x in equation.invars]
        if primitive.name == "jit":  # it may have constants of its own
            results = _evaluate(equation.params["jaxpr"], operands, flags, change)
        else:
            results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            results = results if primitive.multiple_results else [results]
        for variable, value in zip(equation.outvars, results, strict=True):
            write(variable, value, all(flags))
    return [*map(read, jaxpr.outvars)]
