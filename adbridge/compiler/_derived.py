"""The rules of a kernel op, as launches of what Enzyme derived.

Enzyme's derivatives run the kernel again, so each gets fresh outputs. In reverse mode, an output's
shadow starts as the cotangent and is used up; an input's shadow is added to.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._base.errors import RuleError
from .._base.masks import spread
from .._base.memory import namespace
from .._base.signature import Signature
from .._base.spec import Array, is_inexact
from .._calls.rule import Rule
from ._plan import Plan

Planner = Callable[[Sequence[Any], Mapping[str, Any]], Plan]
STEPS = {
    ("pullback",): ("vjp",),
    ("pushforward",): ("jvp",),
    ("pullback", "pullback"): ("vjp", "jvp"),
    ("pushforward", "pushforward"): ("jvp", "jvp"),
}


def derived_rules(
    planner: Planner, forward: Signature, place: str, checked: bool
) -> dict[tuple[str, ...], Rule]:
    count = len(forward.inputs)

    def rule(method: Callable[..., Any], consumes: bool = False) -> Rule:
        def function(*duals: Any, out: Any, **static: Any) -> Any:
            outputs = out if isinstance(out, tuple) else (out,)
            return method(
                _Run(planner(duals[:count], static), duals[:count]), duals[count:], outputs
            )

        signature = Signature(forward.inputs, forward.static, ("out",), "seeds")
        return Rule(function, signature, place, consumes, frozenset([*forward.inputs, "seeds"]))

    pullback = rule(_Run.tested_pullback if checked else _Run.pullback, True)
    rules = pullback, rule(_Run.pushforward), rule(_Run.hessian), rule(_Run.second)
    return dict(zip(STEPS, rules, strict=True))


class _Run:
    def __init__(self, plan: Plan, inputs: Sequence[Any]) -> None:
        self.plan, self.inputs = plan, inputs
        self.xp = namespace(next(x for x in inputs if x is not None))
        self.float_inputs = [x is not None and is_inexact(x.dtype) for x in inputs]
        self.float_outputs = [
            i < plan.public and is_inexact(y.dtype) for i, y in enumerate(plan.results)
        ]

    def zeros(self, like: Any) -> Array:
        return self.xp.zeros(like.shape, like.dtype)

    def values(self) -> list[Any]:
        inputs = [None if x is None else x.value for x in self.inputs]
        return self.plan.slots(inputs, [self.zeros(y) for y in self.plan.results])

    def shadows(
        self,
        inputs: Sequence[Array | None] = (),
        outputs: Sequence[Array | None] = (),
        reverse: bool = False,
    ) -> list[Any]:
        """A set of shadows from those given, with zeros for the rest of what varies."""
        plan = self.plan

        def complete(
            given: Sequence[Any], specs: Sequence[Any], places: Sequence[int]
        ) -> list[Any]:
            return [
                None
                if spec is None or not plan.varies[at]
                else self.zeros(spec)
                if x is None
                else x
                for x, spec, at in zip(given or [None] * len(specs), specs, places, strict=True)
            ]

        ins = complete(inputs, self.inputs, plan.input_at)
        if reverse:  # an inout's one shadow starts as its output's
            ins = [
                None if at in plan.inout else x for x, at in zip(ins, plan.input_at, strict=True)
            ]
        return plan.slots(ins, complete(outputs, plan.results, plan.output_at))

    def at_inputs(self, shadows: Sequence[Any]) -> list[Any]:
        return [shadows[at] for at in self.plan.input_at]

    def at_outputs(self, shadows: Sequence[Any]) -> list[Any]:
        return [
            shadows[at]
            for at, real in zip(self.plan.output_at, self.float_outputs, strict=True)
            if real
        ]

    def each(self, duals: Sequence[Any], attribute: str, mask: Sequence[bool]) -> list[Any]:
        return [
            getattr(x, attribute) if real else None for x, real in zip(duals, mask, strict=False)
        ] + [None] * (len(mask) - len(duals))

    def pullback(self, _: Any, outputs: Sequence[Any]) -> None:
        grads = self.each(self.inputs, "grad", self.float_inputs)
        shadows = self.shadows(grads, self.each(outputs, "grad", self.float_outputs), reverse=True)
        self.plan.run(STEPS["pullback",], self.values(), shadows)
        for x, at in zip(self.inputs, self.plan.input_at, strict=True):
            if at in self.plan.inout and shadows[at] is not None:
                x.grad = shadows[at]

    def tested_pullback(self, _: Any, outputs: Sequence[Any]) -> None:
        """Tests that ⟨J v, w⟩ = ⟨v, Jᵀ w⟩, for the cotangent w and a random direction v."""
        plan, rng, xp = self.plan, np.random.default_rng(0), self.xp
        cotangents = self.each(outputs, "grad", self.float_outputs)
        cotangents = [None if g is None else g.astype(float) for g in cotangents]
        self.pullback(_, outputs)
        if any(len(parts) < 3 for parts in plan.program.source.parsed["rules"]):
            return  # forward mode does not follow that rule, so the two may differ on purpose
        direction = [
            xp.asarray(rng.uniform(0.5, 1.5, x.shape) * rng.choice([-1, 1], x.shape), x.dtype)
            if x is not None and plan.varies[at] and x.active
            else None
            for x, at in zip(self.inputs, plan.input_at, strict=True)
        ]
        plan.run(STEPS["pushforward",], self.values(), shadows := self.shadows(direction))
        tangents = [shadows[at] for at in plan.output_at]
        grads = self.each(self.inputs, "grad", [v is not None for v in direction])
        floats = [dtype for dtype in plan.types.leaves if dtype.startswith("float")]
        eps = max((float(np.finfo(dtype).eps) for dtype in floats), default=0)
        with np.errstate(all="ignore"):
            pushed, pulled = (
                [
                    a.astype(float) * b
                    for a, b in zip(*side, strict=True)
                    if a is not None and b is not None
                ]
                for side in ((cotangents, tangents), (grads, direction))
            )
            size = sum(float(abs(terms).sum()) for terms in pushed + pulled)
            noise = 100 * eps * sum(float(abs(g).sum()) for g in cotangents if g is not None)
            left, right = (sum(float(terms.sum()) for terms in side) for side in (pushed, pulled))
        if abs(left - right) > eps**0.6 * size + noise:  # never true of a NaN
            raise RuleError(
                f"{plan.program.owner}: its derived pullback and pushforward disagree: along one "
                f"direction they give {right:.8g} and {left:.8g}. Check the functions in rules=. "
                "If there are none, report this kernel, and write an @op.pullback meanwhile."
            )

    def pushforward(self, _: Any, outputs: Sequence[Any]) -> None:
        tangents = self.each(self.inputs, "tangent", self.float_inputs)
        shadows = self.shadows(tangents, self.each(outputs, "tangent", self.float_outputs))
        self.plan.run(STEPS["pushforward",], self.values(), shadows)

    def hessian(self, cotangents: Sequence[Any], grads: Sequence[Any]) -> list[Any]:
        """`vjp_op.pullback`: by symmetry, the pullback's own derivative in the direction given."""
        seeds = spread([g.value.copy() for g in cotangents], self.float_outputs)
        direction = self.shadows(spread([v.grad for v in grads], self.float_inputs))
        second = self.shadows(reverse=True)
        first = self.shadows(outputs=seeds, reverse=True)
        self.plan.run(STEPS["pullback", "pullback"], self.values(), first, direction, second)
        return self.at_inputs(second) + self.at_outputs(direction)

    def second(self, tangents: Sequence[Any], _: Any) -> list[Any]:
        """`jvp_op.pushforward`."""
        first = self.shadows(spread([v.value for v in tangents], self.float_inputs))
        direction = self.shadows(self.each(self.inputs, "tangent", self.float_inputs))
        both = self.shadows(spread([v.tangent for v in tangents], self.float_inputs))
        self.plan.run(STEPS["pushforward", "pushforward"], self.values(), first, direction, both)
        return self.at_outputs(both)
