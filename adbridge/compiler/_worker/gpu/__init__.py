"""From a finished thread to CUDA C++, and from that to a cubin.

atomics   spares a GPU the atomics that it does not need, and those that it cannot do
printer   the kernel IR as CUDA C++
backend   the kernel that a launch runs
pullback  the kernel that `pullback_source` shows
nvrtc     compiles what is printed, and the kernel itself straight from its source
"""
