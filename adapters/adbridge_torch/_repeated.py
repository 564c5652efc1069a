"""A bare launch that comes again, on plain tensors that have no derivative."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from adbridge.compiler.host_code import InPlaceLaunch, OnArrays, are_apart

from ._autograd import PLAIN
from ._host.scope import local
from ._launches.saved import before_write
from ._shortcut import is_ordinary


def repetition(plan: InPlaceLaunch, values: Sequence[Any]) -> tuple[InPlaceLaunch, OnArrays] | None:
    """`values` are the kernel's arguments, on which the plan has just run."""
    places = [at for at, x in enumerate(values) if isinstance(x, Tensor)]
    tensors = [values[at] for at in places]
    forms = [(x.shape, x.dtype) for x in tensors]
    is_simple = all(len(x.members) == 1 and x.members[0] in places for x in plan.windows)
    if not (is_simple and PLAIN.issuperset(map(type, tensors)) and _addresses(tensors, forms)):
        return None
    starts = [(places.index(x.members[0]), x.start) for x in plan.windows]
    outputs = [places.index(x.members[0]) for x in plan.windows if x.is_written]

    def again(tensors: Sequence[Tensor], launch: Callable[[Sequence[int]], bool]) -> bool:
        if not (addresses := _addresses(tensors, forms)):
            return False
        for x in (written := [tensors[at] for at in outputs]):
            before_write(x)
        if has_run := launch([addresses[at] + start for at, start in starts]):
            torch._C._increment_version(written)
        return has_run

    return plan, again


def _addresses(tensors: Sequence[Tensor], forms: Sequence[Any]) -> list[int] | None:
    """`None` unless the tensors have these shapes and dtypes, and nothing is to be recorded."""
    records = torch.is_grad_enabled()
    if not is_ordinary() or local.scope or (records and torch._C._current_autograd_node()):
        return None
    try:
        for x, (shape, dtype) in zip(tensors, forms, strict=True):
            if not (x.dtype is dtype and x.shape == shape and x.is_cpu and x.is_contiguous()):
                return None
            if x.is_neg() or x.is_conj() or (records and x.requires_grad):
                return None
        addresses = [x.data_ptr() for x in tensors]
    except RuntimeError:  # a sparse, nested or batched tensor has no address
        return None
    return addresses if all(addresses) and are_apart(addresses, tensors) else None
