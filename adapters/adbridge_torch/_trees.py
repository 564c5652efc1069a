"""The containers in PyTorch's registry."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch.utils import _pytree as pytree

from adbridge.adapter import Container


def open_container(x: Any) -> Container | None:
    if (entry := pytree.SUPPORTED_NODES.get(type(x))) is None:
        return None
    if entry.flatten_with_keys_fn:
        pairs, context = entry.flatten_with_keys_fn(x)
    else:
        children, context = entry.flatten_fn(x)
        pairs = [(pytree.SequenceKey(i), child) for i, child in enumerate(children)]
    rebuild = partial(_rebuilt, type(x), context)
    return Container([str(key) for key, _ in pairs], [y for _, y in pairs], rebuild, context)


def _rebuilt(kind: type, context: Any, children: list[Any]) -> Any:
    return pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)
