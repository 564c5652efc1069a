"""Splits an index that chooses, as at a clamped, mirrored or periodic edge, into affine cases."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from .._abi.indices import OPPOSITES, Comparison
from .affine import Affine, Scope, variables_in

_MOST_CHOICES, _MOST_CASES = 12, 27
"""As for both edges of three axes."""


class Case(NamedTuple):
    scope: Scope
    form: Affine
    gaps: tuple[Affine, ...]
    """A thread is in this case just if each is at least 0. One means something only if those
    before it are."""


def cases(scope: Scope, node: int) -> list[Case]:
    """Every thread in the `scope` is in just one. With too many choices, they stay in the index."""
    found = [*islice(_cases(scope, node, (), frozenset()), _MOST_CASES + 1)]
    return found if len(found) <= _MOST_CASES else [Case(scope, scope.read(node, True), ())]


def _cases(
    scope: Scope, node: int, gaps: tuple[Affine, ...], tried: frozenset[int]
) -> Iterator[Case]:
    index = scope.read(node, True)
    if len(tried) >= _MOST_CHOICES or not (choice := _first_choice(scope, index, tried)):
        yield Case(scope, index, gaps)
        return
    position, (predicate, left, right) = choice
    if predicate in ("eq", "ne"):  # a scope knows ranges, and so cannot leave one number out
        arms = [["slt"], ["sle", "sge"], ["sgt"]]
    else:
        arms = [[predicate], [OPPOSITES[predicate]]]
    for arm in arms:
        tests = tuple(Comparison(x, left, right) for x in arm)
        if (inner := scope.at(tests)).is_reached:
            yield from _cases(inner, node, (*gaps, *map(scope.gap, tests)), tried | {position})


def _first_choice(
    scope: Scope, form: Affine, tried: frozenset[int]
) -> tuple[int, Comparison] | None:
    """A node that the form depends on, and what decides it. That depends on no other choice."""
    keys = (x.key for x in variables_in(form) if x.kind == "other" and isinstance(x.key, tuple))
    for position in sorted({key[0] for key in keys if isinstance(key[0], int)} - tried):
        name, _, operands, *_ = scope.nodes[position]
        if name == "select" and scope.nodes[operands[0]].operation in OPPOSITES:
            condition = scope.nodes[operands[0]]
            test = Comparison(condition.operation, *condition.operands)
        elif name in ("smin", "smax", "umin", "umax", "usub.sat"):
            test = Comparison(f"{name[0]}lt", *operands)
        else:
            continue
        return _first_choice(scope, scope.gap(test), tried) or (position, test)
    return None
