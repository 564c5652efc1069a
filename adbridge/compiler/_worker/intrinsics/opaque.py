"""Hides a test of floats from the optimiser, in a function that it sees no body of.

Told that `x == 1` in a branch, it would write 1 for `x` there, and the slope would be lost.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from ..ir.module import Module
from ..ir.nodes import Instruction
from .entry import PURE

_PREFIX = "adbridge_opaque."


def is_opaque(x: Instruction) -> bool:
    return x.callee.startswith(_PREFIX)


class _Hidden(NamedTuple):
    head: str
    body: Instruction


class Opaque:
    """The functions that have been made for one thread."""

    def __init__(self) -> None:
        self._functions: dict[str, _Hidden] = {}

    def hide(self, x: Instruction) -> str:
        """The call that replaces `x`, which must be pure."""
        given = [*{v.name: v for v in x.operands if v.name[0] in "%@"}.values()]
        body = x.renamed({v.name: f"%p{i}" for i, v in enumerate(given)})
        body = body.but(name="%y", attributes=(), metadata={})
        listed = ", ".join(f"{v.type} %p{i}" for i, v in enumerate(given))
        digest = hashlib.sha256(f"{body} {listed}".encode()).hexdigest()
        name = f"{_PREFIX}{x.opcode}.{digest[:12]}"
        self._functions[name] = _Hidden(f"{x.type} @{name}({listed})", body)
        return f"{x.name} = call {x.type} @{name}({', '.join(map(str, given))})"

    def revealed(self, x: Instruction) -> Instruction:
        """The instruction that a call stands for. Any other stands for itself."""
        if not (found := self._functions.get(x.callee)):
            return x
        given = {f"%p{i}": v.name for i, v in enumerate(x.operands)}
        return found.body.renamed(given).but(name=x.name, metadata=x.metadata)

    def declaration(self, name: str) -> str | None:
        found = self._functions.get(name)
        return found and f"declare {found.head} {PURE}"

    def define(self, module: Module) -> None:
        """Give each its instruction back."""
        for name in sorted(self._functions.keys() & module.callees()):
            head, x = self._functions[name]
            module.add(f"define internal {head} {{\nstart:\n  {x}\n  ret {x.type} %y\n}}")
