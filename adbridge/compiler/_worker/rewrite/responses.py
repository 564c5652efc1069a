"""How a float responds when some others are perturbed: by a shift, or by a factor.

Let each *cause* `c` change by some δ(c) of its own. The *change* is a linear combination of those.
A value either gains the change, as `x - c` does, or is multiplied by its exponential, as
`exp(x - c)` is. Both hold exactly, for perturbations of any size.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from typing import NamedTuple, TypeAlias


class Role(enum.Enum):
    CAUSE = enum.auto()
    """It stands for that value's δ."""
    FACTOR = enum.auto()
    DIVISOR = enum.auto()
    """These two stand for the value itself, which the perturbation leaves alone."""


class Atom(NamedTuple):
    name: str
    role: Role
    moves: tuple[tuple[Hashable, ...], ...] = ()
    """The shuffles, or the moves within a tile, that brought it from where it was computed. A
    shuffle has the name of the lane that it reads, and a repetition its axis."""


Term: TypeAlias = frozenset[Atom]
"""A product of one cause and any factors."""
Change: TypeAlias = Mapping[Term, float]


class Kind(enum.Enum):
    SHIFT = enum.auto()
    SCALE = enum.auto()
    ZERO = enum.auto()
    """It is 0, so any factor suits it."""
    INFINITE = enum.auto()
    """Any shift suits it."""


class Response(NamedTuple):
    kind: Kind
    change: Change

    def suits(self, kind: Kind) -> bool:
        return self.kind is kind or not self.change

    def is_free(self, kind: Kind) -> bool:
        """Whether it may be taken to have any change of that kind."""
        return self.kind is (Kind.ZERO if kind is Kind.SCALE else Kind.INFINITE)

    @property
    def atoms(self) -> Iterator[Atom]:
        return (atom for term in self.change for atom in term)

    def is_independent_of(self, names: Container[object]) -> bool:
        """Whether it still means the same outside the region that defines those."""
        used = (name for x in self.atoms for name in (x.name, *(move[0] for move in x.moves)))
        return not any(name in names for name in used)


INVARIANT, ZERO, INFINITE = (Response(kind, {}) for kind in (Kind.SHIFT, Kind.ZERO, Kind.INFINITE))


def response(kind: Kind, change: Change) -> Response:
    return Response(kind, change) if change else INVARIANT


def own(name: str) -> Response:
    """Any value is shifted by its own δ."""
    return Response(Kind.SHIFT, {frozenset([Atom(name, Role.CAUSE)]): 1.0})


def scaled(change: Change, by: float) -> Change:
    return {term: by * number for term, number in change.items() if by}


def added(one: Change, other: Change, tolerance: float) -> Change:
    """Numbers cancel if they agree to the relative `tolerance`, as log2(e) and 1 / log(2) do."""
    pairs = ((term, one.get(term, 0.0), other.get(term, 0.0)) for term in {**one, **other})
    return {term: a + b for term, a, b in pairs if not abs(a + b) <= tolerance * abs(a)}


def multiplied(one: Change, other: Change) -> Change | None:
    """`None` if a product has an atom twice, or arises twice."""
    pairs = [(s, a, t, b) for s, a in one.items() for t, b in other.items()]
    found = {s | t: a * b for s, a, t, b in pairs if s.isdisjoint(t)}
    return found if len(found) == len(pairs) else None


def quotient(dividend: Change, divisor: Change) -> Change:
    """As the first term of the `divisor` suggests."""
    term, number = next(iter(divisor.items()))
    return {other - term: a / number for other, a in dividend.items() if term <= other}


def mapped(given: Response, move: Callable[[Atom], Atom | None]) -> Response | None:
    """`None` if one of its atoms cannot be moved."""
    found: dict[Term, float] = {}
    for term, number in given.change.items():
        atoms = frozenset(filter(None, map(move, term)))
        if len(atoms) < len(term) or atoms in found:
            return None
        found[atoms] = number
    return Response(given.kind, found)
