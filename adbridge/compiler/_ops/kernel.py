"""The bare launcher."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..._base.errors import ArgumentError
from ..._base.memory import address_of, device_of, is_kernel_array, layout_obstacle, on_device_of
from ..._base.spec import spec_of
from ..._base.static import remember, value_key
from ..._frameworks.adapter import Adapter
from ..._frameworks.dispatch import adapter_of
from .._abi.jobs import KernelArg
from .._driver.source import Source
from .._runtime.bare import BareLaunch
from .._runtime.launch import Launch
from .._runtime.program import Program, Roles, Types
from .in_place import InPlaceKernel
from .stored_kernel import restore_checked, restore_source, store_source


class _Repeated(NamedTuple):
    launch: BareLaunch
    arrays: Sequence[int]
    """Where the launch's stand among the caller's arguments."""

    def run_again(self, given: Sequence[Any]) -> bool:
        """Unless two arrays overlap."""
        arrays = [given[at] for at in self.arrays]
        addresses = [*map(address_of, arrays)]
        spans = sorted([(at, at + x.nbytes) for at, x in zip(addresses, arrays, strict=True)])
        if any([end > start for (_, end), (start, _) in pairwise(spans)]):
            return False
        self.launch.run_at(addresses, "cpu")
        return True


def _likeness(args: Sequence[Any], named: Mapping[str, Any], sizes: tuple[Any, ...]) -> Hashable:
    """It is equal for calls that differ only in their NumPy arrays' contents and addresses."""
    parts: list[Any] = [*named]
    for x in (*args, *named.values(), *sizes):
        if type(x) is np.ndarray and x.ndim and x.size:
            parts.append((x.shape, x.dtype, x.flags.num))
        elif x is None or isinstance(x, int | float | np.generic) or _are_sizes(x):
            parts.append(value_key(x))
        else:
            return None
    return tuple(parts)


def _are_sizes(x: Any) -> bool:
    return type(x) is tuple and all([type(n) is int for n in x])


class Kernel:
    """A `__global__` function to launch in place. On PyTorch's tensors, that has derivatives."""

    def __init__(self, source: Source, checked: bool | None) -> None:
        self._source, self._checked = source, checked
        self._programs: dict[tuple[str, ...], Program] = {}
        self._repeated: dict[Hashable, _Repeated] = {}

    def __repr__(self) -> str:
        return f"<adbridge kernel {self._source.entry}>"

    def __call__(self, /, *args: Any, grid: Any, block: Any, shared: int = 0, **named: Any) -> None:
        """Pass the C parameters in order, or by name. A struct counts as its fields."""
        key = _likeness(args, named, (grid, block, shared))
        if (known := self._repeated.get(key)) and known.run_again([*args, *named.values()]):
            return None
        given = self._bind(args, named)
        for x in (given[arg.name] for arg in self._source.args if arg.width):
            if not is_kernel_array(x) and (adapter := adapter_of(x)):
                return self._launch_in(adapter, given, grid, block, shared)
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
        specs = [
            spec_of(x) if arg.width and x is not None else x
            for arg, x in zip(program.args, values, strict=True)
        ]
        with on_device_of(arrays[next(iter(devices))]):
            (bare := BareLaunch(program, types, launch, specs)).run(values)
        if key:
            order = [*(arg.name for arg in program.args if not arg.size_of)][: len(args)]
            places = [*order, *named]
            remember(self._repeated, key, _Repeated(bare, [*map(places.index, devices)]))
        return None

    @cached_property
    def _in_place(self) -> InPlaceKernel:
        return InPlaceKernel(self._source, self._checked)

    def _launch_in(self, adapter: Adapter, given: Mapping[str, Any], *sizes: Any) -> None:
        """On a framework's own arrays."""
        for arg in self._source.args:
            if arg.width and (x := given[arg.name]) is not None and adapter_of(x) is not adapter:
                raise ArgumentError(
                    f"{self._source.entry}: '{arg.name}' is a {type(x).__name__}, but another "
                    f"array belongs to {adapter.name}. Pass arrays of one framework."
                )
        adapter.launch(self._in_place, [given.get(arg.name) for arg in self._source.args], sizes)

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
