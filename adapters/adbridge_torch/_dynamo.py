"""The way in while Dynamo traces. Importing this loads Dynamo, so only tracing does."""

from __future__ import annotations

from typing import Any

import torch

from adbridge.adapter import bind, live_ops

from ._autograd import graph_tracer

_constants: dict[str, Any] = {}


def call_op(token: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return _in_graph(token, args, {name: _encode(value) for name, value in keywords.items()})


def _encode(value: Any) -> Any:
    """A graph holds only tensors and literals; any other static value goes by a handle."""
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, torch.Tensor):
        return value
    if type(value) is tuple:
        return tuple([_encode(item) for item in value])
    return [_handle(value)]


@torch.compiler.assume_constant_result
def _handle(value: Any) -> str:
    handle = str(id(value))
    _constants[handle] = value
    return handle


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return _constants[value[0]]
    if isinstance(value, tuple):
        return tuple(map(_decode, value))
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
    return call.pack(tracer.apply(call, arrays))
