"""The forms that the tape's rules take. The tables give the data; this gives the mechanism."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from .._base.errors import ArgumentError
from .._base.memory import is_kernel_array, namespace
from .._base.spec import Array, DType, Spec
from ._engine import Box, Pull, apply, plain

_ON_HOST = (np.ndarray, np.generic, float, int)
_USUAL = (Box, float, int)


def xp_of(*args: Any) -> ModuleType:
    """CuPy if any argument is on a GPU, else NumPy."""
    for x in args:
        if isinstance(x, Box):
            x = plain(x)
        if not isinstance(x, _ON_HOST) and is_kernel_array(x):
            return namespace(x)
    return np


def is_complex(x: Any) -> bool:
    return isinstance(x, complex) or (hasattr(x, "dtype") and x.dtype.kind == "c")


def conj(x: Any) -> Any:
    return np.conjugate(x) if is_complex(x) else x


def operand(x: Any) -> Any:
    """Numbers stay as they are, to keep NumPy's rules for their dtypes."""
    if isinstance(x, _USUAL):
        return x
    if isinstance(x, np.ma.MaskedArray | np.matrix):
        raise ArgumentError(
            f"adbridge.tape: a {type(x).__name__} has its own arithmetic. Use a plain array."
        )
    return np.asarray(x) if isinstance(x, list | tuple) else x


def to_dtype(g: Array, dtype: DType) -> Array:
    if g.dtype == dtype:
        return g
    return (g.real if g.dtype.kind == "c" and dtype.kind != "c" else g).astype(dtype)


def sum_to(g: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    """The adjoint of broadcasting and of type promotion."""
    if g.shape != shape:
        extra = len(g.shape) - len(shape)
        stretched = (extra + i for i, n in enumerate(shape) if n != g.shape[extra + i])
        g = g.sum(axis=(*range(extra), *stretched), keepdims=True).reshape(shape)
    return g if g.dtype is dtype else to_dtype(g, dtype)


def stretch_to(t: Array, like: Array) -> Array:
    return to_dtype(t if t.shape == like.shape else np.broadcast_to(t, like.shape), like.dtype)


class Elementwise:
    """A holomorphic function of each element, with one partial derivative per argument.

    A partial is a constant, or a function whose parameters name the values that it reads, out of
    `x`, `y` and `out`; only those are kept. Where it is `None`, the function is locally constant.
    """

    def __init__(self, name: str, *partials: Any) -> None:
        self.name, self.partials = name, partials
        self.reads = [
            [("x", "y", "out").index(n) for n in p.__code__.co_varnames[: p.__code__.co_argcount]]
            if callable(p)
            else []
            for p in partials
        ]

    def __call__(self, *args: Any) -> Any:
        return apply(self, [*map(operand, args)])[0]

    def evaluate(self, args: Sequence[Any]) -> Sequence[Array]:
        return (getattr(xp_of(*args), self.name)(*args),)

    def _terms(
        self, args: Sequence[Any], out: Array, active: Sequence[bool]
    ) -> list[tuple[int, Any, list[Any]]]:
        values, dtype = (args[0], args[-1], out), out.dtype
        return [
            (i, partial, [_promoted(values[at], dtype) for at in self.reads[i]])
            for i, partial in enumerate(self.partials)
            if active[i] and partial is not None
        ]

    def pullback(
        self, args: Sequence[Any], results: Sequence[Array], active: tuple[bool, ...]
    ) -> Pull:
        terms = [
            (i, partial, values, args[i].shape, args[i].dtype)
            for i, partial, values in self._terms(args, results[0], active)
        ]

        def pull(cotangents: Sequence[Any]) -> list[Array | None]:
            grads: list[Array | None] = [None] * len(active)
            for i, partial, values, shape, dtype in terms:
                factor = conj(partial(*values)) if values else partial
                grads[i] = sum_to(_times(cotangents[0], factor), shape, dtype)
            return grads

        return pull

    def pushforward(
        self, args: Sequence[Any], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        terms = self._terms(args, results[0], [t is not None for t in tangents])
        parts = [_times(tangents[i], p(*values) if values else p) for i, p, values in terms]
        return (_total(parts, results[0]),)


def _promoted(x: Any, dtype: DType) -> Any:
    """As the function itself saw it. In a formula, small integers would wrap, and booleans fail."""
    return x if getattr(x, "dtype", dtype) == dtype else x.astype(dtype)


def _total(parts: Sequence[Array], like: Array) -> Array | None:
    return stretch_to(sum(parts[1:], parts[0]), like) if parts else None


def _times(derivative: Any, factor: Any) -> Any:
    return derivative if type(factor) is int and factor == 1 else derivative * factor


@dataclass(frozen=True, slots=True)
class Linear:
    """A real-linear function of one array. `adjoint(g, spec)` gets that array's Spec."""

    function: Callable[[Array], Array]
    adjoint: Callable[[Array, Spec], Array]

    def __call__(self, x: Array) -> Any:
        return apply(self, (x,))[0]

    def evaluate(self, args: Sequence[Any]) -> Sequence[Array]:
        return (self.function(args[0]),)

    def pullback(
        self, args: Sequence[Any], results: Sequence[Array], active: tuple[bool, ...]
    ) -> Pull:
        spec = Spec(args[0].shape, args[0].dtype)
        return lambda cotangents: (to_dtype(self.adjoint(cotangents[0], spec), spec.dtype),)

    def pushforward(
        self, args: Sequence[Any], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        return (self(tangents[0]),)


@dataclass(frozen=True, slots=True)
class Function:
    """Any other function. `pull(i, g, out, *args)` gives argument i's gradient, and
    `push(i, t, out, *args)` what its tangent adds to the result's."""

    function: Callable[..., Array]
    pull: Callable[..., Array]
    push: Callable[..., Array]

    def __call__(self, *args: Any) -> Any:
        return apply(self, [*map(operand, args)])[0]

    def evaluate(self, args: Sequence[Any]) -> Sequence[Array]:
        return (self.function(*args),)

    def pullback(
        self, args: Sequence[Any], results: Sequence[Array], active: tuple[bool, ...]
    ) -> Pull:
        return lambda cotangents: [
            to_dtype(self.pull(i, cotangents[0], results[0], *args), args[i].dtype) if on else None
            for i, on in enumerate(active)
        ]

    def pushforward(
        self, args: Sequence[Any], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        parts = [
            self.push(i, t, results[0], *args) for i, t in enumerate(tangents) if t is not None
        ]
        return (_total(parts, results[0]),)
