"""The bare launcher."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .._base.errors import ArgumentError
from .._base.memory import device_of, is_kernel_array, layout_obstacle, on_device_of
from ._checks import check_accesses
from ._launch import Launch
from ._program import Program, Types
from ._source import Folder, Leaf, Source


class Kernel:
    """A `__global__` function to launch on NumPy or CuPy arrays. It has no derivative."""

    def __init__(self, source: Source, checked: bool) -> None:
        self._source, self._checked = source, checked
        self._programs: dict[frozenset[str], Program] = {}

    def __repr__(self) -> str:
        return f"<adbridge kernel {self._source.entry}>"

    def __call__(self, /, *args: Any, grid: Any, block: Any, shared: int = 0, **named: Any) -> None:
        """Pass the C parameters in order, or by name. A struct counts as its fields."""
        given = self._bind(args, named)
        arrays = {leaf.name: given[leaf.name] for leaf in self._source.leaves if leaf.width}
        for leaf in self._source.leaves:
            if leaf.width and given[leaf.name] is not None:
                self._check_array(leaf, given[leaf.name])
        devices = {name: device_of(x) for name, x in arrays.items() if x is not None}
        if len(set(devices.values())) != 1:
            raise ArgumentError(
                f"{self._source.entry}: pass arrays that are all on one device, not {devices}."
            )
        program, types = self._instance(given)
        launch = Launch.of(program.owner, grid, block, shared)
        values = [
            given[leaf.name]
            if leaf.width
            else program.number(leaf, dtype, _as_number(given[leaf.name]))
            for leaf, dtype in zip(program.leaves, types.leaves, strict=True)
        ]
        if self._checked:
            check_accesses(program, types, values, launch)
        with on_device_of(arrays[next(iter(devices))]):
            program.run(types, (), values, launch)

    def _bind(self, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        names = [leaf.name for leaf in self._source.leaves]
        if len(args) > len(names) or sorted(named) != sorted(names[len(args) :]):
            raise ArgumentError(
                f"{self._source.entry} takes ({', '.join(names)}), but got {len(args)} arguments"
                + (f" and {sorted(named)}." if named else ".")
            )
        return dict(zip(names, args, strict=False)) | dict(named)

    def _check_array(self, leaf: Leaf, x: Any) -> None:
        if not is_kernel_array(x) or isinstance(x, np.generic):
            problem = f"is a {type(x).__name__}. Pass a NumPy or CuPy array (of a dual, its .value)"
        elif reason := layout_obstacle(x, True) or (
            not x.dtype.isnative and "its bytes are swapped"
        ):
            problem = f"cannot be passed as a pointer: {reason}. Pass a contiguous copy"
        else:
            return
        raise ArgumentError(f"{self._source.entry}: '{leaf.name}' {problem}.")

    def _instance(self, given: Mapping[str, Any]) -> tuple[Program, Types]:
        """Published kernels often leave out `const`. A read-only array counts as an input, and the
        compiler refuses a kernel that writes to one."""
        arrays = {leaf.name: given[leaf.name] for leaf in self._source.leaves if leaf.width}
        written = frozenset(
            leaf.name
            for leaf in self._source.leaves
            if leaf.width
            and not leaf.const
            and getattr(getattr(arrays[leaf.name], "flags", None), "writeable", True)
        )
        if written not in self._programs:
            self._programs[written] = Program(self._source, self._source.entry, written)
        return self._programs[written], self._programs[written].types(arrays)


def _as_number(value: Any) -> Any:
    """A rule gets a Python number as a 0-d array. On a GPU, reading it waits for the stream."""
    return value.item() if is_kernel_array(value) and value.shape == () else value


def kernel(
    source: str | os.PathLike[str],
    entry: str,
    *,
    defines: Mapping[str, Any] | None = None,
    template: Mapping[str, Any] | Sequence[Any] | str | None = None,
    include_dirs: Iterable[Folder] | Folder = (),
    checked: bool = False,
) -> Kernel:
    """The launcher of a `__global__` function, for use inside any rule. See docs/cuda.md."""
    return Kernel(Source(source, entry, defines, template, include_dirs), checked)
