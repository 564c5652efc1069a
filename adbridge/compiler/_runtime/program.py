"""A kernel with a role for each argument: it checks their types, and compiles for them."""

from __future__ import annotations

import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ..._base.errors import ArgumentError, CompileError, Error, MissingDependencyError
from ..._base.spec import Array, DType, Spec
from ..._base.static import remember
from .._abi.checks import NO_GUARDS, Guards, Place, Space, Summary
from .._abi.dtypes import DTYPES, FLOAT_DTYPES, WIDER_INDEX
from .._abi.jobs import (
    ANY_DTYPE,
    SMALL_BLOCK,
    WARP,
    BoundArg,
    Checkpoints,
    Code,
    CpuForm,
    CpuJob,
    GpuJob,
    Instance,
    KernelArg,
    NvrtcJob,
    Readers,
    ReadersJob,
    SavableJob,
    Variant,
)
from .._abi.saving import Savable
from .._abi.slots import Steps
from .._driver.cache import compiled, readers, savable
from .._driver.source import Source
from .._driver.triton import Declined
from .checkpoints import checkpoints_for
from .checks.checker import Checker, check_strictly
from .checks.inspection import Speculation
from .checks.program_checks import GpuGuards, ProgramChecks
from .checks.proofs import for_any_launch
from .checks.trial import Argument
from .convergence import converges
from .cpu_plan import Choice, Codes, choose_code, plan_for_cpu
from .families import Family, Planned
from .gpu import current_capability
from .gpu_plan import GpuPlan, plan_for_gpu
from .host import host, loading_launcher
from .lanes import unit_of
from .launch import Launch
from .plan import Binding, scope_of
from .storage import budget, lanes_per_block
from .triton_plan import TritonPlan, plan_derivative, plan_kernel

_AS_IN_CUDA = Guards(has_assertions=True)
_MOST_GATHERED = 8
"""NVRTC compiles a pullback that gathers for each launch's sizes. Later ones keep atomics."""


class Roles(NamedTuple):
    """The arguments' names by role. An `inout` is both an input and an output."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    scalars: tuple[str, ...] = ()
    dynamic: tuple[str, ...] = ()
    nondiff: tuple[str, ...] = ()


class Types(NamedTuple):
    """The dtypes of one instance of a kernel."""

    template: tuple[tuple[str, str], ...]
    args: tuple[str, ...]
    capability: int = 0
    """The GPU's, for a source that tests `__CUDA_ARCH__`."""
    has_whole_warps: bool = False
    block: tuple[int, ...] = ()
    converges: bool = False
    """These three are as in `Instance`."""


