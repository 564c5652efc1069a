"""Under `vmap`, a launch writes a batch of results. So the tensors that host code makes for them
need the batch's axis, even where it makes them from a shape or from a tensor that has none."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._autograd import in_torch_func
from .._launches.pointers import unwrapped

_KINDS = "empty", "zeros", "ones", "full"
FACTORIES = frozenset(
    ["empty_strided", *_KINDS, *(f"{x}_like" for x in _KINDS), *(f"new_{x}" for x in _KINDS)]
)


def batch_marker(arguments: Iterable[Any]) -> Tensor | None:
    """A scalar that is batched wherever one of them is."""
    tensors = [x for x in arguments if isinstance(x, Tensor)] if in_torch_func() else []
    zeros = [x.new_zeros(()) for x in tensors if unwrapped(x).ndim > x.ndim]
    return sum(zeros[1:], zeros[0]) if zeros else None


def batched(made: Tensor, marker: Tensor | None) -> Tensor:
    """Integers stay as they are, since host code may read them."""
    if marker is None or not (made.is_floating_point() or made.is_complex()):
        return made
    options: dict[str, Any] = {"dtype": made.dtype, "device": made.device}
    return marker.new_empty_strided(made.shape, made.stride(), **options).copy_(made)
