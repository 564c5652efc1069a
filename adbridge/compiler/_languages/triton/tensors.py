"""What the Python around a Triton kernel sees of its arrays. That was written for PyTorch's."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from ...._base.errors import RuleError
from ...._base.spec import Array, Spec
from ...._frameworks.convert import convert


class _Tensor:
    """For a heuristic, a pruning or a grid: a contiguous tensor with no values."""

    def __init__(self, spec: Spec) -> None:
        self.shape, self.ndim, self.itemsize = spec.shape, spec.ndim, spec.dtype.itemsize
        self.dtype = getattr(sys.modules.get("torch"), spec.dtype.name, spec.dtype)
        self.stride, self.numel, self.nelement = spec.stride, lambda: spec.size, lambda: spec.size
        self.dim, self.element_size = lambda: spec.ndim, lambda: spec.dtype.itemsize
        self.is_contiguous, self.data_ptr = lambda: True, lambda: 0

    def size(self, axis: int | slice = slice(None)) -> Any:
        return self.shape[axis]

    def __len__(self) -> int:
        return self.shape[0]


def as_tensors(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _Tensor(x) if isinstance(x, Spec) else x for name, x in arguments.items()}


def run_pre_hook(config: Any, arguments: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
    """It gets tensors on the arrays' own memory, if PyTorch is in use."""
    hook: Callable[[dict[str, Any]], Any] | None = config and config.pre_hook
    if hook:
        shared = convert(dict(arrays), "torch") if "torch" in sys.modules else arrays
        hook({**config.all_kwargs(), **arguments, **shared})


def require_idle_pre_hook(
    owner: str, config: Any, arguments: Mapping[str, Any], inputs: Collection[str]
) -> None:
    """An op's launches run no Python. Its outputs start as zeros, which is what hooks are for."""
    if not (config and config.pre_hook):
        return
    specs = {name: x for name, x in arguments.items() if isinstance(x, Spec)}
    arrays = {name: np.full(x.shape, name in inputs, x.dtype) for name, x in specs.items()}
    run_pre_hook(config, arguments, arrays)
    for name in (name for name, x in arrays.items() if (x != (name in inputs)).any()):
        raise RuleError(
            f"{owner}: its configuration's pre_hook changes '{name}', and an op's may only zero "
            "an output. Prepare that array before the call, name it in inout=, and give a config= "
            "without the hook."
        )
