"""Host code passes addresses to its kernels. This finds the tensors that they came from."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._autograd import PLAIN, in_torch_func
from .._launches.launch import carries_tangents
from .._launches.places import Place, reach, root_of
from .._launches.pointers import Pointer, unwrapped

_ALIGNMENT = 256
"""That of a GPU's allocations."""


class Taken(NamedTuple):
    tensor: Tensor
    address: int
    low: int
    high: int
    """Where its storage seems to be."""
    has_values: bool

    @property
    def end(self) -> int:
        x = self.tensor
        return self.address + reach(x.shape, x.stride()) * x.itemsize


class Addresses:
    """It keeps the tensors alive, as a GPU's allocator in effect does for a temporary.

    An address is the real one, but for two cases. A fake or a batched tensor has none. And two
    tensors with different histories may share memory, as `x` and `x.detach()` do; the second then
    gets the address of a copy, so that a launch can tell them apart.
    """

    def __init__(self) -> None:
        self.taken: list[Taken] = []
        self._at: dict[int, Taken] = {}
        self._roots: dict[int, Tensor] = {}
        """By their storages' addresses."""
        self._stand_ins: dict[int, tuple[int, int, np.ndarray]] = {}
        """By the root's identity: where its storage seems to begin, its bytes, and that memory."""

    def take(self, x: Tensor) -> int:
        real, has_values = x, type(x) in PLAIN
        if in_torch_func():
            real = unwrapped(x)
            has_values = type(real) in PLAIN and real.ndim == x.ndim
        if not x.numel():
            return 0
        if has_values := has_values and not (real.is_meta or real._is_zerotensor()):
            storage = real.untyped_storage()
            low, size, root = storage.data_ptr(), storage.nbytes(), root_of(x)
            other = self._roots.setdefault(low, root)
            if other is not root and _may_differ(root, other):
                low, size = self._stand_in(id(root), size, low * real.is_cpu)
        else:
            storage = real.untyped_storage()
            low, size = self._stand_in(storage._cdata, storage.nbytes(), 0)
        address = low + int(x.storage_offset()) * x.itemsize
        if (known := self._at.get(address)) is None or known.tensor is not x:
            self._at[address] = Taken(x, address, low, low + size, has_values)
            self.taken.append(self._at[address])
        return address

    def _stand_in(self, key: int, size: int, original: int) -> tuple[int, int]:
        if key not in self._stand_ins:
            memory = np.zeros(int(size) + _ALIGNMENT, np.uint8)
            start = memory.ctypes.data + -memory.ctypes.data % _ALIGNMENT
            if original:
                ctypes.memmove(start, original, size)
            self._stand_ins[key] = start, int(size), memory
        return self._stand_ins[key][:2]

    def find(self, address: int) -> Pointer | None:
        """It may point anywhere into a tensor's storage, or to its end."""
        if found := self._at.get(address):
            return Pointer(found.tensor)
        around = [x for x in reversed(self.taken) if x.low <= address <= x.high]
        around.sort(key=lambda x: (address == x.high, not x.address <= address < x.end))
        return Pointer(around[0].tensor, address - around[0].address) if around else None


def _may_differ(one: Tensor, other: Tensor) -> bool:
    """In their derivatives. One that has none yet may get one from a launch."""
    if not (torch.is_grad_enabled() or carries_tangents()):
        return False
    floats = any(x.is_floating_point() or x.is_complex() for x in (one, other))
    same = Place.of(one) == Place.of(other)
    return floats and (one.requires_grad or other.requires_grad or carries_tangents() or not same)
