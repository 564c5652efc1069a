"""Executes a plan on the host, as a table of numbers that include/launcher.h carries out."""

from __future__ import annotations

import hashlib
import itertools
import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from ..._base.spec import Array, Spec
from .._abi.checks import NO_GUARDS
from .._abi.dtypes import FLOAT_CODES, INDEX_CODES
from .checks import inspection
from .families import Family, Planned
from .host import launcher, load_kernel, out_of_memory, storage_limit
from .plan import NONE, Binding, Entry, LaunchPlan, Origin
from .windows import slabs_of

_SHARE_WITH_LOOPS, _SHARE = 1024, 32768
"""The threads or elements that make it worth waking another core."""
_PRIVATE_BYTES = 1 << 30
"""The most memory that cores may take for their own copies of the sums."""
_HEAD_WORDS, _ENTRY_WORDS = 20, 16
"""Of a `Descriptor` and of an `Entry` in include/launcher.h."""
_KEY_WORD, _EXPORTED = 15, -1
"""The place of a `Descriptor`'s key, and the key of one that is exported."""
_PIECE_BYTES, _LEAST_RUN = 1 << 17, 1024
"""What a core readies at a time, and at least in each plane. Its second cache holds that, and the
inputs too."""
_MOST_ON_THE_STACK = 1 << 14


def _bytes_of(entry: Entry) -> int:
    return entry.spec.size * entry.spec.dtype.itemsize if entry.spec else 0


def _worth_waking(plan: LaunchPlan, examples: int) -> int:
    elements = sum(entry.spec.size for entry in plan.entries if entry.spec)
    share = _SHARE_WITH_LOOPS if plan.code.has_loops else _SHARE
    return 1 + examples * max(plan.launch.threads, elements) // share


def _cores(plan: LaunchPlan) -> int:
    """The most that are worth using."""
    if plan.is_sequential or plan.code.needs_one_core:
        return 1
    private = sum(_bytes_of(plan.entries[slot]) for slot in plan.code.sums)
    return min(
        max(plan.launch.blocks, 1), _worth_waking(plan, 1), 1 + _PRIVATE_BYTES // (private + 1)
    )


def _is_plain(plan: LaunchPlan) -> bool:
    """Whether one core can run it with no allocation before, and nothing to do after."""

    def needs_more(x: Entry) -> bool:
        converts = x.spec and x.buffer_dtype is not None and x.buffer_dtype != x.spec.dtype
        is_special = x.is_table or x.aligns or x.window or x.refuses_nan
        return bool(converts or is_special or x.store != NONE or x.origin is Origin.UNTOUCHED)

    scratch = sum(_bytes_of(x) + 128 for x in plan.entries if x.origin is Origin.SCRATCH)
    is_simple = not (plan.shared_bytes or plan.code.is_cooperative)
    return is_simple and scratch <= _MOST_ON_THE_STACK and not any(map(needs_more, plan.entries))


