"""What making PTX takes, beside LLVM."""

from __future__ import annotations

import re

from .wheel import installed

GPU_TRIPLE = "nvptx64-nvidia-cuda"
PTX_FEATURES = "+ptx78"


def libdevice() -> bytes:
    path = "nvidia/cuda_nvcc/nvvm/libdevice/libdevice.10.bc"
    return installed("nvidia-cuda-nvcc-cu12", path).read_bytes()


def ptx_externals(ptx: str) -> set[str]:
    """The functions that the driver would have to supply. Code generation may add some."""
    return set(re.findall(r"\.extern \.func\s*(?:\([^)]*\))?\s*(\w+)", ptx))
