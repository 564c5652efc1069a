"""Neighbouring threads as the SIMD lanes of the host, in lockstep as a GPU's warp is.

    scalars    splits small vectors, and holds bfloat16 as integers
    offsets    makes every access an array and a 32-bit offset, or declines the function
    moves      expands `memcpy` and `memset`
    flow       which values are divergent, and the order in which divergent lanes take turns
    coherence  what more is uniform, or rises evenly, while all lanes branch alike
    guesses    the tests of that
    interleaving   which accesses make up whole rows together
    countdowns keeps the lanes of a reversed loop in step
    cost, hazards   whether it pays, and whether it is safe
    vectorise  the iteration that uses those, and decides how lanes may write to each array
    widen      the same function for all lanes at once
    values, operations, accesses, collectives   its values, and its instructions of each kind
    memory, private, shuffles, guards, mathematics, helpers   what that function calls

Each lane does its thread's operations in their order. Only reductions over threads are reordered.
"""


class NotVectorizable(Exception):
    """The function runs one thread at a time. The message is the reason, for `explain`."""
