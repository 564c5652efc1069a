"""Which launch a call is, and where its arrays stand, if no Python rule has a part in it."""

from __future__ import annotations

from collections.abc import Iterable

from ..._base.masks import spread
from ..._calls.activity import Activity
from ..._calls.derivative import DerivativeOpCall
from ..._calls.rule_call import RuleCall
from .invocation import (
    FORWARD,
    FORWARD_OVER_REVERSE,
    HESSIAN,
    PULLBACK,
    PUSHFORWARD,
    REVERSE_OVER_FORWARD,
    SECOND_PUSHFORWARD,
    Mode,
    Positions,
)

_Group = tuple[int | None, ...]


def launch_of(
    call: RuleCall, activity: Activity | None, count: int
) -> tuple[Mode, Positions] | None:
    """The buffers are the call's `count` arguments, and then its results."""
    first = forward_of(call)
    layout, given = first.layout, range(len(first.input_names))

    def each_input(items: Iterable[int | None]) -> _Group:
        return tuple(spread([*items], layout.present))

    values = each_input(given)
    if activity is None:
        outputs = tuple(range(count, count + len(call.differentiable)))
        return None if call.rules.path else (FORWARD, (values, outputs))
    if not (all(activity.saved_inputs) and _is_derived(call, activity)):
        return None
    seed, result = activity.seed_at.get, {i: count + at for i, at in activity.result_at.items()}.get
    results = range(activity.input_count, activity.input_count + len(call.differentiable))
    steps = (*call.rules.path, activity.kind)
    if steps == ("pullback",):
        return PULLBACK, (values, (*map(seed, results),), each_input(map(result, given)))
    if steps == ("pushforward",):
        return PUSHFORWARD, (values, each_input(map(seed, given)), (*map(result, results),))

    # A derivative op's further inputs, and its results, are only for the floats.
    def float_inputs(items: Iterable[int | None]) -> _Group:
        return each_input(spread([*items], layout.inexact))

    def float_outputs(items: Iterable[int | None]) -> _Group:
        return tuple(spread([*items], layout.differentiable))

    more = range(len(given), activity.input_count)
    own, back = (float_outputs, float_inputs)[:: 1 if steps[0] == "pullback" else -1]
    if activity.kind == "pushforward":
        mode = FORWARD_OVER_REVERSE if steps[0] == "pullback" else SECOND_PUSHFORWARD
        tangents = each_input(map(seed, given)), own(map(seed, more))
        return mode, (values, own(more), *tangents, back(map(result, results)))
    gradients = each_input(map(result, given)), own(map(result, more))
    if steps[0] == "pullback":
        return HESSIAN, (values, own(more), back(map(seed, results)), *gradients)
    return REVERSE_OVER_FORWARD, (values, back(map(seed, results)), own(more), *gradients)


def forward_of(call: RuleCall) -> RuleCall:
    return forward_of(call.inner.base) if isinstance(call, DerivativeOpCall) else call


def _is_derived(call: RuleCall, activity: Activity) -> bool:
    """The Hessian's code serves the mixed modes too, unless somebody wrote either step."""
    rules, kind = call.rules, activity.kind
    if rules.path in ((), (kind,)):
        return rules.is_default(kind)
    own = forward_of(call).rules
    has_hessian = own.is_default("pullback", "pullback") and own.is_default(*rules.path)
    return len(rules.path) == 1 and has_hessian and rules.find(kind) is None
