"""`scan` for JAX. Each derivative of a loop is a loop too, so every order has checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

from adbridge import ArgumentError
from adbridge.adapter import Leaves, Loop, mask_of, pick, spread

from ._opaque import is_inexact, jvp_of, opaque, vjp_of
from ._sweeps import FlatLoop, bytes_of

_UNROLL, _MOST_UNROLLED, _LEAST_COPIED = 6, 32, 1 << 15
"""The steps in one iteration; and when that is worth compiling, in operations and in bytes."""


def scan(loop: Loop) -> tuple[Leaves, Leaves]:
    xs = [*map(jnp.asarray, loop.xs)]
    init, traced = _traced(loop, [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in xs])
    loop.require_room(sizes := [*map(bytes_of, init)])
    jaxpr, count, dtypes = traced.jaxpr, len(traced.consts), [x.dtype for x in init]

    def flat_step(args: Leaves) -> Leaves:
        found = jax.core.eval_jaxpr(jaxpr, args[:count], *args[count:])
        return [*map(_strictly, found, dtypes), *found[len(dtypes) :]]

    unroll = _UNROLL if _is_bound_by_copies(traced, sum(sizes)) else 1
    flat = FlatLoop(flat_step, count, len(init), loop.length, loop.memory, unroll)
    args = [*traced.consts, *init, *xs]
    if sum(sizes) * loop.length <= loop.memory:
        found = flat.run(args, is_recomputed=True)
    else:
        found = _run(flat, args, any("Debug" not in type(x).__name__ for x in traced.effects))
    return found[: len(init)], found[len(init) :]


def _is_bound_by_copies(step: ClosedJaxpr, carry_bytes: int) -> bool:
    """XLA's own ops can often write into the carry, but a kernel needs a buffer for its result."""
    names = [x.primitive.name for x in step.jaxpr.eqns]
    return "adbridge" in names and len(names) <= _MOST_UNROLLED and carry_bytes >= _LEAST_COPIED


def _traced(loop: Loop, x: Leaves) -> tuple[Leaves, ClosedJaxpr]:
    """As in JAX's own scan, a number in the carry takes the dtype that the step gives it."""

    def step(carry: Leaves, x: Leaves) -> Leaves:
        return [jnp.asarray(y) for part in loop.step(carry, x) for y in part]

    def promoted(old: Any, new: Any) -> Any:
        if old.dtype == new.dtype:
            return old.dtype
        return jnp.result_type(old, np.zeros((), new.dtype).item() if new.weak_type else new.dtype)

    init = [*map(jnp.asarray, loop.init)]
    while True:
        loop.carry.begin_with(init)
        traced = jax.make_jaxpr(step)(init, x)
        dtypes = [*map(promoted, init, traced.out_avals)]
        strict = [*map(_strictly, init, dtypes)]
        if dtypes == [old.dtype for old in init]:
            return strict, traced
        loop.carry.require_forms(strict)
        init = [
            old if old.dtype == new.dtype else new for old, new in zip(init, strict, strict=True)
        ]


def _strictly(x: Any, dtype: Any) -> Any:
    return jnp.asarray(x, dtype) if x.dtype != dtype or jax.typeof(x).weak_type else x


def _run(loop: FlatLoop, args: Leaves, has_effects: bool = False) -> Leaves:
    def jvp(primals: Any, tangents: Any) -> Any:
        if has_effects:
            raise ArgumentError(
                "adbridge.scan: 'step' has an effect, as a from_torch function or an io_callback "
                "has, so JAX cannot run it again for a derivative. Give a 'memory' that holds the "
                f"carries of all {loop.length:,} steps."
            )
        found = _with_checkpoints_jvp(loop, primals[0], tangents[0])
        return found[0][0], found[1][0]

    return opaque(lambda args, _: loop.run(args), args, jvp=jvp)


