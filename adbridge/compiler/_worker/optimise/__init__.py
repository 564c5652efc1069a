"""Makes a finished derivative fast, on either target.

slots       gives the function the launch's numbering of its parameters
sums        how a thread adds to gradients: with or without atomics, in float32 or float64
fast_path   makes strong zeros nearly free
zero_seeds  skips the part of an iteration that would only add zeros
unswitch    takes tests of bounds out of loops
lowering    replaces primitives and intrinsics by plain instructions
llvm        LLVM's own optimisations
"""
