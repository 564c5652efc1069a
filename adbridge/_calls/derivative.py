"""Pullbacks and pushforwards as calls, and how they are differentiated in turn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._base.errors import NoRuleError
from .._base.masks import Mask, both, mask_of, pick, spread
from .._base.memory import namespace
from .._base.signature import Signature
from .._base.spec import Array, Spec
from .activity import Activity
from .call import Call, CustomCall, FrameworkOps, Record, Rows, Runner, Target, Varying
from .kernel_run import run_batch
from .layout import Layout
from .prepared import Prepared
from .results import Buffers
from .rule import Kind, Rule
from .rule_call import RuleCall
from .rule_run import PreparedRule


class Derivative(Prepared):
    """A rule of `base`, applied to just the arrays that `activity` names.

    The saved results only spare recomputation: mathematically this is a function of inputs and
    seeds alone, and that is the function that higher rules differentiate.
    """

    def __init__(self, base: RuleCall, activity: Activity) -> None:
        super().__init__()
        self.base, self.activity, self.kind = base, activity, activity.kind
        self.op, self.rules = base.op, base.rules
        self.differentiable = (True,) * len(activity.result_at)

    def __repr__(self) -> str:
        return f"{self.kind}({self.base!r})"

    def _input_specs(self, args: Sequence[Any]) -> list[Spec]:
        return [
            Spec(x.shape if saved else x.shape[:-1], x.dtype)
            for x, saved in zip(args, self.activity.saved_inputs, strict=False)
        ]

    def _base_specs(self, args: Sequence[Any]) -> list[Spec]:
        inputs = self._input_specs(args)
        return [*inputs, *self.base.specs(inputs)]

    def specs(self, inputs: Sequence[Spec]) -> Sequence[Spec]:
        specs = self._base_specs(inputs)
        return [specs[i] for i in self.activity.result_at]

    def seed_specs(self, inputs: Sequence[Spec]) -> list[Spec]:
        specs = self._base_specs(inputs)
        return [specs[i] for i in self.activity.seed_at]

    def prepare(self, inputs: Sequence[Spec]) -> Runner:
        return PreparedRule(self.base, self.activity, self._base_specs(inputs)).run

    def custom_call(self, inputs: Sequence[Spec], target: Target) -> CustomCall | None:
        return self.base.source.custom_call(self.base, self.activity, inputs, target)

    def varying(self, inputs: Sequence[Spec]) -> Varying | None:
        return self.base.source.varying(self.base, self.activity, inputs)

    def may_run_batch(self) -> bool:
        return self.base.may_run_batch()

    def has_batching_rules(self) -> bool:
        return self.base.has_batching_rules()

    def require(self, platform: str) -> None:
        self.base.rule(self.kind)
        self.base.require(platform)

    def rows(self, inputs: Sequence[Spec]) -> Rows | None:
        activity = self.activity
        rows = self.base.rows(self._input_specs(inputs))
        if rows is None:
            return None
        flags = rows.inputs + rows.outputs
        return Rows(
            (
                *rows.inputs,
                *pick(rows.outputs, activity.saved_outputs),
                *(flags[i] for i in activity.seed_at),
            ),
            tuple(flags[i] for i in activity.result_at),
        )

    def run_batch(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        activity = self.activity
        source = self.base.source
        can_batch = self.as_op.rules.find("batching") or source.derives or source.batches
        if not (can_batch and all(activity.saved_inputs)):
            return False
        xp, size = namespace(inputs[0]), len(outputs[0])
        specs = self._base_specs([Spec(x.shape[1:], x.dtype) for x in inputs])

        def filled(at: dict[int, int], arrays: Sequence[Array], index: int, rows: int) -> Array:
            spec = specs[index]
            return arrays[at[index]] if index in at else xp.zeros((rows, *spec.shape), spec.dtype)

        seeds = [filled(activity.seed_at, inputs, i, 1) for i in activity.seedable]
        targets = pick(activity.targets, activity.can_want)
        return self.as_op.run_batch(
            [*self._passed_on(inputs), *seeds],
            [filled(activity.result_at, outputs, i, size) for i in targets],
        )

    def keeps(self, pushforward: bool = False) -> tuple[Mask, Mask]:
        arguments = self.activity.first_seed + len(self.activity.seed_at)
        return (True,) * arguments, (False,) * len(self.differentiable)

    @property
    def as_op(self) -> DerivativeOpCall:
        carried = both(self.base.carried(), self.activity.saved_outputs)
        return derivative_op_call(self.base, self.kind, carried)

    def _passed_on(self, items: Sequence[Any]) -> list[Any]:
        """Of something for each argument, that for the inputs and the carried residuals."""
        activity, count = self.activity, self.activity.input_count
        carried = pick(self.base.carried(), activity.saved_outputs)
        return [*items[:count], *pick(items[count : activity.first_seed], carried)]

    def _linear_only(self, active: Sequence[bool], is_transposed: bool = False) -> bool:
        """Whether only the seeds vary, of all that the result depends on, and the other mode's rule
        is this one's adjoint. JAX's reverse mode is a transposition, so that always takes it."""
        activity = self.activity
        # A value that was not saved matters only through the results that were.
        matters = [saved or any(activity.saved_outputs) for saved in activity.saved_inputs]
        varying = both(active[: activity.input_count], matters)
        other: Kind = "pushforward" if self.kind == "pullback" else "pullback"
        may_differ = self.rules.stands_alone(self.kind) and self.base.find_rule(other) is not None
        is_linear = not any(varying) and (is_transposed or not may_differ)
        if not (is_linear or all(activity.saved_inputs)):
            raise NoRuleError(self.as_op.rules.missing("pullback"))
        return is_linear

    def _base_record(self, record: Record) -> Record:
        activity = self.activity
        count = activity.input_count
        results = spread(record.inputs[count : activity.first_seed], activity.saved_outputs)
        return Record(record.inputs[:count], activity.saved_inputs, results)

    def _op_record(self, tracer: FrameworkOps, record: Record) -> Record:
        activity = self.activity
        args, count = record.inputs, activity.input_count
        specs = self._base_specs([tracer.spec(x) for x in args[:count]])
        seeds = [
            args[activity.seed_at[i]] if i in activity.seed_at else tracer.zeros(specs[i], args[0])
            for i in activity.seedable
        ]
        saved = tuple(self._in_op_order(record.held, True))
        return Record([*self._passed_on(args), *seeds], saved, [None] * sum(activity.can_want))

    def _in_op_order(self, items: Sequence[Any], gap: Any) -> list[Any]:
        """Something for each argument, rearranged for the derivative op's arguments."""
        activity = self.activity
        seeds = (
            items[activity.seed_at[i]] if i in activity.seed_at else gap for i in activity.seedable
        )
        return [*self._passed_on(items), *seeds]

    def pullback(
        self, tracer: FrameworkOps, record: Record, cotangents: Sequence[Array | None], active: Mask
    ) -> list[Array | None]:
        activity = self.activity
        given = spread(cotangents, activity.wanted)
        if self._linear_only(active, is_transposed=not all(record.held)):
            # Linear in its seeds: the adjoint of a pullback is the pushforward, and vice versa.
            base_record = self._base_record(record)
            wanted = tuple(map(bool, spread(active[activity.first_seed :], activity.seeded)))
            if self.kind == "pullback":
                seeds = self.base.pushforward(tracer, base_record, given)
            else:
                seeds = self.base.pullback(tracer, base_record, given, wanted)
            grads = [*[None] * activity.first_seed, *pick(seeds, activity.seeded)]
            return [g if is_active else None for g, is_active in zip(grads, active, strict=True)]
        count = activity.input_count
        grads = self.as_op.pullback(
            tracer,
            self._op_record(tracer, record),
            pick(given, activity.can_want),
            tuple(self._in_op_order(active, False)),
        )
        seeds = pick(
            grads[self.as_op.inner.activity.first_seed :], pick(activity.seeded, activity.can_seed)
        )
        return [*grads[:count], *[None] * sum(activity.saved_outputs), *seeds]

    def pushforward(
        self, tracer: FrameworkOps, record: Record, tangents: Sequence[Array | None]
    ) -> list[Array | None]:
        activity = self.activity
        if not self._linear_only(mask_of(tangents)):
            op_record = self._op_record(tracer, record)
            found = self.as_op.pushforward(tracer, op_record, self._in_op_order(tangents, None))
            return pick(found, pick(activity.wanted, activity.can_want))
        start = activity.first_seed
        if not any(mask_of(tangents[start:])):
            return [None] * len(activity.result_at)
        seeds = [
            tracer.zeros(tracer.spec(seed), seed) if tangent is None else tangent
            for seed, tangent in zip(record.inputs[start:], tangents[start:], strict=True)
        ]
        return list(tracer.apply(self, [*record.inputs[:start], *seeds]))


