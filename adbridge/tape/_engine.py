"""Tracing in both modes and under vmap, to any depth, and the backward pass. It has no rules."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np

from .._base.errors import ArgumentError
from .._base.memory import namespace
from .._base.spec import Array, DType, accumulator, is_inexact
from ._snapshots import Snapshots

Pull: TypeAlias = Callable[[Sequence[Array | None]], Sequence[Array | None]]
_clock = itertools.count(1)


class Primitive(Protocol):
    """Its derivative methods get values of the enclosing traces, so they must be traceable.

    It may have `batch(args, mapped, size)`, where the `mapped` arguments and all results have a
    leading axis of that size; without, vmap is a loop. With `repeatable = False`, a checkpoint does
    not evaluate it again. Its pullback gets copies of the constant arguments, or only of those
    whose positions `keeps(active)` gives.
    """

    def evaluate(self, args: Sequence[Any]) -> Sequence[Array]: ...

    def pullback(
        self, args: Sequence[Any], results: Sequence[Array], active: tuple[bool, ...]
    ) -> Pull:
        """A function from cotangents to gradients that holds only what it needs."""

    def pushforward(
        self, args: Sequence[Any], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]: ...


class Trace:
    """One differentiation, or one vmap over `size` examples. A later one is nested inside an
    earlier, and has a higher level."""

    __slots__ = ("forward", "level", "live", "size", "snapshots")

    def __init__(self, forward: bool, level: int | None = None, size: int | None = None) -> None:
        self.forward, self.size = forward, size
        self.level = next(_clock) if level is None else level
        self.live, self.snapshots = True, Snapshots()

    def __enter__(self) -> Trace:
        return self

    def __exit__(self, *_: object) -> None:
        self.live, self.snapshots = False, Snapshots()


CONSTANT = Trace(forward=True, level=0)
MAPPED = object()
"""The link of a box under vmap, whose inner value has one more leading axis."""


class Node:
    """A recorded operation. An edge is a node and the index of one of its results."""

    __slots__ = ("edges", "pull", "time", "width")

    def __init__(self, pull: Pull | None, edges: Sequence[Edge | None], width: int) -> None:
        self.pull, self.edges, self.width, self.time = pull, edges, width, next(_clock)


Edge: TypeAlias = tuple[Node, int]


class Recorder(Protocol):
    def defer(
        self,
        trace: Trace,
        node: Node,
        primitive: Primitive,
        args: Sequence[Any],
        results: Sequence[Array],
    ) -> bool:
        """Whether it has given the node a `pull` of its own."""


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
"""The innermost checkpoint or loop."""


class Patch:
    """A gradient that is zero but for one part. The backward pass gathers these, as a whole array
    for each would make a loop over rows take quadratic time."""

    size: int
    whole_size: int

    @staticmethod
    def total(patches: Sequence[Any]) -> Array:
        raise NotImplementedError


class _Sum:
    """The cotangents that have reached one value: some patches, and the sum of all others."""

    __slots__ = ("dense", "dtype", "patches", "size", "terms")

    def __init__(self) -> None:
        self.dense: Array | None = None
        self.patches: list[Patch] = []
        self.size = self.terms = 0

    def add(self, cotangent: Any) -> None:
        if isinstance(cotangent, Patch):
            self.patches.append(cotangent)
            self.size += cotangent.size + 1
            if self.size > cotangent.whole_size:  # so that they take no more memory than the array
                self._add_patches()
            return
        self.terms += 1
        if self.dense is None:
            self.dense, self.dtype = cotangent, cotangent.dtype
            return
        if self.terms > 2 and (wide := accumulator(self.dtype, self.terms)) != self.dense.dtype:
            self.dense = self.dense.astype(wide)
        self.dense = self.dense + cotangent

    def _add_patches(self) -> None:
        if patches := self.patches:
            self.patches, self.size = [], 0
            self.add(patches[0].total(patches))

    def total(self) -> Array:
        self._add_patches()
        assert self.dense is not None
        return self.dense if self.dense.dtype == self.dtype else self.dense.astype(self.dtype)


class Box:
    """A value in a trace. `_link` is its tangent or its edge; `None` if it is constant there."""

    __slots__ = ("__weakref__", "_inner", "_link", "_trace")
    _made_as: ClassVar[type[Box]]
    _inner: Any
    _link: Any
    _trace: Trace

    def __init_subclass__(cls) -> None:
        if not hasattr(Box, "_made_as"):
            Box._made_as = cls

    @property
    def shape(self) -> tuple[int, ...]:
        return self._inner.shape[1:] if self._link is MAPPED else self._inner.shape

    @property
    def dtype(self) -> DType:
        return self._inner.dtype


def box(inner: Any, trace: Trace, link: Any) -> Any:
    made = object.__new__(Box._made_as)
    made._inner, made._trace, made._link = inner, trace, link
    return made


def plain(x: Any) -> Any:
    """The array under all traces."""
    while isinstance(x, Box):
        x = x._inner
    return x


def constant(x: Any) -> Any:
    """The value with no derivative. It is a plain array, unless it varies under vmap."""
    while isinstance(x, Box):
        if x._link is MAPPED:
            return box(constant(x._inner), x._trace, MAPPED)
        x = x._inner
    return x


def is_traced(x: Any) -> bool:
    while isinstance(x, Box):
        if x._trace is not CONSTANT:
            return True
        x = x._inner
    return False


def is_recorded(x: Any) -> bool:
    """Whether a backward pass may come to it."""
    while isinstance(x, Box):
        if not x._trace.forward and x._link is not None and x._link is not MAPPED:
            return True
        x = x._inner
    return False


def require_live(trace: Trace) -> None:
    if not trace.live:
        raise ArgumentError(
            "adbridge.tape: a Variable was used after the grad, vjp, jvp or vmap that made it had "
            "returned. Pass it out with has_aux=True, or keep its .value."
        )


_change: ContextVar[Callable[[Array], Array] | None] = ContextVar("change", default=None)


@contextmanager
def changing_operands(change: Callable[[Array], Array] | None) -> Iterator[None]:
    """Meanwhile every array that a primitive is given goes through `change` first."""
    token = _change.set(change)
    try:
        yield
    finally:
        _change.reset(token)


def is_changing_operands() -> bool:
    return _change.get() is not None


def apply(primitive: Primitive, args: Sequence[Any]) -> Sequence[Array]:
    if change := _change.get():
        with changing_operands(None):
            return apply(primitive, [change(y) if hasattr(y, "shape") else y for y in args])
    trace: Trace | None = None
    for x in args:
        if isinstance(x, Box) and (trace is None or x._trace.level > trace.level):
            trace = x._trace
    if trace is None:
        return primitive.evaluate(args)
    if not trace.live:
        require_live(trace)
    inner, links, active, nested = [*args], [None] * len(args), [False] * len(args), False
    for i, x in enumerate(args):
        if isinstance(x, Box):
            if x._trace is trace:
                inner[i], links[i], active[i] = x._inner, x._link, x._link is not None
            nested = nested or isinstance(inner[i], Box)
    if trace.size is not None:
        rule = getattr(primitive, "batch", None) or functools.partial(by_example, primitive)
        return [box(y, trace, MAPPED) for y in rule(inner, active, trace.size)]
    results = apply(primitive, inner) if nested else primitive.evaluate(inner)
    varies = [is_inexact(y.dtype) for y in results]
    if True not in active or True not in varies:
        return [box(y, trace, None) for y in results]
    if trace.forward:
        tangents = primitive.pushforward(inner, results, links)
        return [box(y, trace, t) for y, t in zip(results, tangents, strict=True)]
    node, checkpoint = Node(None, links, len(results)), recorder.get()
    if False in active:
        keeps = None if checkpoint else getattr(primitive, "keeps", None)
        for i in keeps(active) if keeps else range(len(inner)):
            if not (isinstance(x := args[i], Box) and x._trace.level == trace.level):
                inner[i] = _snapshot(inner[i], trace.snapshots)
    if checkpoint is None or not checkpoint.defer(trace, node, primitive, inner, results):
        node.pull = primitive.pullback(inner, results, tuple(active))
    if len(results) == 1:
        return (box(results[0], trace, (node, 0)),)
    return [box(y, trace, (node, i) if varies[i] else None) for i, y in enumerate(results)]


def _snapshot(x: Any, snapshots: Snapshots) -> Any:
    """What an outer differentiation follows is its own to guard."""
    if not isinstance(x, Box):
        return snapshots.of(x)
    if x._link is not None and not x._trace.forward:
        return x
    return box(_snapshot(x._inner, snapshots), x._trace, x._link)


def by_example(
    primitive: Primitive, args: Sequence[Any], mapped: Sequence[bool], size: int
) -> Sequence[Array]:
    """The batching rule that is always right: a loop. With no examples, zeros give the shapes."""

    def example(x: Any, i: int) -> Array:
        return x[i] if size else namespace(plain(x)).zeros(x.shape[1:], x.dtype)

    pairs = [*zip(args, mapped, strict=True)]
    rows = [
        apply(primitive, [example(x, i) if is_mapped else x for x, is_mapped in pairs])
        for i in range(size or 1)
    ]
    return [np.stack(column)[:size] for column in zip(*rows, strict=True)]


def transposed(
    linear: Callable[[Array], Sequence[Array | None]], zero: Array, seeds: Sequence[Array | None]
) -> Array | None:
    """The adjoint of a linear function of arrays like `zero`, at its results' cotangents."""
    with Trace(forward=False) as trace:
        source = Node(None, (), 1)
        results = linear(box(zero, trace, (source, 0)))
    pairs = zip(results, seeds, strict=True)
    return backward(
        [(y._link, g) for y, g in pairs if y is not None and g is not None], source, True
    )[0]


