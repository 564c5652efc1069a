"""Rewrites a kernel before it is differentiated, so that its derivative is the one that a person
would write. No pass here changes the kernel's results, but for the order of their sums.

reductions      raises the sums and maxima of warps and blocks, and expands them again later
cancelling      shows that all threads come to a barrier, where its test has their index twice
forwarding      computes a value again, where a later loop would load it
copies          reads an input in the place of its copy in shared memory, or in a local array
instances       which thread stored each element of such a copy
delays          reads an input again in the place of a value from an earlier iteration
numbering       which accesses in different loops come to the same elements
polynomials     the same, for addresses that the optimiser has rearranged
rematerialise   computes a value in another place
stabilisers     takes no derivative through a maximum that cancels
invariance      proves that it does, in the domain of `responses`
running_maxima  spares an online softmax its tape
"""
