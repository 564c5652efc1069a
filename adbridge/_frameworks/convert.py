"""Values from one array library to another."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._base.errors import ArgumentError, ConversionError
from .._base.memory import aligned_empty, device_of, keep_until_read, on_device_of, require
from .._base.spec import Array, is_supported, spec_of
from .adapter import Adapter
from .dispatch import adapter_named, adapter_of
from .trees import flatten, hidden_arrays

_LIBRARIES = ("torch", "jax", "cupy", "numpy")
_shortcuts: dict[tuple[type, str], tuple[Any, Adapter]] = {}
"""The array types and libraries that have shared host memory before."""


def convert(x: Any, to: str, *, copy: bool | None = None) -> Any:
    """The values of `x`, an array or a tree of arrays, as arrays of library `to`.

    `copy=None` shares memory where that is safe, `False` shares or raises with the reason, and
    `True` copies. No gradient flows through a conversion.
    """
    if (copy is None or copy is False) and isinstance(to, str) and (type(x), to) in _shortcuts:
        lend, adopter = _shortcuts[type(x), to]
        if (array := lend(x)) is not None and not adopter.adopt_obstacle(array):
            return adopter.adopt(array)
    if to in _LIBRARIES:
        require(to, f"adbridge.convert(x, {to!r})")
    target = adapter_named(to) if isinstance(to, str) else None
    if target is None:
        raise ArgumentError(f"adbridge.convert: `to` is one of {_LIBRARIES}, not {to!r}.")
    if copy not in (None, True, False):
        raise ArgumentError(f"adbridge.convert: `copy` is None, True or False, not {copy!r}.")

    def one(leaf: Any, path: str) -> Any:
        try:
            return _convert_array(leaf, to, target, copy)
        except ConversionError as error:
            raise ConversionError(f"adbridge.convert(x{path}, {to!r}): {error}") from None

    if adapter_of(x):
        return one(x, "")
    leaves, structure = flatten(x)
    if fault := hidden_arrays(structure):
        raise ConversionError(f"adbridge.convert(x, {to!r}): x{fault}")
    if not leaves and structure.statics and structure.is_plain:  # such as a list of numbers
        path, value = structure.statics[0]
        return one(value, path)
    return structure.unflatten(map(one, leaves, structure.paths))


def _convert_array(x: Any, to: str, target: Adapter, copy: bool | None) -> Array:
    x = np.asarray(x) if isinstance(x, np.generic) else x
    source = adapter_of(x)
    if source is None:
        raise ConversionError(
            f"a {type(x).__name__} is not an array. Make it one, as with numpy.asarray."
        )
    dtype = source.describe(x)[1]
    if not is_supported(dtype):
        raise ConversionError(f"dtype {dtype} cannot be exchanged. Cast it to a numeric one.")
    if source is target and to not in ("numpy", "cupy"):
        return source.duplicate(x, bool(copy))
    if obstacle := source.lend_obstacle(x):
        _allow_copy(obstacle, copy)
    array = source.lend(x)
    on_host = device_of(array) == "cpu"
    if to == ("cupy" if on_host else "numpy"):
        _allow_copy(f"it is on {device_of(array)}", copy)
        return require("cupy", "A GPU array").array(array) if on_host else array.get()
    obstacle = target.adopt_obstacle(array)
    # NumPy can refuse writes to what it shares; CuPy and PyTorch cannot.
    if source.immutable and not target.immutable and to != "numpy":
        obstacle = f"{source.name} arrays are immutable, and {to} could write to this one"
    if obstacle:
        _allow_copy(obstacle, copy)
    elif on_host and hasattr(source, "lend_ordinary"):
        _shortcuts[type(x), to] = source.lend_ordinary, target
    with on_device_of(array):
        return target.adopt(_fresh_copy(array) if obstacle or copy else array)


def _allow_copy(reason: str, copy: bool | None) -> None:
    if copy is not None and not copy:
        raise ConversionError(f"cannot share memory: {reason}. Leave out copy=False.")


def _fresh_copy(array: Array) -> Array:
    if not isinstance(array, np.ndarray):
        copied = array.copy(order="C")
        keep_until_read(array)
        return copied
    result = aligned_empty(spec_of(array))
    result[...] = array
    return result
