"""LLVM's own optimisations, as passes."""

from __future__ import annotations

from ..thread import Thread


def simplify(thread: Thread) -> None:
    thread.optimise("simplify")


def clean_up(thread: Thread) -> None:
    """Folds and removes instructions, and leaves the control flow alone."""
    thread.optimise("instruction_combine", "new_gvn", "aggressive_dce")
