"""A Module's buffers, such as BatchNorm's statistics, which must move only once for each call.

A derivative may run the forward again. It then starts from the buffers that the call began with,
and puts the present ones back afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from adbridge.adapter import Array

_MOST_BYTES = 1 << 20
"""A larger buffer is taken to be a constant table, and is not copied."""


class Buffers:
    def __init__(self, module: torch.nn.Module | None) -> None:
        self._module = module

    def _small(self) -> dict[str, Tensor]:
        found = self._module.named_buffers() if self._module is not None else ()
        return {
            name: x
            for name, x in found
            if x.layout == torch.strided and not torch.nn.parameter.is_lazy(x)
            if 0 < x.nbytes <= _MOST_BYTES
        }

    @property
    def bytes(self) -> int:
        return sum(x.nbytes for x in self._small().values())

    def packed(self) -> Array:
        """Their bytes, on the host."""
        parts = [x.detach().contiguous().view(-1).view(torch.uint8) for x in self._small().values()]
        return np.concatenate([np.empty(0, np.uint8), *(x.numpy(force=True) for x in parts)])

    def unpack(self, packed: Array) -> None:
        """Into new tensors, as a graph may have saved the present ones."""
        start = 0
        for name, x in self._small().items():
            part, start = packed[start : start + x.nbytes], start + x.nbytes
            with torch.inference_mode(False):
                self._set(name, torch.tensor(part, device=x.device).view(x.dtype).view(x.shape))

    def _set(self, name: str, x: Tensor) -> None:
        assert self._module is not None
        owner, _, attribute = name.rpartition(".")
        setattr(self._module.get_submodule(owner), attribute, x)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undo what happens to them meanwhile, whether they are written to or replaced."""
        before = {name: (x, x.detach().clone()) for name, x in self._small().items()}
        try:
            yield
        finally:
            for name, (x, values) in before.items():
                x.data.copy_(values)  # by `.data`, so that a graph that has saved it stays valid
                self._set(name, x)
