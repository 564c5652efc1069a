"""Which arrays a derivative takes and gives, and where they stand among its arguments."""

from __future__ import annotations

from collections.abc import Sequence

from .._base.masks import Mask, both, pick, spread
from .layout import Layout
from .rule import Kind


def _positions(indices: Sequence[int], start: int = 0) -> dict[int, int]:
    return {index: position for position, index in enumerate(indices, start)}


class Activity:
    """An *index* numbers the differentiated call's inputs, and then its results.

    The derivative's arguments are those inputs (shape tokens where they are not saved), the saved
    results, and the seeds that are not zero. A *seed* is a derivative that it is given, for one of
    the `sources`; it computes those of the `targets` that are `wanted`.
    """

    def __init__(
        self,
        layout: Layout,
        kind: Kind,
        saved_inputs: Mask,
        saved_outputs: Mask,
        seeded: Mask,
        wanted: Mask,
    ) -> None:
        self.kind, self.saved_inputs, self.saved_outputs = kind, saved_inputs, saved_outputs
        self.input_count = count = len(saved_inputs)
        inputs, results = range(count), range(count, count + len(saved_outputs))
        self.returned: Sequence[int | None]
        """The index of each value that a rule returns; `None` for an absent input."""
        if kind == "pullback":
            self.sources, self.targets = results, inputs
            self.can_seed, self.can_want = layout.differentiable, layout.inexact
            self.returned = spread(inputs, layout.present)
        else:
            self.sources, self.targets = inputs, results
            self.can_seed, self.can_want = layout.inexact, layout.differentiable
            self.returned = results[: layout.outputs]
        self.seeded, self.wanted = both(seeded, self.can_seed), both(wanted, self.can_want)
        self.seedable = pick(self.sources, self.can_seed)
        self.first_seed = count + sum(saved_outputs)
        # From an index to a position among the derivative's arguments or results.
        self.value_at = {i: i for i in pick(inputs, saved_inputs)}
        self.value_at |= _positions(pick(results, saved_outputs), count)
        self.seed_at = _positions(pick(self.sources, self.seeded), self.first_seed)
        self.result_at = _positions(pick(self.targets, self.wanted))
        self.is_active = [i in self.seed_at or i in self.result_at for i in range(results.stop)]
