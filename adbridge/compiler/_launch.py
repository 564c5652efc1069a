"""Launch sizes, and running compiled code on host cores or through CuPy."""

from __future__ import annotations

import ctypes
import math
import numbers
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from .._errors import ArgumentError
from .._memory import address_of, require
from .._spec import Array

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_THREADS = (1024, 1024, 64)
_MOST_SHARED = 227 * 1024
_DEFAULT_SHARED = 48 * 1024
_SMALL = 4096
"""With fewer threads and elements than this, waking another core costs more than it saves."""
_PRIVATE_BYTES = 1 << 30
"""The most memory that cores may take for their own copies of the gradients."""
_loading = threading.Lock()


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


def _slot(value: Any) -> int:
    """An array's address, or a number's bytes."""
    if value is None:
        return 0
    if isinstance(value, np.generic):
        return int.from_bytes(value.tobytes(), "little")
    return address_of(value)


@cache
def host() -> dict[str, str]:
    llvm = require("llvmlite.binding", "Running a kernel on the CPU")
    return {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_cores(), "adbridge")


class CpuCode:
    def __init__(self, code: bytes, static_shared: int, copies: int) -> None:
        llvm = require("llvmlite.binding", "Running a kernel on the CPU")
        self.static_shared, self._copies = static_shared, copies
        with _loading:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            for library in "libm.so.6", "libgcc_s.so.1":  # mathematics, and float16 conversions
                llvm.load_library_permanently(library)
            machine = llvm.Target.from_default_triple().create_target_machine(jit=True)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            address = self._engine.get_function_address("adbridge_run")
        pointer, index = ctypes.c_void_p, ctypes.c_int64
        self._run = ctypes.CFUNCTYPE(None, pointer, pointer, index, index)(address)

    def run_blocks(
        self, values: Sequence[Any], launch: Launch, blocks: range, shared: Array | None = None
    ) -> None:
        size = launch.shared_bytes(self.static_shared, self._copies)
        shared = np.empty(size, np.uint8) if shared is None and size else shared
        slots = (ctypes.c_uint64 * (len(values) + 2))(*map(_slot, values), _slot(shared), size)
        self._run(
            slots, (ctypes.c_uint32 * 6)(*launch.block, *launch.grid), blocks.start, blocks.stop
        )

    def __call__(self, values: Sequence[Any], launch: Launch, sums: Sequence[int]) -> None:
        """Each core adds into its own copy of the arrays at `sums`, so it needs no atomics."""
        work = max(
            launch.blocks * math.prod(launch.block), sum(getattr(x, "size", 0) for x in values)
        )
        private = sum(values[i].nbytes for i in sums)
        cores = min(_cores(), launch.blocks, 1 + _PRIVATE_BYTES // (private + 1))
        if cores == 1 or work < _SMALL:
            return self.run_blocks(values, launch, range(launch.blocks))
        shares = [
            range(launch.blocks * k // cores, launch.blocks * (k + 1) // cores)
            for k in range(cores)
        ]

        def helper(blocks: range) -> list[Any]:
            own = [np.zeros(x.shape, x.dtype) if i in sums else x for i, x in enumerate(values)]
            self.run_blocks(own, launch, blocks)
            return own

        helpers = [_pool(os.getpid()).submit(helper, blocks) for blocks in shares[1:]]
        try:
            self.run_blocks(values, launch, shares[0])
        finally:  # even on Ctrl-C: the arrays may be lent, and must not be written after we return
            finished = [future.result() for future in helpers]
        for own in finished:
            for i in sums:
                values[i][...] += own[i]


class GpuCode:
    """Loaded once for each device, as a module belongs to the device that was current."""

    def __init__(self, owner: str, code: bytes, static_shared: int, copies: int) -> None:
        cupy = require("cupy", "Running a kernel on a GPU")
        self._owner, self._static_shared, self._copies = owner, static_shared, copies
        self._driver = cupy.cuda.driver
        if b"malloc" in code:
            _enlarge_heap(cupy.cuda.Device().id)
        self._module = cupy.cuda.Module()
        self._module.load(code)
        self._function: Callable[..., None] = self._module.get_function("adbridge_kernel")
        self._most_shared = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"]

    def __call__(self, values: Sequence[Any], launch: Launch, sums: Sequence[int]) -> None:
        size = launch.shared_bytes(self._static_shared, self._copies)
        if size > self._most_shared:
            raise ArgumentError(
                f"{self._owner}: this launch needs {size} bytes of shared memory with its "
                f"shadows, and the GPU has {self._most_shared}. Use smaller tiles."
            )
        if size > _DEFAULT_SHARED // 2:  # with the kernel's static arrays, it may pass the default
            attribute = self._driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._driver.funcSetAttribute(self._function.ptr, attribute, size)  # type: ignore[attr-defined]
        slots = np.array([*map(_slot, values), 0, size], np.uint64)
        # CuPy passes a host array of one element by value, and launches on its current stream.
        self._function(launch.grid, launch.block, (slots.view(f"V{slots.nbytes}"),), size)


@cache
def _enlarge_heap(device: int) -> None:
    """Enzyme keeps a loop's values on the device's heap, whose default is 8 MB."""
    runtime = require("cupy", "Running a kernel on a GPU").cuda.runtime
    wanted = int(os.environ.get("ADBRIDGE_GPU_HEAP_MB", "512")) << 20
    if runtime.deviceGetLimit(runtime.cudaLimitMallocHeapSize) < wanted:
        runtime.deviceSetLimit(runtime.cudaLimitMallocHeapSize, wanted)
