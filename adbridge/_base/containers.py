"""Nested tuples, lists and dicts of arrays."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any


def map_leaves(
    function: Callable[[Any, str], Any],
    tree: Any,
    path: str = "",
    plain: bool = False,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """The same containers, with `function(leaf, path)` for each leaf. `None` is no leaf.

    With `plain`, a subclass of dict, list or tuple becomes its base. `is_leaf` stops the descent.
    """
    if tree is None:
        return None
    if not isinstance(tree, (dict, list, tuple)) or (is_leaf is not None and is_leaf(tree)):
        return function(tree, path)
    if isinstance(tree, dict):
        keeps_type = not plain and isinstance(tree, OrderedDict | defaultdict)
        result: dict[Any, Any] = copy.copy(tree) if keeps_type else {}
        for key, value in tree.items():
            result[key] = map_leaves(function, value, f"{path}[{key!r}]", plain, is_leaf)
        return result
    items = [map_leaves(function, x, f"{path}[{i}]", plain, is_leaf) for i, x in enumerate(tree)]
    if plain:
        return items if isinstance(tree, list) else tuple(items)
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def leaves(tree: Any) -> dict[str, Any]:
    """Each leaf under its path."""
    found: dict[str, Any] = {}
    map_leaves(lambda leaf, path: found.setdefault(path, leaf), tree)
    return found


def with_leaves(tree: Any, new: Iterable[Any]) -> Any:
    supply = iter(new)
    return map_leaves(lambda leaf, path: next(supply), tree)
