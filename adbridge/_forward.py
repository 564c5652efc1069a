"""An op's forward as a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._call import Rows, Runner, mask_of, spread
from ._errors import ArgumentError, RuleError
from ._kernel_run import KernelRun
from ._prepared import Prepared
from ._primal import Layout, Primal
from ._signature import SpecFunction
from ._spec import Spec, is_inexact, is_supported

if TYPE_CHECKING:
    from ._op import KernelOp


class Shapes:
    """An `out=` or `saved=` function."""

    def __init__(self, function: Callable[..., Any], option: str, owner: str) -> None:
        if not callable(function):
            raise RuleError(
                f"{owner}: {option}= must be a function from the inputs' Specs to a Spec, "
                f"such as `{option}=lambda x: x`; got {function!r}."
            )
        self._function = SpecFunction(function, option, owner)

    def __call__(
        self, inputs: Sequence[Spec | None], static: Mapping[str, Any]
    ) -> tuple[list[Spec], bool]:
        """The declared Specs, and whether they came as a tuple."""
        declared = self._function(inputs, static)
        is_tuple = isinstance(declared, tuple | list)
        specs = list(declared) if is_tuple else [declared]
        if not all(isinstance(spec, Spec) and is_supported(spec.dtype) for spec in specs):
            raise RuleError(
                f"{self._function.who} returned {declared!r}. Return "
                "adbridge.Spec(shape, dtype) with a numeric dtype, or a tuple of them."
            )
        return specs, is_tuple


def declare(
    op: KernelOp, inputs: Sequence[Spec | None], static: Mapping[str, Any]
) -> tuple[Layout, list[Spec]]:
    outputs, out_is_tuple = op._out(inputs, static)
    saved, saved_is_tuple = op._saved(inputs, static) if op._saved else ([], False)
    if not outputs:
        raise RuleError(f"{op.name}: out= declares no result. Return at least one Spec.")
    layout = Layout(
        present=mask_of(inputs),
        inexact=tuple(is_inexact(x.dtype) for x in inputs if x is not None),
        differentiable=(*(is_inexact(y.dtype) for y in outputs), *(False for _ in saved)),
        outputs=len(outputs),
        out_is_tuple=out_is_tuple,
        saved_is_tuple=saved_is_tuple,
    )
    return layout, outputs + saved


class Forward(Primal, Prepared):
    op: KernelOp

    def specs(self, inputs: Sequence[Spec]) -> Sequence[Spec]:
        layout, results = declare(self.op, spread(inputs, self.layout.present), self.static)
        if layout != self.layout:
            raise RuleError(
                f"{self.op.name}: the number or kind of its results changed with the shapes "
                f"{list(inputs)}. An op like that cannot be batched=True, or have dynamic shapes."
            )
        return results

    def prepare(self, inputs: Sequence[Spec]) -> Runner:
        return KernelRun(self, self.op._kernel, "forward", self.specs(inputs)).run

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
