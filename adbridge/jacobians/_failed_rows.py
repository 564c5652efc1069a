"""Keeps a failed row's NaN out of the gradients of what all rows share.

Its cotangent is zero, but reverse mode would still add 0 × NaN. So in every array with an entry for
each row, a row that has converged stands in for it. Which arrays those are is found by experiment,
as a shared array may happen to have as many entries.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._base.spec import Array
from .._frameworks.calculus import Function
from ._solver import Solver

_ALL = -1
_NONE = -2


class _StandIns:
    """A *candidate* is an axis of some operand that is as long as there are rows. They are numbered
    in the order that `f` meets them."""

    def __init__(self, solver: Solver, f: Function, converged: Array) -> None:
        self.calculus, self.xp, self.f = solver.calculus, solver.xp, f
        self.converged, self.spec = converged, solver.start.adapter.spec
        self.rows = converged.shape[0]
        self.donor = self.xp.argmax(self.xp.where(converged, 1, 0)).reshape((1,))

    def filled(self, x: Array, axis: int, is_chosen: Array, with_nan: bool = False) -> Array:
        shape = [self.rows if a == axis else 1 for a in range(x.ndim)]
        filling = np.nan if with_nan else x[(*[slice(None)] * axis, self.donor)]
        return self.xp.where(is_chosen & ~self.converged.reshape(shape), filling, x)

    def run(self, x: Array, is_chosen: Callable[[int], Array], with_nan: bool = False) -> Array:
        numbers, is_any = itertools.count(), self.converged.any()

        def change(operand: Array) -> Array:
            if self.spec(operand).dtype.kind in "biu":
                return operand
            for axis in (a for a, n in enumerate(operand.shape) if n == self.rows):
                operand = self.filled(operand, axis, is_chosen(next(numbers)), with_nan)
            if _is_known_true(is_any):
                return operand
            return self.xp.where(is_any, operand, self.calculus.stop(operand))

        return self.calculus.with_operands(change, self.f, self.filled(x, 0, is_any))

    def choose(self, x: Array) -> Array:
        """The candidates whose failed rows can be anything, with no effect on the others."""
        xp, calculus, seen = self.xp, self.calculus, list[int]()
        never = self.converged.any() & False

        def counting(number: int) -> Array:
            seen.append(number)
            return never

        self.run(x, counting)
        numbers = calculus.constant(np.arange(len(seen) or 1, dtype=np.int32), x)

        def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
            """First with none, for values that are rounded alike; then all, and then one by one."""
            step, chosen, expected = state
            tried = chosen | (numbers == step) | (step == _ALL)
            try:
                found = [
                    calculus.stop(self.run(x, tried.__getitem__, nan)) for nan in (False, True)
                ]
            except (ArithmeticError, IndexError, RuntimeError, ValueError):  # `f` refuses a NaN
                return step + 1, chosen, expected
            values = xp.where(self.converged[:, None], xp.stack(found), 0)
            expected = xp.where(step == _NONE, values, expected)
            return step + 1, xp.where((values == expected).all(), tried, chosen), expected

        def goes_on(state: tuple[Any, ...]) -> Array:
            return ~self.converged.all() & (state[0] < len(seen)) & ~state[1].all()

        start = numbers[0] + _NONE, numbers < 0, xp.zeros_like(xp.stack([x, x]))
        return calculus.while_loop(goes_on, attempt, start)[1]


def without_failed_rows(solver: Solver, f: Function, x: Array, converged: Array) -> Function:
    """`f` near `x`, but for its values in the rows that have not converged."""
    if _is_known_true(converged.all()):
        return f
    stand_ins = _StandIns(solver, f, converged)
    chosen = stand_ins.choose(x)
    return lambda x: stand_ins.run(x, chosen.__getitem__)


def _is_known_true(condition: Array) -> bool:
    try:
        return bool(condition)
    except TypeError:  # JAX is tracing it
        return False
