"""Compiled kernels as custom calls, which XLA runs with no Python and no GIL."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from jax._src.export._export import _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE

from adbridge.adapter import Array, Call, Target, spec_of

_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
"""As XLA's registry of handlers names them."""


@cache
def _register(platform: str, name: str, handler: int) -> None:
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform=_PLATFORMS[platform])


def register_handlers() -> None:
    """Lets this process run the compiled kernels in programs that `jax.export` made elsewhere.

    Such a program has machine code in it, so load only those that you trust. See docs/jax.md.
    """
    from adbridge.compiler.host_code import xla_handlers

    for platform, (name, handler) in xla_handlers().items():
        _register(platform, name, handler)


def emit_native(call: Call, args: Sequence[Any], target: Target) -> Sequence[Array] | None:
    """The results, if the call has a native form."""
    inputs = [spec_of(x) for x in args]
    if not all(isinstance(size, int) for x in inputs for size in x.shape):
        return None
    if (made := call.custom_call(inputs, target)) is None:
        return None
    _register(target.platform, made.target, made.handler)
    if target.is_exported:  # the list has no public name
        _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.add(made.target)
    results = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in call.specs(inputs)]
    scratch = [] if made.scratch is None else [jax.ShapeDtypeStruct((made.scratch,), np.uint8)]
    launch = jax.ffi.ffi_call(
        made.target, results + scratch, input_output_aliases=dict(call.updates)
    )
    return launch(*args, **made.attributes)[: len(results)]
