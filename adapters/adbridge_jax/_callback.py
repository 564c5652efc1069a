"""Running a call on XLA's own buffers. JAX's experimental `buffer_callback` is used only here."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback

from adbridge import RuleError
from adbridge.adapter import Buffers, Call, on_gpu, read_only, require, spec_of

_UNSHARED = next(map(sys.getrefcount, [object()]))
"""The count of references to what only a list has."""


def _require_returned(call: Call, lent: list[Any]) -> None:
    """A view refers to the array that it was cut from, so that counts too."""
    gc.collect()
    if max(map(sys.getrefcount, lent)) > _UNSHARED:
        raise RuleError(
            f"{call.op.name}: it keeps one of its arrays after it returns. Under jax.jit those are "
            "XLA's memory, which is then used again or freed. Keep a .copy()."
        )


def callback_for(call: Call, platform: str, lasting: bool) -> Callable[..., None]:
    """The function that XLA calls. It takes the shapes from the buffers, so it serves shards.
    With `lasting`, it keeps the graph of its latest run for a pullback."""
    keeper: list[object] | None = [] if lasting else None

    # A wrapped PyTorch function may write to what is writable. Other kernels get their own guard.
    is_guarded, is_watched = call.op.strides == "any", not lasting

    def on_cpu(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        nonlocal is_watched
        lent = [x.__array__() for x in (*outputs, *inputs)]  # from_dlpack would refuse bfloat16
        call.run(
            [*map(read_only, lent[len(outputs) :])] if is_guarded else lent[len(outputs) :],
            Buffers(lambda i, _: lent[i], False, False, keeper),
        )
        if is_watched and max(map(sys.getrefcount, lent)) > _UNSHARED:
            _require_returned(call, lent)
            is_watched = False  # it leaves garbage, and each collection would be slow

    def on_cuda(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        view = require("cupy", "JAX on a GPU").from_dlpack
        with on_gpu(outputs[0].__dlpack_device__()[1], context.stream):
            call.run([*map(view, inputs)], Buffers(lambda i, _: view(outputs[i])))

    return on_cpu if platform == "cpu" else on_cuda


def emit(callback: Callable[..., None], call: Call, args: Sequence[Any]) -> Sequence[Any]:
    specs = call.specs([spec_of(x) for x in args])
    results = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in specs]
    return buffer_callback(
        callback,
        results,
        has_side_effect=not call.repeatable,
        input_output_aliases=dict(call.updates),
    )(*args)
