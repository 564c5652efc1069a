"""How the compiler declines a job. The calling process turns these into adbridge's own errors."""

from __future__ import annotations


class Refusal(Exception):
    """The user's source cannot be compiled; the message is for them."""


class NoDerivative(Refusal):
    """The kernel runs, but this derivative of it cannot be derived."""


class MissingTool(Refusal):
    """The message is the name of a package that the job needs."""


GRID_SYNC = (
    "it calls grid_group::sync, and adbridge has no barrier for a whole grid, on any device. "
    "Split the kernel in two there, and make an op of each"
)
