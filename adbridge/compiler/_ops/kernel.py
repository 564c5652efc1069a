"""The bare launcher."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..._base.errors import ArgumentError
from ..._base.memory import device_of, is_kernel_array, layout_obstacle, on_device_of
from ..._base.spec import Array, spec_of
from .._abi.jobs import KernelArg
from .._driver.source import Source
from .._runtime.checks import in_place
from .._runtime.cpu import LaunchDescriptor
from .._runtime.cpu_plan import plan_for_cpu
from .._runtime.gpu import GpuLaunch
from .._runtime.launch import Launch
from .._runtime.plan import Binding
from .._runtime.program import Program, Roles, Types
from .stored_kernel import restore_checked, restore_source, store_source


class Kernel:
    """A `__global__` function to launch on NumPy or CuPy arrays. It has no derivative."""

    def __init__(self, source: Source, checked: bool | None) -> None:
        self._source, self._checked = source, checked
        self._programs: dict[tuple[str, ...], Program] = {}

    def __repr__(self) -> str:
        return f"<adbridge kernel {self._source.entry}>"

    def __call__(self, /, *args: Any, grid: Any, block: Any, shared: int = 0, **named: Any) -> None:
        """Pass the C parameters in order, or by name. A struct counts as its fields."""
        given = self._bind(args, named)
        arrays = {arg.name: given[arg.name] for arg in self._source.args if arg.width}
        for arg in self._source.args:
            if arg.width and given[arg.name] is not None:
                self._check_array(arg, given[arg.name])
        devices = {name: device_of(x) for name, x in arrays.items() if x is not None}
        if len(set(devices.values())) != 1:
            raise ArgumentError(
                f"{self._source.entry}: pass arrays that are all on one device, not {devices}."
            )
        program, types = self._instance(given)
        given |= program.sizes(arrays)
        launch = Launch.of(program.owner, grid, block, shared)
        values = [
            given[arg.name]
            if arg.width
            else program.number(arg, dtype, _as_number(given[arg.name]))
            for arg, dtype in zip(program.args, types.args, strict=True)
        ]
        if self._checked:
            arguments = in_place.as_arguments(in_place.on_the_host(values, types.args))
            program.check_strictly(types, arguments, launch)
        with on_device_of(arrays[next(iter(devices))]):
            _launch_in_place(program, types, values, launch)

    def __getstate__(self) -> dict[str, Any]:
        return {"_source": store_source(self._source), "_checked": self._checked}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._source, self._checked = restore_source(state["_source"]), restore_checked(state)
        self._programs = {}

    def _instance_for(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Program, Types]:
        """What a call with these arguments would compile."""
        return self._instance(self._bind(args, named))

    def _bind(self, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        names = [arg.name for arg in self._source.args if not arg.size_of]
        given = dict(zip(names, args, strict=False)) | dict(named)
        if missing := {*names} - given.keys():
            zeros = dict.fromkeys(self._unread(given, missing), 0)
            given, named = given | zeros, {**zeros, **named}
        if len(args) > len(names) or sorted(named) != sorted(names[len(args) :]):
            raise ArgumentError(
                f"{self._source.entry} takes ({', '.join(names)}), but got {len(args)} arguments"
                + (f" and {sorted(named)}." if named else ".")
            )
        return given

    def _unread(self, given: Mapping[str, Any], missing: set[str]) -> set[str]:
        """Which of the `missing` may be left out. Only all the arrays can tell."""
        arrays = [arg.name for arg in self._source.args if arg.width]
        if not all(n in given and (given[n] is None or is_kernel_array(given[n])) for n in arrays):
            return set()
        program, types = self._instance(given)
        return missing & program.unread_variables(types)

    def _check_array(self, arg: KernelArg, x: Any) -> None:
        if not is_kernel_array(x) or isinstance(x, np.generic):
            problem = f"is a {type(x).__name__}. Pass a NumPy or CuPy array (of a dual, its .value)"
        elif reason := layout_obstacle(x, True) or (
            not x.dtype.isnative and "its bytes are swapped"
        ):
            problem = f"cannot be passed as a pointer: {reason}. Pass a contiguous copy"
        else:
            return
        raise ArgumentError(f"{self._source.entry}: '{arg.name}' {problem}.")

    def _instance(self, given: Mapping[str, Any]) -> tuple[Program, Types]:
        """Published kernels often leave out `const`. A read-only array counts as an input, and the
        compiler refuses a kernel that writes to one."""
        arrays = {arg.name: given[arg.name] for arg in self._source.args if arg.width}
        written = tuple(
            arg.name
            for arg in self._source.args
            if arg.width
            and not arg.const
            and getattr(getattr(arrays[arg.name], "flags", None), "writeable", True)
        )
        if written not in self._programs:
            source, roles = self._source, Roles((), written)
            self._programs[written] = Program(source, source.entry, roles, self._checked)
        return self._programs[written], self._programs[written].types(arrays)


def _launch_in_place(program: Program, types: Types, values: Sequence[Any], launch: Launch) -> None:
    bindings: list[Binding] = []
    buffers: list[Array] = []
    for arg, x in zip(program.args, values, strict=True):
        if arg.width and x is not None:
            result = len(buffers) if arg.name in program.roles.outputs else None
            bindings.append(Binding(spec_of(x), len(buffers), result))
            buffers.append(x)
        else:
            bindings.append(Binding(number=x))
    if device_of(buffers[0]) != "cpu":
        GpuLaunch(program.for_gpu(types, (), launch, bindings)).run(buffers)
        return
    instance = program.instance(types, ())
    arguments = in_place.as_arguments(in_place.on_the_host(values, types.args))
    shared = in_place.overlaps(arguments, [i for i, x in enumerate(instance.args) if x.is_output])
    checker = program.checker(types, launch, bindings, shared)

    def planned() -> LaunchDescriptor:
        code = program.cpu_choice(types, (), launch, bindings, checker).code
        # Lanes count on each parameter having an array of its own.
        if code.lanes > 1 and any(at in code.written for at, *_ in shared):
            code = program.cpu_choice(types, (), launch, bindings, checker, False).code
        return LaunchDescriptor(
            plan_for_cpu(program.owner, instance, code, launch, bindings, False)
        )

    if checker:
        in_place.launch_checked(checker, planned, values, arguments)
    else:
        planned().run(buffers)


def _as_number(value: Any) -> Any:
    """A rule gets a Python number as a 0-d array. On a GPU, reading it waits for the stream."""
    return value.item() if is_kernel_array(value) and value.shape == () else value
