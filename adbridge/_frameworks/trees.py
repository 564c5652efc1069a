"""Trees of arrays, whose containers are Python's own, dataclasses, and what a framework has
registered."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cached_property, partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from .._base.spec import Spec, is_inexact
from .._base.static import value_key
from .._base.structure import Branch, Container, Static, Structure
from .dispatch import adapter_of, loaded_adapters

_BUILT_IN = frozenset({dict, list, tuple, OrderedDict, defaultdict})
_NEVER_CONTAINERS = frozenset({type(None), bool, int, float, complex, str, FunctionType})
NUMBERS = int, float, complex, np.number, np.bool_


def flatten(
    tree: Any, is_leaf: Callable[[Any, bool], bool] | None = None
) -> tuple[list[Any], Structure]:
    """The arrays in a tree, and its structure, in which all else is static.

    `is_leaf(number, is_in_plain_containers)` makes leaves of some numbers too.
    """
    walk = _Walk(is_leaf)
    root = walk.visit(tree, "", True)
    return walk.leaves, Structure(root, tuple(walk.paths), tuple(walk.statics), walk.is_plain)


class _Walk:
    def __init__(self, is_leaf: Callable[[Any, bool], bool] | None) -> None:
        self.is_leaf, self.is_plain = is_leaf, True
        self.leaves: list[Any] = []
        self.paths: list[str] = []
        self.statics: list[tuple[str, Any]] = []

    def visit(self, x: Any, path: str, is_plain: bool) -> Branch | Static | None:
        if (found := _open_plain(x)) is None and (found := _open_registered(x)) is not None:
            self.is_plain = is_plain = False
        if found := found or _open_subclass(x):
            pairs = zip(labels := tuple(found.labels), found.children, strict=True)
            children = tuple([self.visit(child, path + label, is_plain) for label, child in pairs])
            return Branch(type(x), labels, children, found.metadata, found.rebuild)
        is_number = isinstance(x, NUMBERS)
        if self.is_leaf(x, is_plain) if self.is_leaf and is_number else is_array_like(x):
            self.leaves.append(x)
            self.paths.append(path)
            return None
        self.statics += [(path, x)] * (x is not None)
        try:
            return Static(value_key(x), x)
        except TypeError:  # only a caller that hashes the structure minds
            return Static(x, x)


def is_array_like(x: Any) -> bool:
    """An array of any library, whether or not it has an adapter, or a Spec."""
    return hasattr(x, "dtype") and hasattr(x, "shape") and not isinstance(x, type | ModuleType)


def hidden_arrays(structure: Structure) -> str | None:
    """If a static value has arrays in its attributes, the words that say so. They would be left out
    of a derivative, or be a tracer's stand-ins."""
    for path, value in structure.statics:
        seen, due = set(), [value]
        while due:
            x = due.pop()
            if id(x) in seen or isinstance(x, (type, ModuleType, *NUMBERS)):
                continue
            if isinstance(x, np.ndarray) and not is_inexact(x.dtype):  # such as a mesh's devices
                continue
            if adapter_of(x):
                return (
                    f"{path} is a {type(value).__name__} that holds arrays. Make its class a "
                    "dataclass, register it as a tree with JAX or PyTorch, or leave it out."
                )
            seen.add(id(x))
            if type(x).__module__ == "adbridge":  # an op is a function, whose arrays are constant
                continue
            due += x.values() if isinstance(x, dict) else _attributes(x).values()
            due += x if isinstance(x, list | tuple | set | frozenset) else ()
    return None


def _open_plain(x: Any) -> Container | None:
    is_named_tuple = isinstance(x, tuple) and (hasattr(x, "_fields") or hasattr(x, "n_fields"))
    return _open_subclass(x) if type(x) in _BUILT_IN or is_named_tuple else None


def _open_subclass(x: Any) -> Container | None:
    """Of a dict, a list or a tuple."""
    if isinstance(x, dict):
        empty: dict[Any, Any] = copy.copy(x) if isinstance(x, OrderedDict | defaultdict) else {}
        empty.clear()
        rebuild, metadata = partial(_filled, empty, [*x]), getattr(x, "default_factory", None)
        return Container([f"[{key!r}]" for key in x], [*x.values()], rebuild, ([*x], metadata))
    if isinstance(x, list | tuple):
        return Container([f"[{i}]" for i in range(len(x))], x, getattr(type(x), "_make", type(x)))
    return None


def _filled(empty: dict[Any, Any], keys: Sequence[Any], values: list[Any]) -> dict[Any, Any]:
    result = copy.copy(empty)
    result.update(zip(keys, values, strict=True))
    return result


def _open_registered(x: Any) -> Container | None:
    if type(x) in _NEVER_CONTAINERS or isinstance(x, np.ndarray | np.generic | type | Enum):
        return None
    for adapter in [own] if (own := adapter_of(x)) else loaded_adapters():
        if (opener := getattr(adapter, "open_container", None)) and (found := opener(x)):
            return found
    if not dataclasses.is_dataclass(x) or isinstance(x, Spec):
        return None
    named = _attributes(x)
    return Container([f".{n}" for n in named], [*named.values()], partial(_made, type(x), [*named]))


def _attributes(x: Any) -> dict[str, Any]:
    """Those that `__post_init__` adds too, as they may depend on the fields. But not a cached
    property, which is computed again."""
    kind = type(x)
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return {
        name: getattr(x, name)
        for name in (*fields, *slots, *getattr(x, "__dict__", ()))
        if name not in ("__dict__", "__weakref__")
        if not isinstance(getattr(kind, name, None), cached_property) and hasattr(x, name)
    }


def _made(kind: type, names: Sequence[str], values: list[Any]) -> Any:
    """Without `__init__`, which may check or convert what it is given."""
    made: Any = object.__new__(kind)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(made, name, value)
    return made
