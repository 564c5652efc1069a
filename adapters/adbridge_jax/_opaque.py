"""A function with rules of its own, which keeps them under every transform.

`jax.custom_vjp` has no forward mode, a `jax.custom_jvp` is inlined by partial evaluation, and
`linear_call` has no batching rule. In all trees here, `None` is a derivative that is zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from adbridge.adapter import mask_of, pick, spread

from ._primitive import unless_zero, with_symbolic_zeros

opaque_p = Primitive("adbridge_loop")
opaque_p.multiple_results = True


@dataclass(frozen=True, eq=False)
class _Rules:
    """On flat lists. The arguments after the first `fixed` ones are linear."""

    jaxpr: ClosedJaxpr
    fixed: int
    jvp: Callable[[list[Any], list[Any]], tuple[list[Any], list[Any]]]
    transpose: Callable[[list[Any], list[Any]], list[Any]]

    def run(self, *args: Any) -> list[Any]:
        return jaxpr_as_fun(self.jaxpr)(*args)


def is_inexact(x: Any) -> bool:
    """It takes JAX's keys too."""
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _of_some(f: Callable[[list[Any]], Any], args: Sequence[Any], mask: Sequence[bool]) -> Any:
    def partial(*some: Any) -> Any:
        given = spread(some, mask)
        results = f([x if own is None else own for x, own in zip(args, given, strict=True)])
        return [y if is_inexact(y) else None for y in results], results

    return partial


def jvp_of(f: Callable[[list[Any]], Any], args: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The results and their tangents, for a function from a list to a list."""
    mask = mask_of(tangents)
    some = [*pick(args, mask)], [*pick(tangents, mask)]
    return jax.jvp(_of_some(f, args, mask), *some, has_aux=True)[:0:-1]


def vjp_of(
    f: Callable[[list[Any]], Any], args: Sequence[Any], seeds: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    def seeded(args: list[Any]) -> list[Any]:
        return [*pick(f(args), mask_of(seeds))]

    pull = jax.vjp(_of_some(seeded, args, wanted), *pick(args, wanted), has_aux=True)[1]
    return [*spread(pull([*pick(seeds, mask_of(seeds))]), wanted)]


def opaque(
    run: Callable[[Any, Any], Any],
    fixed: Any,
    linear: Any = (),
    *,
    jvp: Callable[[Any, Any], tuple[Any, Any]] | None = None,
    transpose: Callable[[Any, Any], Any] | None = None,
) -> Any:
    """`run(fixed, linear)`. No function here may close over a tracer.

    `jvp` gets that pair and its tangents; without it, `run` is differentiated. `transpose` gets
    `fixed` and the cotangents, and gives those of `linear`."""
    given: Any
    results: Any
    leaves, given = jax.tree.flatten((fixed, linear))
    jaxpr, shapes = jax.make_jaxpr(run, return_shape=True)(fixed, linear)
    results, (of_fixed, of_linear) = jax.tree.structure(shapes), given.children()

    def flat_jvp(args: list[Any], tangents: list[Any]) -> Any:
        if not jvp:
            return jvp_of(lambda args: jaxpr_as_fun(jaxpr)(*args), args, tangents)
        return tuple(map(results.flatten_up_to, jvp(*map(given.unflatten, (args, tangents)))))

    def flat_transpose(args: list[Any], cotangents: list[Any]) -> list[Any]:
        assert transpose
        found = transpose(of_fixed.unflatten(args), results.unflatten(cotangents))
        return of_linear.flatten_up_to(found)

    rules = _Rules(jaxpr, of_fixed.num_leaves, flat_jvp, flat_transpose)
    return results.unflatten(opaque_p.bind(*leaves, rules=rules))


def _jvp(args: Sequence[Any], tangents: Sequence[Any], *, rules: _Rules) -> Any:
    results, found = rules.jvp([*args], unless_zero(tangents))
    return results, with_symbolic_zeros(results, found)


def _transpose(cotangents: Sequence[Any], *args: Any, rules: _Rules) -> list[Any]:
    found = rules.transpose([*args[: rules.fixed]], unless_zero(cotangents))
    pairs = zip(args, [*[None] * rules.fixed, *found], strict=True)
    return [g if ad.is_undefined_primal(x) else None for x, g in pairs]


def _batch(args: Sequence[Any], dims: Sequence[int | None], *, rules: _Rules) -> Any:
    """The linear arguments all get the axis, so that JAX sums their cotangents itself."""
    size, count = (
        next(x.shape[d] for x, d in zip(args, dims, strict=True) if d is not None),
        rules.fixed,
    )
    linear = [
        batching.bdim_at_front(x, d, size) for x, d in zip(args[count:], dims[count:], strict=True)
    ]
    axes = [*dims[:count], *[0] * len(linear)]

    def jvp(primals: Any, tangents: Any) -> Any:
        flat = ([*fixed, *linear] for fixed, linear in (primals, tangents))
        return jax.vmap(rules.jvp, (axes, axes), axis_size=size)(*flat)

    results = opaque(
        lambda fixed, linear: jax.vmap(rules.run, (*axes,))(*fixed, *linear),
        [*args[:count]],
        linear,
        jvp=jvp,
        transpose=jax.vmap(rules.transpose, (axes[:count], 0), axis_size=size),
    )
    return results, [0] * len(results)


opaque_p.def_impl(lambda *args, rules: jax.jit(rules.run)(*args))
opaque_p.def_effectful_abstract_eval(lambda *_, rules: (rules.jaxpr.out_avals, rules.jaxpr.effects))
mlir.register_lowering(
    opaque_p, mlir.lower_fun(lambda *args, rules: rules.run(*args)), cacheable=False
)
prim_requires_devices_during_lowering.add(opaque_p)  # for the ops inside
ad.primitive_jvps[opaque_p] = _jvp
ad.primitive_transposes[opaque_p] = _transpose
batching.primitive_batchers[opaque_p] = _batch
