"""The derivatives of shuffles, as the custom rules that Enzyme calls.

A shuffle is linear. Its tangent is the shuffle of the tangents, and its cotangent goes back to the
source lane. In a rule, Enzyme follows each integer operand with a second copy.
"""

from __future__ import annotations

from ..ir.module import Module
from .entry import INACTIVE
from .threads import ACTIVEMASK, BALLOT, JOIN, SHUFFLES, THREAD_ID, THREADS, UNSHUFFLES, VOTES

_EFFECTS = "nounwind nofree convergent nomerge"
_SYMBOLS = {names[kind]: kind for names in (SHUFFLES, UNSHUFFLES) for kind in UNSHUFFLES}


def _rules(symbol: str, kind: str) -> dict[str, tuple[str, str, str]]:
    """For each role: the result's type, the parameters, and the body."""

    def moved(name: str, callee: str, value: str) -> str:
        return (
            f"{name} = call {kind} @{callee}(i32 %mask, {kind} {value}, i32 %source, i32 %reader)"
        )

    def listed(value: str) -> str:
        return f"i32 %mask, i32 %m, {value}, i32 %source, i32 %s, i32 %reader, i32 %r"

    pair, one = f"{{ {kind}, {kind} }}", f"{{ {kind} }}"
    transpose = UNSHUFFLES[kind] if symbol == SHUFFLES[kind] else SHUFFLES[kind]
    return {
        "derivative": (
            pair,
            listed(f"{kind} %x, {kind} %dx"),
            f"{moved('%y', symbol, '%x')}\n{moved('%dy', symbol, '%dx')}\n"
            f"%first = insertvalue {pair} zeroinitializer, {kind} %y, 0\n"
            f"%result = insertvalue {pair} %first, {kind} %dy, 1",
        ),
        "augment": (kind, listed(f"{kind} %x"), moved("%result", symbol, "%x")),
        "gradient": (
            one,
            f"{listed(f'{kind} %x')}, {kind} %dy",
            f"{moved('%dx', transpose, '%dy')}\n"
            f"%result = insertvalue {one} zeroinitializer, {kind} %dx, 0",
        ),
    }


def declare_rules(module: Module) -> list[str]:
    """Tell Enzyme about all that a thread does with others. Gives the names of the rules."""
    inactive = THREAD_ID, VOTES, BALLOT, ACTIVEMASK, JOIN, SHUFFLES["i32"], SHUFFLES["i64"]
    for name in module.functions.keys() & inactive:
        module.functions[name].attributes.append(INACTIVE)
    names = []
    for symbol in sorted(_SYMBOLS.keys() & module.callees()):
        kind, attached = _SYMBOLS[symbol], ""
        for role, (result, parameters, _) in _rules(symbol, kind).items():
            module.add(f"declare {result} @{symbol}.{role}({parameters}) {_EFFECTS}")
            attached += f" !enzyme_{role} !{{ptr @{symbol}.{role}}}"
            names.append(f"{symbol}.{role}")
        typed, lane = (f'"enzyme_type"="{{[-1]:{x}}}"' for x in (f"Float@{kind}", "Integer"))
        operands = f"i32 {lane}, {kind} {typed}, i32 {lane}, i32 {lane}"
        module.add(f"declare{attached} {typed} {kind} @{symbol}({operands}) {_EFFECTS}")
    return names


def define_rules(module: Module) -> None:
    """Give bodies to the rules that are still declared after Enzyme has run."""
    for symbol, kind in _SYMBOLS.items():
        for role, (result, parameters, body) in _rules(symbol, kind).items():
            if (name := f"{symbol}.{role}") in module.functions:
                lines = ["start:", *body.split("\n"), f"ret {result} %result"]
                head = f"define internal {result} @{name}({parameters}) {{"
                module.add("\n  ".join([head + "\n" + lines[0], *lines[1:]]) + "\n}")
        if symbol in module.functions:
            module.add(THREADS[symbol].declaration)
