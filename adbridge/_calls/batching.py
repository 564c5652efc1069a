"""A call mapped over leading axes, which is what every framework's vmap becomes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._base.errors import ArgumentError
from .._base.masks import Mask
from .._base.memory import for_kernel, namespace
from .._base.spec import Array, Spec, spec_of
from .call import Call, FrameworkOps, Native, Record, Rows
from .results import Buffers

_WORTH_PLANNING = 8
"""Planning one launch for a batch takes about as long as running so many examples from Python."""


def mapped(call: Call, depth: int = 1) -> Mapped:
    """`call` over `depth` more leading axes. An argument that is not mapped has size 1 there."""
    if isinstance(call, Mapped):
        return mapped(call.base, call.depth + depth)
    return call.related(("mapped", depth), lambda: Mapped(call, depth))


class Mapped(Call):
    def __init__(self, base: Call, depth: int) -> None:
        super().__init__()
        self.base, self.depth = base, depth
        self.op, self.differentiable = base.op, base.differentiable
        self.repeatable = base.repeatable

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
        batch = self._batch(inputs)
        return [Spec(batch + y.shape, y.dtype) for y in self.base.specs(self._examples(inputs))]

    def require(self, platform: str) -> None:
        self.base.require(platform)

    def native(self, inputs: Sequence[Spec]) -> Native | None:
        one = None if self.base.has_batching_rules() else self.base.native(self._examples(inputs))
        return one and one.mapped([*inputs, *self.specs(inputs)], self.depth)

    def rows(self, inputs: Sequence[Spec]) -> Rows | None:
        has_rows = tuple(bool(x.shape[0] != 1) for x in inputs)
        return Rows(has_rows, (True,) * len(self.differentiable)) if any(has_rows) else None

    def run(self, inputs: Sequence[Array], buffers: Buffers) -> list[Array]:
        batch, examples = self._batch(inputs), self._examples(inputs)
        specs = self.base.specs(examples)
        outputs = [buffers.allocate(i, Spec(batch + y.shape, y.dtype)) for i, y in enumerate(specs)]
        size = math.prod(batch)
        if size == 0:
            return outputs
        flat_outputs = [y.reshape(size, *s.shape) for y, s in zip(outputs, specs, strict=True)]
        if self._run_once(inputs, examples, flat_outputs):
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

    def _run_once(
        self, inputs: Sequence[Array], examples: Sequence[Spec], outputs: Sequence[Array]
    ) -> bool:
        """One kernel call for the whole batch, where the op allows it."""
        if not (self.op.batched or self.base.may_run_batch()):
            return False
        xp, batch, size = namespace(inputs[0]), self._batch(inputs), len(outputs[0])
        shared = [math.prod(x.shape[: self.depth]) == 1 for x in inputs]
        flat = [
            x.reshape(1, *s.shape)
            if one
            else xp.broadcast_to(x, batch + s.shape).reshape(size, *s.shape)
            for x, s, one in zip(inputs, examples, shared, strict=True)
        ]
        if self.base.run_batch(flat, outputs):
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
        if rows is None or not all(rows.outputs):
            return False
        if not all(r or one for r, one in zip(rows.inputs, shared, strict=True)):
            return False

        def merged(x: Array) -> Array:
            return x.reshape(math.prod(x.shape[:lead]), *x.shape[lead:])

        args = [
            merged(xp.broadcast_to(x, (size, *x.shape[1:]))) if r else x[0, ...]
            for x, r in zip(flat, rows.inputs, strict=True)
        ]
        _run_into(self.base, args, [merged(y) for y in outputs])
        return True

    def keeps(self, pushforward: bool = False) -> tuple[Mask, Mask]:
        return self.base.keeps(pushforward)

    def _inside(self, tracer: FrameworkOps, arrays: Sequence[Array | None]) -> _MappedOps:
        batch = self._batch([tracer.spec(x) for x in arrays if x is not None])
        return _MappedOps(tracer, batch)

    def pullback(
        self, tracer: FrameworkOps, record: Record, cotangents: Sequence[Array | None], active: Mask
    ) -> list[Array | None]:
        inside = self._inside(tracer, record.inputs)
        grads = self.base.pullback(inside, record, cotangents, active)
        for i, (x, g) in enumerate(zip(record.inputs, grads, strict=True)):
            if g is not None:
                axes = tuple(a for a in range(self.depth) if x.shape[a] != g.shape[a])
                grads[i] = g.sum(axis=axes, keepdims=True) if axes else g
        return grads

    def pushforward(
        self, tracer: FrameworkOps, record: Record, tangents: Sequence[Array | None]
    ) -> list[Array | None]:
        inside = self._inside(tracer, record.inputs)
        return [
            t
            if t is None or tuple(t.shape[: self.depth]) == inside.batch
            else t + inside.zeros(inside.spec(t), t)
            for t in self.base.pushforward(inside, record, tangents)
        ]


def _rows_if_valid(call: Call, trial: Sequence[Spec], outputs: Sequence[Array]) -> Rows | None:
    """The rows of `call` on `trial`, if that gives the very shapes of the mapped call."""
    try:
        rows = call.rows(trial)
    except ArgumentError:
        return None
    return rows if [y.shape for y in call.specs(trial)] == [y.shape for y in outputs] else None


def _run_into(call: Call, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    call.run(inputs, Buffers(lambda index, _: outputs[index]))


@dataclass(frozen=True)
class _MappedOps:
    """Shows the base call one example, while it acts on all of them."""

    outer: FrameworkOps
    batch: tuple[int, ...]

    def apply(self, call: Call, args: Sequence[Array]) -> Sequence[Array]:
        return self.outer.apply(mapped(call, len(self.batch)), args)

    def spec(self, x: Array) -> Spec:
        spec = self.outer.spec(x)
        return Spec(spec.shape[len(self.batch) :], spec.dtype)

    def zeros(self, spec: Spec, like: Array) -> Array:
        return self.outer.zeros(Spec(self.batch + spec.shape, spec.dtype), like)
