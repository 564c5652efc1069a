"""Memory that host code handles itself: allocations, `__constant__` variables, copies and fills."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adbridge import NoRuleError, OutOfBoundsError

from .._autograd import PLAIN, dispatch_modes, in_torch_func
from .._launches.launch import is_active
from .._launches.places import Place, real, root_of
from .._launches.pointers import Pointer, unwrapped
from .._launches.saved import before_write

_functorch: Any = torch._C._functorch
_WIDEST = 16
"""Bytes in any element."""


def host_bytes(address: int, size: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)


def _context() -> object:
    """Tensors that are made under one transform or tracer cannot be used under another."""
    modes = [torch._C._get_dispatch_stack_at(i) for i in range(dispatch_modes())]
    fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    level = _functorch.maybe_current_level() if in_torch_func() else None
    return (fake, level, *modes) if fake or level or modes else None


class Allocation:
    """From `cudaMalloc`, or a variable. It has no dtype until a kernel or a copy gives it one.

    It then has a tensor for each dtype, all on one memory, but each with a history of its own.
    """

    def __init__(self, size: int, address: int = 0) -> None:
        self.size, self._room = size, -(-size // _WIDEST) * _WIDEST
        self.host = host_bytes(address, size) if address else np.zeros(size + 1, np.uint8)[:size]
        """Its contents, until it has a tensor. Host code has this memory's address."""
        self.address = self.host.ctypes.data
        self._plain: dict[torch.dtype, Tensor] = {}
        self._typed, self._context, self._version = self._plain, _context(), 0
        self._copied: list[tuple[int, Tensor]] | None = []
        """The copies that its history consists of, at their offsets; or None after a launch."""
        self._version_after_copy = -1

    def tensors(self) -> dict[torch.dtype, Tensor]:
        """Under a transform they are copies, whose values outlast it."""
        first = next(iter(self._typed.values()), None)
        is_dead = first is not None and _functorch.is_dead_tensor_wrapper(first)
        if (
            (context := _context()) != self._context
            or is_dead
            or (context and self._typed is self._plain)
        ):
            is_copy = self._typed is not self._plain
            if first is not None and is_copy and first._version != self._version:
                self._keep(unwrapped(first))
            self._context, self._typed = context, {} if context else self._plain
            for x in [*self._plain.values()][: bool(context)]:
                self._typed[x.dtype] = x.clone()
                self._version = self._typed[x.dtype]._version
        return self._typed

    def _keep(self, values: Tensor) -> None:
        if type(values) in PLAIN and values.ndim == 1:  # neither fake nor a batch
            with torch._C._DisableFuncTorch():
                self._plain = {values.dtype: values.detach()}

    def as_dtype(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        if dtype not in (typed := self.tensors()):
            with torch.inference_mode(False):
                if typed:
                    typed[dtype] = next(iter(typed.values())).detach().view(dtype).detach()
                else:
                    padded = np.pad(self.host, (0, self._room - self.size))
                    typed[dtype] = torch.from_numpy(padded).view(dtype).to(device, copy=True)
        return typed[dtype]

    @contextmanager
    def overwritten(self, start: int, size: int, values: Tensor | None) -> Iterator[None]:
        """It forgets those bytes' history, or each step of training would reach into the last."""
        typed = [*self.tensors().values()]
        if size >= self.size or not any(x.requires_grad or is_active(x) for x in typed):
            self._copied = []
        elif typed[0]._version != self._version_after_copy:
            self._copied = None
        if self._copied is not None:
            left = [(at, x) for at, x in self._copied if not start <= at <= start + size - x.nbytes]
            self._copied = (
                None if any(start - x.nbytes < at < start + size for at, x in left) else left
            )
        if self._copied is not None and self._typed is self._plain:
            for x in typed:
                x.detach_()
            with torch.enable_grad():
                for at, x in self._copied:
                    _store([self._typed[x.dtype][at // x.itemsize :][: len(x)]], x)
        yield
        if self._copied is not None and values is not None and is_active(values):
            self._copied.append((start, values))
        self._version_after_copy = next((x._version for x in self.tensors().values()), -1)


class Region(NamedTuple):
    """What lies at an address: a part of a tensor, of an allocation, or of the host's memory."""

    address: int
    size: int
    pointer: Pointer | None = None
    allocation: Allocation | None = None

    @property
    def dtypes(self) -> list[torch.dtype]:
        if self.pointer:
            return [real(self.pointer.tensor).dtype]
        return [*self.allocation.tensors()] if self.allocation else []

    def elements(self, owner: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """As a flat view. It has a history only if it is whole elements of its own dtype."""
        if self.allocation:
            x, start = (
                self.allocation.as_dtype(dtype, device),
                self.address - self.allocation.address,
            )
            limit = self.allocation.size
        else:
            assert self.pointer
            x, start = self.pointer.tensor, self.pointer.offset
            if not (x.is_contiguous() and 0 <= start <= x.nbytes - self.size):
                start += int(x.storage_offset() - root_of(x).storage_offset()) * x.itemsize
                x = root_of(x)
            place = Place.of(x)
            x = (
                real(x).view(-1)
                if place.is_contiguous
                else real(x).as_strided([len(place.span)], [1])
            )
            limit = x.nbytes
        if not 0 <= start <= limit - self.size:
            raise OutOfBoundsError(
                f"{owner}: it reaches the bytes from {start} to {start + self.size} of memory that "
                f"has {limit}. Check the size that it is given."
            )
        item = dtype.itemsize
        if x.dtype is not dtype or start % item or self.size % item:
            if is_active(x):
                raise NoRuleError(
                    f"{owner}: it moves parts of {x.dtype} numbers, or moves them as {dtype}, so "
                    "their derivative would be lost. Move whole numbers of one dtype."
                )
            return x.detach().view(torch.uint8)[start : start + self.size]
        return x[start // item : (start + self.size) // item]

    def overwritten(self, values: Tensor | None = None) -> AbstractContextManager[None]:
        if not self.allocation:
            return nullcontext()
        return self.allocation.overwritten(
            self.address - self.allocation.address, self.size, values
        )

    def on_host(self) -> np.ndarray:
        if (
            self.allocation
            and self.address + self.size > self.allocation.address + self.allocation.size
        ):
            raise OutOfBoundsError(
                f"A copy or a fill reaches past the {self.allocation.size} bytes of its memory."
            )
        return host_bytes(self.address, self.size)


def _store(targets: Sequence[Tensor], values: Tensor) -> None:
    for x in targets:
        if type(x) in PLAIN and not in_torch_func():
            before_write(x)
        x.copy_(values if values.dtype is x.dtype else values.view(torch.uint8).view(x.dtype))


def copy(to: Region, source: Region, device: torch.device) -> None:
    if not source.dtypes:
        content = source.on_host().copy()
        if not to.pointer:
            to.on_host()[...] = content
        with to.overwritten():
            targets = [to.elements("cudaMemcpy", x, device) for x in to.dtypes]
            return _store(targets, torch.from_numpy(content))
    parts = [source.elements("cudaMemcpy", x, device) for x in source.dtypes]
    values, *others = sorted(parts, key=lambda x: not is_active(x))
    if any(map(is_active, others)) or (is_active(values) and not (to.pointer or to.allocation)):
        raise NoRuleError(
            "cudaMemcpy: it copies floats that have a derivative to the host's own memory, or "
            "floats of several dtypes at once, so that would be lost. Copy them to a tensor of "
            "their dtype, or detach them."
        )
    if not (to.pointer or to.allocation):
        to.on_host()[...] = values.detach().cpu().view(torch.uint8).numpy()
        return None
    dtypes = [values.dtype] if is_active(values) or not to.dtypes else to.dtypes
    with to.overwritten(values := values.clone()):
        targets = [to.elements("cudaMemcpy", x, device) for x in dtypes]
        if is_active(values) and targets[0].dtype is not values.dtype:
            raise NoRuleError(
                f"cudaMemcpy: it copies {values.dtype} numbers to a tensor of {to.dtypes[0]}, so "
                "their derivative would be lost. Give both the same dtype."
            )
        return _store(targets, values)


def fill(to: Region, byte: int, device: torch.device) -> None:
    if not to.pointer:
        to.on_host()[...] = byte
    with to.overwritten():
        for x in (to.elements("cudaMemset", dtype, device) for dtype in to.dtypes):
            _store([x], torch.full([x.itemsize], byte, dtype=torch.uint8, device=x.device))
