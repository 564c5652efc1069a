"""Newton's iteration on independent rows, with a backtracking line search."""

from __future__ import annotations

import numpy as np

from .._base.errors import ArgumentError
from .._base.spec import Array
from ._passes import Passes, modes_for

_SHORTEST = 2.0**-12
"""A row gives up when not even this fraction of a Newton step reduces its residual."""


class Solver:
    def __init__(self, start: Passes, mode: str | None) -> None:
        self.start, self.calculus, self.xp = start, start.calculus, start.xp
        if start.target != start.source:
            raise ArgumentError(
                f"{start.who}: f(x) is {start.target}, but must be like 'x0', {start.source}."
            )
        self.mode = start.first_that_works(modes_for(start.who, mode, True), start.tried)

    def residual(self, x: Array) -> Array:
        return self.calculus.stop(self.start.f(x))

    def blocks(self, x: Array) -> Array:
        """Each row's Jacobian. The rows are independent, so one pass serves a column of all."""
        rows, n = self.start.source.shape
        unit = self.calculus.constant(np.eye(n, dtype=self.start.source.dtype), x)
        seeds = self.xp.broadcast_to(unit[:, None], (n, rows, n))
        found = Passes(self.start.who, self.start.f, x).run(self.mode, seeds).reshape((n, rows, n))
        return self.xp.moveaxis(self.calculus.stop(found), 0, 2 if self.mode == "forward" else 1)

    def iterate(self, tol: float, max_steps: int) -> tuple[Array, Array, Array]:
        xp, x = self.xp, self.start.x
        residual = self.calculus.stop(self.start.value)

        def unsolved(residual: Array) -> Array:
            return (xp.amax(abs(residual), 1) > tol) & (max_steps > 0)

        def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            x, residual, steps, active = state
            direction = self.calculus.solve(self.blocks(x), residual)
            active = active & xp.isfinite(direction).all(1)
            x, residual, stuck = self.search(x, residual, direction, active)
            active = active & ~stuck
            steps = steps + active
            return x, residual, steps, active & unsolved(residual) & (steps < max_steps)

        state = x, residual, xp.zeros_like(x[:, 0], dtype=xp.int32), unsolved(residual)
        x, residual, steps, _ = self.calculus.while_loop(lambda s: s[3].any(), step, state)
        return x, residual, steps

    def search(
        self, x: Array, residual: Array, direction: Array, active: Array
    ) -> tuple[Array, ...]:
        """Halve each row's step until its residual shrinks; and say for which it never did."""
        xp, before = self.xp, (residual * residual).sum(1)

        def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
            x, residual, waiting, length = state
            trial = xp.where(waiting[:, None], x - length * direction, x)
            found = self.residual(trial)
            better = waiting & ((found * found).sum(1) < (1 - 1e-4 * length) * before)
            x, residual = (
                xp.where(better[:, None], *pair) for pair in ((trial, x), (found, residual))
            )
            return x, residual, waiting & ~better, length / 2

        one = self.calculus.constant(np.ones((), self.start.source.dtype), x)
        state = attempt((x, residual, active, one))
        return self.calculus.while_loop(lambda s: s[2].any() & (s[3] >= _SHORTEST), attempt, state)[
            :3
        ]
