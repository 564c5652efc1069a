"""Inside a scope, adbridge launches a CuPy `RawKernel`, on the tensors behind its arguments."""

from __future__ import annotations

import ctypes
import gc
import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adbridge import ArgumentError
from adbridge.compiler.host_code import InPlaceKernel, read_instance

from .._launches.launch import as_sizes, launch
from .._launches.pointers import Pointer
from .devices import Idle
from .flags import Flags
from .scope import Scope, inside_scopes, kernel_for, local, on_cpu, overlay, replace


class _Lent:
    """A tensor that host code has made a CuPy array of, so as to pass it to a kernel."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.ndim, self.size = (
            tensor,
            tuple(tensor.shape),
            tensor.ndim,
            tensor.numel(),
        )

    @property
    def data(self) -> SimpleNamespace:
        assert local.scope
        return SimpleNamespace(ptr=local.scope.addresses.take(self.tensor))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"Inside a launcher, CuPy's view of a tensor can only be passed to a kernel, and "
            f"has no '{name}'. Compute with the tensor."
        )


def _lending(name: str) -> Callable[..., Any]:
    def lend(x: Any, *args: Any, **keywords: Any) -> Any:
        if not isinstance(x, Tensor) or args or keywords:
            return getattr(import_module("cupy"), name)(x, *args, **keywords)
        return _Lent(x.contiguous() if name == "ascontiguousarray" else x)

    return lend


def _memoize(for_each_device: bool = False) -> Any:
    """CuPy's would ask the driver for the current device."""
    return import_module("cupy").memoize(for_each_device and not on_cpu())


_LENDING = "asarray", "from_dlpack", "ascontiguousarray"
_patch_functions = overlay(
    {"memoize": _memoize, **{name: _lending(name) for name in _LENDING}},
    lambda: local.scope is not None,
)
patch_streams = overlay(
    dict.fromkeys(["Device", "Stream", "ExternalStream", "get_current_stream"], Idle)
)


def patch_cupy(cupy: Any, undo: ExitStack) -> None:
    _patch_functions(cupy, undo)
    kernel, get_function = cupy.RawKernel.kernel, cupy.RawModule.get_function

    def compiled(raw: Any) -> Any:
        return (
            partial(_launch, raw.code, raw.name, raw.options)
            if local.scope
            else kernel.__get__(raw)
        )

    def function(module: Any, name: str) -> Any:
        if not (local.scope and module.code):
            return get_function(module, name)
        return cupy.RawKernel(module.code, name, module.options)

    _replace_in_builtin(cupy.RawKernel, "kernel", property(compiled), undo)
    _replace_in_builtin(cupy.RawModule, "get_function", function, undo)


def patch_cupy_jit(interface: Any, undo: ExitStack) -> None:
    def instead(
        scope: Scope,
        f: Any,
        grid: Any,
        block: Any,
        args: Any,
        shared_mem: int = 0,
        stream: Any = None,
    ) -> None:
        given = (x.tensor if isinstance(x, _Lent) else x for x in args)
        grid, block, shared = as_sizes(grid, block, shared_mem)
        kernel_for(scope, f)(*given, grid=grid, block=block, shared=shared)

    owner = interface._JitRawKernel
    replace(owner, "__call__", inside_scopes(owner.__call__, instead), undo)


def _replace_in_builtin(kind: type, name: str, value: Any, undo: ExitStack) -> None:
    """CuPy's classes are compiled, and refuse `setattr`. A call of a `RawKernel` looks its `kernel`
    up by name, so a kernel that was made before the scope is reached too."""

    def put(value: Any) -> None:
        gc.get_referents(vars(kind))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))

    undo.callback(put, vars(kind)[name])
    put(value)


@lru_cache(256)
def _kernel(code: str, name: str, options: tuple[str, ...], checked: bool | None) -> InPlaceKernel:
    flags = Flags.of(["--ftz=true", *options])  # as CuPy compiles
    return InPlaceKernel(
        read_instance(code, name, flags.defines, [*map(Path, flags.include_dirs)]), checked
    )


def _launch(
    code: str,
    name: str,
    options: Sequence[str],
    grid: Any,
    block: Any,
    args: Sequence[Any],
    shared_mem: int = 0,
    **_: Any,
) -> None:
    scope = local.scope
    assert scope
    kernel = _kernel(code, name, tuple(options), scope.checked)
    if len(args) != len(kernel.args) or any(arg.path for arg in kernel.args):
        raise ArgumentError(
            f"{name} takes {[arg.name for arg in kernel.args]}, but got {len(args)} arguments. "
            "Pass a number or an address for each; a struct cannot be passed."
        )

    def value(arg: Any, x: Any) -> Any:
        x = x.tensor if isinstance(x, _Lent) else x.item() if isinstance(x, np.generic) else x
        if not arg.width or x is None:
            return x
        if isinstance(x, Tensor):
            return Pointer(x)
        if isinstance(x, int) and (not x or (found := scope.addresses.find(operator.index(x)))):
            return found if x else None
        raise ArgumentError(
            f"{name}: '{arg.name}' is not a tensor's memory, so it could have no derivative. Pass "
            "a tensor's data_ptr() or cupy.asarray of one, taken inside the launcher."
        )

    with torch._C.DisableTorchFunction():
        launch(kernel, [*map(value, kernel.args, args)], as_sizes(grid, block, shared_mem), True)
