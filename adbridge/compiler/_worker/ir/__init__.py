"""LLVM IR in parsed form. llvmlite can optimise a module but not edit one, so passes work on this.

syntax, parser   the only code that matches IR as text
nodes            values, instructions and globals, which are immutable
function, module what passes edit. A pass may write new instructions as text, which is parsed.
types, cfg, positions   questions about types, loops and source lines
optimiser        LLVM's own passes, and its verifier
"""
