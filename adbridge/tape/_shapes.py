"""Rules for the functions that move, pick and join elements."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._base.containers import map_leaves
from .._base.spec import Array, Spec
from ._engine import Box, Patch, Pull, apply, plain
from ._forms import Linear, operand, sum_to, to_dtype, xp_of


def reshape(x: Array, /, shape: Any, *, copy: bool | None = None) -> Array:
    return Linear(lambda a: a.reshape(shape), lambda g, a: reshape(g, a.shape))(x)


def broadcast_to(x: Array, /, shape: Any) -> Array:
    return Linear(
        lambda a: xp_of(a).broadcast_to(a, shape), lambda g, a: sum_to(g, a.shape, a.dtype)
    )(x)


def broadcast_arrays(*arrays: Array) -> list[Array]:
    shape = np.broadcast_shapes(*(np.shape(x) for x in arrays))
    return [broadcast_to(x, shape) for x in arrays]


def astype(x: Array, dtype: Any, /, *, copy: bool = True) -> Array:
    return Linear(lambda a: a.astype(dtype, copy=False), lambda g, a: g)(x)


def transpose(x: Array, /, axes: Sequence[int] | None = None) -> Array:
    order = range(x.ndim)[::-1] if axes is None else [normalize_axis_index(a, x.ndim) for a in axes]
    back = [int(axis) for axis in np.argsort(order)]
    return Linear(lambda a: a.transpose(tuple(order)), lambda g, a: transpose(g, back))(x)


def getitem(x: Array, index: Any) -> Array:
    parts = tuple(map(_frozen, index if isinstance(index, tuple) else (index,)))
    return Linear(lambda a: a[parts], lambda g, a: _Part(g, parts, a))(x)


def _frozen(part: Any) -> Any:
    """A copy of an index array or list, which the caller may refill before the backward pass."""
    part = plain(part)
    if isinstance(part, list):
        return np.array(part) if part else np.empty(0, int)
    return part.copy() if hasattr(part, "ndim") else part


class _Part(Patch):
    """`values` at an index of an array that is otherwise zero."""

    def __init__(self, values: Array, index: tuple[Any, ...], whole: Spec) -> None:
        self.values, self.index, self.whole = to_dtype(values, whole.dtype), index, whole
        self.dtype, self.size, self.whole_size = whole.dtype, values.size, whole.size

    @staticmethod
    def total(patches: Sequence[_Part]) -> Array:
        scatter = _Scatter([patch.index for patch in patches], patches[0].whole)
        return apply(scatter, [patch.values for patch in patches])[0]


@dataclass(frozen=True, slots=True)
class _Scatter:
    """Adds each argument to zeros, at its index."""

    indices: Sequence[tuple[Any, ...]]
    whole: Spec

    def evaluate(self, args: Sequence[Any]) -> Sequence[Array]:
        xp = xp_of(*args)
        result = xp.zeros(self.whole.shape, self.whole.dtype)
        for index, values in zip(self.indices, args, strict=True):
            if not any(getattr(i, "ndim", 0) or isinstance(i, tuple | range) for i in index):
                result[index] += values
            elif result.dtype.kind == "c":  # CuPy adds only real numbers in this way
                xp.add.at(result.real, index, values.real)
                xp.add.at(result.imag, index, values.imag)
            else:
                xp.add.at(result, index, values)  # an index may repeat
        return (result,)

    def pullback(
        self, args: Sequence[Any], results: Sequence[Array], active: tuple[bool, ...]
    ) -> Pull:
        return lambda cotangents: [
            getitem(cotangents[0], index) if on else None
            for index, on in zip(self.indices, active, strict=True)
        ]

    def pushforward(
        self, args: Sequence[Any], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        given = [pair for pair in zip(self.indices, tangents, strict=True) if pair[1] is not None]
        return apply(_Scatter([index for index, _ in given], self.whole), [t for _, t in given])


def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    before = (slice(None),) * normalize_axis_index(axis, x.ndim)
    return tuple(getitem(x, (*before, i)) for i in range(x.shape[axis]))


@dataclass(frozen=True, slots=True)
class _Join:
    axis: int

    def evaluate(self, args: Sequence[Any]) -> Sequence[Array]:
        return (xp_of(*args).concatenate(args, self.axis),)

    def pullback(
        self, args: Sequence[Any], results: Sequence[Array], active: tuple[bool, ...]
    ) -> Pull:
        ends = itertools.accumulate((x.shape[self.axis] for x in args), initial=0)
        parts = [(*[slice(None)] * self.axis, slice(*span)) for span in itertools.pairwise(ends)]
        dtypes = [x.dtype for x in args]
        return lambda cotangents: [
            to_dtype(getitem(cotangents[0], part), dtype) if on else None
            for part, dtype, on in zip(parts, dtypes, active, strict=True)
        ]

    def pushforward(
        self, args: Sequence[Any], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        zeros, dtype = xp_of(*args).zeros, results[0].dtype
        filled = [
            zeros(x.shape, dtype) if t is None else t for x, t in zip(args, tangents, strict=True)
        ]
        return apply(self, filled)


def _arrays(items: Sequence[Any]) -> list[Array]:
    xp = xp_of(*items)
    return [x if isinstance(x, Box) else xp.asarray(operand(x)) for x in items]


def concatenate(arrays: Sequence[Array], /, axis: int | None = 0) -> Array:
    parts = [reshape(x, -1) if axis is None else x for x in _arrays(arrays)]
    return apply(_Join(normalize_axis_index(axis or 0, parts[0].ndim)), parts)[0]


def stack(arrays: Sequence[Array], /, axis: int = 0) -> Array:
    return concatenate([np.expand_dims(x, axis) for x in _arrays(arrays)], axis)


def _by_shape(name: str) -> Callable[..., Array]:
    """A reshape. NumPy works out the new shape, on an array that has no memory."""

    def function(x: Array, /, *args: Any, **options: Any) -> Array:
        return reshape(x, getattr(np, name)(np.broadcast_to(0, x.shape), *args, **options).shape)

    return function


def _by_axes(name: str) -> Callable[..., Array]:
    """A transpose. NumPy works out the order, on an array whose sizes are its axes' numbers."""

    def function(x: Array, /, *args: Any, **options: Any) -> Array:
        return transpose(x, getattr(np, name)(np.empty(range(x.ndim)), *args, **options).shape)

    return function


