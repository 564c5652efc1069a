"""Running a call on XLA's own buffers. JAX's experimental `buffer_callback` is used only here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback

from adbridge.adapter import Buffers, Call, on_gpu, read_only, require, spec_of

_host_view = methodcaller("__array__")  # from_dlpack would refuse bfloat16


def _read_only_view(buffer: Any) -> Any:
    return read_only(_host_view(buffer))


def callback_for(call: Call, platform: str, lasting: bool) -> Callable[..., None]:
    """The function that XLA calls. It takes the shapes from the buffers, so it serves shards.
    With `lasting`, it keeps the graph of its latest run for a pullback."""
    keeper: list[object] | None = [] if lasting else None

    # A wrapped PyTorch function may write to what is writable. Other kernels get their own guard.
    lend = _read_only_view if call.op.strides == "any" else _host_view

    def on_cpu(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        buffers = Buffers(lambda i, _: outputs[i].__array__(), False, False, keeper)
        call.run([*map(lend, inputs)], buffers)

    def on_cuda(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        view = require("cupy", "JAX on a GPU").from_dlpack
        with on_gpu(outputs[0].__dlpack_device__()[1], context.stream):
            call.run([*map(view, inputs)], Buffers(lambda i, _: view(outputs[i])))

    return on_cpu if platform == "cpu" else on_cuda


def emit(callback: Callable[..., None], call: Call, args: Sequence[Any]) -> Sequence[Any]:
    specs = call.specs([spec_of(x) for x in args])
    results = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in specs]
    return buffer_callback(callback, results, has_side_effect=not call.repeatable)(*args)
