"""Inside a scope, `kernel[grid](...)` is adbridge's launch of that Triton function."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

import adbridge

from .devices import CAPABILITY, SHARED_BYTES, Idle, constant, properties
from .scope import Scope, inside_scopes, kernel_for, on_cpu, replace


def patch_triton(triton: Any, undo: ExitStack) -> None:
    runtime = triton.runtime
    for owner, instead in (runtime.JITFunction, _launch), (runtime.Autotuner, _first_config):
        replace(owner, "run", inside_scopes(owner.run, instead), undo)
    replace(
        runtime.KernelInterface,
        "warmup",
        inside_scopes(runtime.KernelInterface.warmup, _warm),
        undo,
    )
    real = type(runtime.driver).active
    active = property(lambda config: _driver(triton) if on_cpu() else real.__get__(config))
    replace(type(runtime.driver), "active", active, undo)


def patch_interpreter(module: Any, undo: ExitStack) -> None:
    def refuse(scope: Scope, function: Any, *_: Any, **__: Any) -> None:
        raise adbridge.RuleError(
            f"{function.fn.__name__}: it was defined with TRITON_INTERPRET set, and Triton's "
            "interpreter has no derivatives. Unset that before the kernel is imported."
        )

    owner = module.InterpretedFunction
    replace(owner, "run", inside_scopes(owner.run, refuse), undo)


class _Compiled:
    """What a launch returns. Host code reads it to choose a grid, and may launch it again."""

    n_regs, n_spills, asm = 32, 0, dict[str, str]()
    _init_handles = constant(None)

    def __init__(self, function: Any, keywords: dict[str, Any]) -> None:
        self._function, self._keywords, self.name = function, keywords, function.__name__
        self.metadata = SimpleNamespace(
            shared=1, num_warps=keywords.get("num_warps", 4), name=self.name
        )

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        def launch(*args: Any, stream: Any = None) -> Any:
            given = self._function.arg_names[: len(args)]
            rest = {name: x for name, x in self._keywords.items() if name not in given}
            return self._function[grid](*args, **rest)

        return launch


def _warm(
    scope: Scope, function: Any, /, *args: Any, grid: Any = None, **keywords: Any
) -> _Compiled:
    return _Compiled(function, keywords)


def _launch(
    scope: Scope, function: Any, /, *args: Any, grid: Any, warmup: bool, **keywords: Any
) -> _Compiled:
    for hook in function.pre_run_hooks:
        hook(*args, **keywords)
    if not warmup:
        kernel_for(scope, function)(*args, grid=grid, **keywords)
    return _Compiled(function, keywords)


def _first_config(scope: Scope, tuner: Any, /, *args: Any, **keywords: Any) -> Any:
    """Of those that its author's pruning leaves. Nothing is timed."""
    named, configs = dict(zip(tuner.arg_names, args, strict=False)), tuner.configs
    if len(configs) > 1 and tuner.early_config_prune:
        configs = tuner.early_config_prune(configs, named, **keywords)
    if (config := next(iter(configs), None)) is None:
        raise adbridge.ArgumentError(
            f"{tuner.base_fn.__name__}: early_config_prune leaves no configuration for this call."
        )
    tuner.best_config = config
    if config.pre_hook is not None:
        config.pre_hook({**named, **keywords, **config.all_kwargs()})
    return tuner.fn.run(*args, **keywords, **config.all_kwargs())


def _driver(triton: Any) -> Any:
    device = {
        "multiprocessor_count": properties().multi_processor_count,
        "max_shared_mem": SHARED_BYTES,
        "max_num_regs": 1 << 16,
        "warpSize": 32,
    }
    target = partial(triton.backends.compiler.GPUTarget, "cuda", 10 * CAPABILITY[0], 32)
    return SimpleNamespace(
        get_current_target=target,
        get_current_device=constant(0),
        get_current_stream=constant(0),
        get_device_capability=constant(CAPABILITY),
        get_active_torch_device=constant(torch.device("cpu")),
        get_device_interface=constant(SimpleNamespace(synchronize=constant(None), Event=Idle)),
        utils=SimpleNamespace(get_device_properties=constant(device)),
    )
