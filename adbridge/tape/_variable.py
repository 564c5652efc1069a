"""The array type that a differentiated function receives."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from .._base.errors import ArgumentError
from .._base.memory import is_kernel_array, read_only
from .._base.spec import Array, spec_of
from . import _shapes
from ._engine import CONSTANT, Box, constant, plain
from ._forms import operand, xp_of
from ._indexing import getitem
from ._namespace import (
    FUNCTIONS,
    THROUGH_THE_NAMESPACE,
    call,
    canonical,
    namespace_for,
    refuse_in_place,
)
from ._updates import At

_OPERANDS = (Box, int, float, complex, list, tuple)


def _operator(name: str, swap: bool = False) -> Callable[..., Any]:
    function = FUNCTIONS[name]

    def method(self: Variable, other: Any) -> Any:
        if not (isinstance(other, _OPERANDS) or is_kernel_array(other)):
            return NotImplemented
        return function(other, self) if swap else function(self, other)

    return method


def _pair(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name), _operator(name, swap=True)


def _method(name: str, *parameters: str) -> Callable[..., Any]:
    """`parameters` are the array method's, which `cupy.sum(v)` and the like fill in order."""

    def method(self: Variable, *args: Any, **options: Any) -> Any:
        named = {key: x for key, x in zip(parameters, args, strict=False) if x is not None}
        return call(name, (self, *args[len(parameters) :]), named | options)

    return method


def _single(x: Variable) -> Array:
    """The plain array of one that does not vary under vmap."""
    if isinstance(found := constant(x), Box):
        raise ArgumentError(
            "adbridge.tape.vmap: this Variable has a value for each example, so it cannot be one "
            "plain array or number. Use where for a branch, and Variable(table)[v] for a lookup."
        )
    return found


def _off_the_tape(self: Variable, *_: Any, **__: Any) -> NoReturn:
    _single(self)
    raise ArgumentError(
        "adbridge.tape: turning a Variable into a plain array or number would lose its "
        "derivative. Use .value where that is what you want, and stack to join Variables. "
        + THROUGH_THE_NAMESPACE
    )


class Variable(Box):
    """An array whose derivative is being traced. `Variable(array)` makes a constant one."""

    __slots__ = ()

    def __init__(self, value: Array) -> None:
        if isinstance(value, Box):
            self._inner, self._trace, self._link = value._inner, value._trace, value._link
        else:
            array = operand(value) if is_kernel_array(value) else np.asarray(value)
            self._inner, self._trace, self._link = array, CONSTANT, None

    @property
    def value(self) -> Array:
        """The plain array, read-only. No derivative flows through it."""
        return read_only(_single(self))

    @property
    def at(self) -> At:
        """`v.at[index].set(y)` is a copy of `v` with `y` at that index; `.add(y)` adds it there."""
        return At(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> Any:
        return plain(self).device

    def __repr__(self) -> str:
        return f"Variable({spec_of(self)}, {plain(self)})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Variable]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(_single(self))

    def __int__(self) -> int:
        return int(_single(self))

    def __index__(self) -> int:
        return _single(self).__index__()

    def __copy__(self) -> Variable:
        return self

    def __deepcopy__(self, memo: object) -> Variable:
        return self  # a copy of the trace would collect gradients that nobody reads

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        return namespace_for(xp_of(self))

    __adbridge_namespace__ = __array_namespace__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        return call(ufunc.__name__ + ("" if method == "__call__" else f".{method}"), args, options)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        package = function.__module__.removeprefix("numpy").removeprefix(".")
        return call(f"{package}.{function.__name__}".removeprefix("."), args, options)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **options: Any) -> Any:
        """CuPy's own functions ask here first. So does a user's ElementwiseKernel, of any name."""
        own = kernel.name.startswith("cupy_")
        return call(canonical(kernel.name[5:]) if own else f"kernel {kernel.name}", args, options)

    def reshape(self, *shape: Any, order: str = "C") -> Array:
        options = {} if order == "C" else {"order": order}
        return call("reshape", (self, shape[0] if len(shape) == 1 else shape), options)

    def transpose(self, *axes: Any) -> Array:
        given = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes
        return _shapes.transpose(self, given or None)

    T, mT = property(_shapes.transpose), property(FUNCTIONS["matrix_transpose"])
    real, imag = property(FUNCTIONS["real"]), property(FUNCTIONS["imag"])
    sum, mean, prod = (
        _method(n, "axis", "dtype", "out", "keepdims") for n in ("sum", "mean", "prod")
    )
    var, std = (_method(n, "axis", "dtype", "out", "ddof", "keepdims") for n in ("var", "std"))
    max, min, all, any = (
        _method(n, "axis", "out", "keepdims") for n in ("max", "min", "all", "any")
    )
    cumsum, cumprod = (_method(n, "axis", "dtype", "out") for n in ("cumsum", "cumprod"))
    argmax, argmin, astype, clip, copy = map(
        _method, ("argmax", "argmin", "astype", "clip", "copy")
    )
    diagonal, dot, repeat, squeeze = map(_method, ("diagonal", "dot", "repeat", "squeeze"))
    swapaxes, take, trace = map(_method, ("swapaxes", "take", "trace"))
    argsort, nonzero, round = map(_method, ("argsort", "nonzero", "round"))
    conj = conjugate = _method("conjugate")
    flatten = ravel = _method("ravel")

    __getitem__ = getitem
    __neg__, __pos__, __abs__, __invert__ = map(
        _method, ("negative", "positive", "absolute", "invert")
    )
    __add__, __radd__ = _pair("add")
    __sub__, __rsub__ = _pair("subtract")
    __mul__, __rmul__ = _pair("multiply")
    __truediv__, __rtruediv__ = _pair("divide")
    __floordiv__, __rfloordiv__ = _pair("floor_divide")
    __mod__, __rmod__ = _pair("remainder")
    __pow__, __rpow__ = _pair("power")
    __matmul__, __rmatmul__ = _pair("matmul")
    __and__, __rand__ = _pair("bitwise_and")
    __or__, __ror__ = _pair("bitwise_or")
    __xor__, __rxor__ = _pair("bitwise_xor")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __lt__, __gt__ = _pair("less")
    __le__, __ge__ = _pair("less_equal")
    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = refuse_in_place
    __ifloordiv__ = __imod__ = __imatmul__ = refuse_in_place
    __array__ = __float__ = __complex__ = __dlpack__ = __reduce_ex__ = item = tolist = _off_the_tape
