"""Binomial checkpointing: which carries of a long loop to keep, so that it can be reversed in
little memory. The method is Griewank and Walther's *revolve*.

A step is *advanced* to get its carry, or *recorded* to get what its backward reads. The memory that
no checkpoint takes is used to record a run of several steps at once.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from typing import Generic, TypeVar

State = TypeVar("State")


class Schedule:
    """For so many bytes in all, for a carry, and for the record of a step."""

    def __init__(self, length: int, memory: int, carry: int, record: int) -> None:
        slots = max(1, min(memory // max(carry, 1) - 1, length))  # one more carry is in use
        free = (memory - carry * (depth + 1) for depth in range(slots))
        self._reach = [[max(1, room // record) if record else length for room in free]]
        """Checkpoint `d` serves `_reach[r][d]` steps, if each may be advanced `r` times."""

    def _after_split(self, row: list[int], depth: int) -> int:
        """The steps after a split are recorded at once, or begin with a checkpoint of their own."""
        return max([self._reach[0][depth], *row[depth + 1 : depth + 2]])

    def plan(self, start: int, stop: int, depth: int) -> tuple[list[int], int]:
        """To reverse the steps from `start`, which checkpoint `depth` has, to before `stop`. Gives
        the steps whose carries to keep on the way, and the first one to record."""
        reach, kept = self._reach, []
        depth = min(depth, len(reach[0]) - 1)
        while stop - start > reach[0][depth]:
            while reach[-1][depth] < stop - start:
                reach.append(row := [*reach[-1]])
                for at in reversed(range(len(row))):
                    row[at] += self._after_split(row, at)
            row = reach[bisect_left(reach, stop - start, key=lambda row: row[depth]) - 1]
            start += min(row[depth], stop - start - self._after_split(row, depth))
            if stop - start > reach[0][depth]:
                kept.append(start)
                depth += 1
        return kept, start


class Checkpoints(Generic[State]):
    """The stack of a loop whose steps run one by one, and show their sizes only as they run."""

    def __init__(self, length: int, memory: int, first: State) -> None:
        self._length, self._memory, self._stop = length, memory, length
        self._stack = [(0, first)]
        self._sizes = 0, 0
        self._schedule = Schedule(1, 0, 0, 0)
        self._wanted: set[int] = set()
        self.first_recorded = 0

    def measure(self, carry: int, record: int) -> None:
        """Takes note of a step's bytes in the first run, which may put `first_recorded` later."""
        sizes = max(carry, self._sizes[0]), max(record, self._sizes[1])
        if sizes != self._sizes and sizes[1] * self._length > self._memory:
            self._schedule = Schedule(self._length, self._memory, *sizes)
            self._plan()
        self._sizes = sizes

    def _plan(self) -> None:
        start, depth = self._stack[-1][0], len(self._stack) - 1
        kept, self.first_recorded = self._schedule.plan(start, self._stop, depth)
        self._wanted = {*kept}

    def offer(self, step: int, state: Callable[[], State]) -> None:
        """Before each step of any run."""
        if step in self._wanted:
            self._stack.append((step, state()))

    def rewind(self, step: int) -> tuple[int, State]:
        """Where a run begins that is to end with the record of this step."""
        is_new_pass = step >= self._stop  # the stack is of no use for the steps before its own end
        while self._stack[1:] and (is_new_pass or self._stack[-1][0] > step):
            self._stack.pop()
        self._stop = step + 1
        self._plan()
        return self._stack[-1]