def _with_checkpoints_jvp(loop: FlatLoop, args: Leaves, tangents: Leaves) -> Any:
    """The stack needs no tangent: a gradient is differentiated as a function of the arguments."""
    results, stack = opaque(
        lambda args, _: loop.run_with_checkpoints(args),
        args,
        jvp=lambda primals, tangents: _with_checkpoints_jvp(loop, primals[0], tangents[0]),
    )
    wanted = mask_of(tangents)
    found = opaque(
        lambda fixed, tangents: _with_tangents(loop, fixed[0], tangents)[1],
        (args, stack),
        tangents,
        transpose=lambda fixed, seeds: _gradients(loop, fixed[0], fixed[1], seeds, wanted),
    )
    return (results, stack), (found, [None] * len(stack))


def _gradients(
    loop: FlatLoop, args: Leaves, stack: Leaves, seeds: Leaves, wanted: Sequence[bool]
) -> Leaves:
    def jvp(primals: Any, tangents: Any) -> Any:
        ((args, stack), seeds), ((of_args, _), of_seeds) = primals, tangents
        changes = _hessian_product(loop, args, seeds, (of_args, of_seeds), wanted)
        return _gradients(loop, args, stack, seeds, wanted), changes

    seeded = mask_of(seeds)
    return opaque(
        lambda fixed, seeds: loop.reverse(fixed[0], fixed[1], seeds, wanted),
        (args, stack),
        seeds,
        jvp=jvp,
        transpose=lambda fixed, given: _only(_with_tangents(loop, fixed[0], given)[1], seeded),
    )


def _hessian_product(
    loop: FlatLoop, args: Leaves, seeds: Leaves, tangents: Any, wanted: Sequence[bool]
) -> Leaves:
    """How the gradients change with the `tangents` of the arguments and of the seeds. A Hessian
    is symmetric, so this and its transpose are both gradients of the loop with tangents."""
    of_args, of_seeds = map(mask_of, tangents)

    def product(fixed: Any, tangents: Any, wanted: Sequence[bool] = wanted) -> Leaves:
        def both(args: Leaves) -> Leaves:
            return [y for part in _with_tangents(loop, args, tangents[0]) for y in part]

        return vjp_of(both, fixed[0], [*tangents[1], *fixed[1]], wanted)

    def transpose(fixed: Any, given: Leaves) -> Any:
        pushed = _with_tangents(loop, fixed[0], given)[1]
        return product(fixed, (given, [None] * len(pushed)), of_args), _only(pushed, of_seeds)

    return opaque(product, (args, seeds), tangents, transpose=transpose)


def _only(items: Leaves, mask: Sequence[bool]) -> Leaves:
    return [*spread(pick(items, mask), mask)]


def _with_tangents(loop: FlatLoop, args: Leaves, tangents: Leaves) -> tuple[Leaves, Leaves]:
    """The results and their tangents, from one loop that has both in each of its parts."""
    parts, given = loop.parts(args), loop.parts(tangents)
    given[1][:] = [
        lax.full_like(x, 0) if t is None and is_inexact(x) else t
        for x, t in zip(parts[1], given[1], strict=True)
    ]
    masks, sizes = [*map(mask_of, given)], [*map(len, parts)]
    joined = [
        [*part, *pick(own, mask)] for part, own, mask in zip(parts, given, masks, strict=True)
    ]

    def step(both: Leaves) -> Leaves:
        triples = [*zip(double.parts(both), sizes, masks, strict=True)]
        primals = [x for part, size, _ in triples for x in part[:size]]
        tangents = [t for part, size, mask in triples for t in spread(part[size:], mask)]
        results, found = jvp_of(loop.step, primals, tangents)
        pieces = (x[own] for own in (slice(count), slice(count, None)) for x in (results, found))
        inexact[:] = mask_of(found)
        return [y for piece in pieces for y in piece if y is not None]

    count, inexact = loop.carried, list[bool]()
    double = loop._replace(step=step, constants=len(joined[0]), carried=len(joined[1]))
    found = _run(double, [x for part in joined for x in part])
    carry, ys = found[: double.carried], found[double.carried :]
    results = [*carry[:count], *ys[: len(inexact) - count]]
    return results, [*spread([*carry[count:], *ys[len(inexact) - count :]], inexact)]
