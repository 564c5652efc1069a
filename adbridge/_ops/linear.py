"""Linear maps, whose derivatives of every order are the map and its adjoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, final

from .._base.errors import ArgumentError, RuleError
from .._base.masks import Mask, mask_of, spread
from .._base.spec import Array, Spec
from .._calls.call import FrameworkOps, OpOptions, Record
from .._calls.forward import Forward
from .._calls.rule import Kind, Rule
from .._calls.rule_call import RuleCall
from .._calls.rule_table import RuleTable
from .definition import Definition
from .implementation import Implementation
from .op import Op, definition_of, options_of


def linear(forward: Op, adjoint: Op) -> Op:
    """An op from two that are linear in their first input, and adjoint to each other.

    Both take the same other inputs and static arguments. For complex arrays, `adjoint` is the
    conjugate transpose. The result has derivatives of every order in its first input, and `.T`.
    """
    if not all(
        isinstance(op, Op) and definition_of(op).parent is None for op in (forward, adjoint)
    ):
        raise ArgumentError(
            f"adbridge.linear takes two ops, got {forward!r} and {adjoint!r}. "
            "Decorate both kernels with @adbridge.op(out=...)."
        )
    counts = [len(definition_of(given).signature.inputs) for given in (forward, adjoint)]
    if counts[0] != counts[1]:
        raise ArgumentError(
            f"adbridge.linear: {forward.name} takes {counts[0]} inputs and {adjoint.name} "
            f"{counts[1]}. After the first, they must take the same ones."
        )
    maps = LinearMap(forward, adjoint), LinearMap(adjoint, forward)
    there, back = map(_linear_op, maps)
    there.T, back.T = back, there
    maps[0].transpose, maps[1].transpose = definition_of(back), definition_of(there)
    return there


def _linear_op(implementation: LinearMap) -> Op:
    forward = implementation.forward
    hint = "adbridge.linear covers only the first input."
    rules = RuleTable(forward.name, inherited=definition_of(forward).rules, hint=hint)
    made = Op(options_of(forward), implementation, rules)
    made.__doc__ = forward.__doc__
    return made


@final
class LinearCall(Forward):
    source: LinearMap

    def places(self) -> dict[str, str]:
        pullback = self.source.transpose.implementation.kernel.place
        pushforward = self.source.kernel.place
        return super().places() | {"pullback": pullback, "pushforward": pushforward}

    def keeps(self, pushforward: bool = False) -> tuple[Mask, Mask]:
        if self.find_rule("pullback") or self.find_rule("pushforward"):
            return (True,) * len(self.input_names), super().keeps(pushforward)[1]
        return (False, *(True for _ in self.input_names[1:])), (False,) * len(self.differentiable)

    def pullback(
        self, tracer: FrameworkOps, record: Record, cotangents: Sequence[Array | None], active: Mask
    ) -> list[Array | None]:
        grads = super().pullback(tracer, record, cotangents, (False, *active[1:]))
        if active[0] and cotangents[0] is not None:
            args = [cotangents[0], *record.inputs[1:]]
            specs = spread([tracer.spec(x) for x in args], self.layout.present)
            grads[0] = tracer.apply(self.source.transposed_call(specs, self.static), args)[0]
        return grads

    def pushforward(
        self, tracer: FrameworkOps, record: Record, tangents: Sequence[Array | None]
    ) -> list[Array | None]:
        if any(mask_of(tangents[1:])) or tangents[0] is None:
            return super().pushforward(tracer, record, tangents)
        results = tracer.apply(self, [tangents[0], *record.inputs[1:]])
        return [results[0], *[None] * (len(results) - 1)]


@final
class LinearMap(Implementation):
    call_type = LinearCall
    transpose: Definition
    """That of the op's `.T`. `linear` sets it, once both ops exist."""

    def __init__(self, forward: Op, adjoint: Op) -> None:
        self.forward, self.adjoint = forward, adjoint
        self._inner = inner = definition_of(forward).implementation
        # Either map may need a static value, such as a size, that the other can do without.
        static = {**definition_of(adjoint).signature.static, **inner.signature.static}
        signature = dataclasses.replace(inner.signature, static=static)
        super().__init__(inner.kernel, inner.result_specs, signature)
        self.derives = inner.derives

    def derive_rule(self, call: RuleCall, kind: Kind) -> Rule | None:
        return self._inner.derive_rule(call, kind)

    def reduce(self) -> tuple[Any, ...]:
        return linear, (self.forward, self.adjoint)

    def specialise(
        self,
        op: OpOptions,
        rules: RuleTable,
        inputs: Sequence[Spec | None],
        static: Mapping[str, Any],
    ) -> RuleCall:
        layout, results = self.result_specs(inputs, static)
        back = self.transpose.implementation.result_specs([results[0], *inputs[1:]], static)[1]
        if layout.out_is_tuple or back[:1] != [inputs[0]]:
            raise RuleError(
                f"adbridge.linear: {op.name} maps {inputs[0]} to {results}, but "
                f"{self.adjoint.name} maps that to {back}. Each needs one result, shaped like the "
                "other's first input."
            )
        return super().specialise(op, rules, inputs, static)

    def transposed_call(self, inputs: Sequence[Spec | None], static: Mapping[str, Any]) -> RuleCall:
        """The call of `.T`. It skips the check of the pair, which could pin symbolic sizes."""
        other = self.transpose
        return Implementation.specialise(
            other.implementation, other.op, other.rules, inputs, static
        )
