"""The operators that an extension registers with `TORCH_LIBRARY`.

Its kernels for the CPU and for CUDA wait at dispatch keys that no tensor has. The one for CUDA is
then registered for both devices, as a call into the extension. Unless the operator has a backward
of its own, it runs with autograd on, and so gets the derived one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from adbridge import CompileError

from .._host.scope import local
from .calls import Extension
from .host_text import PARKED_CPU, PARKED_CUDA

_IMPLICIT, _EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_libraries: list[torch.library.Library] = []
"""A registration lasts as long as its library."""


def registered() -> set[tuple[str, str]]:
    keys = PARKED_CUDA, PARKED_CPU, _IMPLICIT, _EXPLICIT
    return {
        (name, key)
        for key in keys
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)
    }


def register_operators(extension: Extension, name: str, before: set[tuple[str, str]]) -> None:
    """`before` is what was `registered` before its library was loaded."""
    try:
        extension.register_operators()
    except RuntimeError as error:
        reason = str(error).partition("\nException raised from")[0]
        raise CompileError(
            f"{name}: its operators cannot be registered. A namespace can be defined only once in "
            f"a process. {reason}"
        ) from None
    for operator in sorted({operator for operator, _ in registered() - before}):
        _register(extension, operator)


def _register(extension: Extension, name: str) -> None:
    parked = (
        PARKED_CPU
        if _has_kernel(name, PARKED_CPU) and not _has_kernel(name, PARKED_CUDA)
        else PARKED_CUDA
    )
    kernel = torch.library.get_kernel(name, parked)

    def run(keyset: Any, /, *args: Any, **keywords: Any) -> Any:
        call: Callable[[], Any] = lambda: kernel.call_boxed(keyset, *args, **keywords)  # noqa: E731
        if not (local.scope and local.scope.in_derived_forward):
            return extension.run(call, (*args, *keywords.values()))
        # The operator's own Function has switched autograd off to get here.
        excluded = torch._C._SetExcludeDispatchKeyGuard
        with excluded(_AUTOGRAD, False), excluded(torch._C.DispatchKey.ADInplaceOrView, False):
            return extension.run(call, (*args, *keywords.values()))

    keys = ["CPU", *["CUDA"] * (parked == PARKED_CUDA)]
    if not any(_has_kernel(name, key) for key in ("Autograd", "AutogradCPU")):
        keys.append("Autograd")
    _libraries.append(library := torch.library.Library(name.partition("::")[0], "IMPL"))
    for key in keys:
        library.impl(name.partition("::")[2], run, key, with_keyset=True, allow_override=True)
