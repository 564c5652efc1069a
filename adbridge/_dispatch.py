"""The adapter protocol, and how an array's adapter is found."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, Protocol

from ._calculus import Calculus
from ._call import Tracer
from ._errors import ConversionError
from ._spec import Array, DType, Spec

_BUILT_IN = {
    "torch": "adbridge_torch",
    "jax": "adbridge_jax",
    "jaxlib": "adbridge_jax",
    "numpy": "adbridge_cupy",
    "cupy": "adbridge_cupy",
    "adbridge": "adbridge_cupy",
}
"""From the top-level package that defines an array type to the module that has its `adapter`."""


class Adapter(Tracer, Protocol):
    """One framework. A method that refuses an array raises `ConversionError` with the reason."""

    name: str
    calculus: Calculus | None = None
    """Without it, ops work, but Jacobians and `newton` do not."""
    immutable: bool = False
    """The framework's arrays never change, so nobody may write to their memory."""

    def owns(self, kind: type) -> bool:
        """Whether this is one of the framework's array types."""

    def describe(self, x: Array) -> tuple[tuple[int, ...], DType, str | None]:
        """Shape, dtype and device, such as "cpu" or "cuda:0"; `None` if it is not settled yet."""

    def spec(self, x: Array) -> Spec:
        return Spec(*self.describe(x)[:2])

    def scalar(self, value: complex, dtype: DType, like: Array) -> Array:
        """A 0-d array on the device of `like`."""

    def default_float(self) -> DType: ...

    def admit(self, x: Array) -> Array | None:
        """Another library's array as an input, if the framework's own ops would take it."""
        return None

    def lend(self, x: Array) -> Array:
        """The values as a NumPy or CuPy array, which is read-only if a write would do harm."""

    def lend_ordinary(self, x: Array) -> Array | None:
        """What `lend` gives, if `x` is a host array with nothing to check or to copy. It only saves
        time, so `None` is always right."""
        return None

    def lend_obstacle(self, x: Array) -> str | None:
        """Why `lend` has to copy."""
        return None

    def adopt(self, array: Array) -> Array:
        """The framework's array on the memory of a NumPy or CuPy array."""

    def adopt_obstacle(self, array: Array) -> str | None:
        """Why `adopt` needs a copy: aligned, writable and C-contiguous."""
        return None

    def duplicate(self, x: Array, copy: bool) -> Array:
        """The values of `x` in the same framework, with no gradient."""

    def move(self, x: Array, device: Any) -> Array:
        """`x` on another device, with a gradient that comes back."""
        raise ConversionError(f"{self.name} arrays cannot be moved by adbridge.")

    def result_obstacle(self, args: Sequence[Array]) -> str | None:
        """Why an array that a kernel returns for these inputs has to be copied."""
        return None


_by_type: dict[type, Adapter | None] = {}


def adapter_of(x: object) -> Adapter | None:
    kind = type(x)
    try:
        return _by_type[kind]
    except KeyError:
        packages = (base.__module__.partition(".")[0] for base in kind.__mro__[:-1])
        adapters = (adapter_named(p) for p in packages if p != "builtins")
        found = _by_type[kind] = next((a for a in adapters if a and a.owns(kind)), None)
        return found


def adapter_named(package: str) -> Adapter | None:
    found: Any = None
    if package in _BUILT_IN:
        found = import_module(_BUILT_IN[package]).adapter
    elif package in _plugins():
        found = _plugins()[package].load()
    return found


@cache
def _plugins() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group="adbridge.adapters")}