def _pieces(plan: LaunchPlan) -> tuple[int, int]:
    """The slabs, and how many of them run at once. With no windows, a slab is a block."""
    own = [
        (x.window * x.spec.dtype.itemsize, x.spec.size, x.plane)
        for x in plan.entries
        if x.spec and x.window
    ]
    if not own:
        return plan.launch.blocks, plan.launch.blocks
    total = sum(size * -(-elements // (plane or elements)) for size, elements, plane in own)
    fewest = [_LEAST_RUN // size for size, _, plane in own if plane]
    return slabs_of(plan.launch)[1], max(_PIECE_BYTES // total, 1, *fewest)


def scratch_bytes(plan: LaunchPlan) -> tuple[int, int]:
    """What the launcher allocates, but for loop storage: once, and at most for each core."""
    own = [x for x in plan.entries if x.origin is Origin.SCRATCH and x.spec]
    pieces = sum(x.window * x.spec.dtype.itemsize for x in own if x.spec) * _pieces(plan)[1]
    sums = sum(_bytes_of(plan.entries[slot]) for slot in plan.code.sums) * (_cores(plan) > 1)
    return sum(_bytes_of(x) for x in own if not x.window), pieces + sums + plan.shared_bytes


def batch_of(buffers: Sequence[Spec], depth: int) -> tuple[tuple[int, ...], list[list[int]]]:
    """The sizes of the examples' axes; and for each axis, each buffer's stride in bytes. The last
    buffer is a result, so it has every axis."""
    strides = [
        [math.prod(x.shape[axis + 1 :]) * x.dtype.itemsize * (x.shape[axis] != 1) for x in buffers]
        for axis in range(depth)
    ]
    return buffers[-1].shape[:depth] if depth else (), strides


@lru_cache(1024)
def _words(entry: Entry, is_summed: bool) -> tuple[int, ...]:
    """The `Entry` of include/launcher.h."""
    spec = entry.spec or Spec(0, bool)
    buffer_dtype = spec.dtype if entry.buffer_dtype is None else entry.buffer_dtype
    types = (
        (FLOAT_CODES | INDEX_CODES).get(dtype.name, -1) for dtype in (spec.dtype, buffer_dtype)
    )
    start = entry.origin, entry.value, _bytes_of(entry), spec.size
    copies = entry.fill, entry.refill, entry.store
    flags = is_summed and entry.spec is not None, entry.is_tagged, entry.is_table, entry.aligns
    return *start, *copies, *types, *flags, entry.window, entry.plane, entry.refuses_nan


@cache
def _digest(binary: bytes) -> str:
    return hashlib.sha256(binary).hexdigest()[:32]


class Inspected(NamedTuple):
    """What the launcher needs to have a launch looked into."""

    planned: Planned
    bindings: Sequence[Binding]
    again: Callable[[], LaunchDescriptor]
    """Plans the same launch, with the code that it needs by then."""


_in_programs: set[inspection.Inspection] = set()
"""XLA does not say when it has done with a compiled program."""


class LaunchDescriptor:
    """Python and XLA both pass its `table` to the launcher. For XLA, it is a call's `Native`."""

    scratch = None

    def __init__(
        self,
        plan: LaunchPlan,
        inspected: Inspected | None = None,
        buffers: Sequence[Spec] = (),
        depth: int = 0,
    ) -> None:
        """With a `depth`, the `buffers` have so many axes of examples before the plan's own."""
        code, launch, (batch, strides) = plan.code, plan.launch, batch_of(buffers, depth)
        self.plan, self._inspected = plan, inspected
        self._kernel, self.handler = load_kernel(code)
        head = [*launch.block, *launch.grid, plan.shared_bytes, _cores(plan), storage_limit()]
        head += [plan.can_repeat, code.lanes > 1, code.is_cooperative]
        head += [_is_plain(plan), *_pieces(plan)]
        rest = [plan.instance.slots.count, plan.guard_slots.total, len(plan.entries)]
        for slot, entry in enumerate(plan.entries):
            rest += _words(entry, slot in code.sums)
        cores = min(math.prod(batch), _worth_waking(plan, math.prod(batch)))
        rest += [depth, len(buffers), cores, *batch, *itertools.chain(*strides)]
        key, may_race, self._inspection = 0, False, None
        if inspected:
            planned, bindings, again = inspected
            may_race = bool(planned.checker and planned.checker.may_race)
            # By content, as the `target` is.
            digests = _digest(code.binary), _digest(repr(plan.instance.source).encode())
            content = repr((plan.owner, digests, bool(planned.checker), may_race, head, rest))
            key = int.from_bytes(hashlib.sha256(content.encode()).digest()[:7]) | 1 << 56
            replanned = lambda: again().mapped(buffers, depth).by_addresses  # noqa: E731
            own = inspection.Inspection(
                planned.checker, planned.speculation, plan, bindings, batch, strides, replanned
            )
            self._inspection = own.known_as(key)
        inspection.install()
        words = [*head, key, bool(inspected) and (may_race or code.is_speculative), *rest]
        self.table = np.array([word % 2**64 for word in words], np.uint64).view(np.int64)
        self._run = launcher()(partial(_fail, plan, self.table, self._inspection))
        self.by_addresses: Callable[..., None] = partial(
            self._run, self._kernel, self.table.ctypes.data
        )

    @cached_property
    def target(self) -> str:
        """By content, so that XLA's own cache of compiled programs stays right across processes."""
        _in_programs.update([self._inspection] if self._inspection else [])
        return f"adbridge_{_digest(self.plan.code.binary)}"

    @property
    def attributes(self) -> dict[str, np.ndarray]:
        return {"descriptor": self.table}

    @property
    def without_python(self) -> np.ndarray:
        """Its table for another process, where any alarm is an error."""
        table = self.table.copy()
        table[_KEY_WORD] = _EXPORTED
        return table

    def mapped(self, buffers: Sequence[Spec], depth: int) -> LaunchDescriptor:
        return LaunchDescriptor(self.plan, self._inspected, buffers, depth)

    def without_tickets(self) -> LaunchDescriptor:
        entries = (Entry(Origin.NUMBER) if x.is_table else x for x in self.plan.entries)
        return LaunchDescriptor(replace(self.plan, entries=tuple(entries)), self._inspected)

    def for_few_stores(self) -> LaunchDescriptor:
        """Its tickets cost only the pages that they use, and one core need not count them."""
        entries = (
            x._replace(origin=Origin.UNTOUCHED, fill=NONE) if x.is_table else x
            for x in self.plan.entries
        )
        plan = replace(self.plan, entries=tuple(entries), is_sequential=True)
        return LaunchDescriptor(plan, self._inspected)

    def run(self, buffers: Sequence[Array]) -> None:
        self.by_addresses(*[x.ctypes.data for x in buffers])

    @cached_property
    def _scalars(self) -> tuple[array[int], list[tuple[int, int]]]:
        """The table; and for each scalar, its place there and its argument."""
        instance, slots = self.plan.instance, self.plan.instance.slots
        return array("Q", self.table.tobytes()), [
            (_HEAD_WORDS + slot * _ENTRY_WORDS + 1, slots.argument_of(slot))
            for slot in range(slots.count)
            if not instance.arg_at(slot).is_array
            if slots.argument_of(slot) not in self.plan.code.widened
        ]

    def with_numbers(self, bits: Sequence[int]) -> Callable[..., None]:
        """As `by_addresses`, for other scalars that its plan serves. It must not be inspected, and
        so raises `Alarmed`."""
        (table, places), run, kernel = self._scalars, self._run, self._kernel
        table = table[:]
        for place, at in places:
            table[place] = bits[at]
        return lambda *addresses: run(kernel, table.buffer_info()[0], *addresses)


def describe(family: Family, bindings: Sequence[Binding]) -> LaunchDescriptor:
    plan, checker, *_ = planned = family.planned(bindings)
    is_checked = checker and (plan.code.guards != NO_GUARDS or checker.may_race)
    if not (is_checked or plan.code.is_speculative):
        return LaunchDescriptor(plan)
    return LaunchDescriptor(plan, Inspected(planned, bindings, partial(describe, family, bindings)))


def _fail(plan: LaunchPlan, *kept: object) -> None:
    """What is `kept` lives as long as the function that launches."""
    raise inspection.take_failure() or out_of_memory(plan.owner, plan.instance)
