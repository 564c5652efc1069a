"""Differentiation of a legalised function. The result is still in primitives.

enzyme    one step of Enzyme, with the passes that prepare for it and mend its output
products  multiplications in reverse mode, where a zero must win
reverse   the other passes that only reverse mode needs
"""
