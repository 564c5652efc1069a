"""The way in while Dynamo traces. Importing this loads Dynamo, so only tracing does."""

from __future__ import annotations

import itertools
import threading
from types import ModuleType
from typing import Any

import torch

from adbridge.adapter import bind, live_ops, map_leaves

from ._autograd import graph_ops
from ._guards import pin

_constants: dict[str, Any] = {}
_HANDLE = "\0adbridge handle "
_latest = threading.local()
_skeletons, _numbers = ModuleType("skeletons"), itertools.count()
"""Each traced call's result containers, with positions for leaves. They are a module's attributes,
as Dynamo reads those afresh, but would miss what is added to a dict while it traces."""


def call_op(token: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    for value in args:
        if type(value) is float:
            pin(value)
    flat = _in_graph(
        token, args, map_leaves(_encode, keywords, plain=True, is_leaf=_is_special_tuple)
    )
    return map_leaves(lambda position, _: flat[position], getattr(_skeletons, _latest_skeleton()))


@torch.compiler.assume_constant_result
def _latest_skeleton() -> str:
    """Dynamo calls this while tracing, just after it has run `_in_graph` on fake tensors."""
    name = f"skeleton_{next(_numbers)}"
    setattr(_skeletons, name, _latest.skeleton)
    return name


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
def _in_graph(token: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Dynamo records this as one node. The back end then traces it as ordinary Python."""
    given = map_leaves(_decode, keywords, plain=True)
    adapter, call, arrays = bind(live_ops[token], [_concrete(x) for x in args], given)
    ops = graph_ops if adapter.name == "torch" else adapter
    flat: list[Any] = []  # a node of a graph cannot return a dict

    def position(result: Any, path: str) -> int:
        flat.append(result)
        return len(flat) - 1

    # Plain, as Dynamo cannot rebuild every subclass.
    _latest.skeleton = map_leaves(position, call.pack(ops.apply(call, arrays)), plain=True)
    return tuple(flat)