def _pick(name: str, a: Array, /, *args: Any, **options: Any) -> Array:
    """CuPy's functions take no NumPy index array, and its `take` has no `mode`. With those, NumPy
    picks the positions."""
    xp, given = xp_of(a), [*args, *options.values()]
    if xp is np or not ("mode" in options or any(isinstance(x, np.ndarray) for x in given)):
        return getattr(xp, name)(a, *args, **options)
    args, options = map_leaves(lambda x, _: x if xp_of(x) is np else x.get(), (args, options))
    positions = getattr(np, name)(np.arange(a.size).reshape(a.shape), *args, **options)
    return a.reshape(-1)[xp.asarray(positions)]


def _by_picking(name: str) -> Callable[..., Array]:
    """Each element of the result is one of `x`. Doing the same to their positions says which."""

    def function(x: Array, /, *args: Any, **options: Any) -> Array:
        args, options = tuple(map(_frozen, args)), {k: _frozen(v) for k, v in options.items()}

        def pick(a: Array) -> Array:
            return _pick(name, a, *args, **options)

        def adjoint(g: Array, a: Spec) -> Array:
            positions = pick(xp_of(g).arange(a.size).reshape(a.shape))
            return reshape(_Part.total([_Part(g, (positions,), Spec(a.size, a.dtype))]), a.shape)

        return Linear(pick, adjoint)(x)

    return function


def take(x: Array, /, indices: Any, axis: int | None = None, **options: Any) -> Array:
    """By indexing where it can be, which costs nothing for the elements not taken."""
    indices = _frozen(indices)
    if options or np.result_type(getattr(indices, "dtype", type(indices))).kind not in "iu":
        return _by_picking("take")(x, indices, axis, **options)
    if axis is None:
        return getitem(x if x.ndim == 1 else reshape(x, -1), indices)
    return getitem(x, (*[slice(None)] * normalize_axis_index(axis, x.ndim), indices))


def _self_adjoint(name: str) -> Callable[..., Array]:
    def function(x: Array, /, *args: Any, **options: Any) -> Array:
        return Linear(
            lambda a: getattr(xp_of(a), name)(a, *args, **options),
            lambda g, a: sum_to(function(g, *args, **options), a.shape, a.dtype),
        )(x)

    return function


def sort(x: Array, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Array:
    order = xp_of(x).argsort(-plain(x) if descending else plain(x), axis, kind="stable")
    return FUNCTIONS["take_along_axis"](x, order, axis)


def diff(x: Array, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if n == 0:
        return x
    edge = [*x.shape[:axis], 1, *x.shape[axis:][1:]]
    ends = [
        e if e is None or np.ndim(e) else e + xp_of(x).zeros(edge, x.dtype)
        for e in (prepend, append)
    ]
    x = concatenate([part for part in (ends[0], x, ends[1]) if part is not None], axis)
    before = (slice(None),) * normalize_axis_index(axis, x.ndim)
    for _ in range(n):
        x = x[(*before, slice(1, None))] - x[(*before, slice(-1))]
    return x


_WRITTEN_OUT = astype, broadcast_arrays, broadcast_to, concatenate, diff, reshape, sort, stack
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (*_WRITTEN_OUT, take, transpose, unstack)},
    **{name: _by_shape(name) for name in ("expand_dims", "squeeze", "atleast_1d", "atleast_2d")},
    **{name: _by_axes(name) for name in ("moveaxis", "swapaxes", "matrix_transpose")},
    **{name: _by_picking(name) for name in "take_along_axis repeat tile roll diagonal".split()},
    **{name: _self_adjoint(name) for name in ("flip", "tril", "triu")},
    "ravel": lambda x: reshape(x, -1),
    "copy": lambda x: x,
}
