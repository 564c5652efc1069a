"""A kernel's integer arithmetic, run for each thread of a block of a known shape."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import TypeAlias, TypeVar

from ..intrinsics.threads import THREAD_ID
from ..ir.nodes import Instruction
from .constants import constant_of, folded, is_on_integers, offset_of

Numbers: TypeAlias = tuple[int | None, ...]
"""It has an item for each thread, or is empty."""
_Item = TypeVar("_Item")


def unless_unknown(items: Iterable[_Item | None]) -> tuple[_Item | None, ...]:
    """Empty if nothing is known for any thread."""
    found = tuple(items)
    return found if found.count(None) < len(found) else ()


class BlockNumbers:
    def __init__(
        self, block: Sequence[int], arrays: Iterable[str], size: Callable[[str], int]
    ) -> None:
        """A pointer into one of the `arrays` counts as its offset. `size` gives a type's bytes."""
        z, y, x = zip(*itertools.product(*map(range, block[::-1])), strict=True)
        self.threads, self.size = len(x), size
        self._ids = {"0": x, "1": y, "2": z}
        self._ids |= {str(6 + axis): (n,) * self.threads for axis, n in enumerate(block)}
        self.known: dict[str, Numbers] = dict.fromkeys(arrays, (0,) * self.threads)

    def __getitem__(self, name: str) -> Numbers:
        number = constant_of(name)
        return self.known.get(name, ()) if number is None else (number,) * self.threads

    def run(self, x: Instruction) -> None:
        self.known[x.name] = self._computed(x)

    def _computed(self, x: Instruction) -> Numbers:
        if x.callee == THREAD_ID:
            return self._ids.get(x.operands[0].name, ())
        is_integer = (is_on_integers(x) and x.operands) or x.opcode == "getelementptr"
        if not (is_integer and all(given := [self[v.name] for v in x.operands])):
            return ()
        function = partial(offset_of, size=self.size) if x.element else folded
        return unless_unknown(map(cache(partial(function, x)), zip(*given, strict=True)))

    def chosen(self, condition: str, *sides: tuple[_Item | None, ...]) -> tuple[_Item | None, ...]:
        """For each thread, its item of the first side if the `condition` holds, or of the other."""
        tests = self[condition] if any(sides) else ()
        return unless_unknown(
            side[t] if test is not None and (side := sides[not test]) else None
            for t, test in enumerate(tests)
        )

    def join(self, condition: str, result: Instruction) -> None:
        """For one of a branch."""
        self.known[result.name] = self.chosen(condition, *(self[v.name] for v in result.operands))

    def copy(self, phis: Iterable[Instruction], side: int) -> None:
        """They all take their operands on that `side` at once."""
        self.known |= {x.name: self[x.operands[side].name] for x in phis}
