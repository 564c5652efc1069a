"""An op against a function that it must equal, which the arguments' framework differentiates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._base.spec import Array
from .._frameworks.convert import convert
from .._frameworks.dispatch import adapter_of, kernel_adapter
from .._frameworks.trees import flatten
from ._subject import Report, Subject, output_names


class Reference:
    def __init__(self, subject: Subject, arguments: Any) -> None:
        arrays = [x for x in flatten(arguments)[0] if adapter_of(x)]
        self._like = next((x for x in arrays if adapter_of(x) is not kernel_adapter()), arrays[0])
        adapter = adapter_of(self._like)
        engine = adapter and adapter.engine()
        assert adapter
        assert engine
        self._subject, self._adapter, self._engine = subject, adapter, engine
        self._inputs = self._put(subject.inputs)

    def _put(self, arrays: Sequence[Array]) -> list[Array]:
        is_on_host = self._adapter.describe(self._like)[2] in ("cpu", None)
        moved = list(arrays) if is_on_host else convert(list(arrays), "cupy")
        if self._adapter is kernel_adapter():
            return [x.copy() for x in moved]
        return convert(moved, self._adapter.name, copy=True)

    def check_values(self, report: Report, outputs: Sequence[Array]) -> None:
        expected = self._subject.function(*self._inputs)
        if len(expected) != len(outputs):
            raise AssertionError(
                f"{report.head}: {len(outputs)} results, expected {len(expected)}."
            )
        report.same(output_names(outputs), outputs, expected)

    def check_derivatives(
        self,
        report: Report,
        cotangents: Sequence[Array],
        grads: Sequence[Array] | None,
        tangents: Sequence[Array],
        pushed: Sequence[Array] | None,
    ) -> None:
        subject, engine = self._subject, self._engine
        f = subject.of_floats(self._inputs, subject.varying)
        primals = [self._inputs[i] for i in subject.varying]
        if grads is not None:
            names = [subject.names[i] for i in subject.varying]
            report.same(names, grads, engine.vjp(f, primals, self._put(cotangents)))
        if pushed is not None:
            names = [f"{name}.tangent" for name in output_names(pushed)]
            report.same(names, pushed, engine.jvp(f, primals, self._put(tangents)))
