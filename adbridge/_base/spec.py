"""Shapes and dtypes, apart from any array."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .errors import RuleError

Array: TypeAlias = Any
"""An array of a framework or of a kernel namespace. They share no base class."""
DType: TypeAlias = np.dtype[Any]
_LONG_SUM = 1024


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Spec:
    """The shape and NumPy dtype of an array.

    While a framework traces with dynamic shapes, the sizes are its symbolic integers.
    """

    shape: tuple[int, ...]
    dtype: DType

    def __init__(self, shape: Iterable[int] | int, dtype: Any) -> None:
        sizes = shape if isinstance(shape, Iterable) else (shape,)
        object.__setattr__(self, "shape", tuple(map(_size, sizes)))
        object.__setattr__(self, "dtype", as_dtype(dtype))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def stride(self, axis: int | None = None) -> Any:
        """In elements, of a contiguous array like this, as a compiled kernel gets. With no `axis`,
        all of them."""
        strides = tuple(math.prod(self.shape[a + 1 :]) for a in range(self.ndim))
        return strides if axis is None else strides[axis]

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def _size(size: Any) -> Any:
    if not isinstance(size, numbers.Number):
        return size  # symbolic: comparing it would pin it to its present value
    if not isinstance(size, numbers.Integral) or size < 0:
        raise RuleError(f"Spec: sizes are integers, 0 or more; got {size!r}.")
    return int(size)


def as_dtype(dtype: Any) -> DType:
    """The NumPy dtype, in native byte order."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        return bfloat16()
    try:
        found: DType = np.dtype(dtype)
    except TypeError:
        raise RuleError(f"Spec: {dtype!r} is no NumPy dtype. Use one like 'float32'.") from None
    return found if found.isnative else found.newbyteorder("=")


def bfloat16() -> DType:
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def epsilon(dtype: Any) -> float:
    import ml_dtypes  # which takes a second

    return float(ml_dtypes.finfo(dtype).eps)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.kind not in "biufc" and dtype.name == "bfloat16"


def is_inexact(dtype: DType) -> bool:
    """Whether arrays of this dtype have derivatives."""
    return dtype.kind in "fc" or is_bfloat16(dtype)


def accumulator(dtype: DType, terms: int) -> DType:
    """The dtype in which to add so many terms one by one. In their own, a long sum stops growing:
    in float16, 2048 + 1 is 2048."""
    if terms <= 2 or not is_inexact(dtype):
        return dtype
    return np.promote_types(dtype, np.float64 if terms > _LONG_SUM else np.float32)


def is_supported(dtype: DType) -> bool:
    return (dtype.kind in "biu" or dtype.char in "efdFD") or is_bfloat16(dtype)


def spec_of(array: Array) -> Spec:
    return Spec(array.shape, array.dtype)
