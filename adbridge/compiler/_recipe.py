"""A launch on the host as a table of numbers, which _worker/include/runtime.h carries out."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base.spec import Array, Spec
from ._host import CpuCode, runtime, storage_limit
from ._launch import Launch, slot_of
from ._sums import needing_float64

NUMBER, BUFFER, SCRATCH = range(3)
KEEP, ZERO = -2, -1
_SHARE_WITH_LOOPS, _SHARE = 1024, 32768
"""The threads or elements that make it worth waking another core."""
_PRIVATE_BYTES = 1 << 30
"""The most memory that cores may take for their own copies of the sums."""


class Entry(NamedTuple):
    """What one slot holds: a number, one of the call's buffers, or memory of the launch's own."""

    source: int
    value: int = 0
    """The number's bytes, or the buffer's index."""
    spec: Spec | None = None
    fill: int = KEEP
    """`KEEP`, `ZERO`, or the index of a buffer to copy."""
    narrow_into: int = -1
    """For float64 sums, the index of the float32 buffer that they are added to at the end."""

    @classmethod
    def number(cls, value: np.generic | None) -> Entry:
        return cls(NUMBER, slot_of(value))

    @property
    def bytes(self) -> int:
        return self.spec.size * self.spec.dtype.itemsize if self.spec else 0


class Recipe:
    """Entries beyond the kernel's `slots` are results that are only filled."""

    def __init__(self, code: CpuCode, launch: Launch, entries: Sequence[Entry], slots: int) -> None:
        self.code, self.target, self.handler = code, code.name, code.xla_handler
        entries = list(entries)
        sizes = [entry.spec.size if entry.spec else 0 for entry in entries]
        for slot in needing_float64(code.long_sums, sizes, launch.threads):
            if (gradient := entries[slot]).source == BUFFER:
                entries[slot] = Entry(SCRATCH, 0, Spec(sizes[slot], "f8"), ZERO, gradient.value)
                entries.append(gradient)
        summands = [
            entry.spec.dtype.itemsize if entry.spec and i in code.sums else 0
            for i, entry in enumerate(entries)
        ]
        private = sum(entry.bytes for entry, size in zip(entries, summands, strict=True) if size)
        elements = sum(entry.spec.size for entry in entries if entry.spec)
        work = max(launch.threads, elements)
        cores = min(
            max(launch.blocks, 1),
            1 + work // (_SHARE_WITH_LOOPS if code.loops else _SHARE),
            1 + _PRIVATE_BYTES // (private + 1),
        )
        words = [*launch.block, *launch.grid, code.shared_bytes(launch), cores, storage_limit()]
        words += [code.lanes > 1, slots, len(entries)]
        for entry, size in zip(entries, summands, strict=True):
            words += [entry.source, entry.value, entry.bytes, entry.fill, size, entry.narrow_into]
        self.table = np.array([word % 2**64 for word in words], np.uint64).view(np.int64)
        self._address = self.table.ctypes.data

    def run(self, buffers: Sequence[Array]) -> None:
        """On contiguous NumPy arrays. Other Python threads run meanwhile."""
        addresses = (ctypes.c_void_p * len(buffers))(*[x.ctypes.data for x in buffers])
        if not runtime()(self.code.address, self._address, addresses):
            raise self.code.out_of_memory()


def run_on(code: CpuCode, values: Sequence[Any], launch: Launch) -> None:
    """Launch on an array, a number or None for each slot, as they are."""
    entries: list[Entry] = []
    buffers: list[Array] = []
    for x in values:
        if isinstance(x, np.ndarray):
            entries.append(Entry(BUFFER, len(buffers), Spec(x.size, x.dtype)))
            buffers.append(x)
        else:
            entries.append(Entry.number(x))
    Recipe(code, launch, entries, len(entries)).run(buffers)
