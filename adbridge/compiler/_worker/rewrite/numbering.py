"""Value numbering across loops, which finds the accesses that come to the same elements."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from functools import cache

from ..analysis.addresses import Addresses
from ..autodiff.policy import Forward, Path
from ..ir.nodes import Instruction
from ..kernel.nodes import Loop, is_pure


class ValueNumbers:
    def __init__(
        self, sweep: Forward, constant: Collection[str], size: Callable[[str], int]
    ) -> None:
        """The `constant` arrays are never written. `size` gives a type's bytes."""
        self._sweep, self._constant = sweep, {*constant}
        self._numbers: dict[Hashable, int] = {}
        self.of = cache(self._value_number)
        self.of_address = Addresses(sweep.definitions, size, self.of)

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
