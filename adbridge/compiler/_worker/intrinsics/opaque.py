"""Hides an instruction from the optimiser and from Enzyme, in a function that they see no body of.

Enzyme is told that the function is inactive, so it does not guess at a derivative from the types.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from ..ir.module import Module
from ..ir.nodes import Instruction
from .entry import INACTIVE, ONCE, PURE

_PREFIX = "adbridge_opaque."


def is_opaque(x: Instruction) -> bool:
    return x.callee.startswith(_PREFIX)


class _Hidden(NamedTuple):
    head: str
    attributes: str
    body: Instruction


class Opaque:
    """The functions that have been made for one thread."""

    def __init__(self) -> None:
        self._functions: dict[str, _Hidden] = {}

    def hide(self, x: Instruction, effects: str = "") -> str:
        """The call that replaces `x`. `effects` is what it does to its pointers, as "read"; or
        "once", for a call that must not be repeated."""
        given = [*{v.name: v for v in x.operands if v.name[0] in "%@"}.values()]
        body = x.renamed({v.name: f"%p{i}" for i, v in enumerate(given)})
        body = body.but(name=x.name and "%y", attributes=(), metadata={})
        result = x.type if x.name else "void"
        listed = ", ".join(f"{v.type} %p{i}" for i, v in enumerate(given))
        digest = hashlib.sha256(f"{body} {listed}".encode()).hexdigest()
        name = f"{_PREFIX}{x.opcode}.{digest[:12]}"
        usual = {"": f'{PURE} "enzyme_shouldrecompute"', "once": ONCE}
        attributes = usual.get(effects, f"nounwind willreturn memory(argmem: {effects})")
        self._functions[name] = _Hidden(f"{result} @{name}({listed})", attributes, body)
        return f"{x.name and x.name + ' = '}call {result} @{name}({', '.join(map(str, given))})"

    def declaration(self, name: str) -> str | None:
        found = self._functions.get(name)
        return found and f"declare {found.head} {found.attributes} {INACTIVE}"

    def redeclare(self, module: Module) -> None:
        """With our own attributes, whatever Enzyme has added to them."""
        for name in self._functions.keys() & module.functions.keys():
            module.add(self.declaration(name) or "")

    def define(self, module: Module) -> None:
        """Give each its instruction back."""
        for name in sorted(self._functions.keys() & module.callees()):
            head, _, x = self._functions[name]
            result = f"{x.type} %y" if x.name else "void"
            module.add(f"define internal {head} {{\nstart:\n  {x}\n  ret {result}\n}}")
            if x.callee and not x.intrinsic:
                types = ", ".join(v.type for v in x.operands)
                module.declare(f"declare {x.type} @{x.callee}({types})")
