"""From a user's options and an implementation to a checked, registered op."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._base.errors import RuleError
from .._calls.layout import ResultSpecs
from .._calls.rule import Rule
from .._calls.rule_table import RuleKey, RuleTable
from .implementation import Implementation
from .op import Op
from .options import DEVICES, Options, as_names
from .registry import register


class Declaration:
    """The keywords of `adbridge.op`, which every other way to make an op takes too."""

    def __init__(
        self,
        module: str,
        qualname: str,
        /,
        *,
        out: Callable[..., Any],
        saved: Callable[..., Any] | None = None,
        zeroed: bool = True,
        strides: str = "contiguous",
        devices: Iterable[str] = DEVICES,
        batched: bool | Iterable[str] = False,
        derive: bool = False,
        name: str | None = None,
        override: bool = False,
        samples: Callable[[], Iterable[Any]] | None = None,
    ) -> None:
        self.name, self.derive = name or f"{module}.{qualname}", derive
        rows = batched if isinstance(batched, bool) else as_names(batched)
        self.options = Options(
            self.name, module, qualname, zeroed, strides, as_names(devices), rows, samples
        )
        self.result_specs = ResultSpecs(self.name, out, saved)
        self._claims_name, self._override = name is not None, override

    def share_name(self) -> None:
        """Other ops may have it too, unless `override=` claims it."""
        self._claims_name = self._override

    def make(
        self, implementation: Implementation, defaults: Mapping[RuleKey, Rule] | None = None
    ) -> Op:
        """`defaults` are the rules that apply until the user attaches others."""
        if problem := self._problem(implementation):
            raise RuleError(f"{self.name}: {problem}.")
        made = Op(self.options, implementation, RuleTable(self.name, defaults))
        register(made, self._claims_name, self._override)
        return made

    def _problem(self, implementation: Implementation) -> str | None:
        options, signature = self.options, implementation.signature
        inputs = [*signature.inputs, *filter(None, [signature.rest])]
        if options.strides not in ("contiguous", "any"):
            return f"strides= is 'contiguous' or 'any', not {options.strides!r}"
        if not options.devices or not set(options.devices) <= set(DEVICES):
            return f"devices= takes one or both of {DEVICES}, not {options.devices}"
        if not isinstance(options.batched, bool) and not set(options.batched) <= set(inputs):
            return f"batched= is True, False, or names among {inputs}; not {options.batched}"
        if self.result_specs.has_residuals != ("saved" in signature.buffers):
            return "saved= and a parameter named `saved` go together; add the other"
        if self.derive and signature.buffers:
            return "derive=True needs a Python forward that returns its results, with no `out`"
        if not inputs:
            return "the kernel needs at least one input, as a positional parameter"
        return None