def derivative_op_call(base: RuleCall, kind: Kind, carried: Mask = ()) -> DerivativeOpCall:
    carried = carried or (False,) * len(base.differentiable)
    return base.related(("as_op", kind, carried), lambda: DerivativeOpCall(base, kind, carried))


class DerivativeOpCall(RuleCall):
    """A call of `op.vjp_op` or `op.jvp_op`: all inputs and all seeds give all derivatives.

    Any `carried` residuals come between those, as further inputs that have no derivative.
    """

    def __init__(self, base: RuleCall, kind: Kind, carried: Mask) -> None:
        layout, results = base.layout, len(base.differentiable)
        inputs = (True,) * len(layout.inexact)
        sides = ((True,) * results, inputs) if kind == "pullback" else (inputs, (True,) * results)
        inner: Derivative = base.derivative(kind, inputs, carried, *sides)
        seeds, count = (True,) * len(inner.activity.seed_at), len(inner.activity.result_at)
        suffix = "grad" if kind == "pullback" else "tangent"
        names = [*base.input_names, *base.result_names]
        present = layout.present + (True,) * sum(carried) + seeds
        inexact = layout.inexact + (False,) * sum(carried) + seeds
        parameters = [*base.parameters, *pick(base.result_names, carried)]
        super().__init__(
            base.op.vjp_op if kind == "pullback" else base.op.jvp_op,
            base.static,
            Layout(present, inexact, (True,) * count, count, count > 1),
            [*parameters, *(f"{names[i]}_{suffix}" for i in inner.activity.seed_at)],
            base.rules.of_derivative(kind),
            base.source,
        )
        self.inner = inner

    def specs(self, inputs: Sequence[Spec]) -> Sequence[Spec]:
        return self.inner.specs(inputs)

    def run(self, inputs: Sequence[Array], buffers: Buffers) -> list[Array]:
        return self.inner.run(inputs, buffers)

    def runner(self, inputs: Sequence[Spec]) -> Runner | None:
        return self.inner.runner(inputs)

    def custom_call(self, inputs: Sequence[Spec], target: Target) -> CustomCall | None:
        return self.inner.custom_call(inputs, target)

    def require(self, platform: str) -> None:
        self.inner.require(platform)

    def rows(self, inputs: Sequence[Spec]) -> Rows | None:
        return self.inner.rows(inputs)

    def run_batch(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        return run_batch(self, inputs, outputs)

    def new_derivative(self, activity: Activity) -> Derivative:
        return Derivative(self, activity)

    def find_rule(self, kind: Kind) -> Rule | None:
        """A Hessian is symmetric, so the rule for reverse-over-reverse serves both mixed modes."""
        rule = super().find_rule(kind)
        is_own = self.inner.kind == "pushforward" and self.inner.rules.stands_alone("pushforward")
        if rule is None and kind != self.inner.kind and not is_own:
            source = self.inner.base.rules.of_derivative("pullback").find("pullback")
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
        vjp = derivative_op_call(self.inner.base, "pullback")
        saved = (True,) * (len(inputs) + len(cotangents))
        wanted = self.inner.base.layout.inexact + (False,) * len(cotangents)
        none, seeded = (False,) * len(tangents), (True,) * len(tangents)
        call: Call = vjp.derivative("pullback", saved, none, seeded, wanted)
        return call.run([*inputs, *cotangents, *tangents], Buffers.plain(namespace(inputs[0])))

    def _gradients(self, inputs: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        buffers = Buffers.plain(namespace(inputs[0]))
        return derivative_op_call(self.inner.base, "pullback").run([*inputs, *cotangents], buffers)

    def _split(self, duals: Sequence[Any]) -> tuple[list[Array], list[Any], list[Any]]:
        """All input values, the inexact inputs' duals, and the seeds' duals."""
        present, count = pick(duals, self.layout.present), self.inner.activity.input_count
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
