"""The way in while Dynamo traces. Importing this loads Dynamo, so only tracing does."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from adbridge import Op
from adbridge.adapter import (
    CAPTURED,
    Structure,
    adapter_of,
    bind,
    flatten,
    guest_of,
    live_ops,
    map_leaves,
)

from ._autograd import graph_ops
from ._guards import pin

_constants: dict[str, Any] = {}
_HANDLE = "\0adbridge handle "
_latest = threading.local()
_skeletons, _numbers = ModuleType("skeletons"), itertools.count()
"""Each traced call's result containers, with positions for leaves, or their Structure. They are a
module's attributes, as Dynamo reads those afresh, but would miss what is added to a dict meanwhile.
"""


def call_op(token: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return _call(token, None, args, keywords)


def call_on_tree(
    op: Op, structure: Structure, leaves: list[Any], args: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    """`op(structure.unflatten(leaves), ...)`. Dynamo cannot build every tree, but the node can."""
    pin(structure)
    return _call(op._token, _handle(structure), (leaves, *args), keywords)


def _call(token: str, first: str | None, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    closure = getattr(_skeletons, _closure_of(token))
    if closure is not None and torch.is_grad_enabled():  # here, so that they are the graph's inputs
        keywords = {**keywords, CAPTURED: closure.trainable(keywords)}
    opaque: list[Any] = []
    map_leaves(
        lambda x, _: None if _is_literal(x) else opaque.append(x), (args, keywords), plain=True
    )
    for value in opaque:
        if _holds_arrays(value):
            return _outside_the_graph(token, first, args, keywords)
    for value in args:
        if type(value) is float:
            pin(value)
    flat = _in_graph(
        token,
        first,
        map_leaves(_encode_input, args),
        map_leaves(_encode, keywords, plain=True, is_leaf=_is_special_tuple),
    )
    skeleton = getattr(_skeletons, _latest_skeleton())
    if isinstance(skeleton, Structure):
        return skeleton.unflatten(flat)  # it breaks the graph for a tree of JAX's
    return map_leaves(lambda position, _: flat[position], skeleton)


@torch.compiler.assume_constant_result
def _closure_of(token: str) -> str:
    """The name under which Dynamo finds the Modules of a wrapped PyTorch function."""
    setattr(
        _skeletons, name := f"closure_{token}", getattr(guest_of(live_ops[token]), "closure", None)
    )
    return name


def _is_literal(value: Any) -> bool:
    return type(value) in (bool, int, float, complex, str) or isinstance(value, torch.Tensor)


@torch.compiler.assume_constant_result
def _holds_arrays(value: Any) -> bool:
    """As a dataclass or a random key may. By a handle, they would be constants of the graph."""
    try:
        leaves, structure = flatten(value)
    except AttributeError:
        return True
    # An object that the traced code has made arrives without its attributes, so it may hold any.
    is_blank = not (structure.statics and getattr(value, "__dict__", True))
    if is_blank and not structure.is_plain:
        return True
    arrays = (x for x in leaves if x is not value or not isinstance(x, torch.Tensor))
    return any(adapter_of(x) and type(x) is not np.ndarray for x in arrays)


@torch.compiler.disable
def _outside_the_graph(
    token: str, first: str | None, args: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    return live_ops[token](*_with_tree(first, args), **keywords)


def _with_tree(first: str | None, args: Sequence[Any]) -> Sequence[Any]:
    return args if first is None else (_constants[first].unflatten(args[0]), *args[1:])


@torch.compiler.assume_constant_result
def _latest_skeleton() -> str:
    """Dynamo calls this while tracing, just after it has run `_in_graph` on fake tensors."""
    name = f"skeleton_{next(_numbers)}"
    setattr(_skeletons, name, _latest.skeleton)
    return name


def _encode_input(value: Any, path: str) -> Any:
    is_data = _is_literal(value) or isinstance(value, np.ndarray | np.generic)
    return value if is_data else _encode(value, path)


def _is_special_tuple(value: Any) -> bool:
    """As a static value, a named tuple or a `torch.Size` must keep its type."""
    return isinstance(value, tuple) and type(value) is not tuple


def _encode(value: Any, path: str) -> Any:
    """A graph holds only tensors and literals; any other static value goes by a handle."""
    if type(value) in (bool, int, str) or isinstance(value, torch.Tensor):
        return value
    pin(value)
    return value if type(value) is float else _handle(value)


@torch.compiler.assume_constant_result
def _handle(value: Any) -> str:
    if isinstance(value, torch.Tensor):  # Dynamo's form of a NumPy scalar
        value = value.numpy()[()]
    handle = f"{_HANDLE}{id(value)}"
    _constants[handle] = value
    return handle


def _decode(value: Any, path: str) -> Any:
    return _constants.get(value, value) if isinstance(value, str) else _concrete(value)


def _concrete(value: Any) -> Any:
    """Pin a symbolic number to its value; Dynamo compiles again when that changes."""
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(value))
    return kind(value) if kind else value


@torch.compiler.allow_in_graph
def _in_graph(
    token: str, first: str | None, args: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    """Dynamo records this as one node. The back end then traces it as ordinary Python."""
    args, given = map_leaves(_decode, args), map_leaves(_decode, keywords, plain=True)
    adapter, call, arrays = bind(live_ops[token], _with_tree(first, args), given)
    ops = graph_ops if adapter.name == "torch" else adapter
    flat, structure = flatten(call.pack(ops.apply(call, arrays)))  # a node cannot return a dict
    _latest.skeleton = structure
    if structure.is_plain and not structure.statics:  # then Dynamo itself builds the containers
        positions = structure.unflatten(range(len(flat)))
        _latest.skeleton = map_leaves(lambda position, _: position, positions, plain=True)
    return tuple(flat)
