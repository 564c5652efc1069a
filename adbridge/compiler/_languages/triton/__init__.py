"""Triton's own front end, which needs the user's function and so runs in the user's process.

function     a `@triton.jit` function and its decorators, and its IR for some dtypes
arguments    a launch's arguments, as constants and as a flat list of numbers and arrays
tensors      what its heuristics and hooks see of the arrays
ttir         the text of that IR, parsed
"""
