"""Executes a plan on a GPU, through CuPy, on its current device and stream."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ..._base.errors import ArgumentError
from ..._base.memory import address_of, require
from ..._base.spec import Array, spec_of
from .._abi.jobs import BoundArg, Code
from .plan import NONE, ZERO, Entry, LaunchPlan, Origin


class GpuKernel:
    """Loaded once for each device, as a module belongs to the device that was current."""

    def __init__(self, code: Code) -> None:
        self.cupy = cupy = require("cupy", "Running a kernel on a GPU")
        if code.uses_heap:
            _enlarge_heap(cupy.cuda.Device().id)
        self._module = cupy.cuda.Module()
        self._module.load(code.binary)
        self.function: Any = self._module.get_function("adbridge_kernel")
        driver, handle = cupy.cuda.driver, self.function.ptr
        placed = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
        self.most_shared = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"] - placed
        # Without this, static and dynamic shared memory together are limited to 48 KB.
        limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(handle, limit, self.most_shared)


class GpuLaunch:
    def __init__(self, plan: LaunchPlan, kernel: GpuKernel) -> None:
        self._plan, self._kernel = plan, kernel
        if plan.launch.blocks and plan.shared_bytes > kernel.most_shared:
            raise ArgumentError(
                f"{plan.owner}: this launch needs {plan.shared_bytes} bytes of shared memory with "
                f"its shadows, and the GPU has {kernel.most_shared}. Use smaller tiles."
            )

    def run(self, buffers: Sequence[Array]) -> None:
        plan = self._plan
        arrays = [self._filled(entry, buffers) for entry in plan.entries]
        if not plan.instance.steps:  # only NVRTC's code counts on a vector's alignment
            arrays = [*map(self._aligned, plan.instance.args, arrays)]
        if plan.launch.blocks:
            self._launch(arrays)
        for entry, array in zip(plan.entries, arrays, strict=True):
            if entry.store != NONE:
                buffers[entry.store][...] = array

    def _filled(self, entry: Entry, buffers: Sequence[Array]) -> Array | None:
        if entry.spec is None:
            return None
        if entry.origin is Origin.SCRATCH:
            array = self._kernel.cupy.empty(entry.spec.shape, entry.spec.dtype)
        else:
            array = buffers[entry.value]
        if entry.fill == ZERO:
            array.fill(0)
        elif entry.fill != NONE:
            array[...] = buffers[entry.fill]
        return array

    def _aligned(self, arg: BoundArg, x: Array | None) -> Array | None:
        """A GPU faults on a misaligned float4, as in a view of a flat array."""
        declared = arg.declared
        if x is None or declared.width < 2:
            return x
        if address_of(x) % min(declared.align, declared.width * x.itemsize) == 0:
            return x
        if arg.is_output:
            raise ArgumentError(
                f"{self._plan.owner}: '{declared.name}' is {spec_of(x)}, but its memory is not "
                "aligned for vectors. Pass a new array."
            )
        return x.copy()

    def _launch(self, arrays: Sequence[Array | None]) -> None:
        plan, layout = self._plan, self._plan.instance.slots
        slots = np.zeros(layout.total, np.uint64)
        for slot, entry, x in zip(range(layout.count), plan.entries, arrays, strict=False):
            slots[slot] = entry.value if x is None else address_of(x) + entry.is_tagged
        exhausted = self._kernel.cupy.zeros((), np.int32) if plan.code.uses_heap else None
        slots[layout.extra] = 0 if exhausted is None else address_of(exhausted)
        slots[layout.shared_bytes] = plan.shared_bytes
        # CuPy passes a host array of one element by value.
        arguments = (slots.view(f"V{slots.nbytes}"),)
        self._kernel.function(plan.launch.grid, plan.launch.block, arguments, plan.shared_bytes)
        if exhausted is not None and exhausted.get():  # this waits for the stream
            raise MemoryError(
                f"{plan.owner}: the values that its pullback stores do not fit the device's heap. "
                "Use shorter loops, or raise ADBRIDGE_GPU_HEAP_MB before the first launch."
            )


def current_capability() -> int:
    return int(require("cupy", "Running a kernel on a GPU").cuda.Device().compute_capability)


@cache
def _enlarge_heap(device: int) -> None:
    """Enzyme keeps a loop's tape on the device's heap, whose default is 8 MB."""
    runtime = require("cupy", "Running a kernel on a GPU").cuda.runtime
    wanted = int(os.environ.get("ADBRIDGE_GPU_HEAP_MB", "512")) << 20
    if runtime.deviceGetLimit(runtime.cudaLimitMallocHeapSize) < wanted:
        runtime.deviceSetLimit(runtime.cudaLimitMallocHeapSize, wanted)
