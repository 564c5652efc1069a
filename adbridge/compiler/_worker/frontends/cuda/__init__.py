"""CUDA C++.

parse, device_code  libclang finds the kernel's arguments, and drops the host code
wrapper             the C++ that calls the kernel with those arguments
translate           clang compiles that as plain C++, for one thread
"""
