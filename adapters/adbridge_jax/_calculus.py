"""JAX's transforms, as the Jacobian tools use them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import subjaxprs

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
