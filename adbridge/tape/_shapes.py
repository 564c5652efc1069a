"""Rules for the functions that move, pick and join elements."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .._base.containers import map_leaves
from .._base.spec import Array, Spec
from . import _forms
from ._engine import Pull, apply, constant
from ._forms import Linear, OnLastAxes, sum_to, to_dtype, xp_of
from ._indexing import along, frozen, getitem, scatter, take_along_axis


def reshape(x: Array, /, shape: Any, *, copy: bool | None = None) -> Array:
    def batched(a: Array) -> Array:
        return reshape(a, (len(a), *np.broadcast_to(0, a.shape[1:]).reshape(shape).shape))

    return Linear(lambda a: a.reshape(shape), lambda g, a: reshape(g, a.shape), batched)(x)


def broadcast_to(x: Array, /, shape: Any) -> Array:
    def batched(a: Array) -> Array:
        sizes = np.broadcast_to(np.broadcast_to(0, a.shape[1:]), shape).shape
        return broadcast_to(a[:, *[None] * (len(sizes) + 1 - a.ndim)], (len(a), *sizes))

    return Linear(
        lambda a: xp_of(a).broadcast_to(a, shape), lambda g, a: sum_to(g, a.shape, a.dtype), batched
    )(x)


def broadcast_arrays(*arrays: Array) -> list[Array]:
    shape = np.broadcast_shapes(*(np.shape(x) for x in arrays))
    return [broadcast_to(x, shape) for x in arrays]


def astype(x: Array, dtype: Any, /, *, copy: bool = True) -> Array:
    return OnLastAxes(lambda a: a.astype(dtype, copy=False), lambda g, a: g)(x)


def transpose(x: Array, /, axes: Sequence[int] | None = None) -> Array:
    order = range(x.ndim)[::-1] if axes is None else [normalize_axis_index(a, x.ndim) for a in axes]
    back = [int(axis) for axis in np.argsort(order)]
    return Linear(
        lambda a: a.transpose(tuple(order)),
        lambda g, a: transpose(g, back),
        lambda a: transpose(a, [0, *(axis + 1 for axis in order)]),
    )(x)


def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    return tuple(along(x, axis, i) for i in range(x.shape[axis]))


@dataclass(frozen=True, slots=True)
class _Join:
    axis: int

    def evaluate(self, args: Sequence[Any]) -> Sequence[Array]:
        return (xp_of(*args).concatenate(args, self.axis),)

    def keeps(self, active: Sequence[bool]) -> Sequence[int]:
        return ()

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

    def batch(self, args: Sequence[Any], mapped: Sequence[bool], size: int) -> Sequence[Array]:
        pairs = zip(args, mapped, strict=True)
        parts = [x if is_mapped else broadcast_to(x, (size, *x.shape)) for x, is_mapped in pairs]
        return apply(_Join(self.axis + 1), parts)


def concatenate(arrays: Sequence[Array], /, axis: int | None = 0) -> Array:
    parts = [reshape(x, -1) if axis is None else x for x in _forms.arrays(*arrays)]
    return apply(_Join(normalize_axis_index(axis or 0, parts[0].ndim)), parts)[0]


def stack(arrays: Sequence[Array], /, axis: int = 0) -> Array:
    return concatenate([np.expand_dims(x, axis) for x in _forms.arrays(*arrays)], axis)


def _by_shape(name: str) -> Callable[..., Array]:
    """A reshape. NumPy works out the new shape, on an array that has no memory."""

    def function(x: Array, /, *args: Any, **options: Any) -> Array:
        return reshape(x, getattr(np, name)(np.broadcast_to(0, x.shape), *args, **options).shape)

    return function


def _for_each(function: Callable[[Array], Array]) -> Callable[..., Any]:
    return lambda *xs: function(*xs) if len(xs) == 1 else tuple(map(function, _forms.arrays(*xs)))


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
        args, options = tuple(map(frozen, args)), {k: frozen(v) for k, v in options.items()}

        def pick(a: Array) -> Array:
            return _pick(name, a, *args, **options)

        shape, size, xp = x.shape, x.size, xp_of(x)

        def positions() -> Array:
            return pick(xp.arange(size).reshape(shape))

        return Linear(
            pick,
            lambda g, a: reshape(scatter(g, (positions(),), Spec(size, g.dtype)), shape),
            lambda a: getitem(reshape(a, (len(a), size)), (slice(None), positions())),
        )(x)

    return function


def take(x: Array, /, indices: Any, axis: int | None = None, **options: Any) -> Array:
    """By indexing where it can be, which costs nothing for the elements not taken."""
    indices = frozen(indices)
    if options or np.result_type(getattr(indices, "dtype", type(indices))).kind not in "iu":
        return _by_picking("take")(x, indices, axis, **options)
    if axis is None:
        return getitem(x if x.ndim == 1 else reshape(x, -1), indices)
    return along(x, axis, indices)


def flip(x: Array, /, axis: Any = None) -> Array:
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    return getitem(x, tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)))


def _triangle(name: str, x: Array, /, k: int = 0) -> Array:
    return OnLastAxes(lambda a: getattr(xp_of(a), name)(a, k), lambda g, a: _triangle(name, g, k))(
        broadcast_to(x, x.shape * 2) if x.ndim == 1 else x
    )


def sort(
    x: Array,
    /,
    axis: int | None = -1,
    kind: Any = None,
    *,
    descending: bool = False,
    stable: Any = True,
) -> Array:
    keys = -constant(x) if descending else constant(x)
    return take_along_axis(x, np.argsort(keys, axis, kind="stable"), axis)


def diff(x: Array, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if n == 0:
        return x
    edge = [*x.shape[:axis], 1, *x.shape[axis:][1:]]
    ends = [
        e if e is None or np.ndim(e) else np.broadcast_to(_forms.arrays(x, e)[1], edge)
        for e in (prepend, append)
    ]
    x = concatenate([part for part in (ends[0], x, ends[1]) if part is not None], axis)
    difference = np.not_equal if x.dtype == bool else np.subtract
    for _ in range(n):
        x = difference(along(x, axis, slice(1, None)), along(x, axis, slice(-1)))
    return x


_WRITTEN_OUT = astype, broadcast_arrays, broadcast_to, concatenate, diff, reshape, sort, stack
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (*_WRITTEN_OUT, flip, take, take_along_axis, transpose, unstack)},
    **{name: _by_shape(name) for name in ("expand_dims", "squeeze")},
    **{f"atleast_{n}d": _for_each(_by_shape(f"atleast_{n}d")) for n in (1, 2, 3)},
    **{name: _by_axes(name) for name in ("moveaxis", "rollaxis", "swapaxes", "matrix_transpose")},
    **{name: _by_picking(name) for name in "repeat tile roll diagonal delete".split()},
    **{name: partial(_triangle, name) for name in ("tril", "triu")},
    "ravel": lambda x: reshape(x, -1),
    "copy": lambda x, order="K": x,
}
