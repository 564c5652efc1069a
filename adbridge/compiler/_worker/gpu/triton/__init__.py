"""Prints a derivative that was taken on tiles as `@triton.jit` functions.

syntax      an expression in Triton's Python
helpers     the functions that the text may call
shapes      the axes of each tile, which the kernel IR does not keep
halves      the values that can stay 16 bits wide, as tensor cores want them
arithmetic  what is done to each element
moves       the operations that move or combine elements
memory      loads, stores, atomics and tapes
statements  variables, branches and loops
sums        the sums that another program could compute; gathers has it do so
speculation runs a loop with no strong zeros first
backend     a whole module
"""
