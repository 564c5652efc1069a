"""What comes from NVIDIA: its libraries, and facts about PTX."""

from __future__ import annotations

import importlib.metadata
import re

from . import preludes
from .wheels import installed

MOST_PARAMETER_BYTES = 32764


def has_standard_library() -> bool:
    """NVIDIA has no wheel of it for macOS."""
    return any(importlib.metadata.distributions(name="nvidia-cuda-cccl-cu12"))


def link_standard_library() -> None:
    """Let preludes include libcu++, but not cub and Thrust, which come with it."""
    folder = preludes.folder()
    for name in "cuda", "nv":
        if not (folder / name).exists():
            path = f"nvidia/cuda_cccl/include/{name}"
            (folder / name).symlink_to(installed("nvidia-cuda-cccl-cu12", path))


def ptx_bounds(ptx: str, entry: str) -> dict[str, int]:
    """What `__launch_bounds__` and `__maxnreg__` have become, by the names of PTX's directives."""
    head = ptx.partition(f".entry {entry}(")[2].partition("{")[0]
    return {name: int(n) for name, n in re.findall(r"\.(maxntid|minnctapersm|maxnreg) (\d+)", head)}
