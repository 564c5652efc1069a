"""What a launch on the CPU decides beyond its plan: the code's form, and what is not copied."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ..._base.errors import MissingDependencyError
from .._abi.jobs import Code, CpuForm, Instance
from .checkpoints import checkpoints_for
from .collisions import Sharing, sharing_of_arguments, without_single_terms
from .lanes import is_large, lane_width, multiples_in, why_unsuited
from .launch import Launch
from .plan import Binding, LaunchPlan, Origin, plan_launch, scope_of
from .storage import most_stored

_MOST_TAPED = 16 << 20
"""By the threads that a core runs at once. Above that, a pullback takes checkpoints."""


class Choice(NamedTuple):
    code: Code
    form: CpuForm
    why_not_lanes: str
    most_stored: int
    """By one thread, as `most_stored` gives it."""


def choose_code(
    code_of: Callable[[CpuForm], Code],
    instance: Instance,
    launch: Launch,
    bindings: Sequence[Binding],
    may_use_lanes: bool = True,
) -> Choice:
    specs = [x.spec for x in bindings if x.spec]
    width, reason = lane_width(instance, launch, specs) if may_use_lanes else (1, "")

    def choice(form: CpuForm, reason: str) -> Choice:
        code = code_of(form)
        allocations = code.footprint.allocations if launch.blocks else ()
        stored = most_stored(scope_of(code, launch, bindings), allocations) if allocations else 0
        return Choice(code, form, reason or code.why_not_lanes, stored)

    found = None
    if width > 1 and is_large(launch, specs):
        multiples = multiples_in(launch, [x.number for x in bindings[: len(instance.args)]])
        with suppress(MissingDependencyError):  # a cache that was warmed for other sizes
            found = choice(CpuForm(width=width, multiples=multiples), reason)
    found = found or choice(CpuForm(width=width), reason)
    at_once = math.prod(launch.block) if found.code.has_barriers else found.code.lanes
    if found.most_stored * at_once > _MOST_TAPED:
        root = scope_of(found.code, launch, bindings)
        if checkpoints := checkpoints_for(root, found.code.footprint, launch):
            with suppress(MissingDependencyError):  # as above
                found = choice(found.form._replace(checkpoints=checkpoints), reason)
    if unsuited := why_unsuited(found.code, launch, found.most_stored):
        found = choice(CpuForm(checkpoints=found.form.checkpoints), unsuited)
    return found


def plan_for_cpu(
    owner: str,
    instance: Instance,
    code: Code,
    launch: Launch,
    bindings: Sequence[Binding],
    zero_results: bool,
) -> LaunchPlan:
    """Where threads cannot collide, all cores add into one gradient; and a cotangent whose elements
    are each taken once is only read. A small launch would not repay the proof."""
    slots, shares = instance.slots, {}
    if is_large(launch, [x.spec for x in bindings if x.spec]):
        shares = sharing_of_arguments(scope_of(code, launch, bindings), code.footprint, launch)
    of_slot = {
        s: shares.get(slots.argument_of(s)) for s in range(slots.count) if slots.is_adjoint(s)
    }
    read_only = {
        slot
        for slot in code.only_exchanged
        if of_slot[slot] is Sharing.ONE_ACCESS and not instance.arg_at(slot).is_input
    }
    code = replace(without_single_terms(code, slots, shares), written=code.written - read_only)
    plan = plan_launch(owner, instance, code, launch, bindings, zero_results)
    entries = (
        x._replace(is_tagged=True) if slot in read_only and x.origin is Origin.BUFFER else x
        for slot, x in enumerate(plan.entries)
    )
    contended = frozenset(slot for slot in code.sums if not of_slot.get(slot))
    return replace(plan, code=replace(code, sums=contended), entries=tuple(entries))
