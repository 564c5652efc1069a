"""The LLVM IR that Numba makes for NVIDIA's compiler, as IR that calls our CUDA headers instead.

rewrite    its address spaces, intrinsics, inline PTX and exceptions
shims      the CUDA C++ that each of those becomes
structs    its loads and stores of whole structs
translate  links the two
"""
