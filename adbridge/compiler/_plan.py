"""One call of a kernel op, checked and ready: all that depends on shapes and static values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from .._base.spec import Array, Spec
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
        self.numbers: list[Any] = [
            program.number(leaf, dtype, numbers[leaf.name]) if leaf.name in numbers else None
            for leaf, dtype in typed
        ]

    def slots(self, inputs: Sequence[Array | None], outputs: Sequence[Array | None]) -> list[Any]:
        """One set of arrays in the kernel's order. An inout's output starts as its input."""
        values = list(self.numbers)
        for at, x in zip(self.input_at, inputs, strict=True):
            values[at] = x
        for at, y in zip(self.output_at, outputs, strict=True):
            if y is not None and values[at] is not None:
                y[...] = values[at]
            values[at] = y
        return values

    def run(self, steps: Steps, *sets: Sequence[Any]) -> None:
        """Launch a derivative on the values and their sets of shadows."""
        self.program.run(self.types, steps, [x for one in sets for x in one], self.launch)
