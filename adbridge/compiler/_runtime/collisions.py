"""Proves that no two threads of a launch come to the same element of an array.

An offset such as `4 * (row * width + column)` is a number in a mixed radix. If each stride exceeds
all that the smaller ones can add up to, the offset determines its digits. If those in turn
determine the thread, then threads cannot collide. Where this proof fails, the atomics stay.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from .._abi.indices import Access, Footprint
from .._abi.jobs import Code
from .._abi.slots import SlotLayout
from .affine import Affine, Range, Scope, Terms, Variable, variables_in
from .launch import Launch

_Place: TypeAlias = tuple[tuple[int, Hashable], ...]
"""A digit's stride and its label, after those of the digits that it is a part of. The label is a
variable, or one of the words below. The digits of a dividend come after a stride of 0."""
_Site: TypeAlias = tuple[Scope, Affine, int]
"""An access that is reached, with its offset and its bytes."""
_PARTS = "quotient", "remainder"
_GROUP, _ANY, _CONSTANT = "a sum", "nothing that tells threads apart", "the access's constant"


class Sharing(enum.IntEnum):
    """Of an array's elements. Each case includes those before it."""

    ANY = 0
    ONE_THREAD = 1
    ONE_ACCESS = 2


def sharing_of_arguments(root: Scope, footprint: Footprint, launch: Launch) -> dict[int, Sharing]:
    """By position, for those whose accesses are known."""
    accesses = footprint.accesses if launch.blocks else ()
    return {
        at: sharing(root, [x for x in accesses if x.argument == at], launch.block + launch.grid)
        for at in {access.argument for access in accesses}
    }


def without_single_terms(code: Code, slots: SlotLayout, shares: Mapping[int, Sharing]) -> Code:
    """A gradient with one term in each element is no long sum."""
    long = (
        x for x in code.long_sums if shares.get(slots.argument_of(x.slot)) != Sharing.ONE_ACCESS
    )
    return replace(code, long_sums=tuple(long))


def sharing(root: Scope, accesses: Sequence[Access], sizes: Sequence[int]) -> Sharing:
    """`accesses` are all those to one array, and `sizes` are the block's and the grid's."""
    sites = _sites(root, accesses)
    thread = {Variable("id", axis, (0, 0)) for axis, size in enumerate(sizes) if size > 1}
    if sites and not _determines(sites, thread):
        return Sharing.ANY
    return Sharing.ONE_ACCESS if _is_once(sites, thread) else Sharing.ONE_THREAD


def is_once_in_each_thread(root: Scope, accesses: Sequence[Access]) -> bool:
    """Whether no thread comes to an element twice. What stays the same in a thread is left out."""
    sites, steady = list[_Site](), set[Terms]()
    for scope, offset, size in _sites(root, accesses):
        varying = frozenset(term for term in offset.terms if _varies(term))
        sites.append((scope, offset._replace(terms=varying), size))
        steady.add(offset.terms - varying)
    return len(steady) < 2 and _is_once(sites, set())


def _varies(term: tuple[Variable, int]) -> bool:
    return any(x.kind == "counter" or x.in_loop for x in variables_in(Affine(frozenset([term]))))


def _sites(root: Scope, accesses: Sequence[Access]) -> list[_Site]:
    scopes = ((root.at(x.path), x) for x in accesses)
    return [(scope, scope.read(x.offset, True), x.bytes) for scope, x in scopes if scope.is_reached]


def _is_once(sites: Sequence[_Site], thread: Collection[Variable]) -> bool:
    iterations = {x for scope, *_ in sites for x in scope.counters.values() if x.range[1]}
    are_apart = len({offset.constant for _, offset, _ in sites}) == len(sites)
    return not sites or (are_apart and _determines(sites, {*thread, *iterations}, True))


def _determines(
    sites: Sequence[_Site], wanted: Collection[Variable], tells_accesses_apart: bool = False
) -> bool:
    constants = sorted({offset.constant for _, offset, _ in sites})
    unit = math.gcd(*(x - constants[0] for x in constants)) or 1
    for radix in dict.fromkeys([(unit,), _radix_of(constants) or (unit,)]):
        labels: set[Hashable] = {*wanted, *((_CONSTANT, x) for x in radix if tells_accesses_apart)}
        if any(labels <= _determined(sites, labels, groups, radix) for groups in (True, False)):
            return True
    return False


