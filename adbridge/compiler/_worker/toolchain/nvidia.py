"""What comes from NVIDIA: its libraries, and facts about PTX."""

from __future__ import annotations

import importlib.metadata
import re
from pathlib import Path

from .wheels import installed

GPU_TRIPLE = "nvptx64-nvidia-cuda"
MOST_PARAMETER_BYTES = 32764
_STORE = re.compile(r"(?<=^\t)(?P<start>st\.\S*b(?P<bits>\d+)\s+\[.*\], )(?P<values>.*);$", re.M)
_REGISTER_BITS = {"rs": 16, "r": 32, "rd": 64}
"""By the names that LLVM gives them."""


def ptx_features(parameter_bytes: int) -> str:
    """The oldest version of PTX that will do, so that older drivers can load it."""
    return "+ptx78" if parameter_bytes <= 4096 else "+ptx81"


def libdevice() -> bytes:
    path = "nvidia/cuda_nvcc/nvvm/libdevice/libdevice.10.bc"
    return installed("nvidia-cuda-nvcc-cu12", path).read_bytes()


def has_standard_library() -> bool:
    """NVIDIA has no wheel of it for macOS."""
    return any(importlib.metadata.distributions(name="nvidia-cuda-cccl-cu12"))


def standard_library(folder: Path) -> None:
    """Make libcu++ visible in a folder, without cub and Thrust, which come with it."""
    folder.mkdir(exist_ok=True)
    for name in "cuda", "nv":
        if not (folder / name).exists():
            path = f"nvidia/cuda_cccl/include/{name}"
            (folder / name).symlink_to(installed("nvidia-cuda-cccl-cu12", path))


def without_truncating_stores(ptx: str) -> str:
    """A store may take the low bits of a wider register. But if an operation on floats has set that
    register, ptxas 12.9 and 13.0 convert its value to an integer instead. `cvt` takes the bits."""

    def explicit(store: re.Match[str]) -> str:
        bits, lines = max(int(store["bits"]), 16), list[str]()

        def narrowed(register: re.Match[str]) -> str:
            if (own := _REGISTER_BITS[register[1]]) <= bits:
                return register[0]
            name = f"low{len(lines)}"
            lines.append(f".reg .b{bits} {name}; cvt.u{bits}.u{own} {name}, {register[0]};")
            return name

        values = re.sub(r"%(rs|rd|r)\d+", narrowed, store["values"])
        return f"{{ {' '.join(lines)} {store['start']}{values}; }}" if lines else store[0]

    return _STORE.sub(explicit, ptx)


def ptx_externals(ptx: str) -> set[str]:
    """The functions that the driver would have to supply. Code generation may add some."""
    return set(re.findall(r"\.extern \.func\s*(?:\([^)]*\))?\s*(\w+)", ptx))


def ptx_bounds(ptx: str, entry: str) -> dict[str, int]:
    """What `__launch_bounds__` and `__maxnreg__` have become, by the names of PTX's directives."""
    head = ptx.partition(f".entry {entry}(")[2].partition("{")[0]
    return {name: int(n) for name, n in re.findall(r"\.(maxntid|minnctapersm|maxnreg) (\d+)", head)}
