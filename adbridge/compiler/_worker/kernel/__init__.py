"""The kernel IR: one thread's code as typed SSA with regions, in which a loop is still a loop.

nodes        the IR itself
text         its printer and parser
constants    constant folding for integers
collectives  raises ladders of shuffles to reductions
verify       what every pass may assume of it
structurise  from LLVM's control-flow graph
simplify     dead code, and branches that need not be
induction    induction variables and trip counts
uniformity   what all threads of a block have in common
lower        back to a control-flow graph
"""
