"""A launch on the host as a table of numbers, which _worker/include/runtime.h carries out."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._spec import Array, Spec
from ._host import CpuCode, runtime
from ._launch import Launch, slot_of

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
        summands = [
            entry.spec.dtype.itemsize if entry.spec and i in code.sums else 0
            for i, entry in enumerate(entries)
        ]
        private = sum(entry.bytes for entry, size in zip(entries, summands, strict=True) if size)
        elements = sum(entry.spec.size for entry in entries if entry.spec)
        work = max(launch.blocks * math.prod(launch.block), elements)
        cores = min(
            max(launch.blocks, 1),
            1 + work // (_SHARE_WITH_LOOPS if code.loops else _SHARE),
            1 + _PRIVATE_BYTES // (private + 1),
        )
        shared = launch.shared_bytes(code.static_shared, code.copies)
        words = [*launch.block, *launch.grid, shared, cores, code.lanes > 1, slots, len(entries)]
        for entry, size in zip(entries, summands, strict=True):
            words += [entry.source, entry.value, entry.bytes, entry.fill, size]
        self.table = np.array([word % 2**64 for word in words], np.uint64).view(np.int64)
        self._address = self.table.ctypes.data

    def run(self, buffers: Sequence[Array]) -> None:
        """On contiguous NumPy arrays. Other Python threads run meanwhile."""
        addresses = (ctypes.c_void_p * len(buffers))(*[x.ctypes.data for x in buffers])
        if not runtime()(self.code.address, self._address, addresses):
            raise MemoryError(
                f"{self.code.owner}: the launch ran out of memory. Use smaller arrays."
            )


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
