"""The bare launcher."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from ..._base.errors import ArgumentError
from ..._base.memory import device_of, is_kernel_array, layout_obstacle, on_device_of
from ..._base.spec import spec_of
from ..._base.static import remember
from ..._frameworks.adapter import Adapter
from ..._frameworks.dispatch import adapter_of, tracing_adapter
from .._abi.jobs import KernelArg
from .._driver.source import Source
from .._runtime.bare import BareLaunch
from .._runtime.launch import Launch
from .._runtime.program import Program, Roles, Types
from .in_place import InPlaceKernel
from .repeated import Repeated, are_plain, likeness, on_numpy
from .stored_kernel import restore_checked, restore_source, store_source

_Repeater: TypeAlias = Callable[[Mapping[str, Any]], Repeated]


class Kernel:
    """A `__global__` function to launch in place. On PyTorch's tensors, that has derivatives."""

    def __init__(self, source: Source, checked: bool | None) -> None:
        self._source, self._checked = source, checked
        self._programs: dict[tuple[str, ...], Program] = {}
        self._repeated: dict[Hashable, Repeated] = {}

    def __repr__(self) -> str:
        return f"<adbridge kernel {self._source.entry}>"

    def __call__(self, /, *args: Any, grid: Any, block: Any, shared: int = 0, **named: Any) -> None:
        """Pass the C parameters in order, or by name. A struct counts as its fields."""
        sizes, values = (grid, block, shared), [*args, *named.values()]
        key = None if tracing_adapter() else likeness(args, named, sizes)
        if (known := self._repeated.get(key) if key else None) and known.run_again(values):
            return
        given = self._bind(args, named)
        found = self._launch(given, sizes)
        if key and found:
            names = [arg.name for arg in self._source.args if not arg.size_of][: len(args)]
            repeated = found(dict(zip([*names, *named], values, strict=True)))
            if known and known.has_other_numbers(values):
                repeated.bare.share_plan()
            remember(self._repeated, key, repeated)

    def _launch(self, given: dict[str, Any], sizes: tuple[Any, Any, Any]) -> _Repeater | None:
        for x in (given[arg.name] for arg in self._source.args if arg.width):
            if not is_kernel_array(x) and (adapter := adapter_of(x)):
                return self._launch_in(adapter, given, sizes)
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
        launch = Launch.of(program.owner, *sizes)
        values = [
            given[arg.name]
            if arg.width
            else program.number(arg, dtype, _as_number(given[arg.name]))
            for arg, dtype in zip(program.args, types.args, strict=True)
        ]
        specs = [
            spec_of(x) if arg.width and x is not None else x
            for arg, x in zip(program.args, values, strict=True)
        ]
        with on_device_of(arrays[next(iter(devices))]):
            (bare := BareLaunch(program, types, launch, specs)).run(values)
        is_plain = are_plain(given.values())
        return partial(Repeated, bare, arrays=[*devices], on_arrays=on_numpy) if is_plain else None

    @cached_property
    def _in_place(self) -> InPlaceKernel:
        return InPlaceKernel(self._source, self._checked)

    def _launch_in(
        self, adapter: Adapter, given: Mapping[str, Any], sizes: tuple[Any, Any, Any]
    ) -> _Repeater | None:
        """On a framework's own arrays."""
        for arg in self._source.args:
            if arg.width and (x := given[arg.name]) is not None and adapter_of(x) is not adapter:
                raise ArgumentError(
                    f"{self._source.entry}: '{arg.name}' is a {type(x).__name__}, but another "
                    f"array belongs to {adapter.name}. Pass arrays of one framework."
                )
        args = self._source.args
        if not (found := adapter.launch(self._in_place, [given.get(x.name) for x in args], sizes)):
            return None
        (plan, on_arrays), scalars = found, (given.get(x.name) for x in args if not x.width)
        if not are_plain(scalars):
            return None
        arrays = [x.name for x in args if x.width and given[x.name] is not None]
        return partial(Repeated, plan.bare, arrays=arrays, on_arrays=on_arrays, fixed=plan.decisive)

    def __getstate__(self) -> dict[str, Any]:
        return {"_source": store_source(self._source), "_checked": self._checked}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._source, self._checked = restore_source(state["_source"]), restore_checked(state)
        self._programs, self._repeated = {}, {}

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
        if not all(n in given and (given[n] is None or adapter_of(given[n])) for n in arrays):
            return set()
        specs = {n: adapter.spec(given[n]) for n in arrays if (adapter := adapter_of(given[n]))}
        program, types = self._instance({**given, **specs})
        return missing & program.unread_variables(types)

    def _check_array(self, arg: KernelArg, x: Any) -> None:
        if not is_kernel_array(x) or isinstance(x, np.generic):
            problem = f"is a {type(x).__name__}. Pass an array or a tensor (of a dual, its .value)"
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


def _as_number(value: Any) -> Any:
    """A rule gets a Python number as a 0-d array. On a GPU, reading it waits for the stream."""
    return value.item() if is_kernel_array(value) and value.shape == () else value
