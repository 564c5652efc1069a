"""`v.at[index]`: functional updates, as in JAX."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._base.errors import ArgumentError, NoRuleError
from .._base.spec import Array, Spec, is_inexact
from ._engine import CONSTANT, Box, is_traced
from ._forms import arrays, xp_of
from ._indexing import Index, as_index, gather, getitem, is_array, scatter


@dataclass(frozen=True)
class At:
    x: Array

    def __getitem__(self, index: Any) -> Update:
        return Update(self.x, as_index(self.x, index))


@dataclass(frozen=True)
class Update:
    """Each method gives a new array, and leaves `x` as it is."""

    x: Array
    index: Index

    def get(self) -> Array:
        return gather(self.x, self.index)

    def set(self, y: Any) -> Array:
        """Where an index repeats, one of its values wins, and only that has a derivative."""
        x, y = self._operands(y)
        if not y.size:
            return x.copy()
        numbers = xp_of(x).arange(1, y.size + 1).reshape(y.shape)
        winners = scatter(numbers, self.index, Spec(x.shape, numbers.dtype), assigns=True)
        if y.size == 1:
            return np.where(winners > 0, y.reshape(()), x)
        return np.where(winners > 0, getitem(y.reshape(-1), winners - 1), x)

    def add(self, y: Any) -> Array:
        """Where an index repeats, its values add up."""
        x, y = self._operands(y)
        return x + scatter(y, self.index, Spec(x.shape, x.dtype))

    def subtract(self, y: Any) -> Array:
        return self.add(-arrays(self.x, y)[1])

    def multiply(self, y: Any) -> Array:
        return self._combined(np.multiply, y)

    def divide(self, y: Any) -> Array:
        return self._combined(np.divide, y)

    def min(self, y: Any) -> Array:
        return self._combined(np.minimum, y)

    def max(self, y: Any) -> Array:
        return self._combined(np.maximum, y)

    def _combined(self, function: np.ufunc, y: Any) -> Array:
        if any(is_array(part) and part.ndim and part.dtype != bool for part in self.index):
            raise NoRuleError(
                f"adbridge.tape: .at[...] has no {function.__name__} for integer arrays, whose "
                "entries may repeat. If none does, use .set."
            )
        return self.set(function(self.get(), arrays(self.x, y)[1]))

    def _operands(self, y: Any) -> tuple[Array, Array]:
        x, y = arrays(self.x, y)
        if is_inexact(y.dtype) and not np.can_cast(y.dtype, x.dtype, "same_kind"):
            raise ArgumentError(
                f"adbridge.tape: .at[...] cannot put {y.dtype} into an array of {x.dtype}. Cast "
                "one with astype."
            )
        if isinstance(x, Box) and x._trace is CONSTANT and is_traced(y):
            x = x._inner  # it was a Variable only to have `.at`
        return x, np.broadcast_to(y.astype(x.dtype), self.get().shape)
