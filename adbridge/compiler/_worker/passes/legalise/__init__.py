"""Brings a thread's function into the subset of LLVM IR that Enzyme is known to get right.

moves     block moves become moves of floats, one at a time
pieces    floats move as floats, whatever type the source moved them under
verify    the list of what Enzyme may be given
activity  refuses all else, finds what has a derivative, and hides what has none
halves    narrow floats are held in the type that their gradients are summed in
control   every loop gets one entry and one exit, and none of Enzyme's faulty short cuts
aliasing  Enzyme is kept from assuming that memory has not changed
"""
