"""The passes. Each is a function of a `Thread`, and pipeline.py has their order.

arithmetic, inlining, shared_memory, refusals   from clang's module to one simplified function
legalise   brings that into the subset that can be differentiated
synchronisation, checkpoints   prepare it for a reverse sweep
slots      gives the function the launch's numbering
fast_path, lowering, optimise, sums, unswitch, checks   finish it for a target
lanes      widens it to SIMD lanes
"""
