"""A call mapped over leading axes, which is what every framework's vmap becomes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .._base.errors import ArgumentError
from .._base.masks import Mask
from .._base.memory import for_kernel, namespace
from .._base.spec import Array, Spec, accumulator, spec_of
from .call import Call, CustomCall, FrameworkOps, Record, Rows, Target
from .results import Buffers

_FEW_LAUNCHES = 16
"""On a GPU, so many take about as long as a callback."""
_WORTH_PLANNING = 8
"""Planning one launch for a batch takes about as long as running so many examples from Python."""
_CHUNK_BYTES = 4 << 20
"""The most that the examples' own gradients of a shared argument take at one time."""
Sums: TypeAlias = tuple[tuple[int, ...], ...]
"""For each result, the mapped axes that it is summed along. They keep the size 1."""


def mapped(call: Call, depth: int = 1, sums: Sums = ()) -> Mapped:
    """`call` over `depth` more leading axes. An argument that is not mapped has size 1 there."""
    if isinstance(call, Mapped):
        outer = sums or [()] * len(call.sums)
        pairs = zip(outer, call.sums, strict=True)
        sums = tuple((*own, *(axis + depth for axis in inner)) for own, inner in pairs)
        depth, call = call.depth + depth, call.base
    sums = sums or ((),) * len(call.differentiable)
    return call.related(("mapped", depth, sums), lambda: Mapped(call, depth, sums))


