"""A launch's pointers, as the compiler's planner sees them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adbridge.adapter import as_dtype
from adbridge.compiler.host_code import Span, Window

from .places import Place, reach, root_of

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"
_DTYPES = {getattr(torch, name): name for name in _NAMES.split()}
_DTYPES |= {torch.complex32: "float16", torch.complex64: "float32", torch.complex128: "float64"}


class Pointer(NamedTuple):
    tensor: Tensor
    offset: int = 0
    """In bytes from its first element."""
    strides: tuple[int, ...] = ()
    """As a `Span` has them."""


def dtype_of(x: Tensor) -> str:
    """As a kernel has it. Any other dtype is bytes."""
    return _DTYPES.get(x.dtype, "uint8")


def unwrapped(x: Tensor) -> Tensor:
    """What `torch.func` has wrapped."""
    return torch.func.debug_unwrap(x)


def in_memory(values: Sequence[Any], sees_storage: bool) -> tuple[list[Any], dict[int, int]]:
    """With a Span for each Pointer; and each pointer's address, by its position. A kernel that
    `sees_storage` may reach all of a tensor's storage. Several storages may share memory."""
    found, addresses, bounds = [*values], {}, []
    for at, value in enumerate(values):
        if type(value) is Pointer:
            x = value.tensor
            low = first = x.data_ptr()
            high = end = first + (
                x.nbytes if x.is_contiguous() else reach(x.shape, x.stride()) * x.itemsize
            )
            if sees_storage and first:
                storage = x.untyped_storage()
                high = (low := storage.data_ptr()) + storage.nbytes()
            addresses[at] = first + value.offset
            bounds.append((low, high, end, at))
    bounds.sort()
    memory = origin = limit = -1
    for low, high, end, at in bounds:
        if low >= limit:
            memory, origin = at, low
        limit, (x, _, strides) = max(limit, high), values[at]
        places = addresses[at] - origin, end - origin, low - origin, high - origin
        found[at] = Span(dtype_of(x), memory, *places, strides)
    return found, addresses


def in_roots(values: Sequence[Any], sees_storage: bool) -> list[Any]:
    """The same for tensors that have no address. A pointer can reach only what it is a view of."""
    found, memories = [*values], dict[int, int]()
    for at, value in enumerate(values):
        if type(value) is Pointer:
            x = value.tensor
            item = x.itemsize // (1 + x.is_complex())
            own = Place.of(x).span
            bounds = Place.of(root_of(x)).span if sees_storage else own
            memory = memories.setdefault(unwrapped(x).untyped_storage()._cdata, at)
            start, end = item * own.start + value.offset, item * own.stop
            low, high = item * bounds.start, item * bounds.stop
            found[at] = Span(dtype_of(x), memory, start, end, low, high, value.strides)
    return found


def elements_of(window: Window, first: Pointer) -> range:
    """In the storage of its `first` pointer's tensor."""
    x, item = first.tensor, as_dtype(window.spec.dtype).itemsize
    start = (int(x.storage_offset()) * x.itemsize + first.offset + window.start) // item
    return range(start, start + window.spec.size)
