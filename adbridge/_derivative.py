"""Pullbacks and pushforwards as calls, and how they are differentiated in turn."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ._call import Call, Mask, Record, Rows, Runner, Tracer, mask_of, pick, spread
from ._errors import NoRuleError
from ._memory import namespace
from ._prepared import Prepared
from ._primal import Layout, Primal
from ._results import Buffers
from ._rule import Kind, Rule
from ._rule_run import PreparedRule
from ._signature import Signature
from ._spec import Array, Spec


def _both(first: Sequence[bool], second: Sequence[bool]) -> Mask:
    return tuple(a and b for a, b in zip(first, second, strict=True))


def _number(indices: Sequence[int], start: int = 0) -> dict[int, int]:
    return {index: position for position, index in enumerate(indices, start)}


class Derivative(Prepared):
    """A rule of `base`, applied to just the arrays at hand.

    Its arguments are base's inputs (outlines where not `held`), the `kept` results, and the seeds
    that are not zero. The kept results only spare recomputation: mathematically this is a function
    of inputs and seeds alone, and that is the function that higher rules differentiate.
    """

    def __init__(
        self, base: Primal, kind: Kind, held: Mask, kept: Mask, seeded: Mask, wanted: Mask
    ) -> None:
        super().__init__()
        self.base, self.op, self.kind, self.held, self.kept = base, base.op, kind, held, kept
        layout, count = base.layout, len(held)
        inputs, results = range(count), range(count, count + len(kept))
        self.slots: Sequence[int | None]
        if kind == "pullback":
            self.sources, self.targets = results, inputs
            self.can_seed, self.can_want = layout.differentiable, layout.inexact
            self.slots = spread(inputs, layout.present)
        else:
            self.sources, self.targets = inputs, results
            self.can_seed, self.can_want = layout.inexact, layout.differentiable
            self.slots = results[: layout.outputs]
        self.seeded, self.wanted = _both(seeded, self.can_seed), _both(wanted, self.can_want)
        self.names = [*base.input_names, *base.result_names]
        self.first_seed = count + sum(kept)
        # From an array's number to its place among this call's arguments or results.
        self.value_at = {i: i for i in pick(inputs, held)} | _number(pick(results, kept), count)
        self.seed_at = _number(pick(self.sources, self.seeded), self.first_seed)
        self.result_at = _number(pick(self.targets, self.wanted))
        self.active = [i in self.seed_at or i in self.result_at for i in range(results.stop)]
        self.differentiable = (True,) * len(self.result_at)

    def __repr__(self) -> str:
        return f"{self.kind}({self.base!r})"

    def _input_specs(self, args: Sequence[Any]) -> list[Spec]:
        return [
            Spec(x.shape if held else x.shape[:-1], x.dtype)
            for x, held in zip(args, self.held, strict=False)
        ]

    def _base_specs(self, args: Sequence[Any]) -> list[Spec]:
        inputs = self._input_specs(args)
        return [*inputs, *self.base.specs(inputs)]

    def specs(self, inputs: Sequence[Spec]) -> Sequence[Spec]:
        specs = self._base_specs(inputs)
        return [specs[i] for i in self.result_at]

    def seed_specs(self, inputs: Sequence[Spec]) -> list[Spec]:
        specs = self._base_specs(inputs)
        return [specs[i] for i in self.seed_at]

    def prepare(self, inputs: Sequence[Spec]) -> Runner:
        return PreparedRule(self, self._base_specs(inputs)).run

    def require(self, platform: str) -> None:
        self.base.rule(self.kind)
        self.base.require(platform)

    def rows(self, inputs: Sequence[Spec]) -> Rows | None:
        rows = self.base.rows(self._input_specs(inputs))
        if rows is None:
            return None
        flags = rows.inputs + rows.outputs
        return Rows(
            (*rows.inputs, *pick(rows.outputs, self.kept), *(flags[i] for i in self.seed_at)),
            tuple(flags[i] for i in self.result_at),
        )

    def run_batch(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        if not all(self.held) or not (self.lifted.op._rule("batching") or self.op._root.derive):
            return False
        xp, size = namespace(inputs[0]), len(outputs[0])
        specs = self._base_specs([Spec(x.shape[1:], x.dtype) for x in inputs])

        def filled(at: dict[int, int], arrays: Sequence[Array], index: int, rows: int) -> Array:
            spec = specs[index]
            return arrays[at[index]] if index in at else xp.zeros((rows, *spec.shape), spec.dtype)

        seeds = [filled(self.seed_at, inputs, i, 1) for i in pick(self.sources, self.can_seed)]
        targets = pick(self.targets, self.can_want)
        return self.lifted.run_batch(
            [*inputs[: len(self.held)], *seeds],
            [filled(self.result_at, outputs, i, size) for i in targets],
        )

    def keeps(self, pushforward: bool = False) -> tuple[Mask, Mask]:
        return (True,) * (self.first_seed + len(self.seed_at)), (False,) * len(self.result_at)

    @property
    def lifted(self) -> Lifted:
        return lift(self.base, self.kind)

    def _linear_only(self, active: Sequence[bool]) -> bool:
        """Whether only the seeds vary, of all that the result depends on."""
        # A value that was not kept matters only through the results that were.
        varying = _both(active[: len(self.held)], [h or any(self.kept) for h in self.held])
        if any(varying) and not all(self.held):
            raise NoRuleError(self.lifted.op._missing("pullback"))
        return not any(varying)

    def _base_record(self, record: Record) -> Record:
        count = len(self.held)
        results = spread(record.inputs[count : self.first_seed], self.kept)
        return Record(record.inputs[:count], self.held, results)

    def _lifted_record(self, tracer: Tracer, record: Record) -> Record:
        args, count = record.inputs, len(self.held)
        specs = self._base_specs([tracer.spec(x) for x in args[:count]])
        seeds = [
            args[self.seed_at[i]] if i in self.seed_at else tracer.zeros(specs[i], args[0])
            for i in pick(self.sources, self.can_seed)
        ]
        held = (
            *record.held[:count],
            *(i not in self.seed_at or record.held[self.seed_at[i]] for i in self._all_sources),
        )
        return Record([*args[:count], *seeds], held, [None] * sum(self.can_want))

    @cached_property
    def _all_sources(self) -> list[int]:
        return pick(self.sources, self.can_seed)

    def _to_lifted(self, items: Sequence[Any], gap: Any) -> list[Any]:
        """Something for each argument, rearranged for the lifted call's arguments."""
        seeds = (items[self.seed_at[i]] if i in self.seed_at else gap for i in self._all_sources)
        return [*items[: len(self.held)], *seeds]

    def pullback(
        self, tracer: Tracer, record: Record, cotangents: Sequence[Array | None], active: Mask
    ) -> list[Array | None]:
        given = spread(cotangents, self.wanted)
        if self._linear_only(active):
            # Linear in its seeds: the adjoint of a pullback is the pushforward, and vice versa.
            base_record = self._base_record(record)
            wanted = tuple(map(bool, spread(active[self.first_seed :], self.seeded)))
            if self.kind == "pullback":
                seeds = self.base.pushforward(tracer, base_record, given)
            else:
                seeds = self.base.pullback(tracer, base_record, given, wanted)
            grads = [*[None] * self.first_seed, *pick(seeds, self.seeded)]
            return [g if is_active else None for g, is_active in zip(grads, active, strict=True)]
        count = len(self.held)
        grads = self.lifted.pullback(
            tracer,
            self._lifted_record(tracer, record),
            pick(given, self.can_want),
            tuple(self._to_lifted(active, False)),
        )
        seeds = pick(grads[count:], pick(self.seeded, self.can_seed))
        return [*grads[:count], *[None] * sum(self.kept), *seeds]

    def pushforward(
        self, tracer: Tracer, record: Record, tangents: Sequence[Array | None]
    ) -> list[Array | None]:
        if not self._linear_only(mask_of(tangents)):
            lifted_record = self._lifted_record(tracer, record)
            found = self.lifted.pushforward(tracer, lifted_record, self._to_lifted(tangents, None))
            return pick(found, pick(self.wanted, self.can_want))
        start = self.first_seed
        if not any(mask_of(tangents[start:])):
            return [None] * len(self.result_at)
        seeds = [
            tracer.zeros(tracer.spec(seed), seed) if tangent is None else tangent
            for seed, tangent in zip(record.inputs[start:], tangents[start:], strict=True)
        ]
        return list(tracer.apply(self, [*record.inputs[:start], *seeds]))


