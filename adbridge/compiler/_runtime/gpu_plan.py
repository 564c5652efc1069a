"""What a launch on a GPU decides beyond its plan. None of it needs a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .._abi.jobs import Code, CubinJob, Instance
from .._driver.cache import compiled
from .collisions import Sharing, sharing_of_arguments, without_single_terms
from .fit import Fit, Form, fitted
from .launch import Launch
from .plan import Binding, LaunchPlan, plan_launch, scope_of
from .storage import lanes_per_block, most_stored


class GpuPlan(NamedTuple):
    plan: LaunchPlan
    fit: Fit
    architecture: str
    most_stored: int | None
    """By one thread, if the code stores anything."""
    claiming: GpuPlan | None = None
    """The launch that first fills this one's tables of tickets."""

    def built(self, storage_is_known: bool) -> Code:
        """With a cubin."""
        plan, fit = self.plan, self.fit._replace(storage_is_known=storage_is_known)
        if not plan.code.source:
            return plan.code
        flushes = plan.instance.source.flushes_subnormals
        return compiled(plan.owner, CubinJob(fitted(plan.code, fit), self.architecture, flushes))

    @property
    def lanes_together(self) -> int:
        """A block's; or the grid's, if that synchronises."""
        launch = self.plan.launch
        return lanes_per_block(launch) * (launch.blocks if self.plan.code.is_cooperative else 1)

    def fits(self, budget: int) -> bool:
        """Whether the blocks that must run together are sure to have room. The launch then need
        not wait for the device."""
        return (self.most_stored or 0) * self.lanes_together <= budget


def plan_for_gpu(
    owner: str,
    instance: Instance,
    code: Code,
    launch: Launch,
    bindings: Sequence[Binding],
    capability: int,
) -> GpuPlan:
    slots, allocations = instance.slots, code.footprint.allocations
    root = scope_of(code, launch, bindings)
    shares = sharing_of_arguments(root, code.footprint, launch)
    forms = {}
    for slot in filter(slots.is_adjoint, range(slots.count)):
        share, (_, given, result, *_) = shares.get(slots.argument_of(slot)), bindings[slot]
        if slot in code.only_added | code.only_exchanged and given is result is None:
            forms[slot] = Form.ABSENT
        elif slot in code.only_exchanged and share is Sharing.ONE_ACCESS and result is None:
            forms[slot] = Form.READ_ONLY
        elif share:
            forms[slot] = Form.PLAIN
    absent, read_only = ({s for s in forms if forms[s] is f} for f in (Form.ABSENT, Form.READ_ONLY))
    code = without_single_terms(code, slots, shares)
    code = replace(code, used=code.used - absent, written=code.written - read_only)
    plan = plan_launch(owner, instance, code, launch, bindings, zero_results=False)
    is_tagged = any(entry.is_tagged for entry in plan.entries)
    fit = Fit(lanes_per_block(launch), frozenset(forms.items()), is_tagged)
    return GpuPlan(
        plan,
        fit,
        f"sm_{capability}",
        most_stored(root, allocations) if allocations and launch.blocks else None,
    )
