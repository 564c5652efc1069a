"""What comes from NVIDIA: its libraries, and facts about PTX."""

from __future__ import annotations

import re
from pathlib import Path

from .wheel import installed

GPU_TRIPLE = "nvptx64-nvidia-cuda"
MOST_PARAMETER_BYTES = 32764


def ptx_features(parameter_bytes: int) -> str:
    """The oldest version of PTX that will do, so that older drivers can load it."""
    return "+ptx78" if parameter_bytes <= 4096 else "+ptx81"


def libdevice() -> bytes:
    path = "nvidia/cuda_nvcc/nvvm/libdevice/libdevice.10.bc"
    return installed("nvidia-cuda-nvcc-cu12", path).read_bytes()


def standard_library(folder: Path) -> None:
    """Make libcu++ visible in a folder, without cub and Thrust, which come with it."""
    folder.mkdir(exist_ok=True)
    for name in "cuda", "nv":
        if not (folder / name).exists():
            path = f"nvidia/cuda_cccl/include/{name}"
            (folder / name).symlink_to(installed("nvidia-cuda-cccl-cu12", path))


def ptx_externals(ptx: str) -> set[str]:
    """The functions that the driver would have to supply. Code generation may add some."""
    return set(re.findall(r"\.extern \.func\s*(?:\([^)]*\))?\s*(\w+)", ptx))


def ptx_bounds(ptx: str, entry: str) -> dict[str, int]:
    """What `__launch_bounds__` and `__maxnreg__` have become, by the names of PTX's directives."""
    head = ptx.partition(f".entry {entry}(")[2].partition("{")[0]
    return {name: int(n) for name, n in re.findall(r"\.(maxntid|minnctapersm|maxnreg) (\d+)", head)}
