"""One call of a kernel op, checked and ready; and which arrays each kind of launch is given."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from ..._base.errors import Error, MissingDependencyError, RaceError
from ..._base.masks import Mask, pick
from ..._base.memory import device_of, for_kernel, namespace
from ..._base.spec import Array, Spec
from ..._calls.rule_table import RuleKey
from .._abi.jobs import CpuForm
from .._runtime.checks import non_finite
from .._runtime.checks.checker import Checker
from .._runtime.checks.trial import Operand
from .._runtime.cpu import LaunchDescriptor, describe
from .._runtime.cpu_plan import Choice
from .._runtime.families import Family
from .._runtime.gpu import GpuLaunch, current_capability
from .._runtime.gpu_plan import GpuPlan
from .._runtime.launch import Launch
from .._runtime.plan import Binding, Executor, LaunchPlan, extents_of, plan_launch
from .._runtime.program import Program, Types
from .._runtime.saving import Saving, saving_for, saving_program
from .._runtime.triton_plan import TritonPlan
from .modes import FORWARD, INPUTS, OUTPUTS, SAVED, Mode, mode_in_order, mode_of

Positions: TypeAlias = tuple[tuple[int | None, ...], ...]
"""For each group, and each array in it, its position among a launch's buffers, if it has one."""
Strides: TypeAlias = tuple[tuple[int, ...] | None, ...]
"""In elements, for each input that is not contiguous and is not copied. Empty if none is."""
_FINAL = 0, OUTPUTS
_LEAST_DROPPED = 1024
"""In elements. To save a smaller array costs no more than the record of its op."""


def _has_non_finite(arrays: Sequence[np.ndarray]) -> bool:
    return not all(np.isfinite(x).all() for x in arrays)


