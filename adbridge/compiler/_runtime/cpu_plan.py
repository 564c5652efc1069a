"""What a launch on the CPU decides beyond its plan: the code's form, and what is not copied."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from ..._base.errors import MissingDependencyError
from ..._base.spec import Spec
from .._abi.jobs import Code, CpuForm, Instance
from .affine import Scope
from .checkpoints import checkpoints_for
from .collisions import Sharing, sharing_of_arguments, without_single_terms
from .lanes import is_large, lane_width, unit_of, why_unsuited
from .launch import Launch
from .plan import NONE, Binding, LaunchPlan, Origin, can_repeat, plan_launch, scope_of
from .storage import most_stored
from .windows import slabs_of, window_of

_MOST_TAPED = 16 << 20
"""By the threads that a core runs at once. Above that, a pullback takes checkpoints."""
_LENGTH_BITS = 4
"""Loops share their checkpoints' code if their lengths have the same number of digits this wide."""
_LEAST_STREAMED = 1 << 16
"""The elements of an array that no longer fits in a core's cache."""


class Choice(NamedTuple):
    code: Code
    form: CpuForm
    why_not_lanes: str
    most_stored: int
    """By one thread, as `most_stored` gives it; but for the few iterations of a search."""


class Codes(NamedTuple):
    of: Callable[[CpuForm], Code]
    is_loaded: Callable[[CpuForm], bool]


def form_if_large(
    instance: Instance, launch: Launch, specs: Sequence[Spec], may_speculate: bool
) -> CpuForm:
    width, _ = lane_width(instance, launch, specs, True)
    unit = unit_of(launch) * (1 < width <= launch.block[0])
    return CpuForm(width=width, unit=unit, may_speculate=may_speculate and bool(instance.steps))


def threads_at_once(code: Code, launch: Launch) -> int:
    """On one core."""
    if code.is_cooperative:
        return launch.threads
    return math.prod(launch.block) if code.has_barriers else code.lanes


def choose_code(
    codes: Codes,
    instance: Instance,
    launch: Launch,
    bindings: Sequence[Binding],
    may_use_lanes: bool,
    may_speculate: bool,
) -> Choice:
    specs = [x.spec for x in bindings if x.spec]
    fastest = form_if_large(instance, launch, specs, may_speculate and can_repeat(bindings))
    # So that a short sequence among long ones does not wait for code of its own.
    is_fast = is_large(launch, specs) or bool(fastest.unit and codes.is_loaded(fastest))
    width, reason = lane_width(instance, launch, specs, is_fast) if may_use_lanes else (1, "")

    def choice(form: CpuForm, reason: str) -> Choice:
        code = codes.of(form)
        allocations = [x for x in code.footprint.allocations if launch.blocks and not x.is_rare]
        stored = most_stored(scope_of(code, launch, bindings), allocations) if allocations else 0
        return Choice(code, form, reason or code.why_not_lanes, stored)

    found = None
    if width > 1 and is_fast:
        with suppress(MissingDependencyError):  # a cache that was warmed for other sizes
            found = choice(fastest, reason)
    found = found or choice(CpuForm(width=width), reason)
    if found.most_stored * threads_at_once(found.code, launch) > _MOST_TAPED:
        root = scope_of(found.code, launch, bindings)
        if checkpoints := checkpoints_for(root, found.code.footprint, launch, _LENGTH_BITS):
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
    if code.is_cooperative:
        launch.require_resident(owner)
    slots, shares, root = instance.slots, {}, scope_of(code, launch, bindings)
    specs = [x.spec for x in bindings if x.spec]
    if "vjp" in instance.steps and is_large(launch, specs):
        shares = sharing_of_arguments(root, code.footprint, launch)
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
    plan = replace(plan, code=replace(code, sums=contended), entries=tuple(entries))
    is_whole = code.takes_slots or code.is_cooperative
    is_streamed = any(x.size >= _LEAST_STREAMED for x in specs) and not is_whole
    return _with_windows(plan, root) if is_streamed and plan.can_repeat else plan


def _with_windows(plan: LaunchPlan, root: Scope) -> LaunchPlan:
    """No two slabs meet in an array with a window, so the cores need no copies of their own."""
    instance, reaches, entries = plan.instance, plan.code.footprint.reaches, [*plan.entries]

    @cache
    def window(at: int) -> tuple[int, int]:
        """Its size and that of a plane, in elements."""
        own = [x for x in reaches if x.argument == at]
        size = np.dtype(instance.args[at].dtype).itemsize
        size *= 1 + (plan.code.footprint.is_widened and at in plan.code.widened)
        found = window_of(root, own, plan.launch)
        return (0, 0) if any(n % size for n in found) else (found.size // size, found.plane // size)

    for slot, x in enumerate(entries[: instance.slots.count]):
        is_readied = x.origin is Origin.SCRATCH or x.fill != NONE
        is_special = x.is_tagged or x.aligns or slot in plan.code.narrowed
        if x.spec and x.spec.size and is_readied and not is_special:
            size, plane = window(at := instance.slots.argument_of(slot))
            is_covered = size * slabs_of(plan.launch)[1] >= (plane or x.spec.size)
            # Scratch for a piece of each plane would need other addresses.
            if (
                is_covered
                and at not in plan.code.aligned
                and not (plane and x.origin is Origin.SCRATCH)
            ):
                entries[slot] = x._replace(window=size, plane=plane)
    sums = frozenset(slot for slot in plan.code.sums if not entries[slot].window)
    return replace(plan, code=replace(plan.code, sums=sums), entries=tuple(entries))
