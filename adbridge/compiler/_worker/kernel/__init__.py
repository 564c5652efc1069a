"""The kernel IR: one thread's code as typed SSA with regions, in which a loop is still a loop.

nodes        the IR itself
text         its printer and parser
constants    constant folding for integers
collectives  raises ladders of shuffles to reductions
trees        raises trees in shared memory to reductions
numbers      the integer arithmetic, run for each thread of a block
totals       whose terms a float has gathered, in such a run
barriers     removes those that order nothing
expansion    turns a reduction back into shuffles and barriers
verify       what every pass may assume of it
structurise  from LLVM's control-flow graph
simplify     dead code, and branches that need not be
induction    induction variables and trip counts
uniformity   what all threads of a block, or of a warp, have in common
dependence   what depends on some values
tiles        which values are tiles, and of what size
lower        back to a control-flow graph
"""
