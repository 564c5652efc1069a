"""Differentiation of a legalised function. The result is still in primitives.

enzyme    one step of Enzyme, with the passes that prepare for it and mend its output
products  multiplications in reverse mode, where a zero must win
meetings  barriers and warp operations in reverse mode
tapes     what Enzyme stores, made cheaper
reverse   the other passes that only reverse mode needs
"""
