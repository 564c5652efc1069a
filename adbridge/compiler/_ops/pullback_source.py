"""A derived pullback as text, with a comment on how to launch it."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._base.errors import ArgumentError
from ..._base.masks import spread
from ..._ops.op import Op, bind, definition_of
from .._abi.checks import NO_GUARDS
from .._abi.jobs import WARP, Instance, Pullback, PullbackJob
from .._driver.cache import printed
from .._driver.source import read_source
from .._runtime.affine import ENDLESS
from .._runtime.launch import Launch
from .._runtime.plan import scope_of
from .._runtime.program import Program, Types
from .._runtime.storage import aligned, most_stored
from .._runtime.triton_plan import STORES_TOO_MUCH
from .compiled_kernel import CompiledKernel
from .cuda_kernel import roles_of
from .invocation import Invocation
from .modes import PULLBACK


def pullback_source(op: Op, /, *args: Any, **keywords: Any) -> str:
    """The pullback that is derived for a call like this: CUDA C++, or Triton. See docs/derive.md.

    It stands alone, and serves all arguments of these dtypes. Nothing is launched.
    """
    is_forward = isinstance(op, Op) and not definition_of(op).parent
    kernel = definition_of(op).implementation if is_forward else None
    if not isinstance(kernel, CompiledKernel):
        raise ArgumentError(
            f"pullback_source takes an op from a kernel's source, such as cuda_kernel gives; "
            f"not {op!r}."
        )
    adapter, call, arrays = bind(op, args, keywords)
    specs = spread([adapter.spec(x) for x in arrays], call.layout.present)
    invocation = kernel.invocation(specs, call.static)
    return _source_for(
        invocation.program,
        invocation.program.for_warps(invocation.types, invocation.launch),
        invocation,
    )


def derive(
    path: Path,
    entry: str,
    defines: Mapping[str, str],
    template: Mapping[str, str],
    include_dirs: Sequence[str],
    names: Mapping[str, Sequence[str]],
) -> str:
    """For the command line, where there is no call. `names` has `outputs`, `inout` and
    `nondiff`."""
    source = read_source(path, entry, defines, template, include_dirs)
    if floats := dict.fromkeys(source.parsed.open_types, "float"):
        source = read_source(path, entry, defines, {**template, **floats}, include_dirs)
    outputs, inout, nondiff = (tuple(names[option]) for option in ("outputs", "inout", "nondiff"))
    program = Program(source, entry, roles_of(source, outputs or None, inout, nondiff, ()), False)
    types = program.for_warps(program.types({}), Launch.of(entry, 1, WARP, 0))
    return _source_for(program, types._replace(block=()))


def _source_for(program: Program, types: Types, invocation: Invocation | None = None) -> str:
    """With an `invocation`, the comment has that launch's own numbers."""
    instance, guards = program.instance(types, PULLBACK.steps), NO_GUARDS
    if invocation and (checker := invocation.checker()):
        invocation.sample_on_zeros()
        guards = guards._replace(lock_step=checker.guards(PULLBACK.steps).lock_step)
    is_generated = instance.source.name.startswith("adbridge_")  # from strings, or from Triton
    name = program.owner.rpartition(".")[2] if is_generated else instance.source.name
    found = printed(program.owner, job := PullbackJob(instance, guards, name.rpartition("::")[2]))
    if found.is_triton and _most_stored(found, invocation) >= ENDLESS:  # it has no way to trap
        found = printed(program.owner, replace(job, why_not_triton=STORES_TOO_MUCH))
    needs_warps = types.has_whole_warps and not (found.needs_its_block or found.is_triton)
    reason, mark = found.code.why_not_triton, "#" if found.is_triton else "//"
    paragraphs = [
        *[f"This is not Triton, as {reason}."] * bool(reason),
        *_launch(found, invocation),
        *[f"The block must be {types.block}."] * found.needs_its_block,
        *["blockDim.x must be a multiple of 32."] * needs_warps,
        *_parameters(found, instance, invocation),
    ]
    lines = (
        line
        for text in paragraphs
        for line in textwrap.wrap(
            text, 100, initial_indent=f"{mark} ", subsequent_indent=f"{mark}     "
        )
    )
    return "\n".join([*lines, "", found.text])


def _most_stored(found: Pullback, invocation: Invocation | None) -> int:
    if not invocation:
        return ENDLESS
    root = scope_of(found.code, invocation.launch, invocation.all_bindings(PULLBACK))
    return most_stored(root, found.code.footprint.allocations)


def _launch(found: Pullback, invocation: Invocation | None) -> Iterator[str]:
    code, launch = found.code, invocation and invocation.launch
    if launch and found.is_triton:
        yield f"Launch {found.name} with the kernel's grid, which is here {launch.grid}."
        yield "It has this call's constexprs written in, and its integers that are 1."
    else:
        yield f"Launch {found.name} with the kernel's grid and block."
        yield from ["The launch must be a cooperative one."] * code.is_cooperative
        yield from [f"Those are here {launch.grid} and {launch.block}."] if launch else ()
    if names := ", ".join(found.parameters[at] for at in sorted(code.extrema)):
        yield (
            f"Launch it twice. With is_first_launch, it finds the maxima or minima in {names}. "
            "Pass those to the second launch, and all else afresh."
        )
    if found.has_dynamic_shared:
        factor = "twice " * (code.dynamic_shared_factor == 2)
        here = f", here {aligned(launch.shared * code.dynamic_shared_factor)}" if launch else ""
        yield (
            f"shared_bytes: {factor}the kernel's dynamic shared memory, rounded up to a multiple "
            f"of 16{here}. Launch with twice that."
        )
    if code.footprint.allocations:
        most = _most_stored(found, invocation)
        enough = (
            f"Here {most} is enough" if most < ENDLESS else "Its loops decide how many it needs"
        )
        whose = "program" if found.is_triton else "thread of the grid, or it traps"
        yield f"scratch: int8, with scratch_bytes for each {whose}. {enough}."


def _parameters(
    found: Pullback, instance: Instance, invocation: Invocation | None
) -> Iterator[str]:
    code, roles = found.code, dict[str, list[str]]()
    for slot, name in found.parameters.items():
        arg, at = instance.arg_at(slot), instance.slots.argument_of(slot)
        if not arg.is_array:
            continue
        if slot not in code.used and (arg.is_output or slot != at):
            role = "not used"
        elif slot == at and arg.is_output:
            role = f"{'a copy of the input' if arg.is_input else 'zeros'}, which may be overwritten"
        elif slot == at:
            role = "as for the kernel"
        elif not arg.is_active:
            role = "zeros, which are overwritten"
        elif arg.is_output:
            fate = "becomes the gradient" if arg.is_input else "is overwritten"
            role = f"the cotangent, which {fate}"
        else:
            role = "the gradient, which is added to what is there"
        is_widened = at in code.widened and (slot in code.written or not found.is_triton)
        roles.setdefault(role + "; in float32" * is_widened, []).append(name)
    yield from (f"{', '.join(names)}: {role}." for role, names in roles.items())
    numbers = invocation.numbers if invocation else []
    if given := [f"{found.parameters[at]} = {x}" for at, x in enumerate(numbers) if x is not None]:
        yield f"Here {', '.join(given)}."
