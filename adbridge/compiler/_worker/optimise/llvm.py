"""LLVM's own optimisations, as passes."""

from __future__ import annotations

from ..ir.optimiser import allocation_size
from ..thread import Thread

_MOST_BYTES_IN_REGISTERS = 32


def simplify(thread: Thread) -> None:
    thread.optimise("simplify")


def unroll_short_loops(thread: Thread) -> None:
    """As nvcc does. Small local arrays then become values, and a shuffle's lanes constants.
    A larger array would not fit in the registers, and is better left in its place."""
    arrays = (x.type for x in thread.function if x.opcode == "alloca")
    if all(allocation_size(thread.module, kind) <= _MOST_BYTES_IN_REGISTERS for kind in arrays):
        thread.optimise("unroll")


def clean_up(thread: Thread) -> None:
    """Folds and removes instructions, and leaves the control flow alone."""
    thread.optimise("instruction_combine", "new_gvn", "aggressive_dce")
