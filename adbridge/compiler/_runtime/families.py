"""Launches on the CPU that differ only in their C scalars share one plan.

A scalar that no address depends on may be anything. For one that does, such as a time step's
number, the proofs are repeated for a whole range of values once it is seen to change.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from .checks.checker import Checker
from .checks.inspection import Speculation
from .plan import Binding, LaunchPlan, bits_of

_SPREADS = 1 << 12, 1 << 8, 1 << 4
"""The sizes of the ranges that are tried."""
_MOST_KEPT, _MOST_FAILURES = 64, 32


class Planned(NamedTuple):
    plan: LaunchPlan
    checker: Checker | None
    speculation: Speculation
    ranges: Mapping[int, range] = {}
    """By their positions, the bits that the scalars which matter may have."""

    def is_current(self) -> bool:
        """A sample may have changed the checker's guards, or a NaN have ended speculation."""
        steps, code = self.plan.instance.steps, self.plan.code
        if code.is_speculative and self.speculation.has_failed:
            return False
        return not self.checker or self.checker.guards(steps) == code.guards


class Family:
    def __init__(self, plan: Callable[[Sequence[Binding]], Planned]) -> None:
        self._plan, self._known, self._failures = plan, list[Planned](), 0

    def find(self, bits: Sequence[int]) -> Planned | None:
        """A plan that serves these scalars, though it may have others in its entries."""
        for found in self._known:
            if all([bits[at] in allowed for at, allowed in found.ranges.items()]):
                return found if found.is_current() else None
        return None

    def planned(self, bindings: Sequence[Binding]) -> Planned:
        bits = [bits_of(x.number) for x in bindings]
        if found := self.find(bits):
            plan = found.plan
            entries = [*plan.entries]
            for slot, x in enumerate(bindings):
                if x.number is not None:
                    entries[slot] = plan.number_entry(slot, x.number)
            return found._replace(plan=replace(plan, entries=tuple(entries)))
        found = self._plan(bindings)
        found = found._replace(
            ranges={at: range(bits[at], bits[at] + 1) for at in _decisive(found)}
        )
        self._known = [self._widened(found, bindings), *self._known[:_MOST_KEPT]]
        return found

    def _widened(self, exact: Planned, bindings: Sequence[Binding]) -> Planned:
        """For ranges of the scalars that have changed, if those need the very same launch."""
        before = self._known[0].ranges if self._known else {}
        changed = [at for at, own in exact.ranges.items() if own.start not in before.get(at, own)]
        may_race = exact.checker and exact.checker.may_race
        is_suited = all(int(bindings[at].number or 0) >= 0 for at in changed)
        is_worth_it = changed and is_suited and not may_race and self._failures < _MOST_FAILURES
        for spread in _SPREADS if is_worth_it else ():
            own = [
                x._replace(spread=spread) if at in changed else x for at, x in enumerate(bindings)
            ]
            wide = self._plan(own)
            if wide.plan == exact.plan and not (wide.checker and wide.checker.may_race):
                return wide._replace(
                    ranges={**exact.ranges, **{at: own[at].bits for at in changed}}
                )
            self._failures += 1
        return exact


def _decisive(found: Planned) -> set[int]:
    """The scalars that a proof or the plan may have used."""
    used = {x.number for x in found.plan.code.footprint.nodes if x.operation == "scalar"}
    return used | {*(found.checker.summary.scalars if found.checker else ())}
