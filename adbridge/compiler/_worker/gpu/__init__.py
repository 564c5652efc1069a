"""From a finished thread to CUDA C++, and from that to a cubin.

atomics   spares a GPU the atomics that it does not need, and those that it cannot do
shared_atomics  does the same in shared memory, for one shape of block
small_tapes     makes short tapes local arrays
printer   the kernel IR as CUDA C++
backend   the kernel that a launch runs
pullback  the kernel that `pullback_source` shows
nvrtc     compiles what is printed, and the kernel itself straight from its source
"""
