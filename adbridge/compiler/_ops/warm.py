"""Filling the cache ahead of time."""

from __future__ import annotations

import re
from typing import Any

from ..._base.errors import ArgumentError
from ..._base.masks import spread
from ..._ops.op import Op, bind, definition_of
from .._abi import pins
from .._abi.jobs import CpuForm
from .._abi.slots import Steps
from .._runtime.host import launcher_code
from .._runtime.lanes import WIDTHS
from .._runtime.program import Program, Types
from .._runtime.storage import budget
from .compiled_kernel import CompiledKernel
from .enzyme_rules import MODES
from .invocation import FORWARD
from .kernel import Kernel


def warm(
    target: Op | Kernel, /, *args: Any, arch: str, order: int = 1, **static: Any
) -> list[bytes]:
    """Compile into the cache what a call like this needs on `arch`: "cpu", or a GPU like "sm_90".

    It then serves all arguments of these dtypes. For an op with no hand-written pullback, this
    includes the derivatives up to `order`. No GPU is needed. The result is the code: for a GPU, a
    cubin and each derivative's PTX, as this very call would load them.
    """
    number = re.fullmatch(r"sm_(\d+)", arch)
    if arch != "cpu" and not (number and int(number[1]) >= pins.OLDEST_GPU):
        raise ArgumentError(
            f"warm: arch is 'cpu', or 'sm_{pins.OLDEST_GPU}' or later; not {arch!r}."
        )
    capability = int(number[1]) if number else None
    if isinstance(target, Kernel):
        program, types = target._instance_for(args, static)
        if capability is None:
            return [_for_cpu(program, types, ())]
        return [program.compile_for_gpu(types, (), capability, 0).binary]
    is_forward = isinstance(target, Op) and not definition_of(target).parent
    kernel = definition_of(target).implementation if is_forward else None
    if not isinstance(kernel, CompiledKernel):
        raise ArgumentError(
            f"warm takes a compiled kernel, such as cuda_kernel or kernel gives; not {target!r}."
        )
    adapter, call, arrays = bind(target, args, static)
    specs = spread([adapter.spec(x) for x in arrays], call.layout.present)
    invocation = kernel.invocation(specs, call.static)
    if not call.rules.is_default("pullback"):
        order = 0  # its author may have no Enzyme, or a kernel that Enzyme cannot take
    derived = (m for key, m in MODES.items() if len(key) <= order and call.rules.is_default(*key))
    modes, program = [FORWARD, *derived], invocation.program
    if capability is None:
        for mode in modes:
            invocation.cpu_choice(mode)  # a large launch has a faster form of its own
        return [_for_cpu(program, invocation.types, mode.steps) for mode in modes]
    plans = (invocation.gpu_plan(mode, capability) for mode in modes)
    return [plan.binary(plan.fits(budget(program.owner))) for plan in plans]


def _for_cpu(program: Program, types: Types, steps: Steps) -> bytes:
    launcher_code()
    # A launch of any size may follow. The last width is that of one thread at a time.
    return [program.compile_for_cpu(types, steps, CpuForm(width=width)) for width in WIDTHS][
        -1
    ].binary
