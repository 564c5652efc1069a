"""What a launch on a GPU decides beyond its plan. None of it needs a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .._abi.jobs import Code, Instance
from .affine import Scope
from .collisions import Sharing, sharing
from .launch import Launch
from .plan import Binding, LaunchPlan, bits_of, plan_launch
from .ptx import Fit, Form, fitted
from .storage import lanes_per_block, most_stored


class GpuPlan(NamedTuple):
    plan: LaunchPlan
    fit: Fit
    most_stored: int | None
    """By one thread, if the code stores anything."""

    def binary(self, storage_is_known: bool) -> bytes:
        code, fit = self.plan.code, self.fit._replace(storage_is_known=storage_is_known)
        return fitted(code, fit) if code.is_ptx else code.binary

    def fits(self, budget: int) -> bool:
        """Whether a block is sure to have room. The launch then need not wait for the device."""
        return (self.most_stored or 0) * lanes_per_block(self.plan.launch) <= budget


def plan_for_gpu(
    owner: str, instance: Instance, code: Code, launch: Launch, bindings: Sequence[Binding]
) -> GpuPlan:
    slots, (nodes, accesses, allocations) = instance.slots, code.footprint
    root = Scope(nodes, launch, [bits_of(binding.number) for binding in bindings])
    shares = {
        at: sharing(root, [x for x in accesses if x.argument == at], launch.block + launch.grid)
        for at in {access.argument for access in accesses}
        if launch.blocks
    }
    forms = {}
    for slot in filter(slots.is_adjoint, range(slots.count)):
        share, (_, given, result, _) = shares.get(slots.argument_of(slot)), bindings[slot]
        if slot in code.only_added | code.only_exchanged and given is result is None:
            forms[slot] = Form.ABSENT
        elif slot in code.only_exchanged and share is Sharing.ONE_ACCESS and result is None:
            forms[slot] = Form.READ_ONLY
        elif share:
            forms[slot] = Form.PLAIN
    absent, read_only = ({s for s in forms if forms[s] is f} for f in (Form.ABSENT, Form.READ_ONLY))
    long = (
        x for x in code.long_sums if shares.get(slots.argument_of(x.slot)) != Sharing.ONE_ACCESS
    )
    code = replace(
        code, used=code.used - absent, written=code.written - read_only, long_sums=tuple(long)
    )
    plan = plan_launch(owner, instance, code, launch, bindings, zero_results=False)
    is_tagged = any(entry.is_tagged for entry in plan.entries)
    fit = Fit(lanes_per_block(launch), frozenset(forms.items()), is_tagged)
    return GpuPlan(
        plan, fit, most_stored(root, allocations) if allocations and launch.blocks else None
    )
