"""One way to write a kernel of some family."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import adbridge


class Spelling(NamedTuple):
    op: Callable[[], adbridge.Op]
    inputs: Callable[[float], Sequence[torch.Tensor]]
    """The work is in proportion to its argument."""
    reference: Callable[..., Any]
    """In PyTorch's own ops. Only the first result counts."""
    goal: float | None = None
    """For the value and the gradients, beside the `reference`."""


def cuda(module: str, entry: str, **options: Any) -> Callable[[], adbridge.Op]:
    """From the file beside that module. By default the result is like the first input."""
    given: dict[str, Any] = {"out": lambda x, *_: x} | options
    return partial(adbridge.cuda_kernel, Path(module).with_suffix(".cu"), entry, **given)


def tiles(function: Any, inputs: str, **options: Any) -> Callable[[], adbridge.Op]:
    """As `cuda`, for a Triton function whose result is `y`."""
    given: dict[str, Any] = {"out": lambda x, *_: x, "outputs": ("y",)} | options
    return partial(adbridge.triton_kernel, function, inputs=inputs.split(), **given)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def normal(*shapes: Sequence[int], dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    return [torch.randn(*shape, dtype=dtype) for shape in shapes]
