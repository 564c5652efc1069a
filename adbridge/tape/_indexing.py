"""Rules for indexing, and for its adjoint, which scatters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._base.errors import ArgumentError
from .._base.spec import Array, Spec, accumulator
from ._engine import Box, Patch, Pull, apply, constant
from ._forms import to_dtype, xp_of

Index: TypeAlias = tuple[Any, ...]


def frozen(part: Any) -> Any:
    """A copy of an index array or list, which the caller may refill before the backward pass."""
    part = constant(part)
    if isinstance(part, list):
        return np.array(part) if part else np.empty(0, int)
    return part.copy() if hasattr(part, "ndim") else part


def as_index(x: Array, index: Any) -> Index:
    def one(part: Any) -> Any:
        if part is None or part is ... or isinstance(part, int | slice):
            return part
        part = frozen([*part] if isinstance(part, tuple | range) else part)
        return xp_of(x).asarray(part) if isinstance(part, np.ndarray) else part

    return tuple(map(one, index if isinstance(index, tuple) else (index,)))


def getitem(x: Array, index: Any) -> Array:
    return gather(x, as_index(x, index))


def gather(x: Array, index: Index) -> Array:
    """For an index from `as_index`, whose arrays need no second copy."""
    return apply(_Gather(index), [x, *_mapped_parts(index)])[0]


def along(x: Array, axis: int, part: Any) -> Array:
    return getitem(x, (*[slice(None)] * normalize_axis_index(axis, x.ndim), part))


def scatter(values: Array, index: Index, whole: Spec, assigns: bool = False) -> Array:
    return _Scatter([index], whole, assigns)([values])


def _mapped_parts(*indices: Index) -> list[Box]:
    """Index arrays that vary under vmap. They are also arguments, so that `apply` sees them."""
    return [part for index in indices for part in index if isinstance(part, Box)]


def is_array(part: Any) -> bool:
    return isinstance(part, Box) or bool(getattr(part, "ndim", 0))


@dataclass(frozen=True, slots=True)
class _Gather:
    index: Index

    def evaluate(self, args: Sequence[Any]) -> Sequence[Array]:
        return (args[0][self.index],)

    def keeps(self, active: Sequence[bool]) -> Sequence[int]:
        return ()

    def pullback(
        self, args: Sequence[Any], results: Sequence[Array], active: tuple[bool, ...]
    ) -> Pull:
        whole, others = Spec(args[0].shape, args[0].dtype), [None] * (len(args) - 1)
        return lambda cotangents: [_Part(cotangents[0], self.index, whole), *others]

    def pushforward(
        self, args: Sequence[Any], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        return (gather(tangents[0], self.index),)

    def batch(self, args: Sequence[Any], mapped: Sequence[bool], size: int) -> Sequence[Array]:
        x = args[0] if mapped[0] else args[0][None]
        given = zip(args[1:], mapped[1:], strict=True)
        index, first, usual = _for_batch(self.index, given, x.shape, xp_of(x))
        return (np.moveaxis(getitem(x, index), first, usual),)


def _for_batch(
    index: Index, given: Iterator[tuple[Array, bool]], shape: tuple[int, ...], xp: Any
) -> tuple[Index, range, range]:
    """The index for an array of this shape, whose first axis is the batch's. Then where the index
    arrays' axes are in what it picks, and where they belong. `given` has `_mapped_parts`."""
    if not any(map(is_array, index)):
        return (slice(None), *index), range(0), range(0)
    parts: list[tuple[Any, bool]] = []
    for part in index:
        if not is_array(part) or part.dtype != bool:
            parts.append(next(given) if isinstance(part, Box) else (part, False))
        elif isinstance(part, Box):
            raise ArgumentError(
                "adbridge.tape.vmap: a mask that differs between examples gives them different "
                "shapes. Use where."
            )
        else:
            parts += ((positions, False) for positions in xp.nonzero(part))
    rank = max(part.ndim - is_mapped for part, is_mapped in parts if is_array(part))
    new = [
        part[(slice(None), *[None] * (rank + 1 - part.ndim))] if is_mapped else part
        for part, is_mapped in parts
    ]
    # NumPy puts those axes in place of the arrays and integers if they are neighbours, else first.
    places = [i for i, x in enumerate(new) if not (x is None or x is ... or isinstance(x, slice))]
    skipped = len(shape) - 1 - sum(x is not None and x is not ... for x in new)
    start = sum(skipped if x is ... else 1 for x in new[: places[0]])
    start *= places[-1] - places[0] < len(places)
    rows = xp.arange(shape[0]).reshape(shape[0], *[1] * rank)
    return (rows, *new), range(1, rank + 1), range(start + 1, start + rank + 1)


