"""What a call of CuPy's strings means: its types, its shapes and its independent rows."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..._base.errors import ArgumentError, RuleError
from ..._base.spec import DType, Spec
from ..._calls.call import Rows
from ..._calls.layout import ResultSpecs
from .._languages.strings import axes, parameters
from .._languages.strings.elementwise import Elementwise
from .._languages.strings.parameters import Parameter
from .._languages.strings.reduction import Reduction

_POSITIONS = "i _ind _i _j _J _in_ind _out_ind threadIdx blockIdx blockDim gridDim".split()


class Settled(NamedTuple):
    types: dict[str, DType]
    """By placeholder."""
    dtypes: list[DType]
    """Of the inputs' parameters."""
    shape: tuple[Any, ...]
    """What the inputs broadcast to."""
    reduced: tuple[int, ...]
    results: list[Spec]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


@dataclass(frozen=True)
class Strings:
    owner: str
    text: Elementwise | Reduction
    inputs: Sequence[Parameter]
    outputs: Sequence[Parameter]
    out: Callable[..., Any] | None
    return_tuple: bool

    @cached_property
    def is_local(self) -> bool:
        """Whether each result depends on its own elements alone, and not on where they stand."""
        text = self.text
        has_raw = any(x.is_raw or x.is_addressed for x in (*self.inputs, *self.outputs))
        seen = text if "define" in text.preamble else text._replace(preamble="")
        return not has_raw and _words(" ".join(seen)).isdisjoint(_POSITIONS)

    @cached_property
    def takes_more_axes(self) -> bool:
        """Whether a batch is just a call on larger arrays, its numbers included."""
        outside = _words(self.text.outside_elements) - {"a", "b"}
        return self.is_local and not self.out and outside.isdisjoint(x.name for x in self.inputs)

    def results(self, /, *inputs: Spec | None, **static: Any) -> Spec | tuple[Spec, ...]:
        first, *others = self.settle(inputs, static).results
        return (first, *others) if others or self.return_tuple else first

    def settle(self, inputs: Sequence[Spec | None], static: Mapping[str, Any]) -> Settled:
        given = {p.name: x for p, x in zip(self.inputs, inputs, strict=True) if x is not None}
        if absent := [p.text for p in self.inputs if p.name not in given]:
            raise ArgumentError(f"{self.owner}: '{absent[0]}' is None. Pass an array or a number.")
        declared = ResultSpecs(self.owner, self.out)(inputs, static)[1] if self.out else []
        kept = shape = self._shape(given, declared, static.get("size"))
        reduced: tuple[int, ...] = ()
        if isinstance(self.text, Reduction):
            reduced = axes.reduced_axes(self.owner, static["axis"], len(shape))
            if not self.text.identity and any(shape[axis] == 0 for axis in reduced):
                raise ArgumentError(
                    f"{self.owner}: it reduces an axis of length 0, and has no identity. Give one."
                )
            sizes = enumerate(shape)
            kept = tuple(
                1 if a in reduced else n for a, n in sizes if static["keepdims"] or a not in reduced
            )
        self._check_declared(declared, static, kept)
        every = [*self.inputs, *self.outputs]
        types = parameters.placeholders(every, [*inputs, *declared])
        dtypes = [self._dtype(p, types) for p in every]
        for at, (p, x, dtype) in enumerate(
            zip(every, [*given.values(), *declared], dtypes, strict=False)
        ):
            parameters.require_dtype(self.owner, p, x, dtype, at < len(inputs))
        results = declared or [Spec(kept, dtype) for dtype in dtypes[len(inputs) :]]
        return Settled(types, dtypes[: len(inputs)], shape, reduced, results)

    def _shape(
        self, given: Mapping[str, Spec], declared: Sequence[Spec], size: Any
    ) -> tuple[Any, ...]:
        walked = {p.text: given[p.name].shape for p in self.inputs if not p.is_raw}
        if isinstance(self.text, Elementwise) and size in (None, -1):
            with suppress(ArgumentError):  # `_check_declared` says what is wrong
                pairs = zip(self.outputs, declared, strict=False)
                if outputs := {p.text: y.shape for p, y in pairs if not p.is_raw}:
                    return axes.broadcast(self.owner, walked | outputs)
        shape = axes.broadcast(self.owner, walked)
        if size is None or size == -1:
            if not shape and any(p.is_raw and given[p.name].ndim for p in self.inputs):
                cure = "size=" if isinstance(self.text, Elementwise) else "an array that is not raw"
                raise ArgumentError(f"{self.owner}: all arrays are raw. Pass {cure} for the loop.")
            return shape
        if shape or not isinstance(size, numbers.Integral) or int(size) < 0:
            raise ArgumentError(
                f"{self.owner}: size={size!r} must be an integer, 0 or more, and is only for a "
                "kernel whose arrays are all raw."
            )
        return (int(size),)

    def _check_declared(
        self, found: Sequence[Spec], static: Mapping[str, Any], shape: tuple[Any, ...]
    ) -> None:
        """`out=` stands for the outputs that CuPy would be passed."""
        if self.out is None:
            if raw := [y.text for y in self.outputs if y.is_raw and static.get("size") is None]:
                raise ArgumentError(
                    f"{self.owner}: nothing gives the shape of '{raw[0]}'. Add out=."
                )
            return
        pairs = zip(self.outputs, found, strict=False)
        if len(found) != len(self.outputs) or any(
            not p.is_raw and y.shape != shape for p, y in pairs
        ):
            raise RuleError(
                f"{self.owner}: out= declares {found} for {[y.text for y in self.outputs]}. "
                f"Declare each, with the shape {list(shape)} unless it is raw."
            )

    def _dtype(self, parameter: Parameter, types: Mapping[str, DType]) -> DType:
        if (dtype := parameters.dtype_of(parameter, types)) is None:
            raise ArgumentError(
                f"{self.owner}: no input settles the type of '{parameter.text}'. Name a dtype "
                "there, or declare the results with out=."
            )
        return dtype

    def rows(self, inputs: Sequence[Spec], static: Mapping[str, Any]) -> Rows | None:
        *_, shape, reduced, results = self.settle(inputs, static)
        if not self.is_local or self.out or not shape or 0 in reduced or static.get("size"):
            return None
        has_rows = (x.ndim == len(shape) and bool(x.shape[0] == shape[0]) for x in inputs)
        return Rows(tuple(has_rows), (True,) * len(results))
