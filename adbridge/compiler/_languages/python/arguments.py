"""A call's arguments as types, and as the parameters of a kernel in CUDA C++.

A tuple counts as its parts, which are named `p[0]`, `p[1]` and so on.
"""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...._base.errors import ArgumentError
from ...._base.spec import DType, as_dtype
from ..._abi.dtypes import DTYPES
from ..._abi.jobs import KernelArg


@dataclass(frozen=True)
class ArrayType:
    dtype: DType
    rank: int
    is_contiguous: bool


Type: TypeAlias = "ArrayType | str | tuple[Type, ...] | None"
"""A number's is the name of its dtype."""


class Leaf(NamedTuple):
    """A number or an array. `variable` is its parameter's name in C++."""

    name: str
    variable: str
    type: ArrayType | str


@dataclass(frozen=True)
class Signature:
    names: tuple[str, ...]
    types: tuple[Type, ...]
    index: str
    """The dtype of sizes and strides."""
    classes: str
    """Tells named tuples from plain ones, which compare equal."""

    def leaves(self) -> list[Leaf]:
        found = (x for pair in zip(self.names, self.types, strict=True) for x in flattened(*pair))
        return [Leaf(name, f"adbridge_p{i}", kind) for i, (name, kind) in enumerate(found)]

    def parameters(self) -> str:
        return ", ".join(f"{self._declared(x.type)} {x.variable}" for x in self.leaves())

    def _declared(self, kind: ArrayType | str) -> str:
        if isinstance(kind, str):
            return DTYPES[kind].cuda
        element, index = DTYPES[numbers_in(kind.dtype)[0].name].cuda, DTYPES[self.index].cuda
        return f"adbridge::python::Array<{element}, {kind.rank}, {index}>"

    def args(self, read_only: Collection[str]) -> tuple[KernelArg, ...]:
        """An array is passed as an accessor is."""
        found = []
        for at, (name, _, kind) in enumerate(self.leaves()):
            if isinstance(kind, str):
                found.append(KernelArg(name, at, "", kind, False, DTYPES[kind].bytes))
                continue
            dtype, width = numbers_in(kind.dtype)
            array = KernelArg(name, at, ".adbridge_data", dtype.name, False, dtype.itemsize, width)
            found.append(
                replace(array, const=name in read_only, align=dtype.itemsize, rank=kind.rank)
            )
            for axis in range(kind.rank):
                number = f"{name}.shape[{axis}]", at, f".adbridge_sizes[{axis}]", self.index
                found.append(
                    KernelArg(*number, False, DTYPES[self.index].bytes, size_of=(name, axis))
                )
        return tuple(found)


def numbers_in(dtype: DType) -> tuple[DType, int]:
    """A kernel is given a complex element as two floats, and a record as its bytes."""
    if dtype.names:
        return np.dtype(np.uint8), dtype.itemsize
    return (np.finfo(dtype).dtype, 2) if dtype.kind == "c" else (dtype, 1)


def as_numbers(x: Any) -> Any:
    """A view of an array of complex numbers or of records, with one more axis. All else stays."""
    if not is_array(x):
        return x
    if hasattr(x, "is_complex"):
        return sys.modules["torch"].view_as_real(x) if x.is_complex() else x
    dtype, width = numbers_in(x.dtype)
    return x if width == 1 and dtype == x.dtype else x[..., None].view(dtype)


def flattened(name: str, x: Any) -> Iterator[tuple[str, Any]]:
    """The parts of a value or of a type. `None` has none."""
    if isinstance(x, tuple):
        for i, part in enumerate(x):
            yield from flattened(f"{name}[{i}]", part)
    elif x is not None:
        yield name, x


def is_array(x: Any) -> bool:
    """Of any library's, or a Spec."""
    return hasattr(x, "dtype") and hasattr(x, "shape") and not isinstance(x, np.generic)


def _reach(x: Any) -> int:
    """A bound on its sizes, its strides and its elements' offsets."""
    strides = x.stride() if hasattr(x, "is_contiguous") else ()
    return max(2 * math.prod(x.shape), *x.shape, *(n * by for n, by in zip(x.shape, strides)), 0)  # noqa: B905


def signature_of(
    owner: str,
    given: Mapping[str, Any],
    widths: int,
    declared: Mapping[str, str],
    as_numbers: Collection[str] = (),
) -> Signature:
    """A number has its `declared` dtype; or else one of Python's has at least so many bits. The 0-d
    arrays in `as_numbers` count as numbers."""

    def type_of(name: str, x: Any) -> Type:
        if x is None:
            return None
        if name in declared and isinstance(x, numbers.Real):
            return declared[name]
        if isinstance(x, tuple):
            parts = [type_of(f"{name}[{i}]", part) for i, part in enumerate(x)]
            return getattr(x, "_make", tuple)(parts)
        dtype = str(getattr(x, "dtype", "")).removeprefix("torch.")
        if dtype in DTYPES and (not is_array(x) or name in as_numbers):
            return dtype
        is_record = is_array(x) and getattr(x.dtype, "names", None) and not x.dtype.hasobject
        if is_record or (is_array(x) and dtype in (*DTYPES, "complex64", "complex128")):
            # NumPy's and CuPy's views are copied.
            is_contiguous = x.is_contiguous() if hasattr(x, "is_contiguous") else True
            return ArrayType(x.dtype if is_record else as_dtype(dtype), len(x.shape), is_contiguous)
        if isinstance(x, bool):
            return "bool"
        if isinstance(x, numbers.Integral):
            bits = widths if -(2**31) <= int(x) < 2**31 else 64
            return f"{'u' * (int(x) >= 2**63)}int{bits}"
        if isinstance(x, float):
            return f"float{widths}"
        shown = f"{dtype}{[*x.shape]}" if is_array(x) else f"a {type(x).__name__}"
        raise ArgumentError(
            f"{owner}: '{name}' cannot be {shown}. Pass a real number, an array of numbers, None, "
            "or a tuple of these."
        )

    types = tuple(type_of(*pair) for pair in given.items())
    arrays = (x for pair in given.items() for _, x in flattened(*pair) if is_array(x))
    is_long = max(map(_reach, arrays), default=0) >= 2**31
    return Signature(tuple(given), types, "int64" if is_long else "int32", repr(types))
