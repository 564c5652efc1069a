"""What an adapter gets of a `scan`: its leaves, and a step on leaves that checks its results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from .._base.errors import ArgumentError
from .._base.progress import Progress
from .._base.structure import Structure

WHO = "adbridge.scan"
Leaves: TypeAlias = list[Any]
"""Arrays and Python's numbers."""
Step: TypeAlias = Callable[[Any, Any], Any]


class Part:
    """The carry or `y`, which must keep the form that it first had."""

    def __init__(self, name: str, leaves: Leaves, structure: Structure) -> None:
        self.name, self.structure = name, structure
        self.begin_with(leaves)

    def begin_with(self, leaves: Leaves) -> None:
        """An adapter may turn the leaves into its own arrays."""
        self._forms = [*map(_form, leaves)]

    def ordered(self, leaves: Leaves, structure: Structure) -> Leaves:
        """A dict may list its keys in another order."""
        if structure == self.structure:
            return leaves
        had, has = (
            {*x.paths, *(f"{p} = {v!r}" for p, v in x.statics)} for x in (self.structure, structure)
        )
        if changed := sorted(had ^ has):
            raise ArgumentError(
                f"{WHO}: a step {'lost' if changed[0] in had else 'added'} {self.name}"
                f"{changed[0]}. Every step must give {self.name} the same parts."
            )
        by_path = dict(zip(structure.paths, leaves, strict=True))
        return [by_path[path] for path in self.structure.paths]

    def require_forms(self, leaves: Leaves) -> None:
        """A number may become a 0-d array of any dtype."""
        if (forms := [*map(_form, leaves)]) == self._forms:
            return
        for path, old, new in zip(self.structure.paths, self._forms, forms, strict=True):
            if old[0] != new[0] or (old[1] != new[1] and old[1] is not None and new[1] is not None):
                raise ArgumentError(
                    f"{WHO}: a step changed {self.name}{path} from {_words(*old)} to "
                    f"{_words(*new)}. Its shape and dtype must stay the same: cast it, or start "
                    "from another."
                )
        self._forms = [
            old if new[1] is None else new for old, new in zip(self._forms, forms, strict=True)
        ]


def _form(x: Any) -> tuple[tuple[int, ...], Any]:
    is_number = not hasattr(x, "shape") or getattr(x, "weak_type", False)
    return getattr(x, "shape", ()), None if is_number else x.dtype


def _words(shape: Sequence[int], dtype: Any) -> str:
    return f"{'number' if dtype is None else str(dtype).rpartition('.')[2]}{[*shape]}"


class Loop:
    def __init__(
        self,
        function: Step,
        flatten: Callable[[Any, str], tuple[Leaves, Structure]],
        trees: tuple[Any, Any],
        memory: int,
    ) -> None:
        self.function, self._flatten, self.memory = function, flatten, memory
        self.init, structure = flatten(trees[0], "init")
        self.xs, self.x_structure = flatten(trees[1], "xs")
        self.carry, self.length = Part("carry", self.init, structure), 0
        self.y: Part | None = None
        self.on_first_step: Callable[[Leaves], None] = lambda _: None

    def step(self, carry: Leaves, x: Leaves, function: Step | None = None) -> tuple[Leaves, Leaves]:
        found = (function or self.function)(
            self.carry.structure.unflatten(carry), self.x_structure.unflatten(x)
        )
        if not isinstance(found, tuple | list) or len(found) != 2:
            raise ArgumentError(
                f"{WHO}: 'step' must return (carry, y), and gave a {type(found).__name__}"
                f"{f' of {len(found)}' if isinstance(found, tuple | list) else ''}. With nothing "
                "to collect, return (carry, None)."
            )
        carry, y = (
            self.carry.ordered(*self._flatten(found[0], "carry")),
            self._flatten(found[1], "y"),
        )
        if not self.y:
            self.on_first_step([*carry, *y[0]])
            self.y = Part("y", *y)
        self.carry.require_forms(carry)
        self.y.require_forms(leaves := self.y.ordered(*y))
        return carry, leaves

    def require_room(self, sizes: Sequence[int]) -> None:
        """`sizes` are the bytes of the carry's leaves."""
        if self.memory < 2 * sum(sizes):
            size, path = max(zip(sizes, self.carry.structure.paths, strict=True))
            raise ArgumentError(
                f"{WHO}: memory={self.memory:,} is less than two carries of {sum(sizes):,} bytes, "
                f"of which carry{path} has {size:,}. Give memory={2 * sum(sizes)} or more."
            )

    def steps(self) -> Iterator[int]:
        """Their numbers. On a terminal, a long loop shows its progress."""
        progress = Progress()
        try:
            for at in range(self.length):
                progress.show(lambda: f"scan, step {at:,} of {self.length:,}")  # noqa: B023
                yield at
        finally:
            progress.erase()

    def stacked(self, rows: Iterable[Leaves], stack: Callable[[Sequence[Any]], Any]) -> Leaves:
        return [stack(column) for column in zip(*rows, strict=True)]
