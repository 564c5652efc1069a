"""The toolchain's versions. _worker/toolchain has all the code that depends on them."""

PYTHON = "3.11"
"""Enzyme's wheel loads under no other."""
PINS = {
    "enzyme-ad": "0.0.16",  # clang and Enzyme, LLVM 24; `compile_to_llvm` is no documented API
    "libclang": "18.1.1",
    "llvmlite": "0.50.0",  # LLVM 22
    "nvidia-cuda-cccl-cu12": "12.9.27",  # libcu++
    "nvidia-cuda-nvcc-cu12": "12.9.86",  # libdevice
    "pyelftools": "0.33",
}
OLDEST_GPU, NEWEST_TARGET = 70, 90
"""Compute capabilities. PTX for the newest target runs on later GPUs too."""
