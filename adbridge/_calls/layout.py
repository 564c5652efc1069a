"""The structure of a call's arguments and results, as `out=` and `saved=` declare it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._base.errors import RuleError
from .._base.masks import Mask, mask_of
from .._base.signature import SpecFunction
from .._base.spec import Spec, is_inexact, is_supported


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


class _SpecsOption:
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


class ResultSpecs:
    """An op's `out=` and `saved=` together."""

    def __init__(
        self, owner: str, out: Callable[..., Any], saved: Callable[..., Any] | None = None
    ) -> None:
        self._owner, self._out = owner, _SpecsOption(out, "out", owner)
        self._saved = None if saved is None else _SpecsOption(saved, "saved", owner)
        self.has_residuals = saved is not None

    def __call__(
        self, inputs: Sequence[Spec | None], static: Mapping[str, Any]
    ) -> tuple[Layout, list[Spec]]:
        outputs, out_is_tuple = self._out(inputs, static)
        saved, saved_is_tuple = self._saved(inputs, static) if self._saved else ([], False)
        if not outputs:
            raise RuleError(f"{self._owner}: out= declares no result. Return at least one Spec.")
        layout = Layout(
            present=mask_of(inputs),
            inexact=tuple(is_inexact(x.dtype) for x in inputs if x is not None),
            differentiable=(*(is_inexact(y.dtype) for y in outputs), *(False for _ in saved)),
            outputs=len(outputs),
            out_is_tuple=out_is_tuple,
            saved_is_tuple=saved_is_tuple,
        )
        return layout, outputs + saved
