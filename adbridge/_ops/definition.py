"""The internal interface of an op. `definition_of(op)` is the one way into an `Op`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._base.errors import ArgumentError, RuleError
from .._base.signature import Signature
from .._base.spec import Spec
from .._calls.call import OpOptions
from .._calls.derivative import DerivativeOpCall, derivative_op_call
from .._calls.rule import Rule
from .._calls.rule_call import RuleCall
from .._calls.rule_table import RuleTable
from .implementation import Implementation


@dataclass(frozen=True, eq=False)
class Definition:
    op: OpOptions
    implementation: Implementation
    """For a derivative op, that of the forward."""
    rules: RuleTable
    signature: Signature
    parent: Definition | None
    """For a derivative op, that of the op which it differentiates."""
    bound: dict[Hashable, RuleCall] = field(default_factory=dict)
    """The calls that have passed the argument checks, by shapes, dtypes, devices and statics."""

    def attach(
        self,
        kind: str,
        function: Callable[..., Any],
        override: bool,
        consumes: bool,
        reads: Iterable[str] | None,
    ) -> None:
        who = f"the {kind} rule of {self.op.name}"
        rule = Rule.of(function, who, consumes, reads)
        if kind != "batching" and "out" not in rule.signature.buffers:
            raise RuleError(
                f"{who} ({rule.place}) needs a parameter named `out`, after the inputs."
            )
        rule.check_against(self.signature, who, open_ended=self.parent is not None)
        self.rules.attach(kind, rule, override)

    def specialise(self, inputs: Sequence[Spec | None], static: Mapping[str, Any]) -> RuleCall:
        """The call for inputs like these."""
        if self.parent is None:
            return self.implementation.specialise(self.op, self.rules, inputs, static)
        call = self._derivative_call(inputs, static)
        base = call.inner.base
        own, given = inputs[: len(base.parameters)], inputs[len(base.parameters) :]
        needed = call.inner.seed_specs([x for x in own if x is not None])
        if list(given) != needed:
            seeds = "cotangents" if call.inner.kind == "pullback" else "tangents"
            raise ArgumentError(
                f"{self.op.name}: after the inputs come the {seeds} {needed}, but got "
                f"{list(given)}."
            )
        return call

    def _derivative_call(
        self, inputs: Sequence[Spec | None], static: Mapping[str, Any]
    ) -> DerivativeOpCall:
        """From the forward's inputs, which come first; their dtypes say how many seeds follow."""
        parent, kind = self.parent, self.rules.path[-1]
        assert parent is not None
        if parent.parent is not None:
            return derivative_op_call(parent._derivative_call(inputs, static), kind)
        if parent.signature.rest:
            raise ArgumentError(
                f"{self.op.name} cannot be called directly: {parent.op.name} takes any number of "
                "inputs, so they cannot be told from the seeds. Use your framework's vjp or jvp."
            )
        forward = parent.specialise(inputs[: len(parent.signature.inputs)], static)
        return derivative_op_call(forward, kind)
