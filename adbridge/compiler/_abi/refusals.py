"""How the compiler declines a job. The calling process turns these into adbridge's own errors."""

from __future__ import annotations

import re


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


def enzyme_reasons(printed: str) -> str:
    """Why Enzyme declined, without the IR that it prints around that."""
    found = re.findall(
        r"(?:[Cc]annot (?:handle|deduce)|No \w+ (?:pass|mode)|Illegal)[\w ]*", printed
    )
    reasons = "; ".join(dict.fromkeys(map(str.strip, found)))
    return f"Enzyme declines it{reasons and f' ({reasons[:200]})'}"
