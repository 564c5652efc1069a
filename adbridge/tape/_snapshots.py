"""NumPy and CuPy do not tell when an array is changed, so the tape cannot borrow one unseen.

A constant that a pullback will read is copied. A primal on the host is not, so that a kernel's
pullback gets the caller's own memory. Its checksum is compared instead.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
import xxhash

from .._base.memory import address_of, namespace, on_device_of
from .._base.spec import Array

_LARGE = 1 << 16
"""The bytes from which an array that is used again shares its earlier copy."""


def owner(array: Array) -> Array:
    """The array of which this one is a view."""
    while isinstance(array.base, type(array)):
        array = array.base
    return array


def may_change(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return x.flags.writeable or owner(x).flags.writeable
    return hasattr(x, "flags") and not isinstance(x, np.generic)


def checksum(x: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(x.ravel("K").view(np.uint8).data)


class Snapshots:
    """One differentiation's. A loop that uses one large array in each step holds it once."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, tuple[weakref.ref[Array], Array]] = {}

    def of(self, x: Any) -> Any:
        if not may_change(x):
            return x
        if type(x) is np.ndarray and x.nbytes < _LARGE:
            return x.copy("K")
        with on_device_of(x):
            if 0 not in x.strides:
                return self._copy(x)
            stored = x[tuple(slice(None if stride else 1) for stride in x.strides)]
            return namespace(x).broadcast_to(self._copy(stored), x.shape)

    def _copy(self, x: Array) -> Array:
        key = address_of(x), x.shape, x.strides, x.dtype
        source, copy = self._latest.get(key, (None, None))
        if not (source and source() is owner(x) and _is_unchanged(x, copy)):
            copy = x.copy("K")
            if x.nbytes >= _LARGE:
                self._latest[key] = weakref.ref(owner(x)), copy
        return copy


def _is_unchanged(x: Array, copy: Array) -> bool:
    """Bit for bit. On a GPU this waits for the answer, which a graph's capture cannot do."""
    if (xp := namespace(x)) is not np and xp.cuda.get_current_stream().is_capturing():
        return False
    if x.dtype.kind == "c":
        return _is_unchanged(x.real, copy.real) and _is_unchanged(x.imag, copy.imag)
    bits = f"u{x.itemsize}" if x.itemsize <= 8 else x.dtype
    return bool((x.view(bits) == copy.view(bits)).all())
