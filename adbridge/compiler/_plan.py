"""One call of a kernel op, checked and ready: all that depends on shapes and static values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .._spec import Array, Spec
from ._launch import Launch
from ._program import Program, Steps, Types


class Plan:
    def __init__(
        self,
        program: Program,
        types: Types,
        launch: Launch,
        inputs: Sequence[str],
        outputs: Sequence[str],
        results: Sequence[Spec],
        public: int,
        numbers: Mapping[str, Any],
    ) -> None:
        self.program, self.types, self.launch, self.results = program, types, launch, results
        self.public = public
        """The results after these are saved residuals."""
        names = [leaf.name for leaf in program.leaves]
        typed = list(zip(program.leaves, types.leaves, strict=True))
        self.input_at, self.output_at = (
            [names.index(n) for n in side] for side in (inputs, outputs)
        )
        self.varies = [program.varies(leaf, dtype) for leaf, dtype in typed]
        self.inout = set(self.input_at) & set(self.output_at)
        self._numbers: list[Any] = [
            program.number(leaf, dtype, numbers[leaf.name]) if leaf.name in numbers else None
            for leaf, dtype in typed
        ]

    def slots(self, inputs: Sequence[Array | None], outputs: Sequence[Array | None]) -> list[Any]:
        """One set of arrays in the kernel's order. An inout's output starts as its input."""
        values = list(self._numbers)
        for at, x in zip(self.input_at, inputs, strict=True):
            values[at] = x
        for at, y in zip(self.output_at, outputs, strict=True):
            if y is not None and values[at] is not None:
                y[...] = values[at]
            values[at] = y
        return values

    def run(self, steps: Steps, *sets: Sequence[Any]) -> None:
        """Launch a derivative on the values and their sets of shadows."""
        values = [x for one in sets for x in one]
        width = len(self.varies)
        # The first step is the innermost, so its shadows are the sets with odd numbers.
        sums = [
            copy * width + at
            for copy in range(1, len(sets), 2)
            for at in self.input_at
            if steps[0] == "vjp" and sets[copy][at] is not None
        ]
        variant = self.variant(steps)
        self.program.run(self.types, steps, values, self.launch, () if variant else sums, variant)

    def variant(self, steps: Steps) -> str:
        """An inout's shadow is both read and added to, so cores cannot each have their own."""
        return "atomic" if self.inout and "vjp" in steps else ""
