"""Brings a thread's function into the subset of LLVM IR that can be differentiated.

swaps        a compare-and-swap loop that adds becomes an atomic sum
atomics      counters, whose slots a derivative must take again
extrema      the thread that wins an atomic maximum stores its float
moves        block moves become moves of floats, one at a time
signs        a mask on a float's sign bit becomes an operation on floats
pieces       floats move as floats, whatever type the source moved them under
verify       the list of what can be differentiated
activity     refuses all else, and finds what has a derivative
halves       narrow floats are held in the type that their gradients are summed in
rule_halves  the same inside the user's rules
control      two-way branches, and one entry to each loop
"""
