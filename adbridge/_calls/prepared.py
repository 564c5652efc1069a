"""Calls that work out once, for each set of shapes, how to run."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from .._base.memory import for_kernel
from .._base.spec import Array, Spec, spec_of
from .._base.static import remember
from .call import Call, Native, Runner
from .results import Buffers
from .rule_table import RuleTable

_shape_and_dtype = attrgetter("shape", "dtype")


class Prepared(Call):
    rules: RuleTable

    def __init__(self) -> None:
        super().__init__()
        self._runners: dict[Any, Runner] = {}

    @abstractmethod
    def prepare(self, inputs: Sequence[Spec]) -> Runner:
        """The way to run on either device, by the op's Python functions."""

    def run(self, inputs: Sequence[Array], buffers: Buffers) -> list[Array]:
        key = self.rules.revision(), type(inputs[0]), *map(_shape_and_dtype, inputs)
        runner = self._runners.get(key) or remember(self._runners, key, self._runner(inputs))
        return runner(inputs, buffers)

    def _runner(self, inputs: Sequence[Array]) -> Runner:
        specs = [spec_of(x) for x in inputs]
        return (isinstance(inputs[0], np.ndarray) and self.runner(specs)) or self.prepare(specs)

    def runner(self, inputs: Sequence[Spec]) -> Runner | None:
        native = self.native(inputs)
        if native is None:
            return self.prepare(inputs)
        if self.op.strides == "contiguous":
            return _native_runner(native, self.specs(inputs))
        plain, strided = _native_runner(native, self.specs(inputs)), self.prepare(inputs)

        def run(arrays: Sequence[Array], buffers: Buffers) -> list[Array]:
            return (plain if all([x.flags.c_contiguous for x in arrays]) else strided)(
                arrays, buffers
            )

        return run


def _native_runner(native: Native, specs: Sequence[Spec]) -> Runner:
    def run(inputs: Sequence[Array], buffers: Buffers) -> list[Array]:
        results = [buffers.new(i, spec, False) for i, spec in enumerate(specs)]
        native.run([*map(for_kernel, inputs), *results])
        return results

    return run
