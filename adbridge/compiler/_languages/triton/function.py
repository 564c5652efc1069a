"""A `@triton.jit` function with its decorators, and Triton's front end. It needs no GPU."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...._base.errors import ArgumentError, CompileError, RuleError
from ...._base.memory import require
from ...._base.signature import place_of
from ..._abi.ttir import Operation
from . import ttir
from .arguments import Split
from .tensors import as_tensors

_CAPABILITY = 80
"""Before Hopper, Triton turns tensor descriptors into plain pointers."""
_OPTIONS = {"enable_fp_fusion": True, "supported_fp8_dtypes": ("fp8e4nv", "fp8e5")}
_OPTIONS |= {"debug": True, "sanitize_overflow": False}
"""`tl.device_assert` is kept, and integers still wrap."""
_COMPILERS = "num_warps", "num_stages", "maxnreg", "enable_fp_fusion", "enable_reflect_ftz"
"""Those of a launch's options that are passed on to Triton."""


class Completed(NamedTuple):
    arguments: dict[str, Any]
    """All of them, in order."""
    config: Any
    rivals: Sequence[Any] = ()
    """Where none was chosen: all the configurations that an autotuner would time."""
    key: Hashable = ()
    """The arguments on which its choice depends."""

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """For Triton's compiler: those of the configuration, unless they are `given`."""
        found = (self.config.all_kwargs() if self.config else {}, given)
        chosen = {name: x[name] for x in found for name in _COMPILERS if x.get(name) is not None}
        return {"num_warps": 4} | chosen


def _pruned(owner: str, tuner: Any, arguments: Mapping[str, Any]) -> Sequence[Any]:
    """The configurations that its author's pruning leaves. Like Triton, it keeps a single one."""
    configs = tuner.configs
    if len(configs) > 1 and tuner.early_config_prune:
        # Triton passes each argument in one way or the other, as its launch did.
        configs = [*tuner.early_config_prune(configs, dict(arguments), **arguments)]
    if not configs:
        raise ArgumentError(
            f"{owner}: early_config_prune leaves no configuration for this call. Give config=."
        )
    return configs


class Function:
    def __init__(self, decorated: Any, config: Any = None) -> None:
        """`config` chooses among an autotuner's: it is a `triton.Config`, or the number of one."""
        runtime = require("triton.runtime", "A Triton kernel")
        self.jit, self._decorators = decorated, list[Any]()
        while isinstance(self.jit, runtime.Autotuner | runtime.Heuristics):
            self._decorators.append(self.jit)
            self.jit = self.jit.fn
        if not isinstance(self.jit, runtime.JITFunction):
            raise RuleError(
                f"{decorated!r} is not a @triton.jit function. Pass the function itself, defined "
                "with TRITON_INTERPRET unset."
            )
        self.name, self.place = self.jit.fn.__name__, place_of(self.jit.fn)
        self.signature = inspect.signature(self.jit.fn)
        self._tuner = next((x for x in self._decorators if hasattr(x, "configs")), None)
        configs = self._tuner.configs if self._tuner else []
        if isinstance(config, int) and 0 <= config < len(configs):
            config = configs[config]
        elif config is not None and not isinstance(config, runtime.Config):
            raise RuleError(
                f"{self.name}: config={config!r} is neither a triton.Config nor the number of one "
                f"of its {len(configs)}."
            )
        self._config = config

    @property
    def looks_at_arguments(self) -> bool:
        """Whether a function of its author's does, before the launch."""
        hooks = "values", "early_config_prune"
        return any(getattr(x, name, None) for x in self._decorators for name in hooks)

    def completed(self, owner: str, given: Mapping[str, Any], config: Any = None) -> Completed:
        """With the arguments of the defaults, the configuration and the heuristics. An array is a
        Spec, or one of PyTorch's tensors."""
        parameters, config = self.signature.parameters, config or self._config
        rivals: Sequence[Any] = ()
        found = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        given = {name: x.item() if isinstance(x, np.generic) else x for name, x in given.items()}
        found |= (config.kwargs if config else {}) | dict(given)
        for decorator in self._decorators:  # from the outermost, as in a launch
            if decorator is self._tuner and config is None:
                config, *_ = rivals = _pruned(owner, decorator, as_tensors(found))
                found |= config.kwargs | dict(given)
            for name, heuristic in getattr(decorator, "values", {}).items():
                if name not in given:
                    found[name] = heuristic(as_tensors(found))
        if missing := [name for name in parameters if name not in found]:
            raise ArgumentError(
                f"{owner}: '{missing[0]}' is missing. Name an array in inputs= or outputs=; pass "
                "anything else as a keyword, or supply it in values=."
            )
        key = tuple(found.get(name) for name in self._tuner.keys) if self._tuner and rivals else ()
        return Completed({name: found[name] for name in parameters}, config, rivals, key)

    def lowered(self, owner: str, split: Split, num_warps: int) -> tuple[Operation, ...]:
        """The functions of its IR, the kernel first."""
        import triton
        from triton._C.libtriton import ir
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource, make_backend

        # `triton.compile` takes these steps too, and then goes on to a cubin.
        backend = make_backend(target := GPUTarget("cuda", _CAPABILITY, 32))
        options = backend.parse_options({"num_warps": num_warps} | _OPTIONS)
        ir.load_dialects(context := ir.context())
        backend.load_dialects(context)
        hooks = backend.get_codegen_implementation(options), backend.get_module_map()
        try:
            source = ASTSource(self.jit, dict(split.signature), dict(split.constants))
            module = source.make_ir(target, options, *hooks, context)
            module = backend.make_ttir(module, {}, options, _CAPABILITY)
        except (triton.TritonError, RuntimeError) as error:
            raise CompileError(f"{owner}: Triton cannot compile {self.place}: {error}") from error
        types_in_order: list[str] = []
        module.walk(
            lambda x: types_in_order.extend(
                str(x.get_result(i).get_type()) for i in range(x.get_num_results())
            )
        )
        return ttir.parse(str(module), types_in_order, str(Path(triton.__file__).parent))
