"""Value numbering across loops, which finds the accesses that come to the same elements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import cache

from ..autodiff.policy import Forward, Path
from ..ir.nodes import Instruction
from ..ir.types import integer_of
from ..kernel.nodes import Loop, is_pure


class ValueNumbers:
    def __init__(
        self, sweep: Forward, constant: Collection[str], size: Callable[[str], int]
    ) -> None:
        """The `constant` arrays are never written. `size` gives a type's bytes."""
        self._sweep, self._constant, self._size = sweep, {*constant}, size
        self._numbers: dict[Hashable, int] = {}
        self.of = cache(self._value_number)

    def _value_number(self, name: str) -> int:
        """Two values have the same if they are equal in the same iterations of alike loops."""
        x, key = self._sweep.definitions.get(name), (name,)
        found: tuple[Hashable, ...] = key
        if induction := self._sweep.inductions.get(name):
            start, update, step = induction
            form = update and (update.opcode, update.element, step.type)
            numbers = self.of(start.name), self.of(step.name)
            found = len(self._sweep.loops(name)), start.type, form, *numbers
        elif not x and name in self._sweep.owners:
            found = ("index", len(self._sweep.loops(name)))
        elif x and self.is_steady(x):
            operands = ((v.type, self.of(v.name)) for v in x.operands)
            found = x.opcode, x.operation, x.callee, x.element, x.type, x.options, *operands
        return self._numbers.setdefault(found, len(self._numbers))

    def is_steady(self, x: Instruction) -> bool:
        """Whether its operands alone decide its value."""
        is_constant = set() < self._sweep.objects.touched(x) <= self._constant
        return is_pure(x) or (x.opcode == "load" and is_constant)

    def of_path(self, path: Path) -> tuple[Hashable, ...]:
        """Two with the same are entered in the same iterations."""
        return tuple((self.of(node.uses[0]), isinstance(node, Loop), side) for node, side in path)

    def of_address(self, pointer: str) -> tuple[Hashable, int]:
        """All but its constant, and that. So `(p + row)[i]` and `p[row + i]` are alike."""
        terms = Counter[Hashable]()
        for key, factor in self._terms(pointer, "ptr"):
            terms[key] += factor
        constant = terms.pop(None, 0)
        return frozenset(terms.items()), constant

    def _terms(self, name: str, kind: str) -> Iterator[tuple[Hashable, int]]:
        """As multiples of values. An integer counts as signed. `None` stands for 1."""
        x = self._sweep.definitions.get(name)
        if (number := integer_of(name)) is not None:
            yield None, number
        elif x and x.opcode == "getelementptr" and len(x.operands) == 2:
            base, index = x.operands
            yield from self._terms(base.name, "ptr")
            size = self._size(x.element)
            yield from ((key, size * n) for key, n in self._terms(index.name, index.type))
        elif x and (x.opcode == "sext" or "nneg" in x.flags or _is_exact_sum(x)):
            yield from (term for v in x.operands for term in self._terms(v.name, v.type))
        else:
            yield (self.of(name), kind), 1


def _is_exact_sum(x: Instruction) -> bool:
    """Whether it is the sum of its operands as signed numbers, as far as an address can tell."""
    return x.opcode == "add" and ("nsw" in x.flags or x.type == "i64")
