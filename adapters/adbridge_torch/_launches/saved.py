"""A launch keeps its inputs for its backward, and host code reuses its buffers.

So an input is kept without a copy, and copied only when something is about to overwrite it. A write
that gives no such notice moves the version counter, and the backward then raises.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from .._autograd import PLAIN, in_torch_func
from .places import on_memory

_at_risk: WeakValueDictionary[int, WeakSet[Saved]] = WeakValueDictionary()
"""By the storage's identity. Each `Saved` keeps its set alive."""


class Saved:
    def __init__(self, x: Tensor, dtype: torch.dtype, window: range) -> None:
        self._original, self._version = x.detach(), x._version
        self._dtype, self._window = dtype, window
        self.copy: Tensor | None = None
        self._others = _at_risk.setdefault(x.untyped_storage()._cdata, WeakSet())
        self._others.add(self)

    @property
    def is_lost(self) -> bool:
        return self.copy is None and self._original._version != self._version

    def keep(self) -> None:
        if not self.is_lost:
            self.copy = on_memory(self._original, self._dtype, self._window).clone()


def may_be_kept_lazily(x: Tensor) -> bool:
    """Not so if a checkpoint or another hook decides what becomes of saved tensors."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is None and not x.is_inference()


def before_write(x: Tensor) -> None:
    if _at_risk and (found := _at_risk.pop(x.untyped_storage()._cdata, None)):
        with torch.inference_mode(False):
            for saved in [*found]:
                saved.keep()


def give_notice(target: Any) -> None:
    """Of a write by one of PyTorch's own ops, to any kind of tensor or to several."""
    for x in target if isinstance(target, tuple | list) else [target]:
        if type(x) in PLAIN and x.layout is torch.strided and not in_torch_func():
            before_write(x)


def has_kept_inputs() -> bool:
    return bool(_at_risk)
