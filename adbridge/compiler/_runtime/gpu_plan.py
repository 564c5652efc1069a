"""What a launch on a GPU decides beyond its plan. None of it needs a device."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..._base.spec import Spec
from .._abi.jobs import Code, CubinJob, Instance
from .._driver.cache import compiled
from .collisions import Sharing, sharing_of_arguments, without_single_terms
from .convergence import meetings
from .fit import Fit, Form, Table, fitted
from .gathers import Gathering, gathering
from .launch import Launch
from .plan import NONE, Binding, Entry, LaunchPlan, Origin, plan_launch, scope_of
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


def forms_of(
    instance: Instance,
    code: Code,
    shares: Mapping[int, Sharing],
    single: Collection[int],
    bindings: Sequence[Binding],
) -> tuple[dict[int, Form], Code]:
    """Of the adjoints, by slot; and the code with what those leave of its accesses. The code comes
    just once to each element of the `single` arguments' adjoints."""
    slots, forms = instance.slots, {}
    for slot in filter(slots.is_adjoint, range(slots.count)):
        share, (_, given, result, *_) = shares.get(slots.argument_of(slot)), bindings[slot]
        if slot in code.only_added | code.only_exchanged and given is result is None:
            forms[slot] = Form.ABSENT
        elif slot in code.only_exchanged and share is Sharing.ONE_ACCESS and result is None:
            forms[slot] = Form.READ_ONLY
        elif slot in code.only_added and slots.argument_of(slot) in single and given is None:
            forms[slot] = Form.STORED
        elif share:
            forms[slot] = Form.PLAIN
    absent, read_only = ({s for s in forms if forms[s] is f} for f in (Form.ABSENT, Form.READ_ONLY))
    code = without_single_terms(code, slots, shares)
    return forms, replace(code, used=code.used - absent, written=code.written - read_only)


class _Threads(NamedTuple):
    """What is proved of them."""

    shares: Mapping[int, Sharing]
    single: frozenset[int]
    """As for `forms_of`."""
    meetings: frozenset[int]


def _threads(
    instance: Instance, code: Code, launch: Launch, bindings: Sequence[Binding]
) -> _Threads:
    """First from the kernel's own accesses, which are simpler than its pullback's."""
    root, footprint = scope_of(code, launch, bindings), code.footprint
    shares, met = sharing_of_arguments(root, footprint, launch), meetings(root, footprint, launch)
    added = {*map(instance.slots.argument_of, code.only_added)}
    due = {at for at in added if shares.get(at)} - footprint.by_warps
    due |= footprint.by_warps if len(met) == len(footprint.meetings) else set()
    sums = tuple(x for x in footprint.sums if x.argument in due)
    own = sharing_of_arguments(root, footprint._replace(accesses=sums), launch)
    shares |= {at: max(share, shares.get(at, share)) for at, share in own.items()}
    return _Threads(shares, frozenset(at for at in own if own[at] is Sharing.ONE_ACCESS), met)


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
    threads = _threads(instance, code, launch, bindings)
    positive = frozenset(at for at in code.divisors if (bindings[at].number or 0) > 0)
    stored = most_stored(root, allocations) if allocations and launch.blocks else None

    def planned(
        code: Code,
        launch: Launch,
        threads: _Threads = threads,
        unwanted: Collection[int] = (),
        table: Table | None = None,
    ) -> GpuPlan:
        own = [x._replace(result=None) if at in unwanted else x for at, x in enumerate(bindings)]
        forms, code = forms_of(instance, code, threads.shares, threads.single, own)
        plan = plan_launch(owner, instance, code, launch, own, zero_results)
        if table:
            entry = Entry(Origin.SCRATCH, 0, Spec(table.bytes, np.uint8), is_table=True)
            plan = replace(plan, entries=(*plan.entries, entry))
        wide = frozenset(slot for slot, entry in enumerate(plan.entries) if entry.is_tagged)
        block = launch.block * (math.prod(launch.block) == (lanes := lanes_per_block(launch)))
        fit = Fit(
            lanes, frozenset(forms.items()), wide, block, False, table, threads.meetings, positive
        )
        return GpuPlan(plan, fit, f"sm_{capability}", stored)

    if not (before_gather and code.gathers and launch.blocks):
        return planned(code, launch)
    forms = forms_of(instance, code, threads.shares, threads.single, bindings)[0]
    wanted = {
        s: x.spec for s in code.only_added if (x := bindings[s]).spec and x.result is not None
    }
    can_repeat = all(forms.get(s) in (Form.READ_ONLY, Form.ABSENT) for s in code.only_exchanged)
    can_repeat &= code.written & code.used <= code.only_added | code.only_exchanged
    contended = wanted.keys() - forms.keys()
    if not (can_repeat and contended):
        return planned(code, launch)
    size = sum(x.spec.size * x.spec.dtype.itemsize for x in bindings if x.spec)
    found, first = gathering(code.gathers, root, launch, wanted, contended, size), code
    if found and found.table:
        first = before_gather(tuple(sorted(found.slots)))
        assert first.gathers
        own = {slot: wanted[slot] for slot in found.slots}
        found = gathering(first.gathers, scope_of(first, launch, bindings), launch, own, own, size)
        found = found if found and found.table and found.slots == own.keys() else None
    if not found:
        return planned(code, launch)
    gathers = replace(code, source=found.source, long_sums=(), static_shared=0)
    if found.slots == wanted.keys() and not found.table:
        return _storing(planned(gathers, found.launch), found, bindings)
    others = {at for at, x in enumerate(bindings) if x.result is not None} - found.slots
    last = planned(gathers, found.launch, threads, others, found.table)
    own_threads = _threads(instance, first, launch, bindings)
    before = planned(first, launch, own_threads, found.slots, found.table)
    return _storing(last, found, bindings)._replace(first=before)


def _storing(planned: GpuPlan, found: Gathering, bindings: Sequence[Binding]) -> GpuPlan:
    """A gather stores its totals. A gradient that it fills need not be zeroed first."""
    new = {slot for slot in found.slots if bindings[slot].given is None}
    forms = dict(planned.fit.forms) | {
        slot: Form.STORED if slot in new else Form.PLAIN for slot in found.slots
    }
    entries = tuple(
        x._replace(fill=NONE) if slot in new & found.filled else x
        for slot, x in enumerate(planned.plan.entries)
    )
    plan, fit = replace(planned.plan, entries=entries), planned.fit
    return planned._replace(
        plan=plan, fit=fit._replace(forms=frozenset(forms.items())), gathers=True
    )
