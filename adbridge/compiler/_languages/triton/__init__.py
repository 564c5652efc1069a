"""Triton, by way of its IR, as a CUDA kernel with a block for each program.

function     a `@triton.jit` function and its decorators; Triton's own front end
tensors      what its heuristics and hooks see of the arrays
ttir         the text of that IR, parsed
arithmetic   what an operation does to one element
block        tensors, and how a block's threads hold them
memory       pointers, loads, stores and atomics
movement     operations that move elements between threads
collectives  reductions, scans and `dot`
translate    control flow, and the whole kernel
"""
