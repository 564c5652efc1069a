"""From a finished thread to CUDA C++, and from that to a cubin.

atomics         spares a GPU the atomics that it does not need, and those that it cannot do
shared_atomics  does the same in shared memory, for one shape of block
sum_groups      adds up the terms of lanes that read one element, for warp_sums and block_sums
exclusive_sums  merges the sums of which only one has a term
fused_sums      gives an element the terms of several loops at once
final_sums      records where the sums then go
regions         takes a finished function back to the kernel IR, for those passes and for gathers
tapes           makes short tapes local arrays, and joins the others
terms           what a gather needs for each term of a sum; broadcasts spares it a warp's sum
gathers         prints the terms as functions
printer         the kernel IR as CUDA C++
backend         the kernel that a launch runs
pullback        the kernel that `pullback_source` shows
nvrtc           compiles what is printed, and the kernel itself straight from its source
"""
