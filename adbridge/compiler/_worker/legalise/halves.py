"""Holds a derivative's 16-bit floats in 32 bits, so that gradients are summed in float32.

The values stay what they were, as each is still rounded where the kernel rounds it. An object with
halves in it becomes twice as large, and every offset into it doubles.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from ..primitives import call, literal, number_of, primitive_of
from ..ssa import Function, Instruction, float_in
from .objects import Objects


def doubled_offset(x: Instruction, function: Function, name: str, base: str) -> list[str]:
    """Defines `name` as `base` plus twice the offset of the address computation `x`."""
    text = re.sub(r"^((inbounds|nuw|nusw) )*", "", x.text)
    plain, halfway = Instruction("", x.opcode, text), function.fresh()
    first, second = (plain.renamed({x.operands[0].name: start}).text for start in (base, halfway))
    return [f"{halfway} = getelementptr {first}", f"{name} = getelementptr {second}"]


def widen(objects: Objects, wide: Collection[str]) -> None:
    """`wide` are the objects that double. Halves in any other, a constant, stay 16 bits wide."""
    function = objects.function

    def is_wide(pointer: str) -> bool:
        return any(name in wide for name in objects(pointer))

    def widened(x: Instruction) -> list[str] | None:
        if x.opcode == "alloca":
            count = x.operands[0].name if x.operands else "1"
            twice = f"{x.name} = alloca [2 x {x.type}], i64 {count}, align 16"
            return [twice] if x.name in wide else None
        if x.opcode == "getelementptr":
            base = x.operands[0].name
            return doubled_offset(x, function, x.name, base) if is_wide(base) else None
        if not any(float_in(v.type) == "half" for v in x.operands) and float_in(x.type) != "half":
            return None
        if x.opcode == "load" and not is_wide(x.operands[0].name):
            narrow = function.fresh()
            return [f"{narrow} = load {x.text}", f"{x.name} = fpext half {narrow} to float"]
        text = re.sub(r"(?<![\w.%@$-])half\b", "float", re.sub(r", align \d+", "", x.text))
        text = re.sub(r"0xH\w{4}", lambda m: literal("float", number_of(m[0]) or 0.0), text)
        y = Instruction(x.name, x.opcode, text)
        if name := primitive_of(x):
            return [f"{x.name} = {call(name, y.operands)}"]
        if y.opcode in ("fpext", "fptrunc") and y.operands[0].type == y.type:
            return [f"{x.name} = {call('identity', y.operands)}"]
        return [str(y)]

    function.rewrite(widened)
