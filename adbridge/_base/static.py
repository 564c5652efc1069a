"""Static arguments as cache keys, and the caches that they index."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from .errors import ArgumentError

_EXACT = frozenset({int, bool, str, bytes, type(None)})
_CACHE_LIMIT = 1024
T = TypeVar("T")


def remember(cache: dict[Any, T], key: Hashable, value: T) -> T:
    """Store in a cache that stays bounded when every call has new shapes."""
    if len(cache) >= _CACHE_LIMIT:
        cache.clear()
    cache[key] = value
    return value


def static_key(owner: str, static: Mapping[str, Any]) -> Hashable:
    """A key that is equal only where a kernel could not tell the values apart.

    Python's own equality would merge 1, 1.0 and True, and also 0.0 and -0.0.
    """
    key = []
    for name, value in static.items():
        try:
            key.append((name, value_key(value)))
        except TypeError as error:
            raise ArgumentError(
                f"{owner}: static argument '{name}' must be a hashable constant ({error}). Use a "
                "tuple for a list; make an array an input, by a positional parameter."
            ) from None
    return tuple(key)


def value_key(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind in _EXACT:
        return kind, value
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)
    if isinstance(value, tuple):
        return kind, tuple(map(value_key, value))
    if isinstance(value, frozenset):
        return kind, frozenset(map(value_key, value))
    # A tensor hashes by identity; as a static value it would lose its gradient unnoticed.
    if hasattr(kind, "shape") and hasattr(kind, "dtype") and hasattr(kind, "__getitem__"):
        raise TypeError(f"it holds an array: {kind.__name__}")
    hash(value)
    if dataclasses.is_dataclass(kind) and kind.__hash__ is not object.__hash__:
        fields = (f for f in dataclasses.fields(kind) if f.compare)
        return kind, value, tuple(value_key(getattr(value, f.name)) for f in fields)
    return kind, value
