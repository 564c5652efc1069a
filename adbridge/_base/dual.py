"""What a derivative rule sees of each array."""

from __future__ import annotations

from types import ModuleType
from typing import Protocol

from .spec import Array, DType, Spec


class Supplier(Protocol):
    """One run of a rule, which provides its duals' arrays on first use."""

    @property
    def xp(self) -> ModuleType: ...
    def value(self, index: int) -> Array: ...
    def derivative(self, index: int) -> Array: ...
    def assign(self, index: int, array: Array) -> None: ...


class Dual:
    """An array's value and derivative. `active` is false where nobody wants the derivative."""

    __slots__ = ("_index", "_supplier", "active", "dtype", "shape")

    def __init__(self, supplier: Supplier, index: int, spec: Spec, active: bool) -> None:
        self._supplier = supplier
        self._index = index
        self.shape: tuple[int, ...] = spec.shape
        self.dtype: DType = spec.dtype
        self.active = active

    @property
    def value(self) -> Array:
        return self._supplier.value(self._index)

    def _derivative(self) -> Array:
        return self._supplier.derivative(self._index)

    def _assign(self, array: Array) -> None:
        self._supplier.assign(self._index, array)

    def __adbridge_namespace__(self) -> ModuleType:
        return self._supplier.xp

    def __repr__(self) -> str:
        return f"<dual {Spec(self.shape, self.dtype)}: use its .value>"


class GradDual(Dual):
    __slots__ = ()
    grad = property(Dual._derivative, Dual._assign)


class TangentDual(Dual):
    __slots__ = ()
    tangent = property(Dual._derivative, Dual._assign)
