"""Launch sizes, and running compiled code through CuPy."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from .._base.errors import ArgumentError
from .._base.memory import address_of, require
from ._sums import needing_float64

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_THREADS = (1024, 1024, 64)
_MOST_SHARED = 227 * 1024


@dataclass(frozen=True)
class Launch:
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int

    @classmethod
    def of(cls, owner: str, grid: Any, block: Any, shared: Any) -> Launch:
        """A GPU's limits hold on the CPU too, so that what is tested there will launch."""
        launch = cls(
            _sizes(owner, "grid", grid, 0, _MOST_BLOCKS),
            _sizes(owner, "block", block, 1, _MOST_THREADS),
            _sizes(owner, "shared", shared, 0, (_MOST_SHARED,))[0],
        )
        if math.prod(launch.block) > _MOST_THREADS[0]:
            raise ArgumentError(
                f"{owner}: block={block} has over {_MOST_THREADS[0]} threads. Use more blocks."
            )
        return launch

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        return self.blocks * math.prod(self.block)


class Code:
    """What the compiler found out about a kernel or one of its derivatives, on any target."""

    def __init__(self, owner: str, facts: Mapping[str, Any], copies: int) -> None:
        """`copies` counts the values and their sets of shadows."""
        self.owner, self.facts, self.copies = owner, facts, copies
        self.widened: Sequence[int] = facts.get("widened", ())
        """The float16 leaves that it takes as float32, in every set."""
        self.runtime_activity: bool = facts.get("runtime_activity", False)
        """Whether it takes a tangent at its primal's own address to be zero."""
        self.long_sums: dict[int, Sequence[str]] = dict(facts.get("long_sums", ()))

    def shared_bytes(self, launch: Launch) -> int:
        size: int = self.facts["static_shared"] + launch.shared * self.facts.get("shared_factor", 1)
        return self.copies * -(-size // 16) * 16 if self.copies > 1 else size


def _sizes(owner: str, what: str, given: Any, least: int, most: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not 0 < len(sizes) <= len(most) or not all(
        isinstance(n, numbers.Integral) and least <= int(n) <= limit
        for n, limit in zip(sizes, most, strict=False)
    ):
        raise ArgumentError(
            f"{owner}: {what}={given!r} cannot be launched. Give up to {len(most)} integers, "
            f"from {least} to at most {most}."
        )
    return (*map(int, sizes), *(1,) * (len(most) - len(sizes)))


def slot_of(value: Any) -> int:
    """An array's address, or a number's bytes."""
    if value is None:
        return 0
    if isinstance(value, np.generic):
        return int.from_bytes(value.tobytes(), "little")
    return address_of(value)


class GpuCode(Code):
    """Loaded once for each device, as a module belongs to the device that was current."""

    def __init__(self, owner: str, code: bytes, facts: Mapping[str, Any], copies: int) -> None:
        cupy = require("cupy", "Running a kernel on a GPU")
        super().__init__(owner, facts, copies)
        self._uses_heap = b"malloc" in code and copies > 1
        if self._uses_heap:
            _enlarge_heap(cupy.cuda.Device().id)
        self._cupy = cupy
        self._module = cupy.cuda.Module()
        self._module.load(code)
        self._function: Any = self._module.get_function("adbridge_kernel")
        driver, handle = cupy.cuda.driver, self._function.ptr
        placed = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
        self._most_shared = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"] - placed
        # Without this, static and dynamic shared memory together are limited to 48 KB.
        limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(handle, limit, self._most_shared)

    def __call__(self, values: Sequence[Any], launch: Launch) -> None:
        size = self.shared_bytes(launch)
        if size > self._most_shared:
            raise ArgumentError(
                f"{self.owner}: this launch needs {size} bytes of shared memory with its "
                f"shadows, and the GPU has {self._most_shared}. Use smaller tiles."
            )
        sizes = [0 if x is None else x.size for x in values]
        sums = {
            slot: self._cupy.zeros(values[slot].shape, np.float64)
            for slot in needing_float64(self.long_sums, sizes, launch.threads)
        }
        exhausted = self._cupy.zeros((), np.int32) if self._uses_heap else None
        slots = np.array([*map(slot_of, [*values, exhausted]), size], np.uint64)
        for slot, total in sums.items():
            slots[slot] = slot_of(total) + 1  # the lowest bit marks float64
        # CuPy passes a host array of one element by value, and launches on its current stream.
        self._function(launch.grid, launch.block, (slots.view(f"V{slots.nbytes}"),), size)
        if exhausted is not None and exhausted.get():  # this waits for the stream
            raise MemoryError(
                f"{self.owner}: the values that its pullback stores do not fit the device's heap. "
                "Use shorter loops, or raise ADBRIDGE_GPU_HEAP_MB before the first launch."
            )
        for slot, total in sums.items():
            self._cupy.add(values[slot], total, out=values[slot])


@cache
def _enlarge_heap(device: int) -> None:
    """Enzyme keeps a loop's values on the device's heap, whose default is 8 MB."""
    runtime = require("cupy", "Running a kernel on a GPU").cuda.runtime
    wanted = int(os.environ.get("ADBRIDGE_GPU_HEAP_MB", "512")) << 20
    if runtime.deviceGetLimit(runtime.cudaLimitMallocHeapSize) < wanted:
        runtime.deviceSetLimit(runtime.cudaLimitMallocHeapSize, wanted)
