"""Filling the cache ahead of time."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import partial
from typing import Any

from ..._base.errors import ArgumentError, MissingDependencyError
from ..._base.masks import spread
from ..._calls.rule import KINDS
from ..._ops.op import Op, bind, definition_of
from .._abi import pins
from .._abi.checks import NO_GUARDS, Guards
from .._abi.jobs import SMALL_BLOCK, CpuForm, CubinJob
from .._abi.slots import Steps
from .._driver.cache import compiled
from .._driver.triton import Compiled, Declined
from .._runtime.checks.proofs import for_any_launch, for_steps
from .._runtime.cpu_plan import form_if_large
from .._runtime.fit import Fit, fitted
from .._runtime.gpu_plan import GpuPlan
from .._runtime.handlers import xla_handlers
from .._runtime.host import launcher_code
from .._runtime.lanes import WIDTHS
from .._runtime.program import Program, Types
from .._runtime.schedule import Image
from .._runtime.storage import budget
from .._runtime.triton_plan import TritonPlan
from .compiled_kernel import CompiledKernel
from .kernel import Kernel
from .modes import FORWARD, SKIPPING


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
            return [_for_cpu(program, types, (), NO_GUARDS)]
        types = program.on_gpu(types, capability)
        if program.checks:
            program.checks.summary(program.instance(types, ()))
        with suppress(Declined):
            if function := program.source.triton:
                return [function.compiled((), capability).cubin]
        code = program.compile_for_gpu(types, (), capability, 0)
        job = CubinJob(fitted(code, Fit(SMALL_BLOCK)), arch, False)
        return [(compiled(program.owner, job) if code.source else code).binary]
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
        order = 0  # its author may have only NVRTC, or a kernel that has no derivative
    keys = ((kind,) * n for n in range(1, order + 1) for kind in KINDS)  # mixed modes share code
    derived = (invocation.mode(key) for key in keys if call.rules.is_default(*key))
    modes, program = [FORWARD, *derived], invocation.program
    if capability is None:
        invocation.sample_on_zeros()
        # A large launch has a faster form of its own.
        guards = [invocation.cpu_choice(mode).code.guards for mode in modes]
        for mode, own in zip(modes, guards, strict=True):
            bindings = invocation.all_bindings(mode)
            arrays = [x.spec for x in bindings if x.spec]
            instance, launch = program.instance(invocation.types, mode.steps), invocation.launch
            bound = (program.for_warps(invocation.types, launch, x) for x in ((), bindings))
            for types in {*bound} if mode.steps else [invocation.types]:
                for may_speculate in True, False:
                    form = form_if_large(instance, launch, arrays, may_speculate)._replace(
                        guards=own
                    )
                    if form.unit and not program.cpu_code(types, mode.steps, form).is_speculative:
                        break
        if order:
            invocation.unread_inputs([False for x in specs if x])
        if order and call.saving([x for x in specs if x]) is not call and invocation.with_saving:
            invocation.with_saving.cpu_choice(SKIPPING)
        steps = (mode.steps for mode in modes)
        return [*map(partial(_for_cpu, program, invocation.types), steps, guards)]
    for mode in modes:
        invocation.gpu_plan(mode, capability, for_any_sizes=True)
    plans = (invocation.gpu_plan(mode, capability) for mode in modes)
    forward, *others = map(_image, plans)
    with suppress(MissingDependencyError):
        xla_handlers()
    return [forward.cubin, *(image.ptx for image in others)]


def _image(planned: GpuPlan | TritonPlan) -> Image | Compiled:
    if isinstance(planned, TritonPlan):
        return planned.compiled()
    if planned.first:
        _image(planned.first)
    return planned.image(planned.fits(budget(planned.plan.owner)))


def _for_cpu(program: Program, types: Types, steps: Steps, guards: Guards) -> bytes:
    """A launch of any size may follow. One that needs other guards takes code that has all."""
    launcher_code()
    instance = program.instance(types, ())
    if program.checks and (summary := program.checks.summary(instance)):
        program.checked_code(types, guards.lock_step)
        every = for_any_launch(summary)._replace(lock_step=guards.lock_step)
        program.cpu_code(types, steps, CpuForm(guards=for_steps(every, summary, instance, steps)))
    forms = (CpuForm(width=width, guards=guards) for width in WIDTHS)
    *_, one_at_a_time = (program.cpu_code(types, steps, form) for form in forms)
    return one_at_a_time.binary