def _radix_of(constants: Sequence[int]) -> tuple[int, ...]:
    """The strides of the unrolled loops that may have made these, the largest first. They rise."""
    strides: list[int] = []
    while len(constants) > 1:
        steps = [b - a for a, b in itertools.pairwise(constants)]
        strides.insert(0, steps[0])
        constants = constants[
            :: next((n for n, x in enumerate(steps, 1) if x != steps[0]), len(constants))
        ]
    return tuple(strides)


def _determined(
    sites: Sequence[_Site],
    wanted: set[Hashable],
    groups: bool,
    radix: Sequence[int],
) -> set[Hashable]:
    """The labels of the digits that an address determines, whichever access came to it. The
    accesses' constants are written in the `radix`."""
    first = min(offset.constant for _, offset, _ in sites)
    tables, pinned = [], []
    for scope, offset, size in sites:
        table: dict[_Place, Range] = {((1, _ANY),): (0, size - 1)}
        left = offset.constant - first
        for stride in radix:
            digit, left = divmod(left, stride)
            table[((stride, (_CONSTANT, stride)),)] = digit, digit
        if left:
            return set()
        digits = [*_digits(scope, offset.terms, (), wanted, groups)]
        for key, dividend in _dividends(offset).items():
            digits += _digits(scope, dividend.terms, ((0, key),), wanted, groups)
        for place, (low, high) in digits:
            if place in table and place[-1][1] != _ANY:
                return set()
            earlier = table.get(place, (0, 0))
            table[place] = earlier[0] + low, earlier[1] + high
        tables.append(table)
        pinned.append({x for x in scope.facts.items() if len(x[0]) == len(set(x[1])) == 1})
    merged = {}
    for place in {place for table in tables for place in table}:
        if place[-1][1] != _ANY and not all(place in table for table in tables):
            return set()
        lows, highs = zip(*(table.get(place, (0, 0)) for table in tables), strict=True)
        merged[place] = min(lows), max(highs)
    known: set[Hashable] = {v for terms, _ in set.intersection(*pinned) for v, _ in terms}
    known |= {*_read_off(merged, ())}
    divisions = {place[0][1] for place in merged if not place[0][0]}
    while due := {d for d in divisions if _has_both_parts(d, known)}:
        divisions -= due
        known |= {label for d in due for label in _read_off(merged, ((0, d),))}
    return known


def _has_both_parts(division: Hashable, known: Collection[Hashable]) -> bool:
    """Its quotient and its remainder. That of `i % 8` by 2 may be known as `i % 2`."""
    assert isinstance(division, tuple)
    (dividend, divisor), keys = division, [division]
    (inner, factor), *others = dividend.terms
    is_alone = (inner.kind, factor, dividend.constant, others) == ("remainder", 1, 0, [])
    if is_alone and inner.key[1] % divisor == 0:
        keys.append((inner.key[0], divisor))
    has_remainder = any(Variable("remainder", key, (0, 0)) in known for key in keys)
    return has_remainder and Variable("quotient", division, (0, 0)) in known


def _dividends(form: Affine) -> dict[Hashable, Affine]:
    """Of the quotients and remainders in a form, at any depth, by the key that those two share."""
    keys = (x.key for x in variables_in(form) if x.kind in _PARTS)
    return {key: key[0] for key in keys if isinstance(key, tuple)}


def _digits(
    scope: Scope, terms: Terms, outer: _Place, wanted: set[Hashable], groups: bool
) -> Iterator[tuple[_Place, Range]]:
    is_group = bool(outer) and outer[-1][1] == _GROUP
    for stride, own, within in scope.digits(terms, len(terms) - is_group if groups else 1):
        (variable, _), *others = own
        matters = variable.kind in _PARTS or variable in wanted
        place = (*outer, (stride, _GROUP if others else variable if matters else _ANY))
        yield place, within
        if others:
            yield from _digits(scope, own, place, wanted, groups)


def _read_off(table: dict[_Place, Range], outer: _Place) -> Iterator[Hashable]:
    """From the largest stride down. A run of digits is split off where the rest together cannot
    span the run's common divisor. A run of one digit is then determined."""
    spans = {p: high - low for p, (low, high) in table.items() if p[:-1] == outer}
    found = [place for place, span in spans.items() if not span]
    left = sorted(spans.keys() - found, key=lambda place: abs(place[-1][0]))
    run: list[_Place] = []
    while left:
        run.append(left.pop())
        if sum(abs(p[-1][0]) * spans[p] for p in left) < math.gcd(*(p[-1][0] for p in run)):
            found, run = found + run * (len(run) == 1), []
    for place in found:
        yield from _read_off(table, place) if place[-1][1] == _GROUP else [place[-1][1]]
