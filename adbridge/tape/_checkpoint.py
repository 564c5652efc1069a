"""`checkpoint`: the backward pass computes a function's intermediate values again.

It repeats the recorded operations, and never calls the function a second time. So closures, control
flow and random numbers are as they were in the forward pass.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from .._base.spec import Array
from ._engine import Node, Primitive, Pull, Trace, apply, recorder

T = TypeVar("T")


def checkpoint(f: Callable[..., T]) -> Callable[..., T]:
    """`f`, such that reverse mode keeps only its inputs and constants."""

    @functools.wraps(f, updated=())
    def checkpointed(*args: Any, **keywords: Any) -> T:
        token = recorder.set(_Scope(recorder.get()))
        try:
            return f(*args, **keywords)
        finally:
            recorder.reset(token)

    return checkpointed


class _Step(NamedTuple):
    primitive: Primitive
    args: Sequence[Any]
    origins: Sequence[tuple[int, int] | None]
    """For each active argument, its node's time and which result it is."""
    nesting: tuple[int, ...]
    """The levels of the further checkpoints that it is in, from the outside."""


class _Scope:
    """One call of a checkpointed function."""

    def __init__(self, outer: Any) -> None:
        self.level = Trace(forward=False).level
        self._outer: tuple[_Scope, ...] = (*outer._outer, outer) if outer else ()
        self._segments: dict[Trace, _Segment] = defaultdict(_Segment)

    def defer(self, trace: Trace, node: Node, primitive: Primitive, args: Sequence[Any]) -> bool:
        # A differentiation that began inside a checkpoint also ends there.
        scopes = [scope for scope in (*self._outer, self) if scope.level > trace.level]
        if not scopes or not getattr(primitive, "repeatable", True):
            return False
        origins = [edge and (edge[0].time, edge[1]) for edge in node.edges]
        step = _Step(primitive, args, origins, tuple(scope.level for scope in scopes[1:]))
        node.pull = scopes[0]._segments[trace].add(node.time, step)
        return True


class _Segment:
    """Operations in their order, by their nodes' times, without the values that they made."""

    def __init__(self) -> None:
        self._steps: dict[int, _Step] = {}
        self._pulls: dict[int, Pull] = {}

    def add(self, time: int, step: _Step) -> Pull:
        pairs = zip(step.args, step.origins, strict=True)
        kept = [None if origin and origin[0] in self._steps else x for x, origin in pairs]
        self._steps[time] = step._replace(args=kept)
        return functools.partial(self._pull, time)

    def _pull(self, time: int, cotangents: Sequence[Array | None]) -> Sequence[Array | None]:
        while (pull := self._pulls.pop(time, None)) is None:
            self._replay(time)
        return pull(cotangents)

    def _replay(self, last: int) -> None:
        values: dict[int, Sequence[Array]] = {}
        nested: dict[int, _Segment] = defaultdict(_Segment)
        for time, (primitive, kept, origins, nesting) in self._steps.items():
            if time > last:
                return
            args = [
                values[origin[0]][origin[1]] if origin and origin[0] in values else x
                for x, origin in zip(kept, origins, strict=True)
            ]
            values[time] = apply(primitive, args)
            if nesting:
                step = _Step(primitive, args, origins, nesting[1:])
                self._pulls[time] = nested[nesting[0]].add(time, step)
            else:
                active = tuple(origin is not None for origin in origins)
                self._pulls[time] = primitive.pullback(args, values[time], active)