def backward(
    seeds: Sequence[tuple[Edge, Array]], source: Node, release: bool
) -> Sequence[Array | None]:
    """The cotangents that reach `source`. With `release`, each node frees its values once used."""
    pending: dict[Node, list[Array | None]] = {}
    latest_first: list[tuple[int, Node]] = []
    summed: set[Node] = set()

    def send(edge: Edge, cotangent: Array) -> None:
        node, index = edge
        slots = pending.get(node)
        if slots is None:
            slots = pending[node] = [None] * node.width
            heapq.heappush(latest_first, (-node.time, node))
        earlier = slots[index]
        if earlier is None and not isinstance(cotangent, Patch):
            slots[index] = cotangent
            return
        if type(earlier) is not _Sum:
            total = slots[index] = _Sum()
            summed.add(node)
            if earlier is not None:
                total.add(earlier)
            earlier = total
        earlier.add(cotangent)

    for edge, cotangent in seeds:
        send(edge, cotangent)
    while latest_first:
        node = heapq.heappop(latest_first)[1]
        if node in summed:
            summed.remove(node)
            pending[node] = [g.total() if type(g) is _Sum else g for g in pending[node]]
        if node is source:
            return pending[node]
        assert node.pull is not None
        for parent, grad in zip(node.edges, node.pull(pending.pop(node)), strict=True):
            if parent is not None and grad is not None:
                send(parent, grad)
        if release:
            node.pull, node.edges = None, ()
    return [None] * source.width
