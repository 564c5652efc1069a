"""Neighbouring threads as the lanes of the host's vector registers, in step as a GPU's warp is.

    convert   the entry: how lanes may write to each array
    listing   a thread's function as plain instructions, where a pointer is an array and an offset
    flow      which values differ between lanes, and the order in which divided lanes take turns
    strides   which offsets are known to be consecutive
    cost      whether it pays
    widen     the same function for all lanes at once
    memory, mathematics and helpers   what that function calls

Each lane does its thread's operations in their order. Only sums over threads are reordered.
"""


class Unfit(Exception):
    """The function has something that lanes do not handle, so it runs one thread at a time."""
