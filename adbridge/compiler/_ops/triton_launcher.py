"""The bare launcher of a `@triton.jit` function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._base.errors import ArgumentError
from ..._base.memory import is_kernel_array, namespace
from ..._base.spec import spec_of
from .._abi.ttir import BYTE_FLOATS
from .._languages.triton.arguments import Split
from .._languages.triton.function import Completed, Function
from .._languages.triton.tensors import as_tensors, run_pre_hook
from .._runtime.program import Program, Types
from .kernel import Kernel
from .triton_programs import TritonSources

_HINTS = frozenset(
    "num_warps num_stages num_ctas maxnreg enable_fp_fusion enable_reflect_ftz debug ir_override "
    "sanitize_overflow extern_libs launch_pdl".split()
)
"""Triton's options for a launch."""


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
        """The arguments are those of `function[grid](...)`."""
        (arguments, config, *_), given = completed = self._completed(args, named)
        grid = grid(as_tensors(arguments)) if callable(grid) else grid
        arrays = {name: x for name, x in given.items() if _is_array(x)}
        run_pre_hook(config, arguments, arrays)
        kernel, passed, threads = self._specialised(*completed, named)
        copies = [x.astype(np.float32) if _has_byte_floats(x) else x for x in passed]
        kernel(*copies, grid=grid, block=threads)
        for arg, x, copy in zip(kernel._source.args, passed, copies, strict=True):
            if copy is not x and not arg.const:
                x[...] = copy

    def _instance_for(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Program, Types]:
        kernel, passed, _ = self._specialised(*self._completed(args, named), named)
        return kernel._instance_for(passed, {})

    def _completed(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Completed, dict[str, Any]]:
        """With the arguments that were given. The heuristics see Specs of NumPy and CuPy arrays."""
        function = self._function
        parameters = function.signature.parameters
        try:
            own = {name: x for name, x in named.items() if name in parameters or name not in _HINTS}
            given = function.signature.bind_partial(*args, **own).arguments
        except TypeError as error:
            raise ArgumentError(f"{function.name} takes {[*parameters]}: {error}.") from None
        specs = {name: spec_of(x) for name, x in given.items() if _is_array(x)}
        return function.completed(function.name, given | specs), given

    def _specialised(
        self, completed: Completed, given: Mapping[str, Any], named: Mapping[str, Any]
    ) -> tuple[Kernel, list[Any], int]:
        """The kernel for these dtypes and constants, its arguments, and its threads."""
        arrays = {name: x for name, x in given.items() if _is_array(x)}
        split = Split(self._function.name, self._function.jit, completed.arguments | arrays)
        found = self._sources.find(split, options := completed.options(named))
        arrays = {name: x for name, x in split.passed.items() if _is_array(x)}
        written = arrays.keys() & found.written
        pairs = ((arrays[name], x) for name in written for k, x in arrays.items() if k != name)
        if any(type(a) is type(b) and namespace(a).may_share_memory(a, b) for a, b in pairs):
            found = self._sources.find(split, options, may_overlap=True)
        if id(found) not in self._kernels:
            self._kernels[id(found)] = Kernel(found.source, self._checked)
        return self._kernels[id(found)], [*split.passed.values()], found.threads


def _is_array(x: Any) -> bool:
    return is_kernel_array(x) and not isinstance(x, np.generic)


def _has_byte_floats(x: Any) -> bool:
    return _is_array(x) and x.dtype.name in BYTE_FLOATS
