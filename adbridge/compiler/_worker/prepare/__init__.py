"""From clang's module to one simplified function, for the kernel itself and for its derivatives.

assertions     `assert` and `__trap` become alarms
undefined      gives a GPU's results where C++ leaves them undefined
arithmetic     hides nonlinear operations from the optimiser, in primitives
fusion         fuses products with sums where a branch or an index depends on the rounding
labels         keeps the names of the source's variables
variables      `__constant__` and `__device__` variables
shared_memory  `__shared__` variables become parameters
inlining       makes one function, beside those of the user's rules
pointer_loops  gives a loop on pointers a counter
counters       gives one to a loop whose test scales its counter, or widens it
warps          `volatile` and `__activemask`, which count on lanes that run in step
alignment      finds the arguments whose addresses the kernel computes with
refusals       what can neither run on the CPU nor be differentiated
"""
