"""The results of one kernel run. Passed-in and returned results meet here, and nowhere else."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from .._base.errors import Error, RuleError
from .._base.memory import device_of, is_fresh, is_kernel_array, namespace, prefer_huge_pages
from .._base.spec import Array, Spec, spec_of

_LARGE = 4 << 20


@dataclass(slots=True)
class Buffers:
    """Where a call's results go.

    `allocate(index, spec)` gives uninitialised, C-contiguous memory for one result. With `adopts`,
    a new array that the kernel returned may stand in for it, and `allocate` is then not called.
    """

    allocate: Callable[[int, Spec], Array]
    adopts: bool = False
    lasting: bool = False
    """Keep any graph of the forward: a pullback may follow, and until then the caller keeps the
    inputs and the returned arrays alive."""
    keeper: list[object] | None = None
    """Likewise, where the inputs' memory is only lent for the run. The graph lives in this list,
    and serves one pullback that is lent the same memory."""

    @classmethod
    def plain(cls, xp: ModuleType, lasting: bool = False) -> Buffers:
        return cls(lambda _, spec: xp.empty(spec.shape, spec.dtype), True, lasting)

    def new(self, index: int, spec: Spec, zeroed: bool) -> Array:
        buffer = self.allocate(index, spec)
        if buffer.nbytes >= _LARGE:
            prefer_huge_pages(buffer)
        if zeroed:
            buffer.fill(0)
        return buffer

    def take(self, index: int, spec: Spec, items: list[Any], position: int) -> Array:
        """Make `items[position]` result `index`, copying it unless it can be adopted."""
        if self.adopts and is_fresh(items, position):
            return items[position]
        buffer = self.new(index, spec, False)
        buffer[...] = items[position]
        return buffer


def as_list(returned: Any) -> list[Any]:
    """Callers pass the result straight in: one more name for it would make it look shared."""
    return list(returned) if isinstance(returned, (tuple, list)) else [returned]


def fits(value: Any, spec: Spec, like: Array) -> bool:
    """A quick test that spares most host arrays the work of `checked`."""
    return (
        type(value) is np.ndarray is type(like)
        and value.shape == spec.shape
        and value.dtype is spec.dtype
    )


def checked(value: Any, spec: Spec, like: Array, what: str, cast: bool = False) -> Array:
    """`value` as an array of the kernel's namespace, if it is what `spec` says."""
    xp = namespace(like)
    if isinstance(value, np.generic):
        value = xp.asarray(value)
    elif isinstance(value, int | float | complex):
        value = xp.asarray(value)
        cast = True
    if not is_kernel_array(value) or isinstance(value, np.ma.MaskedArray):
        raise RuleError(f"{what} is a {type(value).__name__}. Give a plain {xp.__name__} array.")
    if device_of(value) != device_of(like):
        raise RuleError(
            f"{what} is on {device_of(value)}, but the call runs on {device_of(like)}. "
            "Make arrays with adbridge.namespace(x)."
        )
    if value.shape != spec.shape:
        raise RuleError(
            f"{what} is {spec_of(value)}, but must be {spec}. "
            "Reshape it, or sum it over the axes that were broadcast."
        )
    if value.dtype == spec.dtype:
        return value
    if cast and _rank(value.dtype.kind) <= _rank(spec.dtype.kind):
        return value.astype(spec.dtype)
    cure = "Take its .real" if _rank(spec.dtype.kind) < 3 == _rank(value.dtype.kind) else "Cast it"
    raise RuleError(f"{what} is {spec_of(value)}, but must be {spec}. {cure} with that dtype.")


def _rank(kind: str) -> int:
    return {"b": 0, "i": 1, "u": 1, "c": 3}.get(kind, 2)


def blame(error: Exception, who: str, read_only: Sequence[str], cure: str) -> None:
    """Say in which op an exception arose; NumPy's refusal of a write becomes our own error."""
    if isinstance(error, Error):
        return
    if isinstance(error, ValueError) and "read-only" in str(error):
        raise RuleError(
            f"{who} wrote to a read-only array ({error}). These belong to the caller: "
            f"{', '.join(read_only)}. {cure}"
        ) from error
    error.add_note(f"Raised in {who}.")
