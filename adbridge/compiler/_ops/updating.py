"""A kernel's forward that updates its `inout` arrays in place, where its caller gives them away."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast, final

from ..._base.memory import for_kernel
from ..._base.spec import Array, Spec
from ..._calls.call import CustomCall, Runner, Target
from ..._calls.forward import Forward
from ..._calls.results import Buffers
from .._abi.checks import Space
from .._runtime.cpu import LaunchDescriptor
from .custom_calls import custom_call
from .invocation import Invocation, Positions
from .modes import FORWARD

_ELEMENTS_FOR_A_TICKET = 4096
"""To copy so many takes as long as the first use of a page of tickets."""


def can_update(invocation: Invocation, platform: str) -> bool:
    """After an alarm, the checks run the kernel again to find the cause. The first contents are
    gone by then, so what they find must not depend on those."""
    program = invocation.program
    if program.checked or not invocation.updates:
        return False
    if platform != "cpu":
        return True
    if invocation.cpu_choice(FORWARD).code.extrema:
        return False
    if not (checker := invocation.checker()):
        return True
    if not ((guards := checker.guards(())).may_alarm or checker.may_race):  # which may bring claims
        return True
    summary, size = checker.summary, sum(invocation.outputs[i].size for _, i in invocation.updates)
    guarded = (x for x in summary.sites if summary.regions[x.region].place in guards.bounds)
    return (
        not summary.is_steered_by_writes
        and all(site.is_needed for site in guarded)
        and all(place.space is not Space.LOCAL for place in guards.bounds)
        and not (guards.claims and checker.most_stores * _ELEMENTS_FOR_A_TICKET > size)
    )


@final
class UpdatingCall(Forward):
    """It serves only the shapes that it was made for."""

    def __init__(self, base: Forward, own: Invocation) -> None:
        super().__init__(
            base.op, base.static, base.layout, base.parameters, base.rules, base.source
        )
        given, results = own.all_positions(FORWARD)
        self.updates = tuple((given[i] or 0, result) for i, result in own.updates)
        sources = {i: results[result] for i, result in own.updates}
        self._own = own
        self._positions: Positions = (*(sources.get(*x) for x in enumerate(given)),), results

    def custom_call(self, inputs: Sequence[Spec], target: Target) -> CustomCall | None:
        found = custom_call(self._own, FORWARD, self._positions, self.op.zeroed, target)
        has_claims = isinstance(found, LaunchDescriptor) and found.plan.code.guards.claims
        return cast(LaunchDescriptor, found).for_few_stores() if has_claims else found

    def varying(self, inputs: Sequence[Spec]) -> None:
        return None

    def prepare(self, inputs: Sequence[Spec]) -> Runner:
        updated, specs = {result for _, result in self.updates}, [*enumerate(self.specs(inputs))]

        def run(arrays: Sequence[Array], buffers: Buffers) -> list[Array]:
            results = [buffers.new(i, y, self.op.zeroed and i not in updated) for i, y in specs]
            given = self._own.as_passed([*map(for_kernel, arrays), *results])
            self._own.executor(FORWARD, given[0], self._positions).run(given)
            return results

        return run
