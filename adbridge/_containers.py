"""Nested tuples, lists and dicts of arrays."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any


def map_leaves(function: Callable[[Any, str], Any], tree: Any, path: str = "") -> Any:
    """The same containers, with `function(leaf, path)` for each leaf. `None` is no leaf."""
    if tree is None:
        return None
    if isinstance(tree, dict):
        result: dict[Any, Any] = (
            copy.copy(tree) if isinstance(tree, OrderedDict | defaultdict) else {}
        )
        for key, value in tree.items():
            result[key] = map_leaves(function, value, f"{path}[{key!r}]")
        return result
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, value, f"{path}[{i}]") for i, value in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree, path)


def leaves(tree: Any) -> dict[str, Any]:
    """Each leaf under its path."""
    found: dict[str, Any] = {}
    map_leaves(lambda leaf, path: found.setdefault(path, leaf), tree)
    return found


def with_leaves(tree: Any, new: Iterable[Any]) -> Any:
    supply = iter(new)
    return map_leaves(lambda leaf, path: next(supply), tree)
