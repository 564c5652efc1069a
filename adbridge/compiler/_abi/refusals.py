"""How the compiler declines a job. The calling process turns these into adbridge's own errors."""

from __future__ import annotations


class Refusal(Exception):
    """The user's source cannot be compiled; the message is for them."""


class NoDerivative(Refusal):
    """The kernel runs, but this derivative of it cannot be derived."""


class MissingTool(Refusal):
    """The message is the name of a package that the job needs."""
