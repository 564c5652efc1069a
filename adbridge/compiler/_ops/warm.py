"""Filling the cache ahead of time."""

from __future__ import annotations

import re
from typing import Any

from ..._base.errors import ArgumentError
from ..._base.masks import spread
from ..._ops.op import Op, bind, definition_of
from .._abi import pins
from .._abi.slots import Steps
from .._runtime.host import launcher_code
from .._runtime.program import WIDTHS, Program, Types
from .compiled_kernel import CompiledKernel
from .enzyme_rules import MODES
from .kernel import Kernel, instance_for


def warm(
    target: Op | Kernel, /, *args: Any, arch: str, order: int = 1, **static: Any
) -> list[bytes]:
    """Compile into the cache what a call like this needs on `arch`: "cpu", or a GPU like "sm_90".

    Only the arguments' dtypes matter. For an op with no hand-written pullback, this includes the
    derivatives up to `order`. No GPU is needed. The result is the code: for a GPU, a cubin and
    each derivative's PTX.
    """
    number = re.fullmatch(r"sm_(\d+)", arch)
    if arch != "cpu" and not (number and int(number[1]) >= pins.OLDEST_GPU):
        raise ArgumentError(
            f"warm: arch is 'cpu', or 'sm_{pins.OLDEST_GPU}' or later; not {arch!r}."
        )
    capability = int(number[1]) if number else None
    if isinstance(target, Kernel):
        return [_compile(*instance_for(target, args, static), (), capability)]
    is_forward = isinstance(target, Op) and not definition_of(target).parent
    kernel = definition_of(target).implementation if is_forward else None
    if not isinstance(kernel, CompiledKernel):
        raise ArgumentError(f"warm takes the result of cuda_kernel or kernel, not {target!r}.")
    adapter, call, arrays = bind(target, args, static)
    specs = spread([adapter.spec(x) for x in arrays], call.layout.present)
    types = kernel.invocation(specs, call.static).types
    if not call.rules.is_default("pullback"):
        order = 0  # its author may have no Enzyme, or a kernel that Enzyme cannot take
    derived = [
        mode.steps
        for key, mode in MODES.items()
        if len(key) <= order and call.rules.is_default(*key)
    ]
    return [_compile(kernel.program, types, steps, capability) for steps in [(), *derived]]


def _compile(program: Program, types: Types, steps: Steps, capability: int | None) -> bytes:
    if capability is not None:
        return program.compile_for_gpu(types, steps, capability).binary
    launcher_code()
    # A launch of any size may follow. The last width is that of one thread at a time.
    return [program.compile_for_cpu(types, steps, width=width) for width in WIDTHS][-1].binary
