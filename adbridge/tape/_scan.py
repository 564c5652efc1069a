"""`scan` on the tape. As in a checkpoint, the backward pass repeats the recorded operations, and
never calls the step again."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from .._base.binomial import Checkpoints
from .._base.memory import is_kernel_array, namespace, on_device_of
from .._base.progress import Progress
from .._base.spec import Array
from .._frameworks.loop import Leaves, Loop
from ._checkpoint import Operation, Origin, Record, Scope, replay
from ._engine import Box, Pull, Trace, plain, recorder
from ._forms import OnLastAxes

_Carry: TypeAlias = dict[Origin, Array]
"""Its values in one trace, by their origins."""
_copy = OnLastAxes(lambda a: a.copy(), lambda g, _: g)


def scan(loop: Loop) -> tuple[Leaves, Leaves]:
    carry = [x.copy() if is_kernel_array(x) else x for x in loop.init]  # a step may write to it
    loop.require_room([*map(_bytes, carry)])
    if not loop.length:  # one step shows the shapes
        zeros = [namespace(plain(x)).zeros(x.shape[1:], x.dtype) for x in loop.xs]
        final, ys = loop.init, [loop.step(carry, zeros)[1]]
        return final, loop.stacked(ys, lambda rows: _stack(rows)[:0])
    scope, ys = _LoopScope(recorder.get(), loop), []
    token = recorder.set(scope)
    try:
        for at in loop.steps():
            scope.begin_step(at, carry)
            carry, y = loop.step(carry, [x[at] for x in loop.xs])
            scope.end_step(carry)
            ys.append([_copy(v) if getattr(v, "shape", ()) else v for v in y])  # not a field's view
    finally:
        recorder.reset(token)
    return carry, loop.stacked(ys, _stack)


def _stack(rows: Sequence[Any]) -> Array:
    like = plain(rows[-1])
    if not is_kernel_array(like):
        return np.stack(rows)
    with on_device_of(like):
        return np.stack(
            [y if hasattr(y, "shape") else namespace(like).array(y, like.dtype) for y in rows]
        )


def _bytes(x: Any) -> int:
    return getattr(plain(x), "nbytes", 0) if hasattr(x, "shape") else 0


def _boxes(x: Any) -> Iterator[Box]:
    """A tangent may be in a trace too."""
    if isinstance(x, Box):
        yield x
        yield from _boxes(x._inner)
        yield from _boxes(x._link)


class _LoopScope(Scope):
    is_loop = True

    def __init__(self, outer: Any, loop: Loop) -> None:
        super().__init__(outer)
        self._sizes, self._at = (loop.length, loop.memory), 0
        self._loops: dict[Trace, _Steps] = {}

    def keeper(self, trace: Trace) -> _Steps:
        if trace not in self._loops:
            self._loops[trace] = _Steps(*self._sizes)
            self._loops[trace].begin_step(self._at, {})
        return self._loops[trace]

    def begin_step(self, at: int, carry: Leaves) -> None:
        self._at = at
        for trace, steps in self._loops.items():
            boxes = (box for x in carry for box in _boxes(x) if box._trace is trace and box._link)
            steps.begin_step(at, {(x._link[0].time, x._link[1]): x._inner for x in boxes})

    def end_step(self, carry: Leaves) -> None:
        for steps in self._loops.values():
            steps.end_step(sum(map(_bytes, carry)))


class _Steps:
    """A loop's operations in one trace."""

    def __init__(self, length: int, memory: int) -> None:
        self._checkpoints = Checkpoints[_Carry](length, memory, {})
        self._operations: dict[int, dict[int, Operation]] = {}
        """By their steps, and then by their nodes' times."""
        self._carried: dict[int, tuple[Origin, ...]] = {}
        """The origins of each step's carry."""
        self._pulls: dict[int, Record] = {}
        self._at = self._made = 0
        self._progress: Progress | None = None

    def begin_step(self, at: int, carry: _Carry) -> None:
        """Only what the loop has made can be made again. An operation keeps its other arguments."""
        before, made = self._carried.get(at - 1, ()), self._operations.get(at - 1, ())
        own = {origin: x for origin, x in carry.items() if origin[0] in made or origin in before}
        self._checkpoints.offer(at, lambda: own)
        self._at, self._made = at, 0
        self._operations[at], self._carried[at], self._pulls[at] = {}, (*own,), Record()

    def add(self, time: int, operation: Operation, results: Sequence[Array]) -> Pull:
        at, own = self._at, self._operations[self._at]
        own[time] = operation.without(
            lambda origin: origin[0] in own or origin in self._carried[at]
        )
        self._made += sum(map(_bytes, results))
        if at >= self._checkpoints.first_recorded:
            self._pulls[at].add(time, operation, results)
        return functools.partial(self._pull, at, time)

    def end_step(self, carry_bytes: int) -> None:
        """A pullback may hold any of the step's results."""
        self._checkpoints.measure(carry_bytes, self._made)
        if next(iter(self._pulls), self._at) < (first := self._checkpoints.first_recorded):
            self._pulls = {at: pulls for at, pulls in self._pulls.items() if at >= first}

    def _pull(
        self, at: int, time: int, cotangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        if time not in self._pulls.get(at, ()):
            self._rewind(at)
        return self._pulls[at][time](cotangents)

    def _rewind(self, last: int) -> None:
        self._pulls, progress = {}, self._progress or Progress()
        start, carry = self._checkpoints.rewind(last)
        self._progress = progress if self._checkpoints.first_recorded else None
        try:
            for at in range(start, last + 1):
                progress.show(lambda: f"scan's backward, {last:,} steps to go")
                self._checkpoints.offer(at, lambda: carry)  # noqa: B023
                values, record = (
                    {**carry},
                    Record() if at >= self._checkpoints.first_recorded else None,
                )
                replay(self._operations.get(at, {}).items(), values, record)
                self._pulls |= {} if record is None else {at: record}
                carry = {origin: values[origin] for origin in self._carried.get(at + 1, ())}
        except BaseException:
            self._progress = None
            raise
        finally:
            if not self._progress:
                progress.erase()
