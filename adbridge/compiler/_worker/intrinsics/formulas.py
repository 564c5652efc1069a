"""The table's derivatives, as the custom rules that Enzyme calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..ir.module import Module
from ..ir.nodes import Value
from ..ir.types import literal
from .entry import ONCE, PURE
from .table import INTRINSICS, call, declaration, primitive_symbol


class _Term:
    """A float in a formula. Arithmetic on it writes the instructions."""

    def __init__(self, name: str, writer: _Writer) -> None:
        self.name, self.writer = name, writer

    def __add__(self, other: Any) -> _Term:
        return self.writer.instruction("fadd", self, other)

    def __sub__(self, other: Any) -> _Term:
        return self.writer.instruction("fsub", self, other)

    def __rsub__(self, other: Any) -> _Term:
        return self.writer.instruction("fsub", other, self)

    def __neg__(self) -> _Term:
        return self.writer.instruction("fneg", self)

    def __mul__(self, other: Any) -> _Term:
        return self.writer.call("mul", self, other)

    def __truediv__(self, other: Any) -> _Term:
        return self.writer.call("div", self, other)

    def __rtruediv__(self, other: Any) -> _Term:
        return self.writer.call("div", other, self)

    __radd__, __rmul__ = __add__, __mul__


class _Writer:
    """Collects a formula's instructions. In a formula, `f.exp(x)` calls that primitive."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.lines: list[str] = []

    def operand(self, x: _Term | float) -> str:
        return x.name if isinstance(x, _Term) else literal(self.kind, x)

    def emit(self, text: str) -> _Term:
        self.lines.append(f"  %t{len(self.lines)} = {text}")
        return _Term(f"%t{len(self.lines) - 1}", self)

    def instruction(self, opcode: str, *given: Any) -> _Term:
        return self.emit(f"{opcode} {self.kind} {', '.join(map(self.operand, given))}")

    def call(self, name: str, *given: Any) -> _Term:
        return self.emit(call(name, [Value(self.kind, self.operand(x)) for x in given]))

    def __getattr__(self, name: str) -> Callable[..., _Term]:
        return lambda *given: self.call(name, *given)


def _signatures(kind: str, arity: int) -> dict[str, tuple[str, list[str]]]:
    """Enzyme's convention for a rule. These have no tape, as they recompute the value."""
    return {
        "derivative": (f"{{ {kind}, {kind} }}", [kind] * 2 * arity),
        "augment": (kind, [kind] * arity),
        "gradient": (f"{{ {', '.join([kind] * arity)} }}", [kind] * (arity + 1)),
    }


def _called_primitives(module: Module) -> list[str]:
    """Removes the declarations of all primitives and their rules, and gives those in use."""
    for symbol in [f.name for f in module.functions.values() if f.is_declaration]:
        if primitive_symbol(symbol.partition(".")[0]):
            del module.functions[symbol]
    return sorted(filter(primitive_symbol, module.callees()))


def declare_primitives(module: Module) -> None:
    """As pure functions, whatever clang or Enzyme said of them."""
    for symbol in _called_primitives(module):
        module.add(declaration(symbol) or "")


def declare_rules(module: Module) -> list[str]:
    """Declare the primitives for Enzyme, each with the names of its rules, and give those."""
    rules = []
    for symbol in _called_primitives(module):
        name, kind = primitive_symbol(symbol) or ("", "")
        primitive, attached = INTRINSICS[name], ""
        attributes = ONCE if name == "taped" else f'{PURE} "enzyme_shouldrecompute"'
        if primitive.partials:
            for role, (result, given) in _signatures(kind, primitive.arity).items():
                module.add(f"declare {result} @{symbol}.{role}({', '.join(given)}) {PURE}")
                attached += f" !enzyme_{role} !{{ptr @{symbol}.{role}}}"
                rules.append(f"{symbol}.{role}")
        else:
            attributes += ' "enzyme_inactive"'
        typed = f'"enzyme_type"="{{[-1]:Float@{kind}}}"'
        listed = ", ".join([f"{kind} {typed}"] * primitive.arity)
        module.add(f"declare{attached} {typed} {kind} @{symbol}({listed}) {attributes}")
    return rules


def define_rules(module: Module) -> None:
    """Give bodies to the rules that are still declared after Enzyme has run."""
    for function in [f for f in module.functions.values() if f.is_declaration]:
        symbol, _, role = function.name.partition(".")
        if role and (found := primitive_symbol(symbol)):
            module.add(_rule(function.name, *found, role))
    declare_primitives(module)


def _rule(symbol: str, name: str, kind: str, role: str) -> str:
    primitive, writer = INTRINSICS[name], _Writer(kind)
    result, types = _signatures(kind, primitive.arity)[role]
    given = [_Term(f"%p{i}", writer) for i in range(len(types))]
    operands = given[::2] if role == "derivative" else given[: primitive.arity]
    y = writer.call(name, *operands)

    def chain(seed: _Term, slope: Any) -> Any:
        for factor in slope if isinstance(slope, tuple) else (slope,):
            seed = writer.call("product", seed, factor)
        return seed

    assert primitive.partials is not None
    slopes = primitive.partials(writer, y, *operands)
    if role == "derivative":
        terms = [*map(chain, given[1::2], slopes)]
        fields = {0: y, 1: sum(terms[1:], terms[0])}
    else:
        back = enumerate(chain(given[primitive.arity], s) for s in slopes)
        fields = {} if role == "augment" else dict(back)
    packed = "zeroinitializer" if fields else y.name
    for at, x in fields.items():
        packed = writer.emit(f"insertvalue {result} {packed}, {kind} {x.name}, {at}").name
    listed = ", ".join(f"{kind} %p{i}" for i in range(len(types)))
    head = f"define internal {result} @{symbol}({listed}) {{\nstart:"
    return "\n".join([head, *writer.lines, f"  ret {result} {packed}\n}}"])
