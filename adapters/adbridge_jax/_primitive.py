"""One JAX primitive for every call. Its derivatives and batched forms are the same primitive."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import effects
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.extend.core import Effect, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from adbridge import RuleError, Spec
from adbridge.adapter import (
    Array,
    Buffers,
    Call,
    Record,
    Target,
    aligned_empty,
    is_inexact,
    mapped,
    mask_of,
    shared_zeros,
    spec_of,
)

from ._callback import callback_for, emit
from ._native import emit_native
from ._sharding import apply_on_explicit_mesh, lower_sharded, vary_together

call_p = Primitive("adbridge")
call_p.multiple_results = True
"""Its parameters are the `call`, and `lasting` if that is being differentiated."""


class JaxOps:
    def apply(self, call: Call, args: Sequence[Array]) -> Sequence[Array]:
        types = [jax.typeof(x) for x in args]
        with jax.named_scope(call.op.name):  # for profilers
            if all(t.sharding.mesh.empty for t in types):
                return call_p.bind(*args, call=call)
            return apply_on_explicit_mesh(
                lambda *shards: call_p.bind(*vary_together(shards), call=call), call, args
            )

    def spec(self, x: Array) -> Spec:
        return spec_of(x.aval if ad.is_undefined_primal(x) else x)

    def zeros(self, spec: Spec, like: Array) -> Array:
        return jnp.zeros(spec.shape, spec.dtype)


jax_ops = JaxOps()


def _result_specs(call: Call, inputs: Sequence[Any]) -> Sequence[Spec]:
    specs = call.specs([spec_of(x) for x in inputs])
    for spec in specs:
        if jax.dtypes.canonicalize_dtype(spec.dtype) != spec.dtype:
            raise RuleError(
                f"{call.op.name}: it declares the result {spec}, which JAX would narrow. Declare "
                "32 bits, or call jax.config.update('jax_enable_x64', True)."
            )
    return specs


class HasState(Effect):
    """What has an effect is not merged, dropped or hoisted, nor run again by `jax.checkpoint`."""


_ONCE = frozenset([HasState()])
for _allowed in (  # no public names; with them, the effect forbids nothing else
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _allowed.add_type(HasState)


@call_p.def_effectful_abstract_eval
def _abstract_eval(*inputs: Any, call: Call, **_: bool) -> tuple[list[Any], frozenset[Effect]]:
    like = inputs[0]  # `vary_together` gave all inputs the same manual axes
    results = [
        like.update(
            shape=y.shape,
            dtype=y.dtype,
            weak_type=False,
            sharding=like.sharding.update(spec=jax.P(*[None] * y.ndim)),
        )
        for y in _result_specs(call, inputs)
    ]
    return results, frozenset() if call.repeatable else _ONCE


@call_p.def_impl
def _eager(*args: Any, call: Call, lasting: bool = False) -> Sequence[Any]:
    """On one CPU device nothing needs compiling, and errors keep their type."""
    arrays = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in args]
    devices = {d for x in arrays if x.committed for d in x.devices()}
    device, *others = devices or arrays[0].devices()
    if others or device.platform != "cpu":
        compiled = call.related("jit", lambda: jax.jit(partial(call_p.bind, call=call)))
        # On finding a NaN, `jit` would run this function again to see where it arose.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            found = compiled(*arrays)
        _require_finite(call, found)
        return found
    call.require("cpu")
    if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        _result_specs(call, arrays)
    results = call.run(
        [np.asarray(x) for x in arrays],
        Buffers(lambda _, y: aligned_empty(y), lasting=lasting),
    )
    if jax.config.jax_debug_nans or jax.config.jax_debug_infs:  # type: ignore[attr-defined]
        _require_finite(call, results)
    return jax.device_put(results, device if devices else None, may_alias=True)


def _require_finite(call: Call, results: Sequence[Array]) -> None:
    """JAX tests only the results of what it compiles."""
    for word, test in ("nan", np.isnan), ("inf", np.isinf):
        is_wanted = getattr(jax.config, f"jax_debug_{word}s")
        if is_wanted and any(test(y).any() for y in results if is_inexact(y.dtype)):
            raise FloatingPointError(f"invalid value ({word}) encountered in {call!r}")


def _lower(ctx: Any, *operands: Any, call: Call, lasting: bool = False) -> Any:
    platform, *others = platforms = ctx.platforms or ctx.module_context.platforms
    for name in platforms:
        call.require(name)
    callback = callback_for(call, platform, lasting)
    if (sharded := lower_sharded(ctx, operands, call, callback)) is not None:
        return sharded
    is_exported = ctx.module_context.lowering_parameters.for_export

    def run(platform: str, *args: Array) -> list[Array]:
        own = call.in_place([*map(spec_of, args)], platform)  # XLA copies what is still needed
        found = emit_native(own, args, Target(platform, is_exported))
        return [*(found or emit(callback_for(own, platform, lasting), own, args))]

    def branch(*args: Array) -> list[Array]:
        return jax.lax.platform_dependent(*args, **{name: partial(run, name) for name in platforms})

    return mlir.lower_fun(branch if others else partial(run, platform))(ctx, *operands)


def _shape_token(x: Array) -> Array:
    return jnp.expand_dims(x, -1)[..., :0]


def _stand_in(x: Array, saved: Sequence[Array]) -> Array:
    """For an input that no derivative reads: one like it that is `saved` anyway, or else zeros. A
    loop saves those once, if at all, but XLA makes them anew in each step."""
    if twins := [y for y in saved if jax.typeof(y) == jax.typeof(x)]:
        return jax.lax.stop_gradient(twins[0])
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    if is_concrete and jax.default_backend() == "cpu" and x.devices() == {jax.devices()[0]}:
        return jax.device_put(shared_zeros(spec_of(x)), may_alias=True)
    return jnp.zeros_like(x)


def unless_zero(derivatives: Sequence[Any]) -> list[Any]:
    """`None` in place of JAX's symbolic zeros, and of the derivatives of integers."""
    return [None if type(d) is ad.Zero or d.dtype == jax.float0 else d for d in derivatives]


