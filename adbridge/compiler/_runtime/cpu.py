"""Executes a plan on the host, as a table of numbers that include/launcher.h carries out."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from ..._base.spec import Array, Spec
from .._abi.dtypes import FLOAT_CODES, INDEX_CODES
from .host import launcher, load_kernel, out_of_memory, storage_limit
from .plan import Entry, LaunchPlan

_SHARE_WITH_LOOPS, _SHARE = 1024, 32768
"""The threads or elements that make it worth waking another core."""
_PRIVATE_BYTES = 1 << 30
"""The most memory that cores may take for their own copies of the sums."""


def _bytes_of(entry: Entry) -> int:
    return entry.spec.size * entry.spec.dtype.itemsize if entry.spec else 0


def _worth_waking(plan: LaunchPlan, examples: int) -> int:
    elements = sum(entry.spec.size for entry in plan.entries if entry.spec)
    share = _SHARE_WITH_LOOPS if plan.code.has_loops else _SHARE
    return 1 + examples * max(plan.launch.threads, elements) // share


def _cores(plan: LaunchPlan) -> int:
    """The most that are worth using."""
    private = sum(_bytes_of(plan.entries[slot]) for slot in plan.code.sums)
    return min(
        max(plan.launch.blocks, 1), _worth_waking(plan, 1), 1 + _PRIVATE_BYTES // (private + 1)
    )


def _batch_words(plan: LaunchPlan, buffers: Sequence[Spec], depth: int) -> list[int]:
    """The `Batch` of include/launcher.h. The last buffer is a result, so it has every axis."""
    sizes = buffers[-1].shape[:depth] if depth else ()
    strides = (
        math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize * (x.shape[axis] != 1)
        for axis in range(depth)
        for x in buffers
    )
    cores = min(math.prod(sizes), _worth_waking(plan, math.prod(sizes)))
    return [depth, len(buffers), cores, *sizes, *strides]


def _words(entry: Entry, is_summed: bool) -> list[int]:
    """The `Entry` of include/launcher.h."""
    spec = entry.spec or Spec(0, bool)
    buffer_dtype = spec.dtype if entry.buffer_dtype is None else entry.buffer_dtype
    types = (
        (FLOAT_CODES | INDEX_CODES).get(dtype.name, -1) for dtype in (spec.dtype, buffer_dtype)
    )
    start = entry.origin, entry.value, _bytes_of(entry), spec.size
    copies = entry.fill, entry.refill, entry.store
    return [*start, *copies, *types, is_summed and entry.spec is not None, entry.is_tagged]


class LaunchDescriptor:
    """Python and XLA both pass its `table` to the launcher. For XLA, it is a call's `Native`."""

    def __init__(self, plan: LaunchPlan, buffers: Sequence[Spec] = (), depth: int = 0) -> None:
        """With a `depth`, the `buffers` have so many axes of examples before the plan's own."""
        code, launch = plan.code, plan.launch
        self.plan, (kernel, self.handler) = plan, load_kernel(code)
        words = [*launch.block, *launch.grid, plan.shared_bytes, _cores(plan), storage_limit()]
        words += [plan.can_repeat, code.lanes > 1, plan.instance.slots.count, len(plan.entries)]
        for slot, entry in enumerate(plan.entries):
            words += _words(entry, slot in code.sums)
        words += _batch_words(plan, buffers, depth)
        self.table = np.array([word % 2**64 for word in words], np.uint64).view(np.int64)
        run = launcher()(partial(_fail, plan, self.table))
        self.by_addresses: Callable[..., None] = partial(run, kernel, self.table.ctypes.data)

    @cached_property
    def target(self) -> str:
        """By content, so that XLA's own cache of compiled programs stays right across processes."""
        return f"adbridge_{hashlib.sha256(self.plan.code.binary).hexdigest()[:32]}"

    def mapped(self, buffers: Sequence[Spec], depth: int) -> LaunchDescriptor:
        return LaunchDescriptor(self.plan, buffers, depth)

    def run(self, buffers: Sequence[Array]) -> None:
        self.by_addresses(*[x.ctypes.data for x in buffers])


def _fail(plan: LaunchPlan, table: Array) -> None:
    """It has the `table` so that this lives as long as the function that launches."""
    raise out_of_memory(plan.owner, plan.instance)
