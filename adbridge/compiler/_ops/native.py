"""Which launch a call is, and where its arrays stand, if no Python rule has a part in it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import count, islice

from ..._base.masks import spread
from ..._calls.activity import Activity
from ..._calls.derivative import DerivativeOpCall
from ..._calls.rule_call import RuleCall
from ..._calls.rule_table import RuleKey
from .invocation import Positions
from .modes import INPUTS, Group, mode_of

_Places = tuple[int | None, ...]


def launch_of(
    call: RuleCall, activity: Activity | None, arguments: int
) -> tuple[RuleKey, Positions] | None:
    """Gives the differentiations. The buffers are the call's `arguments`, and then its results."""
    first, own = forward_of(call), mode_of(call.rules.path)
    layout = first.layout

    def grouped(groups: Iterable[Group], items: Iterator[int | None]) -> Iterator[_Places]:
        """A derivative op's further inputs, and its results, are only for the floats."""
        for number, side in groups:
            if side == INPUTS:
                mask = layout.inexact if number else (True,) * len(layout.inexact)
                yield tuple(spread(spread([*islice(items, sum(mask))], mask), layout.present))
            else:
                mask = (
                    layout.differentiable
                    if call.rules.path
                    else (True,) * len(first.differentiable)
                )
                yield tuple(spread([*islice(items, sum(mask))], mask))

    values = [*grouped(own.given, count())]
    if activity is None:
        outputs = grouped(own.results, count(arguments))
        return None if call.rules.path else ((), (*values, *outputs))
    if not (all(activity.saved_inputs) and call.rules.is_default(activity.kind)):
        return None
    sides = [(own.given, 0), (own.results, activity.input_count)]
    (seeded, first_seed), (wanted, first_result) = sides[
        :: -1 if activity.kind == "pullback" else 1
    ]
    result_at = {i: arguments + at for i, at in activity.result_at.items()}
    seeds = grouped(seeded, map(activity.seed_at.get, count(first_seed)))
    results = grouped(wanted, map(result_at.get, count(first_result)))
    return (*call.rules.path, activity.kind), (*values, *seeds, *results)


def forward_of(call: RuleCall) -> RuleCall:
    return forward_of(call.inner.base) if isinstance(call, DerivativeOpCall) else call
