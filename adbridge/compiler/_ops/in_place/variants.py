"""A kernel's source with other arguments, which stand for the same parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..._abi.dtypes import DTYPES
from ..._abi.jobs import ANY_DTYPE, KernelArg
from ..._driver.source import Source
from ..._runtime.launch import Launch
from .windows import Span, Window


def _number(name: str, dtype: str, parameter: int = -1, path: str = "") -> KernelArg:
    return KernelArg(name, parameter, path, dtype, False, DTYPES[dtype].bytes)


def _with_args(source: Source, args: Sequence[KernelArg], /, **changes: Any) -> Source:
    return replace(source, parsed=replace(source.parsed, args=tuple(args), **changes))


def for_pointers(
    source: Source, dtypes: Sequence[str], spans: Mapping[int, Span]
) -> tuple[Source, list[int]]:
    """Its arrays are flat, and have their memory's dtypes, where the kernel has the `dtypes`. Also
    gives the numbers for the arguments that it gains: the strides of accessors."""
    args, strides = [*source.args], list[int]()
    for at, x in spans.items():
        if not (arg := args[at]).width:
            continue
        args[at] = replace(arg, width=1, rank=0 if x.strides else arg.rank)
        if x.dtype != dtypes[at]:
            args[at] = replace(args[at], type=ANY_DTYPE, open=False, follows=())
        for axis, stride in enumerate(x.strides):
            size = args[at + 1 + axis]
            path = size.path.replace("adbridge_sizes", "adbridge_strides")
            args.append(_number(f"{arg.name}.stride({axis})", size.type, arg.parameter, path))
            strides.append(stride)
    return _with_args(source, args), strides


def in_turn(
    source: Source, launch: Launch, has_derivative: bool, on_cpu: bool
) -> tuple[Source, Launch, Sequence[int]]:
    """If a Triton kernel's programs depend on their order, one block runs them all. A derivative
    then undoes them in the opposite order. So it is on the CPU if they wait for one another, which
    might never end there. Also gives the numbers for the arguments that it gains."""
    device = source.parsed.source
    if not (device.triton and device.triton.depends_on_order and launch.blocks):
        return source, launch, ()
    if not (has_derivative or (on_cpu and any(x.spins for x in device.triton.operations()))):
        return source, launch, ()
    device = replace(device, triton=replace(device.triton, is_serial=True))
    args = *source.args, *(_number(f"grid.{axis}", "int32") for axis in "xyz")
    return _with_args(source, args, source=device), replace(launch, grid=(1, 1, 1)), launch.grid


def in_windows(
    source: Source, values: Sequence[Any], spans: Mapping[int, Span], windows: Sequence[Window]
) -> tuple[Source, list[Any], list[int]]:
    """A pointer that is not simply its window's start becomes a number. Also gives a Spec, a
    number or `None` for each argument, and each window's position among those."""
    args, values, positions = [*source.args], [*values], []
    for window in windows:
        first, dtype = window.members[0], window.spec.dtype
        if len(window.members) == 1 and not window.start:
            positions.append(first)
            values[first] = window.spec
            continue
        own, is_const = args[first], all(args[at].const for at in window.members)
        array = replace(_number(own.name, dtype.name), width=1, const=is_const)
        for at in window.members:
            arg = args[at]
            offset = _number(f"{arg.name}.offset", "int64", arg.parameter, arg.path)
            args[at] = replace(offset, into=own.name, rank=arg.rank)
            values[at] = (spans[at].start - spans[first].start - window.start) // dtype.itemsize
        positions.append(len(args))
        args.append(array)
        values.append(window.spec)
    return _with_args(source, args), values, positions