def lift(base: Primal, kind: Kind) -> Lifted:
    return base.related(("lifted", kind), lambda: Lifted(base, kind))


class Lifted(Primal):
    """A call of `op.vjp_op` or `op.jvp_op`: all inputs and all seeds give all derivatives."""

    def __init__(self, base: Primal, kind: Kind) -> None:
        layout, results = base.layout, len(base.differentiable)
        inputs = (True,) * len(layout.inexact)
        sides = ((True,) * results, inputs) if kind == "pullback" else (inputs, (True,) * results)
        inner: Derivative = base.derivative(kind, inputs, (False,) * results, *sides)
        seeds, count = (True,) * len(inner.seed_at), len(inner.result_at)
        suffix = "grad" if kind == "pullback" else "tangent"
        super().__init__(
            base.op.vjp_op if kind == "pullback" else base.op.jvp_op,
            base.static,
            Layout(
                layout.present + seeds, layout.inexact + seeds, (True,) * count, count, count > 1
            ),
            [*base.parameters, *(f"{inner.names[i]}_{suffix}" for i in inner.seed_at)],
        )
        self.inner = inner

    def specs(self, inputs: Sequence[Spec]) -> Sequence[Spec]:
        return self.inner.specs(inputs)

    def run(self, inputs: Sequence[Array], buffers: Buffers) -> list[Array]:
        return self.inner.run(inputs, buffers)

    def require(self, platform: str) -> None:
        self.inner.require(platform)

    def rows(self, inputs: Sequence[Spec]) -> Rows | None:
        return self.inner.rows(inputs)

    def find_rule(self, kind: Kind) -> Rule | None:
        """A Hessian is symmetric, so the rule for reverse-over-reverse serves both mixed modes."""
        rule = super().find_rule(kind)
        if rule is None and kind != self.inner.kind:
            source = self.inner.base.op.vjp_op._rule("pullback")
            if source is not None:
                mixed = (
                    self._forward_over_reverse
                    if kind == "pushforward"
                    else self._reverse_over_forward
                )
                return Rule(mixed, Signature({}, {}, ("out",), "args"), source.place)
        return rule

    def _hessian_product(
        self, inputs: Sequence[Array], cotangents: Sequence[Array], tangents: Sequence[Array]
    ) -> list[Array]:
        """The gradient of <cotangents, J(inputs) tangents> for each inexact input."""
        vjp = lift(self.inner.base, "pullback")
        held = (True,) * (len(inputs) + len(cotangents))
        wanted = self.inner.base.layout.inexact + (False,) * len(cotangents)
        none, seeded = (False,) * len(tangents), (True,) * len(tangents)
        call: Call = vjp.derivative("pullback", held, none, seeded, wanted)
        return call.run([*inputs, *cotangents, *tangents], Buffers.plain(namespace(inputs[0])))

    def _gradients(self, inputs: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        buffers = Buffers.plain(namespace(inputs[0]))
        return lift(self.inner.base, "pullback").run([*inputs, *cotangents], buffers)

    def _split(self, duals: Sequence[Any]) -> tuple[list[Array], list[Any], list[Any]]:
        """All input values, the inexact inputs' duals, and the seeds' duals."""
        present, count = pick(duals, self.layout.present), len(self.inner.held)
        varying = pick(present[:count], self.inner.base.layout.inexact)
        return [x.value for x in present[:count]], varying, present[count:]

    def _forward_over_reverse(self, *args: Any, out: Any) -> Any:
        values, inputs, seeds = self._split(args)
        found = self._hessian_product(values, [g.value for g in seeds], [x.tangent for x in inputs])
        if any(g.active for g in seeds):
            linear = self._gradients(values, [g.tangent for g in seeds])
            for total, part in zip(found, linear, strict=True):
                total += part
        return found

    def _reverse_over_forward(self, *args: Any, out: Any) -> Any:
        values, inputs, seeds = self._split(args)
        cotangents = [y.grad for y in (out if self.layout.out_is_tuple else [out])]
        found = self._hessian_product(values, cotangents, [v.value for v in seeds])
        wanted = any(v.active for v in seeds)
        linear = self._gradients(values, cotangents) if wanted else [None] * len(inputs)
        return spread(spread([*found, *linear], self.layout.inexact), self.layout.present)
