"""The forms that the tape's rules take. The tables give the data; this gives the mechanism."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from .._base.containers import leaves
from .._base.errors import ArgumentError
from .._base.memory import is_kernel_array, namespace, require
from .._base.spec import Array, DType, Spec, accumulator
from ._engine import Box, Pull, apply, by_example, plain, transposed

_ON_HOST = (np.ndarray, np.generic, float, int)
_USUAL = (Box, float, int)
_VALUES = "x", "y", "out", "b"


def xp_of(*args: Any) -> ModuleType:
    """CuPy if any argument is on a GPU, else NumPy."""
    for x in args:
        if isinstance(x, Box):
            x = plain(x)
        if not isinstance(x, _ON_HOST) and is_kernel_array(x):
            return namespace(x)
    return np


def scipy_of(xp: ModuleType, name: str) -> ModuleType:
    """A part of SciPy, or of CuPy's counterpart."""
    if xp is np:
        require("scipy", f"adbridge.tape's {name}")
    return import_module(f"{'' if xp is np else 'cupyx.'}scipy.{name}")


def is_complex(x: Any) -> bool:
    return isinstance(x, complex) or (hasattr(x, "dtype") and x.dtype.kind == "c")


def conj(x: Any) -> Any:
    return np.conjugate(x) if is_complex(x) else x


def adjoint(a: Array) -> Array:
    return conj(np.swapaxes(a, -1, -2))


def hermitian(a: Array) -> Array:
    return (a + adjoint(a)) / 2


def identity(a: Array) -> Array:
    """With as many rows as the matrices of `a`."""
    return xp_of(a).eye(a.shape[-2], dtype=a.dtype)


def has_variables(tree: Any) -> bool:
    return any(isinstance(x, Box) for x in leaves(tree).values())


def arrays(*items: Any) -> list[Array]:
    """Each as a Variable, or as an array on the others' device."""
    xp = xp_of(*items)

    def one(x: Any) -> Array:
        if isinstance(x, list | tuple) and has_variables(x):
            return np.stack(arrays(*x))
        return x if isinstance(x, Box) else xp.asarray(operand(x))

    return [*map(one, items)]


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


def wide_sum(g: Array, axes: tuple[int, ...]) -> Array:
    """With the axes kept, and in a dtype in which it does not stall. NumPy adds by pairs only along
    an array's contiguous axis."""
    wide = accumulator(g.dtype, math.prod([g.shape[axis] for axis in axes]))
    return g.sum(axis=axes, dtype=wide, keepdims=True)