class Invocation:
    """All that depends on shapes and static values. `outputs` ends with the saved residuals."""

    def __init__(
        self,
        program: Program,
        types: Types,
        launch: Launch,
        inputs: Sequence[Spec | None],
        outputs: Sequence[Spec],
        numbers: Mapping[str, Any],
    ) -> None:
        self.program, self.types, self.launch = program, types, launch
        self.inputs, self.outputs = inputs, outputs
        names, roles = [arg.name for arg in program.args], program.roles
        # An absent input may have no argument at all, as in Triton.
        self._arguments: dict[str, Sequence[int | None]] = {
            INPUTS: [names.index(name) if name in names else None for name in roles.inputs],
            OUTPUTS: [*map(names.index, roles.outputs)],
        }
        self.numbers = [
            program.number(arg, dtype, numbers[arg.name]) if arg.name in numbers else None
            for arg, dtype in zip(program.args, types.args, strict=True)
        ]
        self.free: Collection[str] = ()
        """The C scalars on which nothing else about it depends."""
        self._executors: dict[tuple[Mode, str, Positions], Executor] = {}

    @cached_property
    def updates(self) -> list[tuple[int, int]]:
        """The places of each `inout` among the inputs and among the outputs."""
        outputs = self._arguments[OUTPUTS]
        pairs = enumerate(zip(self._arguments[INPUTS], self.inputs, strict=True))
        return [(i, outputs.index(at)) for i, (at, x) in pairs if x and at in outputs]

    @cached_property
    def saving(self) -> Saving | None:
        """What it would save for its pullback on the CPU."""
        return saving_for(self.program, self.types, self.launch, self.all_bindings(FORWARD))

    @cached_property
    def with_saving(self) -> Invocation | None:
        """Its last output is the saved words. This compiles its kernel."""
        if not (saving := self.saving):
            return None
        made, words = copy.copy(self), len(self.numbers)
        made.program, made.types = saving_program(self.program, saving), saving.types(self.types)
        made.outputs, made.numbers = (
            [*self.outputs, saving.spec],
            [*self.numbers, None, *saving.sizes],
        )
        made._arguments = self._arguments | {OUTPUTS: [*self._arguments[OUTPUTS], words]}
        made._executors = {}
        with suppress(MissingDependencyError):  # a cache that was warmed for other sizes
            made.cpu_choice(FORWARD)
            return made
        return None

    def unread_inputs(self, active: Sequence[bool]) -> Mask:
        """Of those that are present: the large ones that no derivative by the `active` ones reads.
        A function in `rules=` may read anything, and a GPU may take other branches."""
        present = [(at, x) for at, x in zip(self._arguments[INPUTS], self.inputs, strict=True) if x]
        source, large = (
            self.program.source.parsed.source,
            [x.size >= _LEAST_DROPPED for _, x in present],
        )
        is_plain = any(large) and not (
            self.program.checked or source.rules or "__CUDA_ARCH__" in source.text
        )
        if not (is_plain and (summary := self.program.summary(self.types))) or summary.has_ptx:
            return (False,) * len(present)
        wanted = {at for at, _ in pick(present, active)}
        unread = {at for at, _ in pick(present, large) if at is not None}
        unread = {at for at in unread if summary.readers[at].isdisjoint(wanted)}
        try:  # the summary has the checks' reads, and spares most kernels this job
            unread = {at for at in unread if not self.program.readers(self.types)[at] & wanted}
        except Error:  # no derivative, or no compiler: all inputs are saved
            unread = set()
        return tuple(at in unread for at, _ in present)

    def mode(self, path: RuleKey) -> Mode:
        return mode_in_order(path) if self.program.source.parsed.source.rules else mode_of(path)

    def in_kernel_order(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Something for each argument: its number, or its input, or else its output."""
        values: list[Any] = list(self.numbers)
        for side, items in (OUTPUTS, outputs), (INPUTS, inputs):
            for at, x in zip(self._arguments[side], items, strict=True):
                if at is not None:
                    values[at] = x
        return values

    def as_passed(self, arrays: Sequence[Array | None]) -> Sequence[Array | None]:
        """Views of contiguous arrays, with the dtypes that the kernel has for them."""
        return arrays

    def active_inputs(self) -> list[bool]:
        """Those that are present and have a derivative."""
        args = self.program.instance(self.types, ()).args
        pairs = zip(self._arguments[INPUTS], self.inputs, strict=True)
        return [x is not None and at is not None and args[at].is_active for at, x in pairs]

    def _bindings(self, mode: Mode, positions: Positions) -> list[Binding]:
        """`positions` are those of the given groups, and then of the results."""
        slots = self.program.instance(self.types, mode.steps).slots
        values = self.in_kernel_order(self.inputs, self.outputs)
        one_set = [Binding(x) if isinstance(x, Spec) else Binding(number=x) for x in values]
        bindings = one_set * slots.sets
        roles = ["given"] * len(mode.given) + ["result"] * len(mode.results)
        groups = mode.given + mode.results
        for role, (number, side), group in zip(roles, groups, positions, strict=True):
            for at, position in zip(self._arguments[side], group, strict=False):
                if at is None or position is None:
                    continue
                slot = slots.slot(number, at)
                bindings[slot] = bindings[slot]._replace(**{role: position})  # type: ignore[arg-type]
        return bindings

    def descriptor(self, mode: Mode, positions: Positions, zero_results: bool) -> LaunchDescriptor:
        bindings = self._bindings(mode, positions)
        family = self.program.family(self.types, mode.steps, self.launch, bindings, zero_results)
        return describe(family, bindings)

    def family(self, mode: Mode, positions: Positions, zero_results: bool) -> Family:
        bindings = self._bindings(mode, positions)
        return self.program.family(self.types, mode.steps, self.launch, bindings, zero_results)

    def run(self, mode: Mode, *groups: Sequence[Array | None]) -> None:
        """Launch on the arrays of the given groups, and then of the results, which must hold zeros.
        `None` is a zero that is not given, or a result that is not wanted."""
        count = len(mode.given)
        given = ([None if x is None else for_kernel(x) for x in group] for group in groups[:count])
        groups = tuple(map(self.as_passed, (*given, *groups[count:])))
        buffers = [x for group in groups for x in group if x is not None]
        numbers = iter(range(len(buffers)))
        positions = tuple(tuple([None if x is None else next(numbers) for x in g]) for g in groups)
        executor = self.executor(mode, buffers[0], positions)
        if executor.plan.code.extrema and _FINAL not in mode.given + mode.results:
            return self._run_twice(mode, groups, executor.plan.code.extrema)
        executor.run(buffers)
        if self.program.checked and mode.steps:
            self._require_finite(mode, positions, groups)
        return None

    def _require_finite(
        self, mode: Mode, positions: Positions, groups: Sequence[Sequence[Array | None]]
    ) -> None:
        """An infinity among the inputs is no excuse, as a mask may be one."""

        def on_host(part: Sequence[Sequence[Array | None]]) -> list[np.ndarray]:
            arrays = (x for group in part for x in group if x is not None)
            return [x if namespace(x) is np else x.get() for x in arrays]

        count = len(mode.given)
        inputs, seeds, results = map(on_host, (groups[:1], groups[1:count], groups[count:]))
        is_excused = any(np.isnan(x).any() for x in inputs) or _has_non_finite(seeds)
        if is_excused or _FINAL in mode.results or not _has_non_finite(results):
            return
        program, bindings = self.program, self._bindings(mode, positions)
        checker = program.checker(self.types, self.launch, bindings)
        assert checker
        form = CpuForm(guards=checker.guards(mode.steps)._replace(watches=True))
        code, instance = (
            program.cpu_code(self.types, mode.steps, form),
            program.instance(self.types, mode.steps),
        )
        plan = plan_launch(program.owner, instance, code, self.launch, bindings, False)
        non_finite.install()
        watched = LaunchDescriptor(replace(plan, is_sequential=True))
        run = partial(watched.run, [*inputs, *seeds, *map(np.zeros_like, results)])
        raise non_finite.first_non_finite(program.owner, self.launch, code.assertions, run)

    def _run_twice(
        self, mode: Mode, groups: Sequence[Sequence[Array | None]], extrema: Collection[int]
    ) -> None:
        """The launches are alike in all else, so that they run the same machine code."""
        xp, count = namespace(next(x for x in groups[0] if x is not None)), len(mode.given)
        pairs = zip(self._arguments[OUTPUTS], self.outputs, strict=True)
        final = [xp.zeros(y.shape, y.dtype) if at in extrema else None for at, y in pairs]
        unwanted = ([None if x is None else xp.zeros_like(x) for x in g] for g in groups[count:])
        self.run(mode._replace(results=(*mode.results, _FINAL)), *groups[:count], *unwanted, final)
        self.run(
            mode._replace(given=(*mode.given, _FINAL)), *groups[:count], final, *groups[count:]
        )

    def executor(self, mode: Mode, like: Array, positions: Positions) -> Executor:
        """For the device of `like`. It does not zero the results."""
        if (key := (mode, device_of(like), positions)) not in self._executors:
            self._executors[key] = self._executor(*key)
        return self._executors[key]

    def _executor(self, mode: Mode, device: str, positions: Positions) -> Executor:
        if device == "cpu":
            return self.descriptor(mode, positions, zero_results=False)
        return GpuLaunch(self.gpu_plans(mode, positions, current_capability(), False)[0])

    def gpu_plans(
        self, mode: Mode, positions: Positions, capability: int, zero_results: bool
    ) -> list[GpuPlan | TritonPlan]:
        """If there are several, the fastest is to be used."""
        given = self.types, mode.steps, self.launch, self._bindings(mode, positions), capability
        return [self.program.for_gpu(*given, zero_results=zero_results)]

    def careful_plan(self, mode: Mode, positions: Positions, zero_results: bool) -> LaunchPlan:
        """For the CPU, where no Python is at hand to launch it again."""
        given = self.types, mode.steps, self.launch, (bindings := self._bindings(mode, positions))
        return self.program.family(*given, zero_results, False).planned(bindings).plan

    def all_bindings(self, mode: Mode) -> list[Binding]:
        return self._bindings(mode, self.all_positions(mode))

    def all_positions(self, mode: Mode) -> Positions:
        """For a launch that is given every seed, and wants every result."""
        numbers, sides = itertools.count(), {INPUTS: self.inputs, OUTPUTS: self.outputs}
        words = [*[None] * (len(self.outputs) - 1), *self.outputs[-1:]]
        arrays = [words if x == SAVED else sides[x[1]] for x in mode.given]
        arrays += [sides[side] for _, side in mode.results]
        return tuple(tuple([None if x is None else next(numbers) for x in own]) for own in arrays)

    def gpu_plan(
        self, mode: Mode, capability: int, for_any_sizes: bool = False
    ) -> GpuPlan | TritonPlan:
        given = self.launch, self.all_bindings(mode), capability, for_any_sizes
        return self.program.for_gpu(self.types, mode.steps, *given)

    def checker(self) -> Checker | None:
        return self.program.checker(self.types, self.launch, self.all_bindings(FORWARD))

    def sample_on_zeros(self) -> None:
        """Without data, this finds out whether the kernel is to run in lock step."""
        if (checker := self.checker()) and checker.needs_sample:
            bindings, instance = self.all_bindings(FORWARD), checker.instance
            pairs = zip(bindings, extents_of(instance, bindings), strict=True)
            with suppress(RaceError):  # equal indices may race
                checker.sample([Operand(size) if x.spec else x.number for x, size in pairs])
            checker.needs_sample = True

    def cpu_choice(self, mode: Mode) -> Choice:
        """This compiles it."""
        given = self.launch, self.all_bindings(mode), self.checker()
        return self.program.op_choice(self.types, mode.steps, *given)
