"""Calls that rules are written for: an op's forward, or a derivative seen as an op."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, Protocol

from .._base.errors import NoRuleError, RuleError
from .._base.flat import Name
from .._base.masks import Mask, mask_of, pick, spread
from .._base.spec import Array, Spec
from .activity import Activity
from .call import Call, CustomCall, FrameworkOps, OpOptions, Record, Target, Varying
from .layout import Layout, ResultSpecs
from .rule import KINDS, Kind, Rule
from .rule_table import RuleTable


class RuleSource(Protocol):
    """What calls ask of an op's implementation, beyond the rules in its table."""

    kernel: Rule
    """The forward."""
    result_specs: ResultSpecs
    derives: bool = False
    """Whether `derive_rule` supplies every rule that nobody wrote."""
    batches: bool = False
    """Whether `run_batch` may succeed."""

    def derive_rule(self, call: RuleCall, kind: Kind) -> Rule | None:
        return None

    def run_batch(self, call: RuleCall, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        """Run a batch at once with no batching rule. False if it cannot."""
        return False

    def custom_call(
        self, call: RuleCall, activity: Activity | None, args: Sequence[Spec], target: Target
    ) -> CustomCall | None:
        """Machine code: of `call`, or with an `activity` of that derivative of it."""
        return None

    def varying(
        self, call: RuleCall, activity: Activity | None, args: Sequence[Spec]
    ) -> Varying | None:
        return None


class RuleCall(Call):
    _is_forgetful = False

    def __init__(
        self,
        op: OpOptions,
        static: Mapping[str, Any],
        layout: Layout,
        names: Sequence[str],
        rules: RuleTable,
        source: RuleSource,
    ) -> None:
        super().__init__()
        self.op, self.rules, self.source = op, rules, source
        self.static = static
        self.layout = layout
        self.differentiable = layout.differentiable
        self.parameters = tuple(names)
        self.input_names = pick(names, layout.present)

    def __repr__(self) -> str:
        return self.op.name

    @cached_property
    def result_names(self) -> list[str]:
        layout = self.layout
        saved = len(layout.differentiable) - layout.outputs
        return [f"out[{i}]" if layout.out_is_tuple else "out" for i in range(layout.outputs)] + [
            f"saved[{i}]" if layout.saved_is_tuple else "saved" for i in range(saved)
        ]

    def pack(self, results: Sequence[Any]) -> Any:
        """The outputs as the user sees them."""
        return tuple(results[: self.layout.outputs]) if self.layout.out_is_tuple else results[0]

    def pack_buffers(self, results: Sequence[Any], wanted: Sequence[str]) -> dict[str, Any]:
        """The `out` and `saved` arguments of a function that takes the `wanted` ones."""
        buffers = {"out": self.pack(results)} if "out" in wanted else {}
        if "saved" in wanted:
            saved = results[self.layout.outputs :]
            buffers["saved"] = tuple(saved) if self.layout.saved_is_tuple else saved[0]
        return buffers

    def source_of_call(self, inputs: Sequence[str], results: Sequence[str], rule: Rule) -> str:
        """For a flat function: a call of `invoke`, which has the rule's parameters."""
        buffers = self.pack_buffers([*map(Name, results)], rule.signature.buffers)
        named = (f"{name}={value!r}" for name, value in buffers.items())
        return f"invoke({', '.join([*map(str, spread(inputs, self.layout.present)), *named])})"

    def carried(self) -> Mask:
        """The residuals that higher derivatives get too, as the inputs do not determine them."""
        return (False,) * len(self.differentiable)

    def find_rule(self, kind: Kind) -> Rule | None:
        rule = self.rules.find(kind)
        if rule is None and self.source.derives and self.rules.may_derive():
            return self.related(("derived", kind), lambda: self.source.derive_rule(self, kind))
        return rule

    def rule(self, kind: Kind) -> Rule:
        rule = self.find_rule(kind)
        if rule is None:
            raise NoRuleError(self.rules.missing(kind))
        return rule

    def places(self) -> dict[str, str]:
        """Where the forward and each rule is defined."""
        rules = {kind: self.find_rule(kind) for kind in KINDS}
        return {"forward": self.source.kernel.place} | {
            kind: rule.place if rule else "none" for kind, rule in rules.items()
        }

    def keeps(self, pushforward: bool = False) -> tuple[Mask, Mask]:
        key = "keeps", pushforward, self.rules.revision()
        return self._related.get(key) or self.related(key, lambda: self._keeps(pushforward))

    def _keeps(self, pushforward: bool) -> tuple[Mask, Mask]:
        found = self.find_rule("pullback"), self.find_rule("pushforward") if pushforward else None
        rules = [rule for rule in found if rule]
        # Higher derivatives are functions of all the inputs, whatever the first one reads.
        all_inputs = not rules or self.source.derives or self.rules.has_higher_rules()
        inputs = (
            all_inputs or any(rule.reads_input(i) for rule in rules)
            for i, present in enumerate(self.layout.present)
            if present
        )
        results = (
            any(rule.reads_value("out" if i < self.layout.outputs else "saved") for rule in rules)
            for i in range(len(self.differentiable))
        )
        return tuple(inputs), tuple(results)

    def forgetful(self) -> RuleCall:
        """The same call, for a record with zeros in place of what only a later rule could read."""

        def make() -> RuleCall:
            made = copy.copy(self)
            made._related, made._is_forgetful = {}, True
            return made

        return self if self._is_forgetful else self.related("forgetful", make)

    def require_record(self) -> None:
        if self._is_forgetful and self.rules.revision():
            raise RuleError(
                f"{self.op.name}: a rule was attached after this call, which did not save all its "
                "inputs. Call the op again."
            )

    def pullback(
        self, tracer: FrameworkOps, record: Record, cotangents: Sequence[Array | None], active: Mask
    ) -> list[Array | None]:
        return self._differentiate("pullback", tracer, record, cotangents, active)

    def pushforward(
        self, tracer: FrameworkOps, record: Record, tangents: Sequence[Array | None]
    ) -> list[Array | None]:
        return self._differentiate("pushforward", tracer, record, tangents, self.differentiable)

    def _differentiate(
        self,
        kind: Kind,
        tracer: FrameworkOps,
        record: Record,
        seeds: Sequence[Array | None],
        wanted: Mask,
    ) -> list[Array | None]:
        self.require_record()
        call = self.derivative(kind, record.held, mask_of(record.outputs), mask_of(seeds), wanted)
        activity: Activity = call.activity
        if not (activity.seed_at and activity.result_at):
            return [None] * len(wanted)
        saved = compress(record.outputs, activity.saved_outputs)
        found = tracer.apply(call, [*record.inputs, *saved, *compress(seeds, activity.seeded)])
        return [*found] if len(found) == len(wanted) else spread(found, activity.wanted)

    def derivative(self, kind: Kind, held: Mask, kept: Mask, seeded: Mask, wanted: Mask) -> Any:
        """The call that applies a rule. `held` and `kept` are the saved inputs and results."""
        key = kind, held, kept, seeded, wanted
        if (found := self._related.get(key)) is not None:
            return found
        return self.related(key, lambda: self.new_derivative(Activity(self.layout, *key)))

    @abstractmethod
    def new_derivative(self, activity: Activity) -> Call: ...

    def may_run_batch(self) -> bool:
        return self.source.batches or self.rules.has_batching_rules()

    def has_batching_rules(self) -> bool:
        return self.rules.has_batching_rules()
