"""Kernels written in Python. Their own library's front end types them, so they mean the same.

arguments       a call's arguments as types, and as the parameters of a kernel in CUDA C++
function        what both libraries' functions have in common
cupy_function   `cupyx.jit.rawkernel`, which becomes CUDA C++
numba_function  `numba.cuda.jit`, which becomes LLVM IR that such a kernel calls
numba_ir        that IR as one module, whose text is the same in every process
"""
