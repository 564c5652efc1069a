"""A carry's leaves, which may be numbers, or tensors in `torch.func`'s wrappers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch  # PyTorch has no public way to look under a transform
from torch._functorch import pyfunctorch

from adbridge.adapter import Leaves

_SAMPLES = 64


@contextmanager
def _unseen() -> Iterator[None]:
    """Neither a transform nor a launcher takes part in the loop's own bookkeeping."""
    with pyfunctorch.temporarily_clear_interpreter_stack(), torch._C.DisableTorchFunction():
        yield


def is_differentiating() -> bool:
    """Whether any transform but `vmap` is active."""
    transforms = _functorch.get_interpreter_stack() or ()
    return any(x.key() != _functorch.TransformType.Vmap for x in transforms)


def _layers(x: Any) -> list[Tensor]:
    """From the outermost wrapper to the tensor that has the memory."""
    if not isinstance(x, Tensor):
        return []
    is_wrapped = _functorch.is_functorch_wrapped_tensor(x)
    return [x, *(_layers(_functorch.get_unwrapped(x)) if is_wrapped else ())]


def physical(x: Tensor) -> Tensor:
    return _layers(x)[-1]


def has_graph(x: Any) -> bool:
    return any(layer.requires_grad for layer in _layers(x))


def bytes_of(x: Any) -> int:
    return physical(x).numel() * x.element_size() if isinstance(x, Tensor) else 0


def copied(leaves: Leaves, copy: Callable[[Tensor], Tensor]) -> Leaves:
    return [copy(x) if isinstance(x, Tensor) else x for x in leaves]


def cut_off(leaves: Leaves) -> Leaves:
    """Copies with no history, as a step may write to its carry. Each requires a gradient if its
    original does, so that a step saves the same tensors. What was one tensor stays one."""

    def copy(x: Tensor) -> Tensor:
        if not _functorch.is_batchedtensor(x):
            return x.detach().requires_grad_(x.requires_grad).clone()
        axis, level = _functorch.maybe_get_bdim(x), _functorch.maybe_get_level(x)
        return _functorch._add_batch_dim(copy(_functorch.get_unwrapped(x)), axis, level)

    with _unseen():
        made = {
            id(x): copy(x) for x in {id(x): x for x in leaves if isinstance(x, Tensor)}.values()
        }
    return [made.get(id(x), x) for x in leaves]


def fingerprint(leaves: Leaves) -> list[Tensor]:
    """Of each tensor, its greatest magnitude and a few elements. Nothing waits for a device."""
    found = []
    with _unseen(), torch.no_grad():
        for x in (physical(x) for x in leaves if isinstance(x, Tensor)):
            if x.layout is torch.strided and x.numel() and not x.is_meta:
                flat = (
                    x.reshape(-1)
                    if x.is_floating_point() or x.is_complex()
                    else x.reshape(-1).double()
                )
                step = (len(flat) // _SAMPLES) | 1
                found.append(torch.cat([flat.abs().amax()[None], flat[::step]]))
    return found


def are_alike(first: list[Tensor], second: list[Tensor]) -> bool:
    """To half their digits, as atomics round differently from run to run."""

    def is_close(a: Tensor, b: Tensor) -> bool:
        scale = float(a.abs().nan_to_num(0, 0).amax())
        tolerance = scale * torch.finfo(a.dtype).eps ** 0.5
        return a.shape == b.shape and torch.allclose(a, b, 0, tolerance, equal_nan=True)

    with _unseen():
        return len(first) == len(second) and all(map(is_close, first, second))
