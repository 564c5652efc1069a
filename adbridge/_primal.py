"""Calls that rules are written for: an op's forward, or a derivative seen as an op."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any

from ._call import Call, Mask, Record, Tracer, mask_of, pick, spread
from ._errors import NoRuleError
from ._kernel_run import KernelRun
from ._results import Buffers
from ._rule import KINDS, Kind, Rule
from ._spec import Array, spec_of

if TYPE_CHECKING:
    from ._op import Op


@dataclass(frozen=True)
class Layout:
    """The structure of a call. Its flat results are the outputs, then the saved residuals."""

    present: Mask
    """For each parameter: an array was given, not `None`."""
    inexact: Mask
    """For each array given: it has a derivative."""
    differentiable: Mask
    """For each flat result: it has a derivative. Residuals have none."""
    outputs: int
    out_is_tuple: bool
    saved_is_tuple: bool = False


class Primal(Call):
    def __init__(self, op: Op, static: Mapping[str, Any], layout: Layout, names: Sequence[str]):
        super().__init__()
        self.op = op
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

    def find_rule(self, kind: Kind) -> Rule | None:
        rule = self.op._rule(kind)
        if rule is None and self.op._root.derive and self.op._derives():
            return self.related(("derived", kind), lambda: self.op._root._derived_rule(self, kind))
        return rule

    def rule(self, kind: Kind) -> Rule:
        rule = self.find_rule(kind)
        if rule is None:
            raise NoRuleError(self.op._missing(kind))
        return rule

    def places(self) -> dict[str, str]:
        """Where the forward and each rule is defined."""
        rules = {kind: self.find_rule(kind) for kind in KINDS}
        return {"forward": self.op._root._kernel.place} | {
            kind: rule.place if rule else "none" for kind, rule in rules.items()
        }

    def keeps(self, pushforward: bool = False) -> tuple[Mask, Mask]:
        key = "keeps", pushforward, self.op._root._revision()
        return self._related.get(key) or self.related(key, lambda: self._keeps(pushforward))

    def _keeps(self, pushforward: bool) -> tuple[Mask, Mask]:
        found = self.find_rule("pullback"), self.find_rule("pushforward") if pushforward else None
        rules = [rule for rule in found if rule]
        # Higher derivatives are functions of all the inputs, whatever the first one reads.
        all_inputs = not rules or self.op._has_higher_rules()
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

    def pullback(
        self, tracer: Tracer, record: Record, cotangents: Sequence[Array | None], active: Mask
    ) -> list[Array | None]:
        return self._differentiate("pullback", tracer, record, cotangents, active)

    def pushforward(
        self, tracer: Tracer, record: Record, tangents: Sequence[Array | None]
    ) -> list[Array | None]:
        return self._differentiate("pushforward", tracer, record, tangents, self.differentiable)

    def _differentiate(
        self,
        kind: Kind,
        tracer: Tracer,
        record: Record,
        seeds: Sequence[Array | None],
        wanted: Mask,
    ) -> list[Array | None]:
        call = self.derivative(kind, record.held, mask_of(record.outputs), mask_of(seeds), wanted)
        if not (call.seed_at and call.result_at):
            return [None] * len(wanted)
        args = [*record.inputs, *compress(record.outputs, call.kept), *compress(seeds, call.seeded)]
        found = tracer.apply(call, args)
        return [*found] if len(found) == len(wanted) else spread(found, call.wanted)

    def derivative(self, kind: Kind, held: Mask, kept: Mask, seeded: Mask, wanted: Mask) -> Any:
        key = kind, held, kept, seeded, wanted
        if (found := self._related.get(key)) is not None:
            return found
        from ._derivative import Derivative  # each is built from the other

        return self.related(key, lambda: Derivative(self, *key))

    def run_batch(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        rule = self.op._rule("batching")
        if rule is None:
            return self.op._root._derived_batch(self, inputs, outputs)
        specs = [spec_of(y) for y in outputs]
        KernelRun(self, rule, "batching rule", specs).run(inputs, Buffers(lambda i, _: outputs[i]))
        return True
