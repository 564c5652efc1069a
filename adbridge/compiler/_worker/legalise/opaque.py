"""Hides an instruction from the optimiser and from Enzyme, in a function that they see no body of.

Enzyme is told that the function has no derivative, so it does not guess at one from the types.
"""

from __future__ import annotations

import hashlib
import re

from ..ir import with_declarations
from ..primitives import ONCE, PURE
from ..ssa import Instruction

PREFIX = "adbridge_opaque."
INACTIVE = 'nofree "enzyme_inactive" "enzyme_no_escaping_allocation"'


class Opaque:
    def __init__(self) -> None:
        self._functions: dict[str, tuple[str, str, str]] = {}
        self._callees: set[str] = set()

    def hide(self, x: Instruction, effects: str = "") -> str:
        """The call that replaces `x`. `effects` is what it does to its pointers, as "read"; or
        "once", for a call that must not be repeated."""
        given = [*{v.name: v for v in x.operands if v.name[0] in "%@"}.values()]
        inner = x.renamed({v.name: f"%p{i}" for i, v in enumerate(given)})
        text = re.sub(r" #\d+", "", inner.text)
        result = x.type if x.name else "void"
        listed = ", ".join(f"{v.type} %p{i}" for i, v in enumerate(given))
        digest = hashlib.sha256(f"{x.opcode} {text} {listed}".encode()).hexdigest()
        name = f"{PREFIX}{x.opcode}.{digest[:12]}"
        body = f"{x.opcode} {text}\n  ret void"
        if x.name:
            body = f"%y = {x.opcode} {text}\n  ret {result} %y"
        usual = {"": f'{PURE} "enzyme_shouldrecompute"', "once": ONCE}
        attributes = usual.get(effects, f"nounwind willreturn memory(argmem: {effects})")
        self._functions[name] = f"{result} @{name}({listed})", attributes, body
        if x.callee and not x.callee.startswith("llvm."):  # LLVM declares its own
            types = ", ".join(v.type for v in x.operands)
            self._callees.add(f"declare {result} @{x.callee}({types})\n")
        return f"{x.name and x.name + ' = '}call {result} @{name}({', '.join(map(str, given))})"

    def _without(self, text: str) -> tuple[str, list[tuple[str, str, str]]]:
        text = re.sub(rf"^declare .*@{PREFIX}.*\n", "", text, flags=re.M)
        return text, [parts for name, parts in self._functions.items() if f"@{name}(" in text]

    def declare(self, text: str) -> str:
        text, called = self._without(text)
        return text + "".join(f"declare {head} {flags} {INACTIVE}\n" for head, flags, _ in called)

    def define(self, text: str) -> str:
        text, called = self._without(text)
        text += "".join(
            f"define internal {head} {{\nstart:\n  {body}\n}}\n" for head, _, body in called
        )
        return with_declarations(text, self._callees)