class Mapped(Call):
    def __init__(self, base: Call, depth: int, sums: Sums) -> None:
        super().__init__()
        self.base, self.depth, self.sums = base, depth, sums
        self.op, self.differentiable = base.op, base.differentiable
        self.repeatable, self.chooses_record = base.repeatable, base.chooses_record
        self.updates = base.updates

    def __repr__(self) -> str:
        return f"{'vmap(' * self.depth}{self.base!r}{')' * self.depth}"

    def _batch(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple(
            next((x.shape[axis] for x in args if x.shape[axis] != 1), 1)
            for axis in range(self.depth)
        )

    def _examples(self, args: Sequence[Any]) -> list[Spec]:
        return [Spec(x.shape[self.depth :], x.dtype) for x in args]

    def specs(self, inputs: Sequence[Spec]) -> Sequence[Spec]:
        pairs = zip(self._leading(inputs), self.base.specs(self._examples(inputs)), strict=True)
        return [Spec(leading + y.shape, y.dtype) for leading, y in pairs]

    def _leading(self, args: Sequence[Any]) -> list[tuple[int, ...]]:
        """Each result's mapped axes."""
        batch = self._batch(args)
        return [tuple(1 if a in axes else n for a, n in enumerate(batch)) for axes in self.sums]

    def require(self, platform: str) -> None:
        self.base.require(platform)

    def saving(self, inputs: Sequence[Spec]) -> Call:
        base = self.base.saving(self._examples(inputs))
        return self if base is self.base or any(self.sums) else mapped(base, self.depth)

    def forgetting(self, inputs: Sequence[Spec], active: Mask) -> tuple[Call, Mask]:
        if any(self.sums):
            return super().forgetting(inputs, active)
        base, unread = self.base.forgetting(self._examples(inputs), active)
        return mapped(base, self.depth) if any(unread) else self, unread

    def in_place(self, inputs: Sequence[Spec], platform: str) -> Call:
        if any(self.sums) or self.base.has_batching_rules() or self.op.batched:
            return self  # each of those runs it on other shapes
        base, batch = self.base.in_place(self._examples(inputs), platform), self._batch(inputs)
        has_room = all(inputs[at].shape[: self.depth] == batch for at, _ in base.updates)
        return mapped(base, self.depth) if base.updates and has_room else self

    def custom_call(self, inputs: Sequence[Spec], target: Target) -> CustomCall | None:
        if any(self.sums) or self.base.has_batching_rules():
            return None
        is_many = math.prod(self._batch(inputs)) > _FEW_LAUNCHES
        if target == Target("cuda") and is_many and (self.op.batched or self.base.may_run_batch()):
            return None  # Python makes one launch of them all
        one = self.base.custom_call(self._examples(inputs), target)
        return one and one.mapped([*inputs, *self.specs(inputs)], self.depth)

    def rows(self, inputs: Sequence[Spec]) -> Rows | None:
        has_rows = tuple(bool(x.shape[0] != 1) for x in inputs)
        return Rows(has_rows, tuple(0 not in axes for axes in self.sums)) if any(has_rows) else None

    def run(self, inputs: Sequence[Array], buffers: Buffers) -> list[Array]:
        batch, examples = self._batch(inputs), self._examples(inputs)
        specs = self.base.specs(examples)
        outputs = [
            buffers.allocate(i, Spec(leading + y.shape, y.dtype))
            for i, (leading, y) in enumerate(zip(self._leading(inputs), specs, strict=True))
        ]
        if (size := math.prod(batch)) and self._run_once(inputs, examples, outputs):
            return outputs
        if any(self.sums):
            self._sum_by_chunks(inputs, outputs)
        if any(self.sums) or not size:
            return outputs
        xp = namespace(inputs[0])
        if (
            xp is np
            and size >= _WORTH_PLANNING
            and (native := self.native([*map(spec_of, inputs)]))
        ):
            native.run([*map(for_kernel, inputs), *outputs])
            return outputs
        views = [xp.broadcast_to(x, batch + x.shape[self.depth :]) for x in inputs]
        for index in np.ndindex(batch):
            at = (*index, ...)
            _run_into(self.base, [x[at] for x in views], [y[at] for y in outputs])
        return outputs

    def _sum_by_chunks(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        xp, batch = namespace(inputs[0]), self._batch(inputs)
        totals = {
            i: xp.zeros(y.shape, accumulator(y.dtype, math.prod(batch)))
            for i, y in enumerate(outputs)
            if self.sums[i]
        }
        each = sum(
            x.size * x.dtype.itemsize for x in self._examples([*map(outputs.__getitem__, totals)])
        )
        for window in _windows(batch, max(_CHUNK_BYTES // (each or 1), 1)):

            def allocate(i: int, spec: Spec, window: tuple[slice, ...] = window) -> Array:
                return xp.empty(spec.shape, spec.dtype) if i in totals else outputs[i][window]

            chunk = [_part(x, window) for x in inputs]
            terms = mapped(self.base, self.depth).run(chunk, Buffers(allocate))
            for i, total in totals.items():
                _part(total, window)[...] += terms[i].sum(self.sums[i], total.dtype, keepdims=True)
        for i, total in totals.items():
            outputs[i][...] = total

    def _run_once(
        self, inputs: Sequence[Array], examples: Sequence[Spec], outputs: Sequence[Array]
    ) -> bool:
        """One kernel call for the whole batch, where the op allows it."""
        if not (self.op.batched or self.base.may_run_batch()):
            return False
        xp, size = namespace(inputs[0]), math.prod(batch := self._batch(inputs))
        is_sum = [bool(axes) for axes in self.sums]
        if any(
            on and math.prod(y.shape[: self.depth]) > 1
            for on, y in zip(is_sum, outputs, strict=True)
        ):
            return False
        outputs = [
            y.reshape(*[size] * (not on), *y.shape[self.depth :])
            for y, on in zip(outputs, is_sum, strict=True)
        ]
        shared = [math.prod(x.shape[: self.depth]) == 1 for x in inputs]
        flat = [
            x.reshape(1, *s.shape)
            if one
            else xp.broadcast_to(x, batch + s.shape).reshape(size, *s.shape)
            for x, s, one in zip(inputs, examples, shared, strict=True)
        ]
        if not any(is_sum) and self.base.run_batch(flat, outputs):
            return True
        rows = self.base.rows(examples)
        lead = 2  # the batch axis merges with the examples' rows
        if rows is None and self.op.batched:
            # Examples without axes: the batch axis itself can be the rows.
            lead = 1
            trial = [
                s if one else Spec(x.shape, x.dtype)
                for x, s, one in zip(flat, examples, shared, strict=True)
            ]
            rows = _rows_if_valid(self.base, trial, outputs)
        if rows is None or any(map(operator.eq, rows.outputs, is_sum)):
            return False
        if not all(r or one for r, one in zip(rows.inputs, shared, strict=True)):
            return False

        def merged(x: Array) -> Array:
            return x.reshape(math.prod(x.shape[:lead]), *x.shape[lead:])

        args = [
            merged(xp.broadcast_to(x, (size, *x.shape[1:]))) if r else x[0, ...]
            for x, r in zip(flat, rows.inputs, strict=True)
        ]
        results = [y if on else merged(y) for y, on in zip(outputs, is_sum, strict=True)]
        _run_into(self.base, args, results)
        return True

    def keeps(self, pushforward: bool = False) -> tuple[Mask, Mask]:
        return self.base.keeps(pushforward)

    def _inside(self, tracer: FrameworkOps, arrays: Sequence[Array | None]) -> _MappedOps:
        batch = self._batch([tracer.spec(x) for x in arrays if x is not None])
        return _MappedOps(tracer, batch, any(self.sums))

    def pullback(
        self, tracer: FrameworkOps, record: Record, cotangents: Sequence[Array | None], active: Mask
    ) -> list[Array | None]:
        inside = self._inside(tracer, record.inputs)
        grads = self.base.pullback(inside, record, cotangents, active)
        return inside.finish(grads, [tuple(x.shape[: self.depth]) for x in record.inputs])

    def pushforward(
        self, tracer: FrameworkOps, record: Record, tangents: Sequence[Array | None]
    ) -> list[Array | None]:
        inside = self._inside(tracer, record.inputs)
        leading = self._leading([tracer.spec(x) for x in record.inputs])
        return inside.finish(self.base.pushforward(inside, record, tangents), leading)


def _windows(batch: tuple[int, ...], most: int) -> Iterator[tuple[slice, ...]]:
    """Contiguous parts of the batch, each of at `most` so many examples."""
    if 0 in batch:
        return
    axis = next(a for a in range(len(batch)) if math.prod(batch[a + 1 :]) <= most)
    step = most // math.prod(batch[axis + 1 :])
    for outer in np.ndindex(batch[:axis]):
        for start in range(0, batch[axis], step):
            yield (*(slice(i, i + 1) for i in outer), slice(start, start + step))


def _part(x: Array, window: tuple[slice, ...]) -> Array:
    return x[tuple(slice(None) if n == 1 else s for s, n in zip(window, x.shape, strict=False))]


def _rows_if_valid(call: Call, trial: Sequence[Spec], outputs: Sequence[Array]) -> Rows | None:
    """The rows of `call` on `trial`, if that gives the very shapes of the mapped call."""
    try:
        rows = call.rows(trial)
    except ArgumentError:
        return None
    return rows if [y.shape for y in call.specs(trial)] == [y.shape for y in outputs] else None


def _run_into(call: Call, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    call.run(inputs, Buffers(lambda index, _: outputs[index]))


@dataclass
class _MappedOps:
    """Shows the base call one example, while it acts on all of them.

    A derivative is one call. That is put off, and its results stand as their positions, until
    `finish` knows which of them are to be summed.
    """

    outer: FrameworkOps
    batch: tuple[int, ...]
    always_sums: bool
    """By a call, and never by the framework, whose own ops may be switched off in a rule."""
    pending: tuple[Call, Sequence[Array]] | None = None

    def apply(self, call: Call, args: Sequence[Array]) -> Sequence[Array]:
        assert self.pending is None
        self.pending = call, args
        return range(len(call.differentiable))

    def spec(self, x: Array) -> Spec:
        spec = self.outer.spec(x)
        return Spec(spec.shape[len(self.batch) :], spec.dtype)

    def zeros(self, spec: Spec, like: Array) -> Array:
        leading = self.outer.spec(like).shape[: len(self.batch)]
        return self.outer.zeros(Spec(leading + spec.shape, spec.dtype), like)

    def finish(
        self, positions: Sequence[int | None], leading: Sequence[tuple[int, ...]]
    ) -> list[Array | None]:
        """The results at these `positions`, each summed or repeated to its `leading` axes."""
        if self.pending is None:
            return [None] * len(positions)
        (base, args), depth = self.pending, len(self.batch)
        call, wanted = mapped(base, depth), dict(zip(positions, leading, strict=True))
        specs = call.specs([self.outer.spec(x) for x in args])
        own = specs[0].shape[:depth]
        sums = tuple(
            tuple(a for a, n in enumerate(wanted.get(i, own)) if n == 1 and own[a] != 1)
            for i in range(len(specs))
        )
        is_costly = any(axes and _is_costly(y, depth) for axes, y in zip(sums, specs, strict=True))
        if is_costly or self.always_sums:
            results = self.outer.apply(mapped(base, depth, sums), args)
        else:
            pairs = zip(self.outer.apply(call, args), sums, strict=True)
            results = [y.sum(axis=axes, keepdims=True) if axes else y for y, axes in pairs]
        return [
            None if i is None else self._repeated(results[i], own, wanted[i]) for i in positions
        ]

    def _repeated(self, y: Array, own: tuple[int, ...], leading: tuple[int, ...]) -> Array:
        """Along an axis that none of the call's arguments has, all examples give the same."""
        for n, size, wanted in zip(own, self.batch, leading, strict=True):
            y = y * size if n == 1 and wanted == 1 and size != 1 else y
        if tuple(y.shape[: len(leading)]) == leading:
            return y
        spec = self.spec(y)
        return y + self.outer.zeros(Spec(leading + spec.shape, spec.dtype), y)


def _is_costly(terms: Spec, depth: int) -> bool:
    """Whether a framework's own sum of them would take much memory, or might stall."""
    if not all(isinstance(n, int) for n in terms.shape):
        return True
    is_long = accumulator(terms.dtype, math.prod(terms.shape[:depth])) != terms.dtype
    return is_long or terms.size * terms.dtype.itemsize > _CHUNK_BYTES
