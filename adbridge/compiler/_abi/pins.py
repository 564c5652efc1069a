"""The toolchain's versions. _worker/toolchain has all the code that depends on them."""

PINS = {
    "libclang": "18.1.1",
    "llvmlite": "0.50.0",  # LLVM 22
    "nvidia-cuda-cccl-cu12": "12.9.27",  # libcu++
    "ziglang": "0.17.1",  # clang, of the same LLVM as llvmlite
}
OLDEST_GPU = 70
"""Its compute capability."""
