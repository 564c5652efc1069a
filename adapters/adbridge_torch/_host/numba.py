"""Inside a scope, `kernel[grid, block](...)` is adbridge's launch of that Numba function."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from adbridge import RuleError

from .._launches.launch import as_sizes
from .devices import CAPABILITY, Idle, constant, properties
from .scope import Scope, inside_scopes, kernel_for, local, on_cpu, overlay, replace

_BLOCK = 256
"""For `forall`, where Numba would ask the GPU."""


def _as_cuda_array(x: Any, sync: bool = True) -> Any:
    """A tensor stays one, and so keeps its derivative."""
    return x if isinstance(x, Tensor) else import_module("numba.cuda.api").as_cuda_array(x, sync)


def _device() -> SimpleNamespace:
    limits = {"MAX_THREADS_PER_BLOCK": 1024, "WARP_SIZE": 32, "compute_capability": CAPABILITY}
    return SimpleNamespace(id=0, MULTIPROCESSOR_COUNT=properties().multi_processor_count, **limits)


def _own_memory(name: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> None:
        raise RuleError(
            f"numba.cuda.{name}: inside a launcher, Numba's own arrays would have no derivative. "
            "Make a tensor, and pass that to the kernel."
        )

    return refuse


_ANYWHERE = {
    "as_cuda_array": _as_cuda_array,
    **{name: _own_memory(name) for name in ("to_device", "device_array", "device_array_like")},
}
_ON_THE_CPU: dict[str, Any] = {
    **dict.fromkeys(["stream", "default_stream", "external_stream", "event"], Idle),
    **dict.fromkeys(["synchronize", "select_device"], constant(None)),
    "is_available": constant(True),
    "get_current_device": _device,
}
_patch_anywhere = overlay(_ANYWHERE, lambda: local.scope is not None)
_patch_on_the_cpu = overlay(_ON_THE_CPU)


def patch_numba(cuda: Any, undo: ExitStack) -> None:
    _patch_anywhere(cuda, undo)
    _patch_on_the_cpu(cuda, undo)
    if not (dispatcher := getattr(getattr(cuda, "dispatcher", None), "CUDADispatcher", None)):
        return
    for name, instead in ("__getitem__", _configured), ("forall", _for_all), ("call", _launch):
        replace(dispatcher, name, inside_scopes(getattr(dispatcher, name), instead), undo)
    # A decorator with signatures compiles at once, which takes a GPU.
    fix = dispatcher.disable_compile
    changes: list[tuple[Any, str, Callable[..., Any]]] = [
        (dispatcher, "compile", _declare),
        (
            cuda.dispatcher._DispatcherBase,
            "disable_compile",
            lambda f, *args: f.overloads and fix(f, *args),
        ),
        (cuda.dispatcher, "get_current_device", _device),
    ]
    for owner, name, on_the_cpu in changes:
        replace(owner, name, _unless_on_cpu(getattr(owner, name), on_the_cpu), undo)


def _unless_on_cpu(original: Callable[..., Any], instead: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **keywords: (instead if on_cpu() else original)(*args, **keywords)


def _declare(function: Any, signature: Any) -> None:
    types, _ = import_module("numba.cuda.core.sigutils").normalize_signature(signature)
    vars(function).setdefault("adbridge_signatures", []).append(types)


def _launch(
    scope: Scope, function: Any, args: Any, grid: Any, block: Any, stream: Any = 0, shared: int = 0
) -> None:
    grid, block, shared = as_sizes(grid, block, shared)
    kernel_for(scope, function)(*args, grid=grid, block=block, shared=shared)


def _configured(scope: Scope, function: Any, sizes: tuple[Any, ...]) -> Callable[..., None]:
    """It may be called in a later scope."""
    return lambda *args: function.call(args, *(*sizes, 0, 0)[:4])


def _for_all(
    scope: Scope, function: Any, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0
) -> Callable[..., None]:
    block = tpb or _BLOCK
    return _configured(scope, function, (-(-ntasks // block), block, stream, sharedmem))
