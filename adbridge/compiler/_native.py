"""A kernel op's forward, pullback and pushforward on the CPU, each as one launch with no Python.

The launch does what `_derived.py` does with arrays, and leaves out what the code does not use.
"""

from __future__ import annotations

from collections.abc import Sequence

from .._base.masks import pick
from .._base.spec import Spec
from .._calls.activity import Activity
from .._calls.rule_call import RuleCall
from ._derived import STEPS
from ._host import CpuCode
from ._plan import Plan
from ._program import Steps
from ._recipe import BUFFER, KEEP, NUMBER, SCRATCH, ZERO, Entry, Recipe

_NULL, _UNUSED = Entry(NUMBER), Entry(NUMBER, 64)
"""A kernel may test a pointer for null and never follow it."""


class _Arrays:
    """A call's inputs and then its results, by their numbers there and by their leaves."""

    def __init__(self, plan: Plan, call: RuleCall, inputs: Sequence[Spec]) -> None:
        self.plan = plan
        self.leaves = [*pick(plan.input_at, call.layout.present), *plan.output_at]
        self.specs = dict(zip(self.leaves, [*inputs, *plan.results], strict=True))
        self.given = {at: index for index, at in enumerate(self.leaves[: len(inputs)])}

    def code(self, steps: Steps) -> CpuCode:
        largest = max(x.size * x.dtype.itemsize for x in self.specs.values())
        return self.plan.program.cpu_code(self.plan.types, steps, self.plan.launch, largest)

    def values(self) -> list[Entry]:
        return [
            Entry(BUFFER, self.given[at], self.specs[at]) if at in self.given else Entry.number(x)
            for at, x in enumerate(self.plan.numbers)
        ]


def forward(plan: Plan, call: RuleCall, inputs: Sequence[Spec]) -> Recipe:
    arrays = _Arrays(plan, call, inputs)
    entries = arrays.values()
    for index, at in enumerate(plan.output_at, len(inputs)):
        fill = arrays.given.get(at, ZERO if call.op.zeroed else KEEP)
        entries[at] = Entry(BUFFER, index, arrays.specs[at], fill)
    return Recipe(arrays.code(()), plan.launch, entries, len(entries))


def derivative(plan: Plan, base: RuleCall, call: Activity, args: Sequence[Spec]) -> Recipe | None:
    arrays = _Arrays(plan, base, args[: call.input_count])
    code, entries, specs = arrays.code(STEPS[call.kind,]), arrays.values(), arrays.specs
    if code.widened:  # Python converts the halves
        return None
    for at in plan.output_at:
        scratch = Entry(SCRATCH, 0, specs[at], arrays.given.get(at, ZERO))
        entries[at] = scratch if at in code.used else _UNUSED
    seeds = {arrays.leaves[i]: position for i, position in call.seed_at.items()}
    results = {arrays.leaves[i]: len(args) + position for i, position in call.result_at.items()}

    def shadow(at: int) -> Entry:
        slot, fill = len(plan.varies) + at, seeds.get(at, ZERO)
        if not plan.varies[at] or at not in specs:
            return _NULL
        if at in results:
            return Entry(BUFFER, results.pop(at), specs[at], fill)
        if slot not in code.used or (slot in code.sums and code.lanes > 1):
            return _NULL
        if at in seeds and slot not in code.written and not code.runtime_activity:
            return Entry(BUFFER, seeds[at], specs[at])
        return Entry(SCRATCH, 0, specs[at], fill)

    entries += [shadow(at) for at in range(len(plan.varies))]
    zeros = [Entry(BUFFER, index, specs[at], ZERO) for at, index in results.items()]
    return Recipe(code, plan.launch, entries + zeros, len(entries))
