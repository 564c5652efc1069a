"""The bare launcher."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._base.errors import ArgumentError
from ..._base.memory import device_of, is_kernel_array, layout_obstacle, on_device_of
from ..._base.spec import Array, spec_of
from .._abi.jobs import KernelArg
from .._driver.source import Source
from .._runtime.checks import check_accesses
from .._runtime.gpu import GpuLaunch
from .._runtime.launch import Launch
from .._runtime.plan import Binding
from .._runtime.program import Program, Roles, Types
from .stored_kernel import restore_source, store_source


class Kernel:
    """A `__global__` function to launch on NumPy or CuPy arrays. It has no derivative."""

    def __init__(self, source: Source, checked: bool) -> None:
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
            check_accesses(program, types, values, launch)
        with on_device_of(arrays[next(iter(devices))]):
            _launch_in_place(program, types, values, launch)

    def __getstate__(self) -> dict[str, Any]:
        return {"_source": store_source(self._source), "_checked": self._checked}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._source, self._checked = restore_source(state["_source"]), state["_checked"]
        self._programs = {}

    def _instance_for(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Program, Types]:
        """What a call with these arguments would compile."""
        return self._instance(self._bind(args, named))

    def _bind(self, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        names = [arg.name for arg in self._source.args if not arg.size_of]
        if len(args) > len(names) or sorted(named) != sorted(names[len(args) :]):
            raise ArgumentError(
                f"{self._source.entry} takes ({', '.join(names)}), but got {len(args)} arguments"
                + (f" and {sorted(named)}." if named else ".")
            )
        return dict(zip(names, args, strict=False)) | dict(named)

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
            self._programs[written] = Program(self._source, self._source.entry, Roles((), written))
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
    descriptor = program.for_cpu(types, (), launch, bindings, zero_results=False)
    code = descriptor.plan.code
    if code.lanes > 1 and _overlap(values, code.written):
        descriptor = program.for_cpu(types, (), launch, bindings, False, may_use_lanes=False)
    descriptor.run(buffers)


def _overlap(values: Sequence[Any], written: Iterable[int]) -> bool:
    """Lanes count on each parameter having an array of its own; a bare launch need not give it."""
    arrays = {i: x for i, x in enumerate(values) if isinstance(x, np.ndarray)}
    return any(
        np.may_share_memory(arrays[i], x)
        for i in arrays.keys() & written
        for j, x in arrays.items()
        if j != i
    )


def _as_number(value: Any) -> Any:
    """A rule gets a Python number as a 0-d array. On a GPU, reading it waits for the stream."""
    return value.item() if is_kernel_array(value) and value.shape == () else value
