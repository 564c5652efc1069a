"""The way in while Dynamo traces. Importing this loads Dynamo, so only tracing does."""

from __future__ import annotations

import threading
from typing import Any

import torch

from adbridge.adapter import bind, live_ops

from ._autograd import graph_tracer
from ._guards import pin

_constants: dict[str, Any] = {}
_HANDLE = "adbridge handle"
_latest = threading.local()


def call_op(token: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    for value in args:
        if type(value) is float:
            pin(value)
    flat = _in_graph(token, args, {name: _encode(value) for name, value in keywords.items()})
    return _rebuild(_structure(), flat)


def _describe(tree: Any, flat: list[Any]) -> Any:
    """A node of a graph cannot return a dict. So it returns `flat`, and this says how they nest."""
    if isinstance(tree, dict):
        return "dict", tuple(tree), tuple(_describe(item, flat) for item in tree.values())
    if isinstance(tree, tuple | list):
        return (
            "list" if isinstance(tree, list) else "tuple",
            (),
            tuple(_describe(item, flat) for item in tree),
        )
    if tree is None:
        return None
    flat.append(tree)
    return len(flat) - 1


@torch.compiler.assume_constant_result
def _structure() -> Any:
    """Dynamo calls this while tracing, just after it has run `_in_graph` on fake tensors."""
    return _latest.structure


def _rebuild(structure: Any, flat: Any) -> Any:
    if not isinstance(structure, tuple):
        return None if structure is None else flat[structure]
    kind, keys, parts = structure
    items = [_rebuild(part, flat) for part in parts]
    return (
        dict(zip(keys, items, strict=True))
        if kind == "dict"
        else items
        if kind == "list"
        else tuple(items)
    )


def _encode(value: Any) -> Any:
    """A graph holds only tensors and literals; any other static value goes by a handle."""
    if type(value) is float:
        pin(value)
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, torch.Tensor):
        return value
    if type(value) is tuple:
        return tuple([_encode(item) for item in value])
    if isinstance(value, dict):  # of tensors, such as a Module's parameters
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_encode(item) for item in value]
    pin(value)
    return {_HANDLE: _handle(value)}


@torch.compiler.assume_constant_result
def _handle(value: Any) -> str:
    if isinstance(value, torch.Tensor):  # Dynamo's form of a NumPy scalar
        value = value.numpy()[()]
    handle = str(id(value))
    _constants[handle] = value
    return handle


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        return (
            _constants[value[_HANDLE]]
            if _HANDLE in value
            else {k: _decode(v) for k, v in value.items()}
        )
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(_decode, value))
    return _concrete(value)


def _concrete(value: Any) -> Any:
    """Pin a symbolic number to its value; Dynamo compiles again when that changes."""
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(value))
    return kind(value) if kind else value


@torch.compiler.allow_in_graph
def _in_graph(token: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Dynamo records this as one node. The back end then traces it as ordinary Python."""
    given = {name: _decode(value) for name, value in keywords.items()}
    adapter, call, arrays = bind(live_ops[token], [_concrete(x) for x in args], given)
    tracer = graph_tracer if adapter.name == "torch" else adapter
    flat: list[Any] = []
    _latest.structure = _describe(call.pack(tracer.apply(call, arrays)), flat)
    return tuple(flat)
