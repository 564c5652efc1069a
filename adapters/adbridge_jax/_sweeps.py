"""A loop's runs as XLA's own loops: plain, with checkpoints, and in reverse from those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from adbridge.adapter import Leaves, Schedule

from ._opaque import is_inexact, vjp_of


def bytes_of(x: Any) -> int:
    return x.size * x.dtype.itemsize


class FlatLoop(NamedTuple):
    """Its arguments are the constants, the carry and the xs; its results, the carry and the ys."""

    step: Callable[[Leaves], Leaves]
    constants: int
    carried: int
    length: int
    memory: int
    unroll: int
    """XLA copies a carry whose leaves change places, once for so many steps."""

    def parts(self, args: Sequence[Any]) -> tuple[Leaves, Leaves, Leaves]:
        end = self.constants + self.carried
        return [*args[: self.constants]], [*args[self.constants : end]], [*args[end:]]

    def run(self, args: Leaves, is_recomputed: bool = False) -> Leaves:
        """If each step `is_recomputed`, JAX's backward pass keeps only carries. It
        would be slower at that if the loop were unrolled."""
        constants, init, xs = self.parts(args)
        step = jax.checkpoint(self.step, prevent_cse=False) if is_recomputed else self.step

        def body(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
            found = step([*constants, *carry, *x])
            return found[: self.carried], found[self.carried :]

        unroll = 1 if is_recomputed else self.unroll
        final, ys = lax.scan(body, init, xs, self.length, unroll=unroll)
        return [*final, *ys]

    def _repeat(self, start: Any, stop: Any, step: Callable[[Any, Any], Any], state: Any) -> Any:
        """`fori_loop` unrolls only between constant bounds."""

        def several(number: Any, state: Any) -> Any:
            for i in range(self.unroll):
                state = step(first + number * self.unroll + i, state)
            return state

        if self.unroll > 1:
            first, count = start, (stop - start) // self.unroll
            state, start = lax.fori_loop(0, count, several, state), start + count * self.unroll
        return lax.fori_loop(start, stop, step, state)

    def _schedule(self, carry: Leaves) -> Schedule:
        """Steps are recorded one at a time. XLA drops the forward of one whose backward reads only
        its carry."""
        return Schedule(self.length, self.memory, sum(map(bytes_of, carry)), self.memory + 1)

    def run_with_checkpoints(self, args: Leaves) -> tuple[Leaves, Leaves]:
        """Gives the results, and a stack for each leaf of the carry."""
        constants, init, xs = self.parts(args)
        schedule = self._schedule(init)
        starts = [0, *schedule.plan(0, self.length, 0)[0]]
        ends, slots = (
            jnp.array([*starts, self.length], "int32"),
            _reversal(schedule, self.length).slots,
        )
        shapes = jax.eval_shape(self.step, [*constants, *init, *_rows(xs, 0)])[self.carried :]

        def step(at: Any, state: Any) -> Any:
            found = self.step([*constants, *state[0], *_rows(xs, at)])
            return found[: self.carried], _with_rows(state[1], at, found[self.carried :])

        def segment(slot: Any, state: Any) -> Any:
            stack = _with_rows(state[1], slot, state[0][0])
            return self._repeat(ends[slot], ends[slot + 1], step, state[0]), stack

        state = (init, _empty(self.length, shapes)), _empty(slots, init)
        (final, ys), stack = lax.fori_loop(0, len(starts), segment, state)
        return [*final, *ys], stack

    def reverse(self, args: Leaves, stack: Leaves, seeds: Leaves, wanted: Sequence[bool]) -> Leaves:
        """The gradients of the `wanted` arguments."""
        constants, init, xs = self.parts(args)
        own = [*wanted]
        own[self.constants : self.constants + self.carried] = map(is_inexact, init)
        plan = _reversal(self._schedule(init), self.length)
        stops = jnp.asarray(plan.stops)

        def advance(carry: Leaves, start: Any, stop: Any) -> Any:
            def step(at: Any, carry: Leaves) -> Leaves:
                return self.step([*constants, *carry, *_rows(xs, at)])[: self.carried]

            return self._repeat(start, stop, step, carry)

        def keep_next(number: Any, state: Any) -> Any:
            stack, carry, slot, start = state
            carry = advance(carry, start, stops[number])
            return _with_rows(stack, slot + 1, carry), carry, slot + 1, stops[number]

        def reverse_step(state: Any, row: Any) -> Any:
            (stack, sums, cotangents), ((at, slot, start, first, last), x, of_y) = state, row
            state = stack, _rows(stack, slot), slot, start
            stack, carry, _, start = lax.fori_loop(first, last, keep_next, state)
            given = [*constants, *advance(carry, start, at), *x]
            terms, cotangents, of_x = self.parts(
                vjp_of(self.step, given, [*cotangents, *of_y], own)
            )
            return (stack, jax.tree.map(jnp.add, sums, terms), cotangents), of_x

        zeros = (jnp.zeros_like(x) if is_own else None for x, is_own in zip(args, own, strict=True))
        sums, cotangents, _ = self.parts([*zeros])
        cotangents = [zero if g is None else g for zero, g in zip(cotangents, seeds, strict=False)]
        rows = (*plan.rows.T,), xs, seeds[self.carried :]
        (_, sums, of_init), of_xs = lax.scan(
            reverse_step, (stack, sums, cotangents), rows, reverse=True
        )
        return [g if w else None for g, w in zip([*sums, *of_init, *of_xs], wanted, strict=True)]


class _Reversal(NamedTuple):
    rows: Any
    """For each step: its number; the checkpoint to start from, and that one's step; and the range
    of the `stops` on the way."""
    stops: Any
    """The steps whose carries are kept, each in the next slot."""
    slots: int


def _reversal(schedule: Schedule, length: int) -> _Reversal:
    stack, rows, stops = [0, *schedule.plan(0, length, 0)[0]], [], list[int]()
    slots = len(stack)
    for at in reversed(range(length)):
        while stack[-1] > at:
            stack.pop()
        kept = schedule.plan(stack[-1], at + 1, len(stack) - 1)[0]
        rows.append((at, len(stack) - 1, stack[-1], len(stops), len(stops) + len(kept)))
        stack += kept
        stops += kept
        slots = max(slots, len(stack))
    return _Reversal(np.array(rows[::-1], np.int32), np.array([*stops, 0], np.int32), slots)


def _empty(count: int, likes: Leaves) -> Leaves:
    return [lax.empty((count, *x.shape), x.dtype) for x in likes]


def _rows(arrays: Leaves, at: Any) -> Leaves:
    return [lax.dynamic_index_in_dim(x, at, 0, False, allow_negative_indices=False) for x in arrays]


def _with_rows(arrays: Leaves, at: Any, rows: Leaves) -> Leaves:
    return [
        lax.dynamic_update_index_in_dim(x, row, at, 0, allow_negative_indices=False)
        for x, row in zip(arrays, rows, strict=True)
    ]
