"""Executes a plan on a GPU, through CuPy, on its current device and stream."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from ..._base.errors import ArgumentError
from ..._base.memory import address_of, require
from ..._base.spec import Array, spec_of
from ..._base.static import remember
from .._abi.jobs import BoundArg
from . import storage
from .gpu_plan import GpuPlan
from .plan import NONE, ZERO, Entry, LaunchPlan, Origin
from .schedule import Image, Schedule
from .triton_plan import TritonPlan

_FIRST_GUESS, _GROWTH = 1024, 4
"""For a thread's storage, where a loop's length depends on data."""


def _cupy() -> Any:
    return require("cupy", "Running a kernel on a GPU")


def current_capability() -> int:
    return int(_cupy().cuda.Device().compute_capability)


class _Loaded:
    def __init__(self, binary: bytes, name: str) -> None:
        cuda = _cupy().cuda
        self._module = cuda.Module()
        self._module.load(binary)
        self.function: Any = self._module.get_function(name)
        driver, handle = cuda.driver, self.function.ptr
        placed = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
        self.most_shared = cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"] - placed
        # Without this, static and dynamic shared memory together are limited to 48 KB.
        limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.funcSetAttribute(handle, limit, self.most_shared)

    def resident_blocks(self, image: Image) -> int:
        cuda, given = _cupy().cuda, (math.prod(image.block), image.shared)
        each = cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(self.function.ptr, *given)
        return int(each * cuda.Device().attributes["MultiProcessorCount"])


@cache
def _load(image: Image, device: int) -> _Loaded:
    """A module belongs to the device that was current. It stays, as a CUDA graph may replay it."""
    return _Loaded(image.cubin, image.name)


def function_for(plan: LaunchPlan, image: Image) -> Callable[..., None]:
    """CuPy's, on the current device. It raises if that cannot run the launch."""
    loaded = _load(image._replace(block=(), shared=0), _cupy().cuda.Device().id)
    if image.shared > loaded.most_shared:
        raise ArgumentError(
            f"{plan.owner}: this launch needs {image.shared} bytes of shared memory"
            f"{' with its shadows' * bool(plan.instance.steps)}, and the GPU has "
            f"{loaded.most_shared} left. Use smaller tiles."
        )
    if image.is_cooperative:  # CuPy would only warn, and launch fewer blocks
        plan.launch.require_resident(plan.owner, loaded.resident_blocks(image))
        return partial(loaded.function, enable_cooperative_groups=True)
    return loaded.function


def _by_value(content: bytes) -> np.ndarray:
    """CuPy passes a host array of one element by value."""
    return np.frombuffer(content, f"V{len(content)}")


class GpuLaunch:
    """For the device that is current when it first runs."""

    def __init__(self, planned: GpuPlan | TritonPlan) -> None:
        self._planned, self.plan, self._cupy = planned, planned.plan, _cupy()
        self._schedules: dict[Hashable, tuple[Schedule, Callable[..., None]]] = {}
        self._guess = _FIRST_GUESS
        self._first = GpuLaunch(planned.first) if planned.first else None

    def run(self, buffers: Sequence[Array]) -> None:
        self._run(buffers, self._first._run(buffers, []) if self._first else [])

    def _run(self, buffers: Sequence[Array], tables: list[Array]) -> list[Array]:
        """It takes its `tables` from the list, if that has any. Gives those it used."""
        plan, planned = self.plan, self._planned
        arrays = [
            tables.pop(0) if entry.is_table and tables else self._filled(entry, buffers)
            for entry in plan.entries
        ]
        if not plan.instance.steps:  # a derivative does not count on a vector's alignment
            count = len(plan.instance.args)
            arrays[:count] = map(self._aligned, plan.instance.args, arrays)
        budget = storage.budget(plan.owner) if planned.most_stored else 0
        if isinstance(planned, GpuPlan) and not planned.fits(budget):
            self._launch_until_it_fits(planned, arrays, buffers, budget)
        elif plan.launch.blocks:
            named = enumerate(arrays) if isinstance(planned, TritonPlan) else ()
            misaligned = tuple([at for at, x in named if x is not None and address_of(x) % 16])
            self._launch(
                (budget, misaligned), partial(planned.schedule, budget, misaligned), *arrays
            )
        for entry, array in zip(plan.entries, arrays, strict=True):
            if entry.store != NONE:
                buffers[entry.store][...] = array
            elif entry.aligns > 1 and array is not buffers[entry.value]:
                buffers[entry.value][...] = array
        return [x for entry, x in zip(plan.entries, arrays, strict=True) if entry.is_table]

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

    def _launch(
        self, key: Hashable, make: Callable[[], Schedule], *arrays: Array | None, last: Any = None
    ) -> None:
        """The `last` array comes after the storage."""
        if not (found := self._schedules.get(key)):
            schedule = make()
            found = remember(
                self._schedules, key, (schedule, function_for(self.plan, schedule.image))
            )
        (image, runs, size), function = found
        memory = self._cupy.empty(size, np.uint8) if size else None
        addresses = [0 if x is None else address_of(x) for x in (*arrays, memory, last)]
        for grid, parameters in runs:
            given = tuple([_by_value(x.at(addresses)) for x in parameters])
            function(grid, image.block, given, image.shared)

    def _launch_until_it_fits(
        self,
        planned: GpuPlan,
        arrays: Sequence[Array | None],
        buffers: Sequence[Array],
        budget: int,
    ) -> None:
        plan = self.plan
        if self._cupy.cuda.get_current_stream().is_capturing():
            raise ArgumentError(
                f"{plan.owner}: it cannot be captured in a CUDA graph, as the storage that its "
                "loops need is known only once they have run. Call it outside the graph, or give "
                "each loop a limit that does not depend on data."
            )
        most = budget // planned.lanes_together & -storage.ALIGNMENT
        while True:
            capacity = min(self._guess, most) if plan.can_repeat else most
            shortfall = self._cupy.zeros(2, np.uint64)  # the second word is for a grid's barriers
            make = partial(planned.with_storage, capacity, budget, False)
            self._launch((budget, capacity), make, *arrays, last=shortfall)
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
                if array is not None and not entry.is_table:
                    _fill(array, entry.refill, buffers)


def _fill(array: Array, fill: int, buffers: Sequence[Array]) -> None:
    if fill == ZERO:
        array.fill(0)
    elif fill != NONE:
        array[...] = buffers[fill]
