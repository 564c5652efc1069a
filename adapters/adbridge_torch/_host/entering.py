"""Entering a scope."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from .cupy import patch_cupy, patch_cupy_jit, patch_streams
from .devices import patch_bindings, patch_cuda, patch_guards
from .functions import patch_functions
from .mode import host_mode, patch_fakes, patch_inference_mode
from .numba import patch_numba
from .scope import Patch, Patches, Scope, local, replace
from .triton import patch_interpreter, patch_triton

_CPU = torch.device("cpu")


def device_for(arguments: Iterable[Any]) -> torch.device:
    """What "cuda" means: the inputs' device. With no inputs, it is a GPU if there is one."""
    has_tensors = False
    for x in arguments:
        if isinstance(x, Tensor):
            if x.is_cuda:
                return x.device
            has_tensors = True
    if not has_tensors and local.scope:
        return local.scope.device
    has_gpu = not has_tensors and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu else _CPU


@contextmanager
def entered(like: Scope) -> Iterator[Scope]:
    """A new scope with these settings."""
    outer, scope = local.scope, like.settings()
    scope.arguments = like.arguments
    if outer:
        scope.keeps_strides |= outer.keeps_strides
        scope.addresses, scope.in_derived_forward = outer.addresses, like.in_derived_forward
    with _patches.in_place(), host_mode():
        local.scope = scope
        try:
            yield scope
        finally:
            local.scope = outer
            if outer:
                outer.escapes += scope.escapes
                outer.functions += scope.functions


def _patch_checkpoints(module: Any, undo: ExitStack) -> None:
    """One that begins in a scope runs its function again in the backward pass, outside that."""
    original = module._CheckpointFrame.__init__

    def initialise(frame: Any, recompute: Callable[..., Any], *args: Any, **keywords: Any) -> None:
        if scope := local.scope:
            like, plain = scope.settings(), recompute

            def recompute(*inputs: Any) -> Any:
                with entered(like):
                    return plain(*inputs)

        original(frame, recompute, *args, **keywords)

    replace(module._CheckpointFrame, "__init__", initialise, undo)


PATCHES: dict[str, Patch] = {
    "torch.autograd.function": patch_functions(entered),
    "torch.autograd.grad_mode": patch_inference_mode,
    "torch.utils.checkpoint": _patch_checkpoints,
    "torch.cuda": patch_cuda,
    "torch._C": patch_bindings,
    "torch._C._dynamo.guards": patch_guards,
    "torch._subclasses.fake_tensor": patch_fakes,
    "triton": patch_triton,
    "triton.runtime.interpreter": patch_interpreter,
    "cupy": patch_cupy,
    "cupy.cuda": patch_streams,
    "cupyx.jit._interface": patch_cupy_jit,
    "numba.cuda": patch_numba,
}
_patches = Patches(PATCHES)
