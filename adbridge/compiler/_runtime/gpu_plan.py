"""What a launch on a GPU decides beyond its plan. None of it needs a device."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._base.spec import Spec
from .._abi.jobs import Code, CubinJob, Instance
from .._driver.cache import compiled
from .fit import Fit, Table, fitted
from .forms import Proofs, forms_of, only_reads, prove
from .gathers import gathering
from .launch import Launch
from .plan import NONE, ZERO, Binding, Entry, LaunchPlan, Origin, plan_launch, scope_of
from .schedule import Address, Image, Parameter, Run, Schedule
from .storage import lanes_per_block, most_stored, waves

_WAVE_SIZES = struct.Struct("6I")
"""The end of the `Wave` of _worker/include/printed.h."""


class GpuPlan(NamedTuple):
    plan: LaunchPlan
    fit: Fit
    architecture: str
    most_stored: int | None
    """By one thread, if the code stores anything."""
    first: GpuPlan | None = None
    """A launch before it, which fills its tables of tickets, or does what a gather does not."""
    gathers: bool = False
    why_not_triton: str = ""

    def built(self, storage_is_known: bool) -> Code:
        """With a cubin."""
        plan, fit = self.plan, self.fit._replace(storage_is_known=storage_is_known)
        if not plan.code.source:
            return plan.code
        flushes = plan.instance.source.flushes_subnormals
        return compiled(plan.owner, CubinJob(fitted(plan.code, fit), self.architecture, flushes))

    def image(self, storage_is_known: bool) -> Image:
        plan, code = self.plan, self.built(storage_is_known)
        sizes = plan.launch.block, plan.shared_bytes, plan.code.is_cooperative
        return Image(code.binary, code.ptx, "adbridge_kernel", *sizes)

    @property
    def lanes_together(self) -> int:
        """A block's; or the grid's, if that synchronises."""
        launch = self.plan.launch
        return lanes_per_block(launch) * (launch.blocks if self.plan.code.is_cooperative else 1)

    def fits(self, budget: int) -> bool:
        """Whether the blocks that must run together are sure to have room. The launch then need
        not wait for the device."""
        return (self.most_stored or 0) * self.lanes_together <= budget

    def schedule(self, budget: int, misaligned: Collection[int] = ()) -> Schedule:
        """For one that `fits`. Its code serves arrays at any address."""
        return self.with_storage(self.most_stored, budget, True)

    def with_storage(self, capacity: int | None, budget: int, is_enough: bool) -> Schedule:
        """`capacity` is each thread's."""
        plan, launch, image = self.plan, self.plan.launch, self.image(is_enough)
        slots, memory = _slots(plan, bool(self.fit.table)), len(plan.entries)
        if capacity is None:
            return Schedule(image, (Run(launch.grid, (slots,)),))
        per_block = capacity * lanes_per_block(launch)
        parts = [*waves(launch.grid, budget // per_block if per_block else launch.blocks)]
        start = Address(memory), capacity, 0 if is_enough else Address(memory + 1)
        runs = (
            Run(grid, (slots, Parameter.of(start, _WAVE_SIZES.pack(*first, *launch.grid))))
            for first, grid in parts
        )
        return Schedule(image, tuple(runs), per_block * math.prod(parts[0].grid))


def _slots(plan: LaunchPlan, has_table: bool) -> Parameter:
    layout = plan.instance.slots
    words: list[int | Address] = [0] * (layout.total + plan.guard_slots.total)
    places = [*range(layout.count), *range(layout.total, len(words))]
    for slot, (at, entry) in zip(places, enumerate(plan.entries), strict=False):
        words[slot] = entry.value if entry.spec is None else Address(at)
    words[layout.shared_bytes] = plan.shared_bytes
    return Parameter.of(words + [Address(len(plan.entries) - 1)] * has_table)


def plan_for_gpu(
    owner: str,
    instance: Instance,
    code: Code,
    launch: Launch,
    bindings: Sequence[Binding],
    capability: int,
    zero_results: bool,
    before_gather: Callable[[tuple[int, ...]], Code] | None,
) -> GpuPlan:
    """With `before_gather`, it may gather. That compiles the first launch for those slots."""
    root, allocations = scope_of(code, launch, bindings), code.footprint.allocations
    proofs = prove(instance, code, launch, bindings)
    positive = frozenset(at for at in code.divisors if int(bindings[at].number or 0) > 0)
    stored = most_stored(root, allocations) if allocations and launch.blocks else None

    def planned(
        code: Code,
        launch: Launch,
        proofs: Proofs,
        unwanted: Collection[int] = (),
        table: Table | None = None,
    ) -> GpuPlan:
        own = [x._replace(result=None) if at in unwanted else x for at, x in enumerate(bindings)]
        forms, code = forms_of(instance, code, proofs, own)
        plan = plan_launch(owner, instance, code, launch, own, zero_results)
        if table:
            entry = Entry(Origin.SCRATCH, 0, Spec(table.bytes, np.uint8), is_table=True)
            plan = replace(plan, entries=(*plan.entries, entry))
        wide = frozenset(slot for slot, entry in enumerate(plan.entries) if entry.is_tagged)
        block = launch.block * (math.prod(launch.block) == (lanes := lanes_per_block(launch)))
        fit = Fit(lanes, frozenset(forms.items()), wide, block, table=table, positive=positive)
        fit = fit._replace(meetings=proofs.meetings, sums_fuse=proofs.sums_fuse)
        fit = fit._replace(narrow=code.halves & code.narrowed)
        return GpuPlan(plan, fit, f"sm_{capability}", stored)

    if not (before_gather and code.gathers and launch.blocks):
        return planned(code, launch, proofs)
    forms = forms_of(instance, code, proofs, bindings)[0]
    wanted = {
        s: x.spec for s in code.only_added if (x := bindings[s]).spec and x.result is not None
    }
    can_repeat = only_reads(forms, code.only_exchanged)
    can_repeat &= code.written & code.used <= code.only_added | code.only_exchanged
    contended = wanted.keys() - forms.keys()
    if not (can_repeat and contended):
        return planned(code, launch, proofs)
    size = sum(x.spec.size * x.spec.dtype.itemsize for x in bindings if x.spec)
    found, first = gathering(code.gathers, root, launch, wanted, contended, size), code
    if found and found.table:
        first = before_gather(tuple(sorted(found.slots)))
        assert first.gathers
        own = {slot: wanted[slot] for slot in found.slots}
        found = gathering(first.gathers, scope_of(first, launch, bindings), launch, own, own, size)
        found = found if found and found.table and found.slots == own.keys() else None
    if not found:
        return planned(code, launch, proofs)
    gathers = replace(code, source=found.source, long_sums=(), static_shared=0)
    is_alone = found.slots == wanted.keys() and not found.table
    others = {at for at, x in enumerate(bindings) if x.result is not None} - found.slots
    own_proofs = proofs._replace(stored=proofs.stored | found.slots)
    last = planned(gathers, found.launch, own_proofs, () if is_alone else others, found.table)
    last = _without_zeroing(last, found.filled)._replace(gathers=True)
    if is_alone:
        return last
    proofs = prove(instance, first, launch, bindings)
    return last._replace(first=planned(first, launch, proofs, found.slots, found.table))


def _without_zeroing(planned: GpuPlan, filled: Collection[int]) -> GpuPlan:
    """A gather stores to each element of the `filled` gradients."""
    entries = tuple(
        x._replace(fill=NONE) if slot in filled and x.fill == ZERO else x
        for slot, x in enumerate(planned.plan.entries)
    )
    return planned._replace(plan=replace(planned.plan, entries=entries))
