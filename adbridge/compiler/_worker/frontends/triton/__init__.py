"""From Triton's IR to the kernel IR, with its tensors as tiles.

writer      a tensor, and the function that is being written
arithmetic  what an operation does to each element
library     libdevice, and the functions that reductions combine with
memory      pointers, loads, stores and atomics
shapes      operations that move or combine elements
choices     reductions that only choose among their floats
translate   control flow, and the whole kernel
"""
