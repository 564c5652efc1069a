"""The toolchain's versions. _worker/toolchain has all the code that depends on them."""

PINS = {
    "libclang": "18.1.1",
    "llvmlite": "0.50.0",  # LLVM 22
    "nvidia-cuda-cccl-cu12": "12.9.27",  # libcu++
    "nvidia-cuda-nvcc-cu12": "12.9.86",  # libdevice
    "ziglang": "0.17.1",  # clang, of the same LLVM as llvmlite
}
OLDEST_GPU, NEWEST_TARGET = 70, 90
"""Compute capabilities. PTX for the newest target runs on later GPUs too."""
