"""PyTorch's C++ and CUDA extensions, with no CUDA toolkit.

Their host code is compiled against PyTorch's real headers and our stand-ins for CUDA's. Its
launches, copies and allocations call back into Python, where they become ops on tensors.

loading     the public functions
building    sources to a shared library, through the cache
toolchain   clang and the linker
host_text   a preprocessed source, without its device code, and with "cuda" as the inputs' device
libraries   declarations for cuBLAS and the like, which raise when they are called
calls       one call into an extension, and all that it calls back
kernels     a launch's bytes, as pointers and numbers
memory      `cudaMalloc`, `__constant__` variables, `cudaMemcpy` and `cudaMemset`
operators   what `TORCH_LIBRARY` registers
include/    the C++ side
"""