def with_symbolic_zeros(values: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    return [
        ad.Zero(jax.typeof(y).to_tangent_aval()) if t is None else t
        for y, t in zip(values, tangents, strict=True)
    ]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call, **_: bool) -> Any:
    count, specs = len(call.differentiable), [spec_of(jax.typeof(x)) for x in primals]
    if jax.default_backend() == "cpu":
        call = call.saving(specs)
    results = call_p.bind(*primals, call=call, lasting=True)
    given = unless_zero(tangents)
    call, unread = call.forgetting(specs, mask_of(given))
    pairs = [*zip(primals, unread, strict=True)]
    saved = [x for x, is_unread in pairs if not is_unread]
    inputs = [_stand_in(x, saved) if is_unread else x for x, is_unread in pairs]
    record = call.record(inputs, results, _shape_token, pushforward=True)
    found = call.pushforward(jax_ops, record, given)
    return results[:count], with_symbolic_zeros(results[:count], found[:count])


def _transpose(cotangents: Sequence[Any], *args: Any, call: Call, **_: bool) -> list[Any]:
    """Reverse mode transposes the pushforward, so that rule never has to run, or to exist."""
    linear = tuple(map(ad.is_undefined_primal, args))
    inputs = [
        jnp.zeros((*x.aval.shape, 0), x.aval.dtype) if unknown else x
        for x, unknown in zip(args, linear, strict=True)
    ]
    record = Record(inputs, tuple(not unknown for unknown in linear), [None] * len(cotangents))
    given = [None if type(g) is ad.Zero else g for g in cotangents]
    return call.transpose(jax_ops, record, given, linear)


def _batch(args: Sequence[Any], dims: Sequence[int | None], *, call: Call, **_: bool) -> Any:
    moved = [
        jnp.expand_dims(x, 0) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(args, dims, strict=True)
    ]
    results = jax_ops.apply(mapped(call), moved)
    return results, [0] * len(results)


def _partial_eval(trace: Any, *tracers: Any, **params: Any) -> Any:
    """To differentiate a `scan`, JAX hoists all that is the same in each step, effects too. It does
    so by this rule, with nothing to tell that use from the others but who is calling."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    if not params["call"].repeatable and "_scan_known_hoisting" in callers:
        tracers = tuple(trace.instantiate_const(trace.to_jaxpr_tracer(x)) for x in tracers)
    return trace.default_process_primitive(call_p, tracers, params)


# Not cached: a cached lowering is built without the module that will own the callback.
mlir.register_lowering(call_p, _lower, cacheable=False)
# Without this, for which there is no public name, the lowering is not told the mesh.
prim_requires_devices_during_lowering.add(call_p)
partial_eval.custom_partial_eval_rules[call_p] = _partial_eval
ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
batching.primitive_batchers[call_p] = _batch
