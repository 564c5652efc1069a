"""Products and quotients for Enzyme's reverse mode.

Enzyme stores every operand of a call with a rule, even the running total of `fma(a, b, total)`. So
these few become LLVM's own operations, of which it stores only what the slope needs. Their names
say which primitive each was, and Enzyme's copies keep that. Any other multiplication or division
that comes back is by a slope, and becomes a `product`.
"""

from __future__ import annotations

import re

from ..primitives import call, primitive_of
from ..ssa import FLOATS, Function, Instruction, Value
from .opaque import INACTIVE

_NATIVE = {"mul": "fmul", "div": "fdiv", "mul_rn": "fmul", "add_rn": "fadd"}
_WAS = re.compile(r"%ssa\.\d+\.was\.(\w+?)\.\.")
_PIN = "adbridge_pin"
DECLARATIONS = [
    f"declare void @{_PIN}.{kind}({kind}) nounwind memory(inaccessiblemem: readwrite) {INACTIVE}\n"
    for kind in FLOATS
]


def expose(function: Function, active: set[str]) -> None:
    """The new names of the `active` values are added to that set."""
    names: dict[str, str] = {}

    def exposed(x: Instruction) -> list[str | Instruction] | None:
        if (name := primitive_of(x)) in _NATIVE:
            names[x.name] = f"{function.fresh()}.was.{name}.."
            return [f"{names[x.name]} = {_NATIVE[name]} {x.operands[0]}, {x.operands[1].name}"]
        if name == "fma":
            return [f"{x.name} = {call(name, x.operands).replace('adbridge_fma_', 'llvm.fma.')}"]
        # Enzyme would put off a call whose result is only stored, and the store with it, until the
        # reverse pass. A use that it cannot move prevents that.
        return [x, f"call void @{_PIN}.{x.type}({x.type} {x.name})"] if name else None

    function.rewrite(exposed)
    function.substitute(names)
    active.update([names[name] for name in active & names.keys()])


def restore(function: Function) -> None:
    def restored(x: Instruction) -> list[str] | None:
        if x.callee.startswith(_PIN):
            return []
        if x.callee.startswith("llvm.fma."):
            return [f"{x.name} = {call('fma', x.operands)}"]
        if (was := _WAS.match(x.name)) and x.opcode == _NATIVE[was[1]]:
            return [f"{x.name} = {call(was[1], x.operands)}"]
        if x.opcode == "fmul":
            return [f"{x.name} = {call('product', x.operands)}"]
        if x.opcode != "fdiv":
            return None
        inverse = Value(x.type, function.fresh())
        return [
            f"{inverse.name} = {call('div', [Value(x.type, '1.0'), x.operands[1]])}",
            f"{x.name} = {call('product', [x.operands[0], inverse])}",
        ]

    function.rewrite(restored)