class Program:
    def __init__(
        self,
        source: Source,
        owner: str,
        roles: Roles,
        checked: bool | None,
        race_free: Callable[[Place], bool] = lambda _: False,
    ) -> None:
        """`checked` is the user's option. `ProgramChecks` explains `race_free`."""
        self._summaries = ProgramChecks(owner, race_free)
        self.checked, self.checks = checked, None if checked is False else self._summaries
        self.source, self.owner, self.roles, self.args = source, owner, roles, source.args
        self._instances: dict[tuple[Types, Steps], Instance] = {}
        self.variants: dict[tuple[int, ...], Program] = {}
        """Those of saving.py, by the loops that they save."""
        self._readers: dict[Types, Readers] = {}
        self._savable: dict[tuple[Types, Guards], Savable] = {}
        self._families: dict[Hashable, Family] = {}
        self._speculations = defaultdict[Steps, Speculation](Speculation)
        self._cpu_codes: dict[tuple[Types, Steps, CpuForm], Code] = {}
        self._gpu_codes: dict[Hashable, Code] = {}
        self._gathered: set[int] = set()

    def types(self, arrays: Mapping[str, Spec | Array | None]) -> Types:
        """Settle the template's open types by the arrays, and check those against the kernel."""
        settled: dict[str, tuple[str, str]] = {}
        given = [(arg, x) for arg in self.args if (x := arrays.get(arg.name)) is not None]
        for arg, x in sorted(given, key=lambda pair: not pair[0].width):
            if x.dtype.name not in DTYPES:
                *others, last = FLOAT_DTYPES
                raise self._mismatch(
                    arg, x, f"must be boolean, integer, {', '.join(others)} or {last}"
                )
            if arg.open and not arg.follows:
                settled.setdefault(arg.type, (x.dtype.name, arg.name))
        for name in self.source.parsed.open_types:
            if name not in settled:
                raise ArgumentError(
                    f"{self.owner}: no array settles the type '{name}'. Give it in template=."
                )
        template = {name: dtype for name, (dtype, _) in settled.items()}
        dtypes = [self._dtype(arg, arrays.get(arg.name), settled) for arg in self.args]
        return Types(tuple(sorted(template.items())), tuple(dtypes))

    def _dtype(self, arg: KernelArg, x: Any, settled: Mapping[str, tuple[str, str]]) -> str:
        """`settled` has each open type's dtype, and the array that gave it."""
        needed, by = settled[arg.type] if arg.open else (arg.type, "")
        if arg.follows and not (needed := dict(arg.follows).get(needed, "")):
            raise ArgumentError(
                f"{self.owner}: the type of '{arg.name}' is computed from {arg.type}, which is "
                f"{settled[arg.type][0]}. Give that in template=."
            )
        if x is None:
            return "uint8" if needed == ANY_DTYPE else needed
        dtype: str = x.dtype.name
        if not arg.width:
            if x.shape != ():
                raise self._mismatch(arg, x, "is a C scalar. Pass a number or a 0-d array")
            return dtype
        is_widened = WIDER_INDEX.get(dtype) == needed and not arg.open
        if is_widened and arg.name in self.roles.outputs:
            raise self._mismatch(
                arg, x, f"the kernel writes {needed} to it. Use that dtype; in JAX, it needs "
                'jax.config.update("jax_enable_x64", True)'
            )  # fmt: skip
        if needed not in (dtype, ANY_DTYPE) and not is_widened:
            reason = by and f", as {by!r} is {settled[arg.type][0] if arg.follows else ''}".rstrip()
            raise self._mismatch(arg, x, f"must be {needed}{reason}. Cast it")
        if arg.width > 1 and x.shape[-1:] != (arg.width,):
            raise self._mismatch(arg, x, f"needs a last axis of {arg.width}")
        if arg.rank and len(x.shape) != (rank := arg.rank + (arg.width > 1)):
            raise self._mismatch(arg, x, f"its accessor needs {rank} axes. Reshape it")
        return needed if is_widened else dtype

    def sizes(self, arrays: Mapping[str, Spec | Array | None]) -> dict[str, int]:
        """The numbers that go with the accessors' arrays."""
        found = {}
        for arg in self.args:
            if arg.size_of:
                name, axis = arg.size_of
                x = arrays.get(name)
                found[arg.name] = 0 if x is None else x.shape[axis]
                if x is not None and x.size > np.iinfo(arg.type).max:
                    raise ArgumentError(
                        f"{self.owner}: '{name}' has {x.size} elements, too many for an accessor "
                        f"with {arg.type} indices. Use PackedTensorAccessor64."
                    )
        return found

    def _mismatch(self, arg: KernelArg, x: Any, problem: str) -> ArgumentError:
        return ArgumentError(
            f"{self.owner}: '{arg.name}' is {Spec(x.shape, x.dtype)}, but {problem}."
        )

    def number(self, arg: KernelArg, dtype_name: str, value: Any) -> np.generic:
        dtype: DType = np.dtype(dtype_name)
        if dtype_name in FLOAT_DTYPES:
            fits = isinstance(value, numbers.Real | dtype.type)
        else:
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            fits = isinstance(value, numbers.Integral | np.bool_) and low <= int(value) <= high
        if not fits:
            raise ArgumentError(
                f"{self.owner}: '{arg.name}' must be a number that fits {dtype}, not {value!r}."
            )
        return dtype.type(value)

    def instance(self, types: Types, steps: Steps) -> Instance:
        if (types, steps) not in self._instances:
            self._instances[types, steps] = self._new_instance(types, steps)
        return self._instances[types, steps]

    def _new_instance(self, types: Types, steps: Steps) -> Instance:
        args, source = tuple(map(self._bound, self.args, types.args)), self.source.parsed.source
        if types.capability:  # the user's own `defines=` come later, and so win
            arch = f"#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {10 * types.capability}\n"
            source = replace(source, text=arch + source.text)
        launches = types.has_whole_warps, types.block
        return Instance(source, types.template, args, steps, *launches, converges=types.converges)

    def savable(self, types: Types, guards: Guards) -> Savable:
        if (types, guards) not in self._savable:
            job = SavableJob(self.instance(types, ("vjp",)), guards)
            self._savable[types, guards] = savable(self.owner, job)
        return self._savable[types, guards]

    def readers(self, types: Types) -> Readers:
        if types not in self._readers:
            self._readers[types] = readers(self.owner, ReadersJob(self.instance(types, ("vjp",))))
        return self._readers[types]

    def on_gpu(self, types: Types, capability: int) -> Types:
        """So that the checks and the derivatives see the branches that the kernel takes there."""
        tests_arch = "__CUDA_ARCH__" in self.source.parsed.source.text
        return types._replace(capability=capability) if tests_arch else types

    def for_warps(self, types: Types, launch: Launch, bindings: Sequence[Binding] = ()) -> Types:
        """For a derivative. In whole warps, its shuffles can be raised to reductions. For one shape
        of block, it is known which threads come to each element of shared memory. The `bindings`
        may show that a warp's lanes stay together."""
        source = self.source.parsed.source
        if not source.may_synchronise:
            return types
        is_usual = source.has_shared_variables and not math.prod(launch.block) % WARP
        is_whole = unit_of(launch) == WARP
        summary = self.summary(types) if is_whole and bindings and self.checks else None
        return types._replace(
            has_whole_warps=is_whole,
            block=launch.block if is_usual else (),
            converges=bool(summary and converges(summary, launch, bindings)),
        )

    def unread_variables(self, types: Types) -> set[str]:
        """The numbers in `__constant__` and `__device__` variables that this instance ignores."""
        first = self.source.parsed.source.parameter_count
        numbers = {i for i, x in enumerate(self.args) if x.parameter >= first and not x.width}
        if not numbers or "__CUDA_ARCH__" in self.source.parsed.source.text:
            return set()
        summary = self.summary(types)
        return {self.args[i].name for i in numbers & summary.unread} if summary else set()

    def summary(self, types: Types) -> Summary | None:
        """Even with no checks. `None` for a kernel that only NVRTC compiles."""
        return self._summaries.summary(self.instance(types, ()))

    def _bound(self, arg: KernelArg, dtype: str) -> BoundArg:
        roles = self.roles
        is_array, is_output = arg.width > 0 or arg.name in roles.dynamic, arg.name in roles.outputs
        is_active = is_array and dtype in FLOAT_DTYPES and arg.name not in roles.nondiff
        is_input = arg.name in roles.inputs or not is_output
        return BoundArg(arg, dtype, is_array, is_input, is_output, is_active)

    def compile_for_cpu(self, types: Types, steps: Steps, form: CpuForm) -> Code:
        return compiled(self.owner, CpuJob(self.instance(types, steps), host(), form))

    def compile_for_gpu(
        self,
        types: Types,
        steps: Steps,
        capability: int,
        threads: int,
        checkpoints: Checkpoints | None = None,
        guards: Guards = NO_GUARDS,
        gathered: tuple[int, ...] = (),
    ) -> Code:
        """`threads` is the most in a block."""
        instance = self.instance(types, steps)
        if steps or guards != NO_GUARDS:
            return compiled(self.owner, GpuJob(instance, checkpoints, guards, gathered))
        if instance.source.triton or instance.source.numba:
            return compiled(self.owner, GpuJob(instance, None, _AS_IN_CUDA))
        if not instance.source.may_limit_registers:
            threads = max(threads, SMALL_BLOCK)
        try:
            return compiled(self.owner, NvrtcJob(instance, capability, threads))
        except CompileError as refusal:
            with suppress(Error):  # what runs on the CPU must run here too
                return compiled(self.owner, GpuJob(instance, None, _AS_IN_CUDA))
            raise refusal from None

    def cpu_code(self, types: Types, steps: Steps, form: CpuForm) -> Code:
        key = types, steps, form
        if key not in self._cpu_codes:
            with loading_launcher():
                self._cpu_codes[key] = self.compile_for_cpu(*key)
        return self._cpu_codes[key]

    def checked_code(self, types: Types, lock_step: tuple[Place, ...] = ()) -> Code:
        """Checked mode tests all bounds, so any place will do to ask for the sizes."""
        guards = Guards(
            (Place(Space.LOCAL),), has_assertions=True, lock_step=lock_step, allows_ptx=True
        )
        return self.cpu_code(types, (), CpuForm(Variant.CHECKED, guards=guards))

    def check_strictly(self, types: Types, arguments: Sequence[Argument], launch: Launch) -> None:
        instance, code = self.instance(types, ()), self.checked_code(types)
        check_strictly(self.owner, instance, code, arguments, launch)

    def checker(
        self,
        types: Types,
        launch: Launch,
        bindings: Sequence[Binding],
        overlaps: Sequence[Sequence[int]] = (),
    ) -> Checker | None:
        if not self.checks:
            return None
        instance, compiler = self.instance(types, ()), partial(self.checked_code, types)
        return self.checks.checker(instance, launch, bindings, compiler, overlaps)

    def cpu_choice(
        self,
        types: Types,
        steps: Steps,
        launch: Launch,
        bindings: Sequence[Binding],
        checker: Checker | None,
        may_speculate: bool = True,
        may_use_lanes: bool = True,
    ) -> Choice:
        """This compiles it."""
        in_warps = cache(partial(self.for_warps, types, launch, bindings))

        def chosen(guards: Guards, may_use_lanes: bool) -> Choice:
            def key_of(form: CpuForm) -> tuple[Types, Steps, CpuForm]:
                own = in_warps() if steps and form.unit else types
                return own, steps, form._replace(guards=guards)

            codes = Codes(
                lambda form: self.cpu_code(*key_of(form)),
                lambda form: key_of(form) in self._cpu_codes,
            )
            allowed = may_use_lanes, may_speculate and not self._speculations[steps].has_failed
            return choose_code(codes, self.instance(types, steps), launch, bindings, *allowed)

        if not checker:
            return chosen(NO_GUARDS, may_use_lanes)
        try:
            return chosen(checker.guards(steps), may_use_lanes)
        except MissingDependencyError:  # a cache that was warmed for other sizes
            return chosen(checker.guards(steps, for_any_launch(checker.summary)), False)

    def op_choice(self, *given: Any) -> Choice:
        """As `cpu_choice`. An op's counters hand out their slots thread by thread."""
        found = self.cpu_choice(*given)
        if found.code.takes_slots and found.code.lanes > 1:
            found = self.cpu_choice(*given, may_use_lanes=False)  # type: ignore[misc]
            return found._replace(why_not_lanes="it takes slots from an atomic counter")
        return found

    def family(
        self,
        types: Types,
        steps: Steps,
        launch: Launch,
        bindings: Sequence[Binding],
        zero_results: bool,
        may_speculate: bool = True,
    ) -> Family:
        """Of an op's launches on the CPU. Their buffers do not overlap."""

        def plan(bindings: Sequence[Binding]) -> Planned:
            with loading_launcher():
                try:
                    checker = self.checker(types, launch, bindings)
                except CompileError:  # a derivative has an error of its own
                    self.compile_for_cpu(types, steps, CpuForm())
                    raise
                if checker:
                    checker.compile_ahead()
                code = self.op_choice(types, steps, launch, bindings, checker, may_speculate).code
            instance = self.instance(types, steps)
            found = plan_for_cpu(self.owner, instance, code, launch, bindings, zero_results)
            found = replace(found, is_sequential=code.takes_slots)
            return Planned(found, checker, self._speculations[steps])

        key = types, steps, launch, zero_results, may_speculate, *(x[:3] for x in bindings)
        return self._families.get(key) or remember(self._families, key, Family(plan))

    def for_gpu(
        self,
        types: Types,
        steps: Steps,
        launch: Launch,
        bindings: Sequence[Binding],
        capability: int | None = None,
        for_any_sizes: bool = False,
        is_bare: bool = False,
        zero_results: bool = False,
    ) -> GpuPlan | TritonPlan:
        """By default for the current device."""
        types = self.on_gpu(types, capability := capability or current_capability())
        kernel, checks = self.instance(types, ()), self.checks

        def planned(guards: GpuGuards, own_types: Types) -> GpuPlan | TritonPlan:
            given = launch, bindings, capability, zero_results
            try:
                return self._triton_plan(own_types, steps, guards.own, *given)
            except Declined as reason:
                found = self._gpu_plan(own_types, steps, guards.own, *given)
                found = found._replace(why_not_triton=str(reason))
            if not guards.claiming:
                return found
            own = [x._replace(result=None) for x in bindings[: len(self.args)]]
            claiming = self._gpu_plan(types, (), guards.claiming, launch, own, capability, False)
            return found._replace(first=claiming)

        guards = checks.for_gpu(kernel, steps, launch, bindings, is_bare) if checks else GpuGuards()
        if not for_any_sizes:
            with suppress(MissingDependencyError):  # a cache that was warmed for other sizes
                return planned(guards, self.for_warps(types, launch, bindings) if steps else types)
        return planned(
            checks.for_any_gpu_launch(kernel, steps, guards) if checks else guards, types
        )

    def _gpu_code(self, *key: Any) -> Code:
        """As `compile_for_gpu`."""
        if key not in self._gpu_codes:
            self._gpu_codes[key] = self.compile_for_gpu(*key)
        return self._gpu_codes[key]

    def _triton_plan(
        self,
        types: Types,
        steps: Steps,
        guards: Guards,
        launch: Launch,
        bindings: Sequence[Binding],
        capability: int,
        zero_results: bool,
    ) -> TritonPlan:
        instance, given = self.instance(types, steps), (launch, bindings, capability, zero_results)
        if not (function := self.source.triton):
            raise Declined
        if not steps:
            if guards.owners:
                raise Declined("its threads may store to one element")
            return plan_kernel(self.owner, instance, function, *given)
        if not (code := self._gpu_code(types, steps, capability, 0, None, guards)).tiles:
            raise Declined(code.why_not_triton)
        return plan_derivative(self.owner, instance, code.tiles, function.options, *given)

    def _gpu_plan(
        self,
        types: Types,
        steps: Steps,
        guards: Guards,
        launch: Launch,
        bindings: Sequence[Binding],
        capability: int,
        zero_results: bool,
    ) -> GpuPlan:
        instance, threads = self.instance(types, steps), 0 if steps else lanes_per_block(launch)

        def planned(checkpoints: Checkpoints | None) -> GpuPlan:
            code = partial(self._gpu_code, types, steps, capability, threads, checkpoints, guards)
            given = self.owner, instance, code(), launch, bindings, capability, zero_results
            with suppress(MissingDependencyError):  # a cache that was warmed for other sizes
                if not (found := plan_for_gpu(*given, None if guards.owners else code)).gathers:
                    return found
                if len(texts := self._gathered | {hash(found.plan.code.source)}) <= _MOST_GATHERED:
                    self._gathered = texts
                    return found
            return plan_for_gpu(*given, None)

        found = planned(None)
        if (found.most_stored or 0) * lanes_per_block(launch) * launch.blocks > budget(self.owner):
            code = found.plan.code
            if checkpoints := checkpoints_for(
                scope_of(code, launch, bindings), code.footprint, launch
            ):
                with suppress(MissingDependencyError):  # a cache that was warmed for other sizes
                    found = planned(checkpoints)
        return found
