"""An op's forward as a call."""

from __future__ import annotations

from collections.abc import Sequence

from .._base.errors import ArgumentError, RuleError
from .._base.masks import spread
from .._base.spec import Array, Spec
from .activity import Activity
from .call import CustomCall, Rows, Runner, Target, Varying
from .derivative import Derivative
from .kernel_run import KernelRun, run_batch
from .prepared import Prepared
from .rule_call import RuleCall


class Forward(RuleCall, Prepared):
    def specs(self, inputs: Sequence[Spec]) -> Sequence[Spec]:
        layout, results = self.source.result_specs(spread(inputs, self.layout.present), self.static)
        if layout != self.layout:
            raise RuleError(
                f"{self.op.name}: the number or kind of its results changed with the shapes "
                f"{list(inputs)}. An op like that cannot be batched=True, or have dynamic shapes."
            )
        return results

    def prepare(self, inputs: Sequence[Spec]) -> Runner:
        return KernelRun(self, self.source.kernel, "forward", self.specs(inputs)).run

    def custom_call(self, inputs: Sequence[Spec], target: Target) -> CustomCall | None:
        return self.source.custom_call(self, None, inputs, target)

    def varying(self, inputs: Sequence[Spec]) -> Varying | None:
        return self.source.varying(self, None, inputs)

    def run_batch(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
        return run_batch(self, inputs, outputs)

    def new_derivative(self, activity: Activity) -> Derivative:
        return Derivative(self, activity)

    def rows(self, inputs: Sequence[Spec]) -> Rows | None:
        batched = self.op.batched
        has_rows = tuple(
            x.ndim > 0 if isinstance(batched, bool) else name.partition("[")[0] in batched
            for name, x in zip(self.input_names, inputs, strict=True)
        )
        if not batched or not any(x.ndim and r for x, r in zip(inputs, has_rows, strict=True)):
            return None
        results = self.specs(inputs)
        arrays = {n: x for n, x, r in zip(self.input_names, inputs, has_rows, strict=True) if r}
        arrays |= dict(zip(self.result_names, results, strict=True))
        first, *others = (x.shape[:1] for x in arrays.values())
        if any(rows != first for rows in others):
            raise ArgumentError(
                f"{self.op.name}: it is declared batched, so these must share their leading axis: "
                f"{arrays}. If some inputs are common to all rows, name the others, as in "
                "batched=('x',)."
            )
        return Rows(has_rows, (True,) * len(results))
