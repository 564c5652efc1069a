"""A move between devices. It is no kernel, since it has no one device: each adapter does it."""

from __future__ import annotations

import re
from typing import Any

from adbridge import ArgumentError, ConversionError
from adbridge.adapter import adapter_of


def to_device(x: Any, device: Any) -> Any:
    """`x` on `device`. Its gradient comes back on the device of `x`, in its dtype.

    `device` is "cpu" or "cuda", with an index as in "cuda:1" or without, or the framework's own
    device object.
    """
    if isinstance(device, str) and not re.fullmatch(r"(cpu|cuda)(:\d+)?", device):
        raise ArgumentError(
            f"to_device: 'device' is like 'cpu', 'cuda' or 'cuda:1'; not {device!r}."
        )
    if hasattr(x, "is_cuda"):  # PyTorch's own move is right, and torch.compile can trace it
        return x.to(device)
    if (adapter := adapter_of(x)) is None:
        raise ArgumentError(f"to_device: 'x' is a {type(x).__name__}. Pass an array.")
    try:
        return adapter.move(x, device)
    except ConversionError as error:
        raise ArgumentError(f"to_device: {error}") from None
