"""Splits an address into a constant and the rest, which shows the accesses that are neighbours."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache
from typing import NamedTuple, TypeAlias

from ..ir.nodes import Instruction
from ..ir.types import element_of, integer_of

_Term: TypeAlias = tuple[str, str] | None
"""A value, and how it is extended to 64 bits. `None` stands for 1."""
_DEEPEST = 12


class Address(NamedTuple):
    base: Hashable
    """Two addresses with equal bases differ by their offsets alone."""
    offset: int
    """In bytes."""
    is_constant: bool
    """Whether the base is just one pointer, which no instruction computes."""


class Addresses:
    def __init__(
        self,
        known: Mapping[str, Instruction],
        size: Callable[[str], int],
        number: Callable[[str], Hashable] = str,
    ) -> None:
        """`known` has the definitions, and `size` gives a type's bytes. Values with one `number`
        are equal."""
        self._known, self._size, self._number = known, cache(size), number

    def __call__(self, pointer: str) -> Address:
        factors, is_constant = Counter[Hashable](), True
        for term, factor in self._of_pointer(pointer):
            factors[term and (self._number(term[0]), term[1])] += factor
            is_constant &= not term or term[0] not in self._known
        offset = factors.pop(None, 0)
        return Address(frozenset(x for x in factors.items() if x[1]), offset, is_constant)

    def _of_pointer(self, name: str) -> Iterator[tuple[_Term, int]]:
        x = self._known.get(name)
        if not (x and x.opcode == "getelementptr"):
            yield (name, ""), 1
            return
        element, steps = x.element, []
        for kind, index in x.operands[1:]:
            if not element:  # a field of a struct
                yield (name, ""), 1
                return
            steps.append((index, "sext" * (kind != "i64"), self._size(element)))
            element = element_of(element)
        yield from self._of_pointer(x.operands[0].name)
        for index, extension, size in steps:
            yield from ((term, n * size) for term, n in self._of_integer(index, extension, 0))

    def _of_integer(self, name: str, extension: str, depth: int) -> Iterator[tuple[_Term, int]]:
        """A narrow sum is taken apart only if it cannot wrap around."""
        if (number := integer_of(name)) is not None and (number >= 0 or extension != "zext"):
            yield None, number
            return
        x = self._known.get(name) if depth < _DEEPEST else None
        if not x:
            yield (name, extension), 1
            return
        is_exact = not extension or {"sext": "nsw", "zext": "nuw"}[extension] in x.flags
        names = [v.name for v in x.operands]
        by = integer_of(names[-1]) if names else None
        if x.opcode in ("sext", "zext") and extension in ("", x.opcode):
            own = "sext" if "nneg" in x.flags else x.opcode
            yield from self._of_integer(names[0], own, depth + 1)
        elif (x.opcode == "add" and is_exact) or (x.opcode == "or" and "disjoint" in x.flags):
            for operand in names:
                yield from self._of_integer(operand, extension, depth + 1)
        elif x.opcode in ("mul", "shl") and is_exact and by is not None and by >= 0:
            factor = by if x.opcode == "mul" else 1 << by
            terms = self._of_integer(names[0], extension, depth + 1)
            yield from ((term, n * factor) for term, n in terms)
        else:
            yield (name, extension), 1
