"""The functions that have no body in a thread's module, and that the compiler knows.

table     each one's name, derivative, and form on each target
formulas  turns the derivatives into rules for Enzyme
opaque    functions that hide an instruction from the optimiser and from Enzyme
"""
