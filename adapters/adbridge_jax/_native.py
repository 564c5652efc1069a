"""Compiled CPU kernels as custom calls, which XLA runs with no Python and no GIL."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import jax

from adbridge.adapter import Array, Call, spec_of


@cache
def _register(target: str, handler: int) -> None:
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")


def emit_native(call: Call, args: Sequence[Any]) -> Sequence[Array] | None:
    """The results, if the call has a native form."""
    inputs = [spec_of(x) for x in args]
    if not all(isinstance(size, int) for x in inputs for size in x.shape):
        return None
    if (native := call.native(inputs)) is None:
        return None
    _register(native.target, native.handler)
    results = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in call.specs(inputs)]
    launch = jax.ffi.ffi_call(native.target, results, input_output_aliases=dict(call.updates))
    return launch(*args, descriptor=native.table)
