"""The tape's functions by name, for NumPy's and CuPy's dispatch and for the array API."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from .._base.containers import leaves, map_leaves
from .._base.errors import ArgumentError, NoRuleError
from . import _elementwise, _linalg, _reductions, _shapes
from ._engine import Box, plain
from ._forms import xp_of

_CONSTANT = """
    argmax argmin argsort nonzero count_nonzero searchsorted all any allclose isclose array_equal
    round around shape ndim size result_type can_cast iscomplexobj isrealobj
    zeros_like ones_like empty_like
"""


def _constant(name: str, *args: Any, **options: Any) -> Any:
    """A function whose derivative is zero wherever it has one. It gives plain arrays."""
    values = map_leaves(lambda x, _: plain(x), args)
    return getattr(xp_of(*args), name)(*values, **options)


def _full_like(x: Any, /, fill_value: Any, dtype: Any = None) -> Any:
    value = fill_value if isinstance(fill_value, Box) else xp_of(x).asarray(fill_value)
    return _constant("zeros_like", x, dtype) + _shapes.astype(value, dtype or x.dtype)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_elementwise.FUNCTIONS,
    **_shapes.FUNCTIONS,
    **_reductions.FUNCTIONS,
    **_linalg.FUNCTIONS,
    **{name: partial(_constant, name) for name in _CONSTANT.split()},
    "full_like": _full_like,
}


def refuse_in_place(*_: Any) -> NoReturn:
    raise ArgumentError(
        "adbridge.tape: a Variable cannot be changed in place or written with out=, as the "
        "backward pass would not see it. Write `x = x + y` for `x += y`, and build arrays with "
        "where or stack."
    )


def call(name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if options.get("out") is not None:
        refuse_in_place()
    if name not in FUNCTIONS:
        raise NoRuleError(
            f"adbridge.tape has no rule for {name}. Build it from functions that have one, or "
            "make it an adbridge.op."
        )
    if "out" in options:
        options = {key: value for key, value in options.items() if key != "out"}
    try:
        return FUNCTIONS[name](*args, **options)
    except TypeError:
        try:
            inspect.signature(FUNCTIONS[name]).bind(*args, **options)
        except TypeError as error:
            raise NoRuleError(f"adbridge.tape has no rule for {name} called so: {error}.") from None
        raise


def canonical(name: str) -> str:
    """NumPy has several names for some functions: `acos` is `arccos`."""
    return getattr(getattr(np, name, None), "__name__", name)


class Namespace(ModuleType):
    """NumPy or CuPy, with the tape's functions wherever an argument is a Variable."""

    def __init__(self, backend: ModuleType, prefix: str = "") -> None:
        super().__init__(f"adbridge.tape({backend.__name__})")
        self._backend, self._prefix = backend, prefix

    def __getattr__(self, name: str) -> Any:
        if name == "linalg":
            return Namespace(self._backend.linalg, "linalg.")
        key = self._prefix + name if self._prefix else canonical(name)
        if key not in FUNCTIONS:
            return getattr(self._backend, name)

        def function(*args: Any, **options: Any) -> Any:
            if any(isinstance(x, Box) for x in leaves((args, options)).values()):
                return call(key, args, options)
            return getattr(self._backend, name)(*args, **options)

        setattr(self, name, function)
        return function

    def asarray(self, x: Any, /, dtype: Any = None, **options: Any) -> Any:
        if isinstance(x, list | tuple) and any(isinstance(y, Box) for y in leaves(x).values()):
            x = _shapes.stack([self.asarray(item) for item in x])
        if isinstance(x, Box):
            return x if dtype is None else _shapes.astype(x, dtype)
        return self._backend.asarray(x, dtype, **options)

    array = asarray


@cache
def namespace_for(backend: ModuleType) -> Namespace:
    return Namespace(backend)
