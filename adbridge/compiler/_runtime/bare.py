"""A launch on its caller's own memory."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from ..._base.memory import array_at, device_of
from ..._base.spec import Spec
from .checks import in_place
from .checks.checker import Checker
from .checks.inspection import Alarmed
from .checks.trial import Trial
from .cpu import LaunchDescriptor
from .cpu_plan import plan_for_cpu
from .families import Family
from .gpu import GpuLaunch
from .launch import Launch
from .numbers import Relaunch
from .plan import Binding, LaunchPlan
from .program import Program, Types


class BareLaunch:
    """It serves all arrays of these shapes. `specs` has a Spec, a number or `None` for each
    argument. A launch that `has_derivative` must give the very results that its derivative does."""

    def __init__(
        self,
        program: Program,
        types: Types,
        launch: Launch,
        specs: Sequence[Any],
        has_derivative: bool = False,
    ) -> None:
        self.program, self.types, self.launch, self.specs = program, types, launch, specs
        self._has_derivative, self._bindings = has_derivative, list[Binding]()
        self._arrays = [at for at, x in enumerate(specs) if isinstance(x, Spec)]
        for at, (arg, x) in enumerate(zip(program.args, specs, strict=True)):
            given = self._arrays.index(at) if isinstance(x, Spec) else None
            result = given if arg.name in program.roles.outputs else None
            self._bindings.append(Binding(number=x) if given is None else Binding(x, given, result))
        self._on_gpu: dict[str, GpuLaunch] = {}
        self._passed: tuple[LaunchPlan, Callable[..., None]] | None = None
        """With its machine code, once these sizes have passed the checks."""

    def run_at(self, addresses: Sequence[int], device: str) -> None:
        """One address for each array. No array that is written overlaps another."""
        if not (device == "cpu" and self.try_at(addresses)):
            self.run(self._values_at(addresses, device))

    def try_at(self, addresses: Sequence[int], bits: Sequence[int] = ()) -> bool:
        """As `run_at` on the CPU, perhaps with other numbers. If that takes planning, or a guard
        raises an alarm, this changes nothing and gives false."""
        if not (found := self._passed and (self._relaunch(bits) if bits else self._passed)):
            return False
        plan, launch = found
        at_risk = self._written if plan.code.guards.may_alarm else ()
        if sum([size for _, size in at_risk]) >= in_place.COSTLY_COPY:
            return False
        before = [ctypes.string_at(addresses[at], size) for at, size in at_risk]
        try:
            launch(*addresses)
        except Alarmed:
            for (at, size), content in zip(at_risk, before, strict=True):
                ctypes.memmove(addresses[at], content, size)
            return False
        return True

    def share_plan(self) -> None:
        """After it has run, for `try_at` with other numbers."""
        if self._passed:
            self._family.planned(self._bindings)

    @cached_property
    def _family(self) -> Family:
        return self.program.family(self.types, (), self.launch, self._bindings, False)

    @cached_property
    def _relaunch(self) -> Relaunch:
        return Relaunch(self._family)

    @cached_property
    def _written(self) -> list[tuple[int, int]]:
        """The buffers to put back after an alarm, with their bytes."""
        own = (self._bindings[at] for at in self._outputs)
        return [(x.given or 0, x.spec.size * x.spec.dtype.itemsize) for x in own if x.spec]

    def _values_at(self, addresses: Sequence[int], device: str) -> list[Any]:
        values = [*self.specs]
        for at, address in zip(self._arrays, addresses, strict=True):
            values[at] = array_at(address, values[at], device)
        return values

    def run(self, values: Sequence[Any]) -> None:
        """`values` are the `specs`, with an array for each Spec."""
        program, types, launch, bindings = self.program, self.types, self.launch, self._bindings
        buffers = [values[at] for at in self._arrays]
        if (device := device_of(buffers[0])) == "cpu" or program.checked:
            arguments = in_place.as_arguments(in_place.on_the_host(values, types.args))
        if program.checked:
            program.check_strictly(types, arguments, launch)
        if device != "cpu":
            if device not in self._on_gpu:
                plan = program.for_gpu(
                    types, (), launch, bindings, is_bare=not self._has_derivative
                )
                self._on_gpu[device] = GpuLaunch(plan)
            return self._on_gpu[device].run(buffers)
        shared = in_place.overlaps(arguments, self._outputs)
        checker = program.checker(types, launch, bindings, shared)
        planned = partial(self._planned, checker, {at for at, *_ in shared})
        if checker:
            descriptor = in_place.launch_checked(checker, planned, values, arguments)
        else:
            (descriptor := planned()).run(buffers)
        if not (shared or program.checked or (checker and checker.needs_sample)):
            self._passed = descriptor.plan, descriptor.by_addresses
        return None

    @cached_property
    def _outputs(self) -> list[int]:
        return [at for at, x in enumerate(self._bindings) if x.result is not None]

    def _planned(self, checker: Checker | None, overlapping: set[int]) -> LaunchDescriptor:
        program, given = self.program, (self.types, (), self.launch, self._bindings, checker)
        code = (program.op_choice if self._has_derivative else program.cpu_choice)(*given).code
        # Lanes count on each parameter having an array of its own.
        if code.lanes > 1 and overlapping & code.written:
            code = program.cpu_choice(*given, may_use_lanes=False).code
        instance = program.instance(self.types, ())
        plan = plan_for_cpu(program.owner, instance, code, self.launch, self._bindings, False)
        return LaunchDescriptor(
            replace(plan, is_sequential=code.takes_slots and self._has_derivative)
        )

    @cached_property
    def _large_outputs(self) -> dict[int, int]:
        """With their bytes."""
        sizes = {at: self.specs[at].size * self.specs[at].dtype.itemsize for at in self._outputs}
        return {at: size for at, size in sizes.items() if size >= in_place.COSTLY_COPY}

    @property
    def _fuel(self) -> int:
        """The accesses that take as long as a copy of those."""
        return sum(self._large_outputs.values()) // in_place.BYTES_FOR_AN_ACCESS

    @property
    def is_worth_trying(self) -> bool:
        return self.launch.threads < self._fuel

    def tried(self, addresses: Sequence[int]) -> dict[int, range]:
        """The bytes that it uses of each large array that it writes, by the array's position. Empty
        unless a run on the CPU that changes nothing can tell, in less time than a copy takes."""
        values = self._values_at(addresses, "cpu")
        arguments = in_place.as_arguments(values)
        code = self.program.checked_code(self.types)
        trial = Trial(code, arguments, self.launch, fuel=self._fuel, most_loads=0)
        if not trial.run(range(self.launch.blocks)):
            return {}
        return {self._arrays.index(at): trial.touched(at) for at in self._large_outputs}
