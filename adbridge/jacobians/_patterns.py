"""Sparsity patterns, and colourings: columns that share no row can share a pass."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._base.errors import ArgumentError, Error
from .._base.memory import require
from .._base.spec import Array, Spec
from .._frameworks.convert import convert
from .._frameworks.dispatch import adapter_of


class SparsityError(Error, ValueError):
    """The Jacobian has a non-zero that its pattern leaves out."""


@dataclass(frozen=True)
class Banded:
    """Non-zeros on the diagonal, and on `lower` diagonals below it and `upper` above."""

    lower: int
    upper: int


@dataclass(frozen=True)
class BlockDiagonal:
    """Blocks of `rows` by `columns` (square by default) along the diagonal."""

    rows: int
    columns: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.rows if self.columns is None else self.columns


def as_pattern(who: str, sparsity: Any, source: Spec, target: Spec) -> Any:
    """A SciPy CSR array of the flat Jacobian's shape, sorted and with no repeats."""
    sparse = require("scipy.sparse", "A sparse Jacobian")
    shape = rows, columns = target.size, source.size
    if isinstance(sparsity, Banded):
        if min(sparsity.lower, sparsity.upper) < 0:
            raise ArgumentError(f"{who}: {sparsity} counts diagonals. Give numbers of 0 or more.")
        offsets = range(-min(sparsity.lower, rows - 1), min(sparsity.upper, columns - 1) + 1)
        pattern = sparse.dia_array((np.ones((len(offsets), columns), bool), offsets), shape)
    elif isinstance(sparsity, BlockDiagonal):
        height, width = sparsity.shape
        if min(height, width) < 1 or rows % height or rows // height * width != columns:
            raise ArgumentError(
                f"{who}: blocks of {height} x {width} do not tile a {rows} x {columns} diagonal."
            )
        count = rows // height
        pattern = sparse.bsr_array(
            (np.ones((count, height, width), bool), np.arange(count), np.arange(count + 1)), shape
        )
    elif hasattr(sparsity, "tocsr"):
        pattern = sparsity if sparse.issparse(sparsity) else sparsity.get()
    elif adapter_of(sparsity) is not None:
        pattern = convert(sparsity, "numpy") != 0
        pattern = (
            pattern.reshape(shape) if pattern.shape == target.shape + source.shape else pattern
        )
    else:
        raise ArgumentError(
            f"{who}: 'sparsity' is {sparsity!r}. Pass a SciPy sparse matrix, a boolean array, "
            "Banded, BlockDiagonal or 'detect'."
        )
    if pattern.shape != shape:
        raise ArgumentError(
            f"{who}: 'sparsity' has shape {pattern.shape}, but the Jacobian is {rows} x {columns}."
        )
    pattern = sparse.csr_array(pattern, copy=True)
    pattern.sum_duplicates()
    return pattern


def fewest_colours(pattern: Any) -> int:
    """A lower bound: a row's columns all differ."""
    return int(np.diff(pattern.indptr).max(initial=0))


def colour_columns(pattern: Any) -> Array:
    """Bands and blocks meet the lower bound by taking the colours in turn. Otherwise, greedily."""
    least = max(fewest_colours(pattern), 1)
    colours = np.arange(pattern.shape[1]) % least
    slots = np.sort(pattern.tocoo().row * np.int64(least) + colours[pattern.indices])
    if np.diff(slots).all():
        return colours
    by_column = pattern.tocsc()
    rows, taken = by_column.indices.tolist(), [0] * pattern.shape[0]  # a bit for each colour
    for column, (start, end) in enumerate(itertools.pairwise(by_column.indptr.tolist())):
        used = 0
        for row in rows[start:end]:
            used |= taken[row]
        free = ~used & (used + 1)
        for row in rows[start:end]:
            taken[row] |= free
        colours[column] = free.bit_length() - 1
    return colours
