"""The table's derivatives, as instructions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..ir.module import Module
from ..ir.nodes import Value
from ..ir.types import literal
from .table import call, declaration, primitive_symbol


class Term:
    """A float in a formula. Arithmetic on it writes the instructions."""

    def __init__(self, name: str, formula: Formula) -> None:
        self.name, self.formula = name, formula

    def __add__(self, other: Any) -> Term:
        return self.formula.instruction("fadd", self, other)

    def __sub__(self, other: Any) -> Term:
        return self.formula.instruction("fsub", self, other)

    def __rsub__(self, other: Any) -> Term:
        return self.formula.instruction("fsub", other, self)

    def __neg__(self) -> Term:
        return self.formula.instruction("fneg", self)

    def __mul__(self, other: Any) -> Term:
        return self.formula.call("mul", self, other)

    def __truediv__(self, other: Any) -> Term:
        return self.formula.call("div", self, other)

    def __rtruediv__(self, other: Any) -> Term:
        return self.formula.call("div", other, self)

    __radd__, __rmul__ = __add__, __mul__


class Formula:
    """The `f` of a rule in the table: `f.exp(x)` calls that primitive."""

    def __init__(self, kind: str, write: Callable[[str], str]) -> None:
        """`write` takes an instruction's text, and gives its name."""
        self.kind, self._write = kind, write

    def operand(self, x: Term | float) -> str:
        return x.name if isinstance(x, Term) else literal(self.kind, x)

    def emit(self, text: str) -> Term:
        return Term(self._write(text), self)

    def instruction(self, opcode: str, *given: Any) -> Term:
        return self.emit(f"{opcode} {self.kind} {', '.join(map(self.operand, given))}")

    def call(self, name: str, *given: Any) -> Term:
        return self.emit(call(name, [Value(self.kind, self.operand(x)) for x in given]))

    def __getattr__(self, name: str) -> Callable[..., Term]:
        return lambda *given: self.call(name, *given)


def declare_primitives(module: Module) -> None:
    """As pure functions, whatever clang said of them."""
    for symbol in filter(primitive_symbol, sorted(module.callees())):
        module.add(declaration(symbol) or "")
