"""A call as a differentiable PyTorch op.

No one mechanism serves every transform, so `apply` takes the cheapest that is right:
a bare kernel run, a classic `Function`, or a `Function` for `torch.func` around the operator.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from adbridge import ArgumentError, Spec
from adbridge.adapter import Call, Mask, Record, mapped, pick, shared_zeros, spread

from . import _operator
from ._donation import donor
from ._exchange import NUMPY_DTYPE, TORCH_DTYPE, device_of, execute, tensor_on
from ._state import random_state, set_random_state

# PyTorch has no public way to ask for these states.
in_torch_func = torch._C._are_functorch_transforms_active
dispatch_modes = torch._C._len_torch_dispatch_stack
_is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
PLAIN = frozenset([Tensor, torch.nn.Parameter])
_requires_grad, _is_meta = attrgetter("requires_grad"), attrgetter("is_meta")


@lru_cache(1024)
def named(function: type, name: str) -> Any:
    """Profilers and `detect_anomaly` show the name of a Function's class."""
    return type(name, (function,), {"__module__": function.__module__})


class TorchOps:
    def _may_have_tangents(self) -> bool:
        return forward_ad._current_level >= 0

    def apply(self, call: Call, args: Sequence[Tensor]) -> Sequence[Tensor]:
        plain = PLAIN.issuperset(map(type, args))
        if not plain and (results := _apply_to_dtensors(self, call, args)) is not None:
            return results
        is_transformed = in_torch_func()
        if not is_transformed and any(map(_is_legacy_batched, args)):
            return _apply_legacy_batched(call, args)
        needs_grad = torch.is_grad_enabled() and any(map(_requires_grad, args))
        if not (is_transformed or needs_grad or self._may_have_tangents()):
            giver = call.chooses_record and donor.get()
            is_eager = giver and plain and not (_is_in_graph() or any(map(_is_meta, args)))
            return (giver and is_eager and giver.run(call, args)) or _run(call, args)
        function, count = Transformable if is_transformed else Classic, len(call.differentiable)
        if call.chooses_record and needs_grad and plain and args[0].is_cpu and not _is_in_graph():
            call = call.saving([*map(self.spec, args)])
        return named(function, call.op.name).apply(call, *args, *_shape_tokens(call, args))[:count]

    def spec(self, x: Tensor) -> Spec:
        return Spec(x.shape, NUMPY_DTYPE[x.dtype])

    def zeros(self, spec: Spec, like: Tensor) -> Tensor:
        return torch.zeros(spec.shape, dtype=TORCH_DTYPE[spec.dtype], device=like.device)


class GraphOps(TorchOps):
    """A compiled graph enters forward mode without telling `forward_ad`."""

    def _may_have_tangents(self) -> bool:
        return torch._C._is_fwd_grad_enabled()


torch_ops, graph_ops = TorchOps(), GraphOps()


def _is_in_graph() -> bool:
    """A graph may be saved, or run with other sizes."""
    return bool(dispatch_modes()) or torch.jit.is_tracing()  # type: ignore[attr-defined]


def _run(call: Call, args: Sequence[Tensor], keep_graph: bool = False) -> Sequence[Tensor]:
    """The kernel directly, unless something may be recording or faking the tensors."""
    if _is_in_graph() or not PLAIN.issuperset(map(type, args)) or any(map(_is_meta, args)):
        return _operator.below_autograd(call, args)
    if profiler._is_profiler_enabled:
        with profiler.record_function(repr(call)):
            return execute(call, args, keep_graph)
    return execute(call, args, keep_graph)


def _shape_tokens(call: Call, args: Sequence[Tensor]) -> list[Tensor]:
    """Made outside the Function, where they join the graph. The clone lets go of the storage."""
    saved_inputs = call.keeps()[0]
    if all(saved_inputs):
        return []
    return [
        x.unsqueeze(-1).expand(*x.shape, 0).clone()
        for x, keep in zip(args, saved_inputs, strict=True)
        if not keep
    ]


def stand_in(spec: Spec, device: torch.device) -> Tensor:
    """Zeros that take no memory, for an input that no derivative reads."""
    if device.type == "cpu":
        return _zeros_on_host(spec)
    return torch.zeros((), dtype=TORCH_DTYPE[spec.dtype], device=device).expand(spec.shape)


@lru_cache(32)
def _zeros_on_host(spec: Spec) -> Tensor:
    with torch.inference_mode(False):
        return tensor_on(shared_zeros(spec))


def _forgetting(ctx: Any, call: Call, inputs: Sequence[Tensor]) -> tuple[Call, Sequence[Tensor]]:
    """A transform or a graph may later want the gradients of other inputs."""
    if (
        not any(active := ctx.needs_input_grad[1:])
        or _is_in_graph()
        or not PLAIN.issuperset(map(type, inputs))
    ):
        return call, inputs
    specs = [*map(torch_ops.spec, inputs)]
    call, unread = call.forgetting(specs, active[: len(inputs)])
    triples = zip(inputs, specs, unread, strict=True)
    return call, [stand_in(spec, x.device) if is_unread else x for x, spec, is_unread in triples]


