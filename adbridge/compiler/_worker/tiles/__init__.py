"""Shares a kernel's tiles out among a block's threads. What is left is one thread's code.

simplify     fewer and cheaper operations on tiles
plan         which tiles are kept, and which accesses need a barrier
indices      the index of an element
block        how threads hold a tile, and the code that they run for it
collectives  the operations for which threads must exchange elements
distribute   a whole kernel
"""
