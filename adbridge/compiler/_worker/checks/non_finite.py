"""For checked mode: finds the operation whose derivative is the first NaN or infinity.

Each operand and result of a primitive passes through `site`, which only carries the primitive's
number. The derivative of a `site` is a `watch`, in either mode and at any order.
"""

from __future__ import annotations

from ..._abi.checks import NOTE_NON_FINITE
from ..._abi.dtypes import FLOATS
from ..intrinsics.table import INTRINSICS, call, primitive_of
from ..intrinsics.threads import THREAD_ID
from ..ir.function import Line
from ..ir.nodes import Instruction, Value
from ..ir.positions import message_prefix
from ..ir.types import literal, number_of
from ..thread import Thread

_SPELLINGS = {"mul": "a product", "mul_rn": "a product", "div": "a quotient", "add_rn": "a sum"}
_SPELLINGS |= {"maxnum": "fmax", "minnum": "fmin"}


def mark_sites(thread: Thread) -> None:
    function, active = thread.function, thread.active()

    def marked(x: Instruction) -> list[Line] | None:
        name = primitive_of(x)
        if not (name and x.name in active and x.type in FLOATS and INTRINSICS[name].partials):
            return None
        number = Value(x.type, literal(x.type, len(thread.assertions)))
        operation = _SPELLINGS.get(name, name.removeprefix("fast_"))
        thread.assertions += (f"{message_prefix(thread.module, x)}the derivative of {operation}",)
        t, lines, y = function.fresh(), list[Line](), x
        for at, operand in enumerate(x.operands):
            if operand.name in active:
                lines.append(f"{t}.{at} = {call('site', [operand, number])}")
                y = y.with_operand(at, f"{t}.{at}")
        return [*lines, y.but(name=t), f"{x.name} = {call('site', [Value(x.type, t), number])}"]

    function.rewrite(marked)


def report_at_watches(thread: Thread) -> None:
    function, values = thread.function, {}
    thread.module.declare(f"declare void @{NOTE_NON_FINITE}({', '.join(['i32'] * 7)}) nounwind")

    def lowered(x: Instruction) -> list[Line] | None:
        if (name := primitive_of(x)) not in ("site", "watch"):
            return None
        (value, number), t = x.operands, function.fresh()
        values[x.name] = value.name
        if name == "site":
            return [x]
        ids = ", ".join(f"i32 {t}.{i}" for i in range(6))
        return [
            x,
            f"{t}.zero = fsub {value}, {value.name}",
            f"{t} = fcmp uno {value.type} {t}.zero, 0.0",
            f"br i1 {t}, label {t}.note, label {t}.done",
            f"{t}.note:",
            *(f"{t}.{i} = call i32 @{THREAD_ID}(i32 {i})" for i in range(6)),
            f"call void @{NOTE_NON_FINITE}(i32 {int(number_of(number.name) or 0)}, {ids})",
            f"br label {t}.done",
            f"{t}.done:",
        ]

    function.rewrite(lowered)
    function.substitute(values)
