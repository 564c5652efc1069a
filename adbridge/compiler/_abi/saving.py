"""How a kernel saves what its long loops find, so that its pullback can skip them.

Both get the `ARGUMENTS` after the kernel's own. The first is an array of words that starts as
zeros. It has a column for each thread in a box of blocks at the grid's origin; the others are that
box's sizes, and the array's rows. Each time that a thread has run one of the chosen loops, it
appends a *tag* and the loop's results to its column. Where the pullback does not find the tag that
it expects, it runs the loop itself. So the sizes affect only speed.
"""

from __future__ import annotations

from typing import NamedTuple

from .indices import Node, Path

WORDS = "adbridge_saved"
SIZES = (*(f"adbridge_saved_{name}" for name in ("x", "y", "z", "rows")),)
ARGUMENTS = WORDS, *SIZES


class SavableLoop(NamedTuple):
    paths: tuple[Path, ...]
    """Into itself, and then into each loop in it."""
    lengths: tuple[int, ...]
    """The instructions of each, beside those of its inner loops."""
    words: int
    """Its tag among them."""
    origins: int
    """Those of the words that the kernel's loop carries only for the pullback."""
    finds: str
    """A phrase for `explain`."""


class Savable(NamedTuple):
    nodes: tuple[Node, ...] = ()
    loops: tuple[SavableLoop, ...] = ()
