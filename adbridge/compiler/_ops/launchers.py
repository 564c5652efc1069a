"""`kernel`: the bare launcher for every language."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..._base.errors import ArgumentError
from .._driver.source import Folder, read_source
from .._languages.triton.function import Function
from .jit_kernel import jit_function
from .jit_launcher import JitLauncher
from .kernel import Kernel
from .options import as_checked
from .triton_launcher import TritonLauncher


def kernel(
    source: Any,
    entry: str | None = None,
    *,
    defines: Mapping[str, Any] | None = None,
    template: Mapping[str, Any] | Sequence[Any] | str | None = None,
    include_dirs: Iterable[Folder] | Folder = (),
    checked: bool | None = None,
    config: Any = None,
) -> Kernel:
    """A launcher for use inside any rule: of a `__global__` function in CUDA source, or of a
    function for Triton, Numba or `cupyx.jit`. See docs/cuda.md, triton.md and python.md."""
    checked = as_checked("adbridge.kernel", checked)
    if entry is not None:
        return Kernel(read_source(source, entry, defines, template, include_dirs), checked)
    if isinstance(source, str | os.PathLike):
        raise ArgumentError(
            "adbridge.kernel: after CUDA source, give the __global__ function's name."
        )
    if jit := jit_function(source):
        return JitLauncher(jit, checked)
    return TritonLauncher(Function(source, config), checked)
