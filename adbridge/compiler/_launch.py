"""Launch sizes, and running compiled code through CuPy."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from .._errors import ArgumentError
from .._memory import address_of, require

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

    def shared_bytes(self, static: int, copies: int) -> int:
        return (
            copies * -(-(static + self.shared) // 16) * 16 if copies > 1 else static + self.shared
        )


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


class GpuCode:
    """Loaded once for each device, as a module belongs to the device that was current."""

    def __init__(self, owner: str, code: bytes, static_shared: int, copies: int) -> None:
        cupy = require("cupy", "Running a kernel on a GPU")
        self._owner, self._static_shared, self._copies = owner, static_shared, copies
        if b"malloc" in code:
            _enlarge_heap(cupy.cuda.Device().id)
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
        size = launch.shared_bytes(self._static_shared, self._copies)
        if size > self._most_shared:
            raise ArgumentError(
                f"{self._owner}: this launch needs {size} bytes of shared memory with its "
                f"shadows, and the GPU has {self._most_shared}. Use smaller tiles."
            )
        slots = np.array([*map(slot_of, values), 0, size], np.uint64)
        # CuPy passes a host array of one element by value, and launches on its current stream.
        self._function(launch.grid, launch.block, (slots.view(f"V{slots.nbytes}"),), size)


@cache
def _enlarge_heap(device: int) -> None:
    """Enzyme keeps a loop's values on the device's heap, whose default is 8 MB."""
    runtime = require("cupy", "Running a kernel on a GPU").cuda.runtime
    wanted = int(os.environ.get("ADBRIDGE_GPU_HEAP_MB", "512")) << 20
    if runtime.deviceGetLimit(runtime.cudaLimitMallocHeapSize) < wanted:
        runtime.deviceSetLimit(runtime.cudaLimitMallocHeapSize, wanted)