def sum_to(g: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    """The adjoint of broadcasting and of type promotion."""
    if g.shape != shape:
        extra = len(g.shape) - len(shape)
        stretched = (extra + i for i, n in enumerate(shape) if n != g.shape[extra + i])
        g = wide_sum(g, (*range(extra), *stretched)).reshape(shape)
    return g if g.dtype is dtype else to_dtype(g, dtype)


def like(g: Array, x: Array) -> Array:
    return sum_to(g, x.shape, x.dtype)


def _aligned(args: Sequence[Any], mapped: Sequence[bool]) -> list[Any]:
    """For a function that broadcasts: the batch's axis goes before all axes of all arguments."""
    pairs = [*zip(args, mapped, strict=True)]
    rank = max(getattr(x, "ndim", 0) + (not is_mapped) for x, is_mapped in pairs)
    return [
        x.reshape(len(x), *[1] * (rank - x.ndim), *x.shape[1:])
        if is_mapped and x.ndim < rank
        else x
        for x, is_mapped in pairs
    ]


def stretch_to(t: Array, like: Array) -> Array:
    return to_dtype(t if t.shape == like.shape else np.broadcast_to(t, like.shape), like.dtype)


class Elementwise:
    """A holomorphic function of each element, with one partial derivative per argument.

    A partial is a constant, or a function whose parameters name the values that it reads, out of
    `x`, `y` (the last), `b` (the middle of three) and `out`; only those are kept. Where it is
    `None`, the function is locally constant.
    """

    def __init__(self, name: str, *partials: Any) -> None:
        self.name, self.partials = name, partials
        self.reads = [
            [_VALUES.index(n) for n in p.__code__.co_varnames[: p.__code__.co_argcount]]
            if callable(p)
            else []
            for p in partials
        ]

    def __call__(self, *args: Any) -> Any:
        return apply(self, [*map(operand, args)])[0]

    def evaluate(self, args: Sequence[Any]) -> Sequence[Array]:
        return (getattr(xp_of(*args), self.name)(*args),)

    def keeps(self, active: Sequence[bool]) -> list[int]:
        places = 0, len(active) - 1, None, len(active) // 2
        read = {at for i, reads in enumerate(self.reads) if active[i] for at in reads}
        return [place for place in {places[at] for at in read} if place is not None]

    def _terms(
        self, args: Sequence[Any], out: Array, active: Sequence[bool]
    ) -> list[tuple[int, Any, list[Any]]]:
        values, dtype = (args[0], args[-1], out, args[len(args) // 2]), out.dtype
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

    def batch(self, args: Sequence[Any], mapped: Sequence[bool], size: int) -> Sequence[Array]:
        return apply(self, _aligned(args, mapped))


def _promoted(x: Any, dtype: DType) -> Any:
    """As the function itself saw it. In a formula, small integers would wrap, and booleans fail."""
    return x if getattr(x, "dtype", dtype) == dtype else x.astype(dtype)


def _total(parts: Sequence[Array], like: Array) -> Array | None:
    return stretch_to(sum(parts[1:], parts[0]), like) if parts else None


def _times(derivative: Any, factor: Any) -> Any:
    return derivative if type(factor) is int and factor == 1 else derivative * factor


@dataclass(frozen=True, slots=True)
class Linear:
    """A real-linear function of one array. `adjoint(g, spec)` gets that array's Spec.

    `batched` is the function for an array with one more leading axis. Without it, vmap is a loop.
    `for_tangents` is the same function, with sums that are more exact than NumPy's.
    """

    function: Callable[[Array], Array]
    adjoint: Callable[[Array, Spec], Array]
    batched: Callable[[Array], Array] | None = None
    for_tangents: Callable[[Array], Array] | None = None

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
        return (to_dtype((self.for_tangents or self)(tangents[0]), results[0].dtype),)

    def batch(self, args: Sequence[Any], mapped: Sequence[bool], size: int) -> Sequence[Array]:
        return (self.batched(args[0]),) if self.batched else by_example(self, args, mapped, size)


class OnLastAxes(Linear):
    """One that counts axes from the end, and so is its own batched form."""

    __slots__ = ()

    def batch(self, args: Sequence[Any], mapped: Sequence[bool], size: int) -> Sequence[Array]:
        return apply(self, args)


@dataclass(frozen=True, slots=True)
class Function:
    """Any other function. `pull(i, g, out, *args)` gives argument i's gradient, and
    `push(i, t, out, *args)` what its tangent adds to the result's. It must count axes from the end
    and broadcast the leading ones, unless it has a `batched(args, mapped)`."""

    function: Callable[..., Array]
    pull: Callable[..., Array]
    push: Callable[..., Array]
    batched: Callable[[Sequence[Array], Sequence[bool]], Array] | None = None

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

    def batch(self, args: Sequence[Any], mapped: Sequence[bool], size: int) -> Sequence[Array]:
        return (
            (self.batched(args, mapped),) if self.batched else apply(self, _aligned(args, mapped))
        )


@dataclass(frozen=True, slots=True)
class OfMatrices:
    """A function of a stack of matrices, with any number of results. `push(t, a, *results)` gives
    their tangents, and the pullback is its transpose."""

    function: Callable[[Array], Sequence[Array]]
    push: Callable[..., Sequence[Array | None]]

    def __call__(self, a: Array) -> Sequence[Array]:
        if a.ndim < 2:
            raise np.linalg.LinAlgError(f"An array of shape {a.shape} is not a matrix.")
        return apply(self, (a,))

    def evaluate(self, args: Sequence[Any]) -> Sequence[Array]:
        return self.function(args[0])

    def pullback(
        self, args: Sequence[Any], results: Sequence[Array], active: tuple[bool, ...]
    ) -> Pull:
        def pull(cotangents: Sequence[Array | None]) -> list[Array | None]:
            zero = np.zeros_like(args[0])
            return [transposed(lambda t: self.pushforward(args, results, [t]), zero, cotangents)]

        return pull

    def pushforward(
        self, args: Sequence[Any], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        # A result that has no derivative may be one that nobody uses.
        with np.errstate(divide="ignore", invalid="ignore"):
            pairs = zip(self.push(tangents[0], args[0], *results), results, strict=True)
        return [None if t is None else to_dtype(t, y.dtype) for t, y in pairs]

    def batch(self, args: Sequence[Any], mapped: Sequence[bool], size: int) -> Sequence[Array]:
        return apply(self, args)
