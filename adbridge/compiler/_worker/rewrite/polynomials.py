"""An address as a polynomial modulo 2 ** 32, in values and in its loops' indices.

That is the same however the optimiser has ordered its sums, or widened its counters. Two addresses
in an array of under 4 GiB are equal if their polynomials are.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from typing import TypeAlias

from ..autodiff.policy import Forward
from ..ir.nodes import Instruction
from ..ir.types import integer_of
from ..kernel.nodes import Loop
from .numbering import ValueNumbers

Polynomial: TypeAlias = frozenset[tuple[tuple[int, ...], int]]
"""Each monomial, as its factors' value numbers, with its coefficient."""
_MODULUS, _MOST_MONOMIALS = 2**32, 64
_WIDE = "i32", "i64", "ptr"


def _of_terms(terms: Iterable[tuple[tuple[int, ...], int]]) -> Polynomial:
    found = Counter[tuple[int, ...]]()
    for monomial, coefficient in terms:
        found[monomial] += coefficient
    return frozenset((x, n % _MODULUS) for x, n in found.items() if n % _MODULUS)


def _constant(number: int) -> Polynomial:
    return _of_terms([((), number)])


def _plus(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    return _of_terms([*a, *((monomial, n * factor) for monomial, n in b)])


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    return _of_terms((tuple(sorted(x + y)), m * n) for x, m in a for y, n in b)


class Polynomials:
    def __init__(self, sweep: Forward, numbers: ValueNumbers, size: Callable[[str], int]) -> None:
        self._sweep, self._numbers, self._size = sweep, numbers, size
        self.of = cache(self._polynomial)

    def _polynomial(self, name: str) -> Polynomial:
        if (number := integer_of(name)) is not None:
            return _constant(number)
        x, owner = self._sweep.definitions.get(name), self._sweep.owners.get(name)
        counter, found = self._sweep.inductions.get(name), None
        if counter and counter.update and isinstance(owner, Loop):
            if counter.update.opcode in ("add", "sub", "getelementptr"):
                gone = _times(self.of(counter.step.name), self.of(owner.index))
                found = self._computed(counter.update, [self.of(counter.start.name), gone])
        elif x and x.opcode != "phi" and all(v.type in _WIDE for v in x.operands):
            found = self._computed(x, [self.of(v.name) for v in x.operands])
        if found is None or len(found) > _MOST_MONOMIALS:
            return frozenset([((self._numbers.of(name),), 1)])
        return found

    def _computed(self, x: Instruction, given: list[Polynomial]) -> Polynomial | None:
        if x.type not in _WIDE or not 0 < len(given) < 3:
            return None
        name, (a, b), by = x.opcode, (given[0], given[-1]), integer_of(x.operands[-1].name)
        if name in ("sext", "zext", "trunc", "freeze") or (name, by) == ("and", _MODULUS - 1):
            return a
        if x.is_addition or name == "sub":
            return _plus(a, b, -1 if name == "sub" else 1)
        if name == "getelementptr" and len(given) == 2:
            return _plus(a, b, self._size(x.element))
        if name == "shl" and by is not None:
            return _times(a, _constant(2 ** (by % 64)))
        return _times(a, b) if name == "mul" else None