def remember(
    ctx: Any,
    call: Call,
    tensors: Sequence[Tensor],
    results: Sequence[Tensor],
    may_forget: bool = False,
) -> None:
    """`tensors` are the call's arguments, then the shape tokens of those that it does not save."""
    saved_inputs, saved_outputs = call.keeps()
    inputs = record = tensors[: len(saved_inputs)]
    if may_forget and call.chooses_record and all(saved_inputs):
        call, record = _forgetting(ctx, call, inputs)
    ctx.call, ctx.saved_inputs, ctx.saved_outputs = call, saved_inputs, saved_outputs
    ctx.set_materialize_grads(False)
    if not all(call.differentiable):
        ctx.mark_non_differentiable(*pick(results, [not d for d in call.differentiable]))
    if len(tensors) > len(saved_inputs):
        tokens = iter(tensors[len(saved_inputs) :])
        record = [x if keep else next(tokens) for x, keep in zip(inputs, saved_inputs, strict=True)]
    ctx.save_for_backward(*record, *compress(results, saved_outputs))
    ctx.save_for_forward(*inputs, *results)


def _backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    kept = ctx.saved_inputs, ctx.saved_outputs
    return None, *gradients(ctx.call, kept, ctx.saved_tensors, ctx.needs_input_grad[1:], cotangents)


def gradients(
    call: Call,
    kept: tuple[Mask, Mask],
    saved: Sequence[Tensor],
    active: Sequence[bool],
    cotangents: Sequence[Tensor | None],
) -> tuple[Tensor | None, ...]:
    """`kept` is what the call kept when it ran. The shape tokens are last among the `active`."""
    if torch.compiler.is_dynamo_compiling():  # backward() was called in compiled code
        return torch.compiler.disable(gradients)(call, kept, saved, active, cotangents)
    count = len(kept[0])
    record = Record(saved[:count], kept[0], spread(saved[count:], kept[1]))
    grads = call.pullback(torch_ops, record, cotangents, tuple(active[:count]))
    return *grads, *[None] * (len(active) - count)


def _jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
    # PyTorch turns forward mode off in here: a native op on a value would drop the tangent of an
    # enclosing jvp. So this makes no shape tokens, and all that it runs is calls.
    saved, count = ctx.saved_tensors, len(ctx.saved_inputs)
    record = Record(saved[:count], (True,) * count, saved[count:])
    found = ctx.call.pushforward(torch_ops, record, tangents[:count])
    return tuple(
        torch.zeros_like(y) if t is None and differentiable else t
        for t, y, differentiable in zip(found, saved[count:], ctx.call.differentiable, strict=True)
    )


def _forward(call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(_run(call, tensors[: len(call.keeps()[0])], keep_graph=True))


class Classic(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = _forward(call, *tensors)
        remember(ctx, call, tensors, results, may_forget=True)
        return results

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)


class Transformable(torch.autograd.Function):
    """The form that `torch.func` needs. It costs more per call than `Classic`."""

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _forward(call, *tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        remember(ctx, inputs[0], inputs[1:], output)

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], call: Call, *tensors: Tensor) -> Any:
        args = [
            x.unsqueeze(0) if dim is None else x.movedim(dim, 0)
            for x, dim, _ in zip(tensors, in_dims[1:], call.keeps()[0], strict=False)
        ]
        if info.randomness == "same" and not call.repeatable:
            results = _with_the_same_draws(call, args, info.batch_size)
        else:
            results = tuple(torch_ops.apply(mapped(call), args))
        return results, (0,) * len(results)


def _with_the_same_draws(call: Call, args: Sequence[Tensor], size: int) -> tuple[Tensor, ...]:
    if dispatch_modes() or torch.compiler.is_compiling():
        raise ArgumentError(
            f"{call.op.name}: a compiled graph cannot give it vmap's randomness='same'. Leave "
            "that out if the function draws no random numbers, or pass them in as an argument."
        )
    device = device_of(args[0])
    start, examples = random_state(device), []
    for i in range(size):
        set_random_state(start, device)
        examples.append(torch_ops.apply(call, [x[i % len(x)] for x in args]))
    return tuple(map(torch.stack, zip(*examples, strict=True)))


def _apply_legacy_batched(call: Call, args: Sequence[Tensor]) -> Sequence[Tensor]:
    """`is_grads_batched` and `vectorize=True` use an older vmap that has no extension point."""
    level = 0
    while any(map(_is_legacy_batched, args)):
        level += 1
        args = [torch._remove_batch_dim(x, level, 1, 0) for x in args]
    results = torch_ops.apply(mapped(call, level), args)
    for axis_level in range(level, 0, -1):
        results = [
            y[0] if y.shape[0] == 1 else torch._add_batch_dim(y, 0, axis_level) for y in results
        ]
    return results


def _apply_to_dtensors(
    torch_ops: TorchOps, call: Call, args: Sequence[Tensor]
) -> Sequence[Tensor] | None:
    if not any(hasattr(x, "device_mesh") for x in args):
        return None
    from ._dtensor import apply_to_shards

    return apply_to_shards(torch_ops, call, args)


_operator.define(graph_ops)
