"""`checkpoint`: the backward pass computes a function's intermediate values again.

It repeats the recorded operations, and never calls the function a second time. So closures, control
flow and random numbers are as they were in the forward pass.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from .._base.spec import Array
from ._engine import Node, Primitive, Pull, Trace, apply, recorder

T = TypeVar("T")
Origin: TypeAlias = tuple[int, int]
"""A value's node's time, and which of its results it is."""


def checkpoint(f: Callable[..., T]) -> Callable[..., T]:
    """`f`, such that reverse mode keeps only its inputs and constants."""

    @functools.wraps(f, updated=())
    def checkpointed(*args: Any, **keywords: Any) -> T:
        token = recorder.set(Scope(recorder.get()))
        try:
            return f(*args, **keywords)
        finally:
            recorder.reset(token)

    return checkpointed


class Operation(NamedTuple):
    primitive: Primitive
    args: Sequence[Any]
    origins: Sequence[Origin | None]
    """Of the active arguments."""
    nesting: tuple[int, ...]
    """The levels of the further checkpoints that it is in, from the outside."""

    def without(self, is_made_again: Callable[[Origin], bool]) -> Operation:
        pairs = zip(self.args, self.origins, strict=True)
        return self._replace(args=[None if at and is_made_again(at) else x for x, at in pairs])


class Record(dict[int, Pull]):
    """The pullbacks of some operations, by their nodes' times."""

    def __init__(self) -> None:
        self._nested: dict[int, _Segment] = defaultdict(_Segment)

    def add(self, time: int, operation: Operation, results: Sequence[Array]) -> None:
        primitive, args, origins, nesting = operation
        if nesting:
            inner = operation._replace(nesting=nesting[1:])
            self[time] = self._nested[nesting[0]].add(time, inner, results)
        else:
            self[time] = primitive.pullback(args, results, (*map(bool, origins),))


def replay(
    operations: Iterable[tuple[int, Operation]], values: dict[Origin, Array], record: Record | None
) -> None:
    """It adds their results to the `values`."""
    for time, operation in operations:
        pairs = zip(operation.args, operation.origins, strict=True)
        args = [values[origin] if origin and x is None else x for x, origin in pairs]
        results = apply(operation.primitive, args)
        values |= {(time, at): y for at, y in enumerate(results)}
        if record is not None:
            record.add(time, operation._replace(args=args), results)


class Keeper(Protocol):
    def add(self, time: int, operation: Operation, results: Sequence[Array]) -> Pull: ...


class Scope:
    """One call of a checkpointed function."""

    is_loop = False

    def __init__(self, outer: Any) -> None:
        self.level = Trace(forward=False).level
        self._outer: tuple[Scope, ...] = (*outer._outer, outer) if outer else ()
        self._segments: dict[Trace, _Segment] = defaultdict(_Segment)

    def keeper(self, trace: Trace) -> Keeper:
        return self._segments[trace]

    def defer(
        self,
        trace: Trace,
        node: Node,
        primitive: Primitive,
        args: Sequence[Any],
        results: Sequence[Array],
    ) -> bool:
        # A differentiation that began inside a checkpoint also ends there.
        scopes = [scope for scope in (*self._outer, self) if scope.level > trace.level]
        if not scopes or not getattr(primitive, "repeatable", True):
            return False
        # The outermost loop keeps to its budget, which a checkpoint around it would not.
        first = next((scope for scope in scopes if scope.is_loop), scopes[0])
        nesting = (x.level for x in scopes if x.level > first.level and not x.is_loop)
        origins = [edge and (edge[0].time, edge[1]) for edge in node.edges]
        operation = Operation(primitive, args, origins, (*nesting,))
        node.pull = first.keeper(trace).add(node.time, operation, results)
        return True


class _Segment:
    """Operations in their order, by their nodes' times, without the values that they made."""

    def __init__(self) -> None:
        self._operations: dict[int, Operation] = {}
        self._record: dict[int, Pull] = {}

    def add(self, time: int, operation: Operation, results: Sequence[Array]) -> Pull:
        self._operations[time] = operation.without(lambda origin: origin[0] in self._operations)
        return functools.partial(self._pull, time)

    def _pull(self, time: int, cotangents: Sequence[Array | None]) -> Sequence[Array | None]:
        while (pull := self._record.pop(time, None)) is None:
            record = Record()
            replay(takewhile(lambda x: x[0] <= time, self._operations.items()), {}, record)
            self._record = {**record}
        return pull(cotangents)
