"""From a finished thread to host code.

lanes     runs neighbouring threads as the lanes of a SIMD vector
permutes  a vector's shuffle, for each kind of processor
entry     calls a thread's function from a launch's slots
backend   the object file that runs blocks of threads
launcher  the code that all kernels share, which carries a launch's plan out
"""
