"""The bare launcher of a `@triton.jit` function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._base.errors import ArgumentError
from ..._base.memory import is_kernel_array, namespace
from ..._base.spec import spec_of
from .._languages.triton.function import Completed, Function
from .._languages.triton.tensors import as_tensors, run_pre_hook
from .._runtime.program import Program, Types
from .kernel import Kernel
from .triton_programs import TritonSources

_HINTS = "num_stages", "num_ctas", "maxnreg"


class TritonLauncher(Kernel):
    def __init__(self, function: Function, checked: bool | None) -> None:
        self._function, self._checked = function, checked
        self._sources = TritonSources(function.name, function)
        self._kernels: dict[int, Kernel] = {}

    def __repr__(self) -> str:
        return f"<adbridge kernel {self._function.name}>"

    def __reduce__(self) -> Any:
        raise TypeError(f"{self!r} cannot be pickled. Make it again from the Triton function.")

    def __call__(self, /, *args: Any, grid: Any, **named: Any) -> None:
        """The arguments are those of `function[grid](...)`, with NumPy or CuPy arrays."""
        kernel, passed, threads, (arguments, config), arrays = self._specialised(args, named)
        grid = grid(as_tensors(arguments)) if callable(grid) else grid
        run_pre_hook(config, arguments, arrays)
        kernel(*passed, grid=grid, block=threads)

    def _instance_for(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Program, Types]:
        kernel, passed, *_ = self._specialised(args, named)
        return kernel._instance_for(passed, {})

    def _specialised(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Kernel, list[Any], int, Completed, dict[str, Any]]:
        function = self._function
        options = {"num_warps", *_HINTS} - function.signature.parameters.keys()
        try:
            own = {name: x for name, x in named.items() if name not in options}
            given = function.signature.bind_partial(*args, **own).arguments
        except TypeError as error:
            raise ArgumentError(
                f"{function.name} takes {[*function.signature.parameters]}: {error}."
            ) from None
        arrays = {
            k: x for k, x in given.items() if is_kernel_array(x) and not isinstance(x, np.generic)
        }
        specs = {name: spec_of(x) for name, x in arrays.items()}
        completed = function.completed(function.name, given | specs)
        found = self._sources.find(completed, named.get("num_warps"))
        pairs = (
            (arrays[name], x) for name in found.written for k, x in arrays.items() if k != name
        )
        if any(type(a) is type(b) and namespace(a).may_share_memory(a, b) for a, b in pairs):
            found = self._sources.find(completed, named.get("num_warps"), may_overlap=True)
        kernel = self._kernels.setdefault(id(found), Kernel(found.source, self._checked))
        passed = [arrays.get(arg.name, completed.arguments[arg.name]) for arg in found.source.args]
        return kernel, passed, found.threads, completed, arrays
