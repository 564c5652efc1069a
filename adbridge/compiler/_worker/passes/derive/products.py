"""Products and quotients for Enzyme's reverse mode.

Enzyme tapes every operand of a call with a rule, even the running total of `fma(a, b, total)`. So
these few become LLVM's own operations, of which it tapes only what the slope needs. Their names
say which primitive each was, and Enzyme's copies keep that. Any other multiplication or division
that comes back is by a slope, and becomes a `product`.
"""

from __future__ import annotations

from ...._abi.dtypes import FLOATS
from ...intrinsics.entry import INACTIVE
from ...intrinsics.table import call, primitive_of
from ...intrinsics.threads import FLOAT_SHUFFLES
from ...ir.function import Line, is_fresh
from ...ir.nodes import Instruction, Value
from ...ir.types import suffix_of
from .step import Step

_NATIVE = {"mul": "fmul", "div": "fdiv", "mul_rn": "fmul", "add_rn": "fadd"}
_WAS = ".was."
"""In a value's name, it stands before the primitive that the value was, and two dots follow."""
_PIN = "adbridge_pin"


def expose_products(step: Step) -> None:
    function = step.function
    names: dict[str, str] = {}
    for kind in FLOATS:
        effects = f"nounwind memory(inaccessiblemem: readwrite) {INACTIVE}"
        step.module.declare(f"declare void @{_PIN}.{kind}({kind}) {effects}")

    def exposed(x: Instruction) -> list[Line] | None:
        if (name := primitive_of(x)) in _NATIVE:
            names[x.name] = f"{function.fresh()}{_WAS}{name}.."
            return [f"{names[x.name]} = {_NATIVE[name]} {x.operands[0]}, {x.operands[1].name}"]
        if name == "fma":
            return [x.but(callee=f"llvm.fma.{suffix_of(x.type)}", flags=(), attributes=())]
        # Enzyme would put off a call whose result is only stored, and the store with it, until the
        # reverse pass. A use that it cannot move prevents that.
        is_pinned = name or x.callee in FLOAT_SHUFFLES
        return [x, f"call void @{_PIN}.{x.type}({x.type} {x.name})"] if is_pinned else None

    function.rewrite(exposed)
    function.substitute(names)
    step.active.update([names[name] for name in step.active & names.keys()])


def _former_primitive(name: str) -> str | None:
    """Enzyme adds to the end of a name for a copy of the value, and to its start for a slope."""
    start, _, rest = name.partition(_WAS)
    primitive, dots, _ = rest.partition("..")
    return primitive if dots and is_fresh(start) else None


def restore_products(step: Step) -> None:
    function = step.function

    def restored(x: Instruction) -> list[str] | None:
        if x.callee.startswith(_PIN):
            return []
        if x.intrinsic == "fma":
            return [f"{x.name} = {call('fma', x.operands)}"]
        if (was := _former_primitive(x.name)) and x.opcode == _NATIVE[was]:
            return [f"{x.name} = {call(was, x.operands)}"]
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
