"""From a finished thread to code that a launch can run.

entry     what both targets need to call a thread's function
cpu       a host object that runs blocks of threads
gpu       a derivative as PTX
gpu_warps the warp operations that only its reverse pass needs
nvrtc     the kernel itself as a cubin, straight from its source
launcher  the host code that all CPU kernels share
"""