def _most_repeats(index: Index) -> int:
    """How often it can name one element."""
    shapes = [part.shape for part in index if is_array(part) and part.dtype != bool]
    return math.prod(np.broadcast_shapes(*shapes)) if shapes else 1


class _Part(Patch):
    """`values` at an index of an array that is otherwise zero."""

    def __init__(self, values: Array, index: Index, whole: Spec) -> None:
        self.values, self.index, self.whole = to_dtype(values, whole.dtype), index, whole
        self.size, self.whole_size = values.size, whole.size

    @staticmethod
    def total(patches: Sequence[_Part]) -> Array:
        indices = [patch.index for patch in patches]
        return _Scatter(indices, patches[0].whole)([patch.values for patch in patches])


@dataclass(frozen=True, slots=True)
class _Scatter:
    """Adds each argument to zeros, at its index. Only integers, which have no derivative, may be
    assigned instead."""

    indices: Sequence[Index]
    whole: Spec
    assigns: bool = False

    def __call__(self, values: Sequence[Array]) -> Array:
        return apply(self, [*values, *_mapped_parts(*self.indices)])[0]

    def evaluate(self, args: Sequence[Any]) -> Sequence[Array]:
        xp = xp_of(*args)
        terms = sum(map(_most_repeats, self.indices))
        result = xp.zeros(self.whole.shape, dtype := accumulator(self.whole.dtype, terms))
        for index, values in zip(self.indices, args, strict=True):
            values = values.astype(dtype, copy=False)
            if self.assigns:
                result[index] = values
            elif not any(map(is_array, index)):
                result[index] += values
            elif result.dtype.kind == "c":  # CuPy adds only real numbers in this way
                xp.add.at(result.real, index, values.real)
                xp.add.at(result.imag, index, values.imag)
            else:
                xp.add.at(result, index, values)  # an index may repeat
        return (result.astype(self.whole.dtype, copy=False),)

    def keeps(self, active: Sequence[bool]) -> Sequence[int]:
        return ()

    def pullback(
        self, args: Sequence[Any], results: Sequence[Array], active: tuple[bool, ...]
    ) -> Pull:
        return lambda cotangents: [
            gather(cotangents[0], self.indices[i]) if on else None for i, on in enumerate(active)
        ]

    def pushforward(
        self, args: Sequence[Any], results: Sequence[Array], tangents: Sequence[Array | None]
    ) -> Sequence[Array | None]:
        given = {i: t for i, t in enumerate(tangents) if t is not None}
        return (_Scatter([self.indices[i] for i in given], self.whole)([*given.values()]),)

    def batch(self, args: Sequence[Any], mapped: Sequence[bool], size: int) -> Sequence[Array]:
        count, whole = len(self.indices), Spec((size, *self.whole.shape), self.whole.dtype)
        given, indices, values = zip(args[count:], mapped[count:], strict=True), [], []
        for index, x, is_mapped in zip(self.indices, args, mapped, strict=False):
            new, first, usual = _for_batch(index, given, whole.shape, xp_of(x))
            indices.append(new)
            x = x if is_mapped else np.broadcast_to(x, (size, *x.shape))
            values.append(np.moveaxis(x, usual, first))
        return (_Scatter(indices, whole, self.assigns)(values),)


def take_along_axis(x: Array, /, indices: Array, axis: int | None = -1) -> Array:
    if axis is None:
        x, axis = x.reshape(math.prod(x.shape)), 0
    if indices.ndim != x.ndim:
        raise ValueError("take_along_axis: the indices need as many axes as the array has.")
    xp = xp_of(x)
    index = [xp.arange(n).reshape(n, *[1] * (x.ndim - 1 - i)) for i, n in enumerate(x.shape)]
    index[normalize_axis_index(axis, x.ndim)] = indices
    return getitem(x, tuple(index))
