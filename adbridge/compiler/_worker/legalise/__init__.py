"""Brings a thread's function into the subset of LLVM IR that Enzyme is known to get right.

arithmetic  before the optimiser: nonlinear operations become primitives; structs move by field
control     every loop gets one entry and one exit, and none of Enzyme's faulty short cuts
objects     what each pointer may point to, and what has a derivative
moves       floats move as floats, one at a time, whatever the source wrote
halves      16-bit floats are held in 32 bits
verify      what is still not on the list of allowed instructions is refused
opaque      what has no derivative is hidden from Enzyme
products    multiplications in reverse mode, where a zero must win
pipeline    the order of it all
"""
