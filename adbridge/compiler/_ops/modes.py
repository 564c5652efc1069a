"""Which launch computes a derivative of any order, in any mix of modes.

Partial derivatives commute, so one reverse step followed by forward steps gives them all. Each
derivative op is a gradient of one number: the highest Taylor coefficient of ⟨w, f(x)⟩, where the
inputs `x` and the cotangents `w` move along several directions at once. Its arguments and results
are named by the coefficients of `x` and `w`.

A function in `rules=` need not be the derivative of anything, so a kernel that has one is
differentiated in the very order that was asked for.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple, TypeAlias

from ..._calls.rule_table import RuleKey
from .._abi.slots import Steps

INPUTS, OUTPUTS = "inputs", "outputs"
Group: TypeAlias = tuple[int, str]
"""The inputs or the outputs in one set of slots."""


class Mode(NamedTuple):
    """The kernel, or one of its derivatives. All other slots start as zeros and are thrown away:
    a derivative runs the kernel again, so it gets fresh outputs."""

    steps: Steps
    given: tuple[Group, ...]
    """In the order of the derivative op's arguments."""
    results: tuple[Group, ...]


class _Coefficient(NamedTuple):
    side: str
    directions: int
    """A bit for each."""


@cache
def mode_in_order(path: RuleKey) -> Mode:
    """`path` has the differentiations, the innermost first. Each is a step."""
    given, results = [(0, INPUTS)], [(0, OUTPUTS)]
    for number, kind in enumerate(path):
        sides = [[(at | 1 << number, side) for at, side in groups] for groups in (given, results)]
        seeds, results = sides[:: -1 if kind == "pullback" else 1]
        given += seeds
    steps: Steps = tuple("vjp" if kind == "pullback" else "jvp" for kind in path)
    return Mode(steps, tuple(given), tuple(results))


@cache
def mode_of(path: RuleKey) -> Mode:
    """As `mode_in_order`, with at most one reverse step."""
    given, results, count = [_Coefficient(INPUTS, 0)], [_Coefficient(OUTPUTS, 0)], 0
    for kind in path:
        seeds = given if kind == "pushforward" else results
        if seeds[0] in given:  # only the first pullback's seeds need no new direction
            seeds = [_Coefficient(side, bits | 1 << count) for side, bits in seeds]
            count += 1
        given, results = [*given, *seeds], results if kind == "pushforward" else given
    shift, every = int("pullback" in path), (1 << count) - 1
    # With a reverse step, the odd sets are adjoints: the gradients of `x`, and `w` itself.
    return Mode(
        (*["vjp"] * shift, *["jvp"] * count),  # type: ignore[arg-type]
        tuple((bits << shift | (side == OUTPUTS), side) for side, bits in given),
        tuple(((every ^ bits) << shift | (side == INPUTS), side) for side, bits in results),
    )


FORWARD, PULLBACK, PUSHFORWARD = mode_of(()), mode_of(("pullback",)), mode_of(("pushforward",))
SAVED: Group = 0, OUTPUTS
SKIPPING = PULLBACK._replace(given=(*PULLBACK.given, SAVED))
"""A pullback that is given the kernel's last output: what that saved of its long loops."""
