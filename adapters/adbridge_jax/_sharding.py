"""Calls on sharded arrays, for each of JAX's three kinds of mesh axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding

from adbridge.adapter import Array, Call, Rows, spec_of

from ._callback import emit


def vary_together(args: Sequence[Array]) -> list[Array]:
    """Manual axes: inside `shard_map`, the results vary over all that any input varies over.

    JAX transposes this cast to the sum that a replicated input's gradient needs.
    """
    varying = [jax.typeof(x).manual_axis_type.varying for x in args]
    missing = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    return [
        jax.lax.pcast(x, axes, to="varying") if axes else x
        for x, axes in zip(args, missing, strict=True)
    ]


def _row_axes(specs: Sequence[Any], rows: Rows) -> Any:
    """The mesh axes over which the rows are split."""
    found = (
        spec[0] for spec, has_rows in zip(specs, rows.inputs, strict=True) if has_rows and spec
    )
    return next(filter(None, found), None)


def _sum_shards(results: Sequence[Array], rows: Rows, axes: Any) -> list[Array]:
    return [
        y if has_rows or axes is None else jax.lax.psum(y, axes)
        for y, has_rows in zip(results, rows.outputs, strict=True)
    ]


def apply_on_explicit_mesh(
    run: Callable[..., Sequence[Array]], call: Call, args: Sequence[Array]
) -> Sequence[Array]:
    """Explicit axes: the sharding is in the types, so `shard_map` can follow it."""
    shardings = [jax.typeof(x).sharding for x in args]
    if not any(any(s.spec) for s in shardings):
        return run(*args)
    mesh = next(s.mesh for s in shardings if any(s.spec))
    rows = call.rows([spec_of(x) for x in args])
    rows = rows or Rows((False,) * len(args), (False,) * len(call.differentiable))
    axes = _row_axes([s.spec for s in shardings], rows)
    inputs, outputs = ([jax.P(axes) if r else jax.P() for r in side] for side in rows)
    placed = [jax.reshard(x, NamedSharding(mesh, p)) for x, p in zip(args, inputs, strict=True)]
    if axes is None:
        return run(*placed)
    return jax.shard_map(
        lambda *shards: _sum_shards(run(*shards), rows, axes),
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=tuple(inputs),
        out_specs=outputs,
    )(*placed)


def lower_sharded(
    ctx: Any, operands: Sequence[Any], call: Call, callback: Callable[..., None]
) -> Any:
    """Automatic axes: tell XLA's partitioner that rows are independent, or it gathers them."""
    context = ctx.module_context.axis_context
    if getattr(context, "num_devices", 1) == 1 or context.abstract_mesh is None:
        return None
    rows = call.rows([spec_of(x) for x in ctx.avals_in])
    if rows is None:
        return None

    # XLA asks for a shard's code later, in a scratch module whose callbacks JAX drops. So the
    # callback is registered now, by a call whose results nobody uses, and the shard's code is
    # made to refer to that same slot of the real module.
    mlir.lower_fun(lambda *args: emit(callback, call, args))(ctx.replace(), *operands)
    earlier = list(ctx.module_context.host_callbacks[:-1])

    def on_shard(*args: Array) -> Sequence[Array]:
        return _shard_p.bind(*args, call=call, callback=callback, earlier=tuple(earlier))

    def partition(mesh: Any, args: Sequence[Any], _: Any) -> Any:
        axes = _row_axes([x.sharding.spec for x in args], rows)
        inputs, outputs = (
            [NamedSharding(mesh, jax.P(axes) if r else jax.P()) for r in side] for side in rows
        )
        return mesh, lambda *xs: _sum_shards(on_shard(*xs), rows, axes), outputs, tuple(inputs)

    whole = custom_partitioning(lambda *args: list(on_shard(*args)))
    whole.def_partition(partition, sharding_rule=_rule(rows, ctx.avals_in, ctx.avals_out))
    return mlir.lower_fun(whole)(ctx, *operands)


def _rule(rows: Rows, inputs: Sequence[Any], outputs: Sequence[Any]) -> str:
    """In Shardy's notation: the rows are one factor, and every other axis is its own."""

    def side(prefix: str, avals: Sequence[Any], flags: Sequence[bool]) -> str:
        return ", ".join(
            " ".join("rows" if r and a == 0 else f"{prefix}{i}_{a}" for a in range(x.ndim))
            for i, (x, r) in enumerate(zip(avals, flags, strict=True))
        )

    return f"{side('x', inputs, rows.inputs)} -> {side('y', outputs, rows.outputs)}"


_shard_p = Primitive("adbridge_shard")
_shard_p.multiple_results = True


@_shard_p.def_abstract_eval
def _shard_results(*inputs: Any, call: Call, **_: Any) -> list[Any]:
    return [jax.core.ShapedArray(y.shape, y.dtype) for y in call.specs([*map(spec_of, inputs)])]


def _lower_shard(ctx: Any, *operands: Any, call: Call, callback: Any, earlier: Any) -> Any:
    if not ctx.module_context.host_callbacks:
        ctx.module_context.host_callbacks.extend(earlier)
    return mlir.lower_fun(lambda *args: emit(callback, call, args))(ctx, *operands)


mlir.register_lowering(_shard_p, _lower_shard, cacheable=False)
