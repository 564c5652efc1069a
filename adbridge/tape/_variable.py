"""The array type that a differentiated function receives."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from .._errors import ArgumentError, NoRuleError
from .._memory import is_kernel_array, read_only
from .._spec import Array, spec_of
from . import _shapes
from ._elementwise import FUNCTIONS
from ._engine import CONSTANT, Box, plain


def _operator(name: str, swap: bool = False) -> Callable[..., Any]:
    function = FUNCTIONS[name]

    def method(self: Variable, *other: Any) -> Any:
        if other and not (
            isinstance(other[0], Box | int | float | complex) or is_kernel_array(other[0])
        ):
            return NotImplemented
        return function(*other, self) if swap else function(self, *other)

    return method


def _in_place(self: Variable, *_: Any) -> NoReturn:
    raise ArgumentError(
        "adbridge.tape: a Variable cannot be changed in place, as the backward pass may need it. "
        "Write `x = x + y` for `x += y`, and build arrays with where or stack."
    )


def _off_the_tape(self: Variable, *_: Any, **__: Any) -> NoReturn:
    raise ArgumentError(
        "adbridge.tape: turning a Variable into a plain array or number would lose its "
        "derivative. Use .value where that is what you want."
    )


class Variable(Box):
    """An array whose derivative is being traced. `Variable(array)` makes a constant one."""

    __slots__ = ()

    def __init__(self, value: Array) -> None:
        if isinstance(value, Box):
            self._inner, self._trace, self._link = value._inner, value._trace, value._link
        else:
            array = value if is_kernel_array(value) else np.asarray(value)
            self._inner, self._trace, self._link = array, CONSTANT, None

    @property
    def value(self) -> Array:
        """The plain array, read-only. No derivative flows through it."""
        return read_only(plain(self))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"Variable({spec_of(self)}, {plain(self)})"

    def __len__(self) -> int:
        return len(plain(self))

    def __iter__(self) -> Iterator[Variable]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(plain(self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if "out" in options:
            _in_place(self)
        if method != "__call__" or options or ufunc.__name__ not in FUNCTIONS:
            raise NoRuleError(f"adbridge.tape has no rule for this use of {ufunc.__name__}.")
        return FUNCTIONS[ufunc.__name__](*args)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        if function.__name__ not in ("sum", "mean", "broadcast_to", "reshape", "real"):
            raise NoRuleError(f"adbridge.tape has no rule for {function.__name__}.")
        return getattr(_shapes, function.__name__)(*args, **options)

    def reshape(self, *shape: Any) -> Array:
        return _shapes.reshape(self, shape[0] if len(shape) == 1 else shape)

    __getitem__ = _shapes.getitem
    conj = _operator("conjugate")
    astype, sum, mean, real = _shapes.astype, _shapes.sum, _shapes.mean, property(_shapes.real)
    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swap=True)
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", swap=True)
    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _in_place
    __array__ = __float__ = __complex__ = _off_the_tape
