"""Running a call on XLA's own buffers. JAX's experimental `buffer_callback` is used only here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from adbridge.adapter import Array, Buffers, Call, on_gpu, require, spec_of


def callback_for(call: Call, platform: str) -> Callable[..., None]:
    """The function that XLA calls. It takes the shapes from the buffers, so it serves shards."""

    def run(view: Callable[[Any], Array], outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        call.run([*map(view, inputs)], Buffers(lambda index, _: view(outputs[index])))

    def on_cpu(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        run(np.asarray, outputs, inputs)  # from_dlpack would refuse bfloat16

    def on_cuda(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        with on_gpu(outputs[0].__dlpack_device__()[1], context.stream):
            run(require("cupy", "JAX on a GPU").from_dlpack, outputs, inputs)

    return on_cpu if platform == "cpu" else on_cuda


def emit(callback: Callable[..., None], call: Call, args: Sequence[Any]) -> Sequence[Any]:
    specs = call.specs([spec_of(x) for x in args])
    results = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in specs]
    return buffer_callback(callback, results)(*args)
