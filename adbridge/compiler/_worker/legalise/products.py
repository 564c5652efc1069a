"""Products and quotients for Enzyme's reverse mode.

Enzyme stores every operand of a call with a rule, even the running total of `fma(a, b, total)`. So
these few become LLVM's own operations, of which it stores only what the slope needs. They carry a
flag. What comes back without one is Enzyme's multiplication by a slope, and becomes a `product`.
"""

from __future__ import annotations

from ..primitives import call, primitive_of
from ..ssa import FLOATS, Function, Instruction, Value
from .opaque import INACTIVE

_NATIVE = {
    "mul": "fmul contract",
    "div": "fdiv contract",
    "mul_rn": "fmul afn",
    "add_rn": "fadd afn",
}
_PRIMITIVE = {native: name for name, native in _NATIVE.items()}
_PIN = "adbridge_pin"
DECLARATIONS = [
    f"declare void @{_PIN}.{kind}({kind}) nounwind memory(inaccessiblemem: readwrite) {INACTIVE}\n"
    for kind in FLOATS
]


def expose(function: Function) -> None:
    def exposed(x: Instruction) -> list[str | Instruction] | None:
        if (name := primitive_of(x)) in _NATIVE:
            return [f"{x.name} = {_NATIVE[name]} {x.operands[0]}, {x.operands[1].name}"]
        if name == "fma":
            return [f"{x.name} = {call(name, x.operands).replace('adbridge_fma_', 'llvm.fma.')}"]
        # Enzyme would put off a call whose result is only stored, and the store with it, until the
        # reverse pass. A use that it cannot move prevents that.
        return [x, f"call void @{_PIN}.{x.type}({x.type} {x.name})"] if name else None

    function.rewrite(exposed)


def restore(function: Function) -> None:
    def restored(x: Instruction) -> list[str] | None:
        if x.callee.startswith(_PIN):
            return []
        name = "fma" if x.callee.startswith("llvm.fma.") else None
        if name := name or _PRIMITIVE.get(f"{x.opcode} {x.text.partition(' ')[0]}"):
            return [f"{x.name} = {call(name, x.operands)}"]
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
