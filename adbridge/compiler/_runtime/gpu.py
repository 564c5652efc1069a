"""Executes a plan on a GPU, through CuPy, on its current device and stream."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from ..._base.errors import ArgumentError
from ..._base.memory import address_of, require
from ..._base.spec import Array, spec_of
from .._abi.jobs import BoundArg
from . import storage
from .gpu_plan import GpuPlan
from .plan import NONE, ZERO, Entry, LaunchPlan, Origin

_WAVE = struct.Struct("3Q6I")
"""The `Wave` of _worker/include/printed.h."""
_FIRST_GUESS, _GROWTH = 1024, 4
"""For a thread's storage, where a loop's length depends on data."""


def _cupy() -> Any:
    return require("cupy", "Running a kernel on a GPU")


def current_capability() -> int:
    return int(_cupy().cuda.Device().compute_capability)


class _Loaded:
    def __init__(self, binary: bytes) -> None:
        cuda = _cupy().cuda
        self._module = cuda.Module()
        self._module.load(binary)
        self.function: Any = self._module.get_function("adbridge_kernel")
        driver, handle = cuda.driver, self.function.ptr
        placed = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
        self.most_shared = cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"] - placed
        # Without this, static and dynamic shared memory together are limited to 48 KB.
        limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(handle, limit, self.most_shared)

    def resident_blocks(self, plan: LaunchPlan) -> int:
        cuda, given = _cupy().cuda, (math.prod(plan.launch.block), plan.shared_bytes)
        each = cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(self.function.ptr, *given)
        return int(each * cuda.Device().attributes["MultiProcessorCount"])


@cache
def _load(binary: bytes, device: int) -> _Loaded:
    """A module belongs to the device that was current. It stays, as a CUDA graph may replay it."""
    return _Loaded(binary)


def _by_value(content: bytes) -> np.ndarray:
    """CuPy passes a host array of one element by value."""
    return np.frombuffer(content, f"V{len(content)}")


class GpuLaunch:
    """For the device that is current when it first runs."""

    def __init__(self, planned: GpuPlan) -> None:
        self._planned, self.plan, self._cupy = planned, planned.plan, _cupy()
        self._functions: dict[bool, Any] = {}
        self._guess = _FIRST_GUESS
        self._claiming = GpuLaunch(planned.claiming) if planned.claiming else None

    def run(self, buffers: Sequence[Array]) -> None:
        self._run(buffers, self._claiming._run(buffers, []) if self._claiming else [])

    def _run(self, buffers: Sequence[Array], tables: list[Array]) -> list[Array]:
        """It takes its `tables` of tickets from the list, if that has any. Gives those it used."""
        plan, most_stored = self.plan, self._planned.most_stored
        arrays = [
            tables.pop(0) if entry.has_tickets and tables else self._filled(entry, buffers)
            for entry in plan.entries
        ]
        if not plan.instance.steps:  # a derivative does not count on a vector's alignment
            count = len(plan.instance.args)
            arrays[:count] = map(self._aligned, plan.instance.args, arrays)
        if most_stored is None:
            if plan.launch.blocks:
                self._launch(True, plan.launch.grid, self._slots(arrays))
        elif self._planned.fits(budget := storage.budget(plan.owner)):
            self._launch_in_waves(arrays, most_stored, budget, None)
        else:
            self._launch_until_it_fits(arrays, buffers, budget)
        for entry, array in zip(plan.entries, arrays, strict=True):
            if entry.store != NONE:
                buffers[entry.store][...] = array
            elif entry.aligns > 1 and array is not buffers[entry.value]:
                buffers[entry.value][...] = array
        return [x for entry, x in zip(plan.entries, arrays, strict=True) if entry.has_tickets]

    def _filled(self, entry: Entry, buffers: Sequence[Array]) -> Array | None:
        if entry.spec is None:
            return None
        if entry.origin is Origin.SCRATCH:
            array = self._cupy.empty(entry.spec.shape, entry.spec.dtype)
        else:
            array = buffers[entry.value]
            array = array.copy() if entry.aligns and address_of(array) % 16 else array
        _fill(array, entry.fill, buffers)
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
                f"{self.plan.owner}: '{declared.name}' is {spec_of(x)}, but its memory is not "
                "aligned for vectors. Pass a new array."
            )
        return x.copy()

    def _slots(self, arrays: Sequence[Array | None]) -> np.ndarray:
        plan, layout = self.plan, self.plan.instance.slots
        slots = np.zeros(layout.total + plan.guard_slots.total, np.uint64)
        places = [*range(layout.count), *range(layout.total, slots.size)]
        for slot, entry, x in zip(places, plan.entries, arrays, strict=False):
            slots[slot] = entry.value if x is None else address_of(x) + entry.is_tagged
        slots[layout.shared_bytes] = plan.shared_bytes
        return _by_value(slots.tobytes())

    def _launch(self, storage_is_known: bool, grid: tuple[int, ...], *arguments: Any) -> None:
        plan = self.plan
        if storage_is_known not in self._functions:
            loaded = _load(
                self._planned.built(storage_is_known).binary, self._cupy.cuda.Device().id
            )
            if plan.shared_bytes > loaded.most_shared:
                raise ArgumentError(
                    f"{plan.owner}: this launch needs {plan.shared_bytes} bytes of shared memory"
                    f"{' with its shadows' * bool(plan.instance.steps)}, and the GPU has "
                    f"{loaded.most_shared} left. Use smaller tiles."
                )
            function = loaded.function
            if plan.code.is_cooperative:  # CuPy would only warn, and launch fewer blocks
                plan.launch.require_resident(plan.owner, loaded.resident_blocks(plan))
                function = partial(function, enable_cooperative_groups=True)
            self._functions[storage_is_known] = function
        self._functions[storage_is_known](grid, plan.launch.block, arguments, plan.shared_bytes)

    def _launch_in_waves(
        self, arrays: Sequence[Array | None], capacity: int, budget: int, shortfall: Array | None
    ) -> None:
        """`capacity` is each thread's. The waves run in turn, so they share one buffer."""
        launch, slots = self.plan.launch, self._slots(arrays)
        per_block = capacity * storage.lanes_per_block(launch)
        waves = [*storage.waves(launch.grid, budget // per_block if per_block else launch.blocks)]
        memory = self._cupy.empty(per_block * math.prod(waves[0].grid), np.uint8)
        start = address_of(memory), capacity, 0 if shortfall is None else address_of(shortfall)
        for first, grid in waves:
            wave = _by_value(_WAVE.pack(*start, *first, *launch.grid))
            self._launch(shortfall is None, grid, slots, wave)

    def _launch_until_it_fits(
        self, arrays: Sequence[Array | None], buffers: Sequence[Array], budget: int
    ) -> None:
        plan = self.plan
        if self._cupy.cuda.get_current_stream().is_capturing():
            raise ArgumentError(
                f"{plan.owner}: it cannot be captured in a CUDA graph, as the storage that its "
                "loops need is known only once they have run. Call it outside the graph, or give "
                "each loop a limit that does not depend on data."
            )
        most = budget // self._planned.lanes_together & -storage.ALIGNMENT
        while True:
            capacity = min(self._guess, most) if plan.can_repeat else most
            shortfall = self._cupy.zeros(2, np.uint64)  # the second word is for a grid's barriers
            self._launch_in_waves(arrays, capacity, budget, shortfall)
            if not (needed := int(shortfall.get()[0])):  # this waits for the stream
                return
            if needed > most:
                whose = "its grid's" if plan.code.is_cooperative else "one block's"
                raise MemoryError(
                    f"{plan.owner}: what {whose} loops store does not fit in {budget >> 20} "
                    f"MB. Use shorter loops or smaller blocks, or raise {storage.BUDGET_VARIABLE}."
                )
            self._guess = max(_GROWTH * capacity, storage.aligned(needed))
            for entry, array in zip(plan.entries, arrays, strict=True):
                if array is not None and not entry.has_tickets:
                    _fill(array, entry.refill, buffers)


def _fill(array: Array, fill: int, buffers: Sequence[Array]) -> None:
    if fill == ZERO:
        array.fill(0)
    elif fill != NONE:
        array[...] = buffers[fill]
