"""Prints the kernel IR as CUDA C++, for NVRTC and for people.

syntax       C++ expressions, with their types and precedence
constants    LLVM's types and constants in C++
variables    which values are written into expressions, and which share a variable
expressions  each instruction's C++
memory       that of addresses, loads, stores and atomics
statements   branches, loops and assignments; and the helpers from include/printed.h that they use
"""
