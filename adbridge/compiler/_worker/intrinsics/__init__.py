"""The functions that have no body in a thread's module, and that the compiler knows.

entry     what the table says of each
table     each one's name, derivative, and form on each target
threads   the part of the table for indices, barriers, warps and storage
formulas  turns the table's derivatives into instructions
guards    the part of the table for the checks
opaque    functions that hide a comparison from the optimiser
"""
