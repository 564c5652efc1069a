"""The tape's functions by name, for NumPy's and CuPy's dispatch and for the array API."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from .._base.errors import ArgumentError, NoRuleError
from . import (
    _constants,
    _elementwise,
    _factorisations,
    _fft,
    _filters,
    _joining,
    _norms,
    _products,
    _reductions,
    _sampling,
    _shapes,
    _solvers,
    _special,
)
from ._engine import Box
from ._forms import arrays, has_variables, scipy_of
from ._precision import widened

_TABLES = (
    *(_constants, _elementwise, _shapes, _joining, _reductions, _products),
    *(_solvers, _factorisations, _norms, _fft, _filters, _sampling, _special),
)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: function for table in _TABLES for name, function in table.FUNCTIONS.items()
}
"""A name starts with its module's, as in "linalg.solve" and "special.erf"."""
_FORMULAS = """
    average var std nanmean sinc angle linspace interp gradient linalg.norm linalg.vector_norm
    linalg.matrix_norm special.logsumexp special.softmax special.log_softmax special.multigammaln
    special.sinc special.cbrt special.exp2 special.expm1 special.log1p
"""
_FORMULAS_THAT_WRAP = "nansum trapezoid polyval cross linalg.cross"
FUNCTIONS |= {name: widened(name, FUNCTIONS[name]) for name in _FORMULAS.split()}
FUNCTIONS |= {name: widened(name, FUNCTIONS[name], True) for name in _FORMULAS_THAT_WRAP.split()}
_OF_SCIPY = "special", "ndimage", "signal"
THROUGH_THE_NAMESPACE = (
    "Call the functions of SciPy and cupyx.scipy through the namespace, as in "
    "adbridge.namespace(v).scipy.special.erf(v)."
)


def refuse_in_place(*_: Any) -> NoReturn:
    raise ArgumentError(
        "adbridge.tape: a Variable cannot be changed in place or written with out=, as the "
        "backward pass would not see it. Write `x = x + y` for `x += y`, and "
        "`x = x.at[i].set(y)` for `x[i] = y`."
    )


def call(name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if options.get("out") is not None:
        refuse_in_place()
    if name not in FUNCTIONS:
        if f"special.{name}" in FUNCTIONS or "cupyx" in name:
            raise NoRuleError(f"adbridge.tape cannot follow {name}. {THROUGH_THE_NAMESPACE}")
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

    def __init__(self, backend: ModuleType, prefix: str = "", xp: ModuleType | None = None) -> None:
        super().__init__(f"adbridge.tape({backend.__name__})")
        self._backend, self._prefix, self._xp = backend, prefix, xp or backend

    def __getattr__(self, name: str) -> Any:
        if not self._prefix and name == "scipy":
            return _SciPy(self._xp)
        if not self._prefix and name in _OF_SCIPY:
            return getattr(self.scipy, name)
        if not self._prefix and name in ("linalg", "fft"):
            return Namespace(getattr(self._xp, name), f"{name}.", self._xp)
        key = self._prefix + name if self._prefix else canonical(name)
        # SciPy's functions do not dispatch, so only here can they be told that they have no rule.
        if key not in FUNCTIONS and (self._prefix[:-1] not in _OF_SCIPY or name[0] == "_"):
            return getattr(self._backend, name)
        backend = scipy_of(self._xp, "linalg") if name == "solve_triangular" else self._backend
        if key not in FUNCTIONS and not callable(other := getattr(backend, name)):
            return other

        def function(*args: Any, **options: Any) -> Any:
            if has_variables((args, options)):
                return call(key, args, options)
            return getattr(backend, name)(*args, **options)

        setattr(self, name, function)
        return function

    def asarray(self, x: Any, /, dtype: Any = None, **options: Any) -> Any:
        if has_variables(x):
            (x,) = arrays(x)
        if isinstance(x, Box):
            return x if dtype is None else _shapes.astype(x, dtype)
        return self._backend.asarray(x, dtype, **options)

    array = asarray


class _SciPy:
    def __init__(self, xp: ModuleType) -> None:
        self._xp = xp

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        module = scipy_of(self._xp, name)
        if name == "linalg":  # its other functions differ from NumPy's of the same names
            own = Namespace(module, "linalg.", self._xp).solve_triangular
            return SimpleNamespace(**vars(module) | {"solve_triangular": own})
        return Namespace(module, f"{name}.", self._xp) if name in _OF_SCIPY else module


@cache
def namespace_for(backend: ModuleType) -> Namespace:
    return Namespace(backend)
