"""What must happen before the optimiser runs, while the code still says what the source did."""

from __future__ import annotations

import re

from ..primitives import PRIMITIVES, call
from ..ssa import FLOATS, Function, Instruction, Source, Value, float_in, split
from .opaque import Opaque

_INSTRUCTIONS = {"fmul": "mul", "fdiv": "div", "frem": "fmod"}
_OTHER_NAMES = {"fmax": "maxnum", "fmin": "minnum", "maximumnum": "maxnum", "minimumnum": "minnum"}
_FIELD_TYPES = {"float": "float", "double": "double", "_Float16": "half"}


def abstract(function: Function, opaque: Opaque) -> None:
    """Leave no operation on floats but sums, so that no rewriting can change a slope."""

    def abstracted(x: Instruction) -> list[str] | None:
        if (name := _primitive_for(x)) and x.type in FLOATS:
            return [f"{x.name} = {call(name, x.operands)}"]
        if x.opcode in ("fadd", "fsub"):
            return [f"{x.name} = {x.opcode} contract {x.text}"]
        if x.opcode == "fptrunc" and x.type == "half":
            rounded = Value(x.operands[0].type, function.fresh())
            return [
                f"{rounded.name} = {call('round_to_half', x.operands)}",
                f"{x.name} = fptrunc {rounded} to half",
            ]
        if x.opcode == "fcmp" or x.callee.startswith(("llvm.is.fpclass", "llvm.fpto")):
            return [opaque.hide(x)]
        return None

    function.rewrite(abstracted)


def _primitive_for(x: Instruction) -> str | None:
    if x.opcode != "call":
        return _INSTRUCTIONS.get(x.opcode)
    plain = re.sub(r"llvm\.(\w+)\.f\d+$", r"\1", x.callee)
    for name in plain, plain.removesuffix("f"):
        name = _OTHER_NAMES.get(name, name)
        if name in PRIMITIVES and len(x.operands) == PRIMITIVES[name].arity:
            return name
    return None


def copy_by_field(function: Function, source: Source) -> None:
    """Split the copy of a struct that has floats. The optimiser would move them as one integer."""

    def node(name: str) -> list[str]:
        return split(source.nodes[name][2:-1])

    def copied(x: Instruction) -> list[str] | None:
        if "tbaa.struct" not in x.metadata or not x.callee.startswith("llvm.memcpy"):
            return None
        parts, fields = node(x.metadata["tbaa.struct"]), []
        for offset, size, tag in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            name, count = node(node(tag)[1])[0][2:-1], int(size.split()[1])
            kind = _FIELD_TYPES.get(name) or ("ptr" if re.match(r"any |p\d ", name) else "")
            if not kind and name != "omnipotent char" and count in (1, 2, 4, 8):
                kind = f"i{8 * count}"
            fields.append((offset, count, kind))
        if not any(float_in(kind) or kind == "ptr" for *_, kind in fields) or len(fields) > 64:
            return None
        loads, stores = [], []
        for offset, count, kind in fields:
            at = function.fresh()
            loads.append(f"{at}.from = getelementptr i8, {x.operands[1]}, {offset}")
            stores.append(f"{at}.to = getelementptr i8, {x.operands[0]}, {offset}")
            if kind:
                loads.append(f"{at} = load {kind}, ptr {at}.from")
                stores.append(f"store {kind} {at}, ptr {at}.to")
            else:  # an array or a union
                given = f"ptr {at}.to, ptr {at}.from, i64 {count}, i1 false"
                stores.append(f"call void @llvm.memcpy.p0.p0.i64({given})")
        return loads + stores

    function.rewrite(copied)


def as_on_a_gpu(function: Function) -> None:
    """Define what C++ leaves undefined, and a GPU does not trap on: a float that does not fit an
    integer saturates, and an integer division by 0, or of the least integer by -1, goes on."""

    def defined(x: Instruction) -> list[str] | None:
        if x.opcode not in ("fptosi", "fptoui", "sdiv", "srem", "udiv", "urem"):
            return None
        t = function.fresh()
        if x.opcode in ("fptosi", "fptoui") and x.operands[0].type in FLOATS:
            (value,), bits = x.operands, int(x.type[1:])
            wide = f"i{max(bits, 32)}"  # a GPU converts to 32 bits, and drops the high ones
            kind = x.opcode if bits >= 32 else "fptosi"
            suffix = f"{wide}.f{8 * FLOATS[value.type]}"
            return [
                f"{t} = call {wide} @llvm.{kind}.sat.{suffix}({value})",
                f"{x.name} = {'trunc' if bits < 32 else 'bitcast'} {wide} {t} to {x.type}",
            ]
        if x.opcode.startswith("fpto"):
            return None
        (a, b), signed = x.operands, x.opcode[0] == "s"
        if re.fullmatch(r"[1-9]\d*", b.name):
            return None
        lines = [
            f"{t}.shifted = add {b}, {signed:d}",
            f"{t}.traps = icmp ule {b.type} {t}.shifted, {signed:d}",
            f"{t}.safe = select i1 {t}.traps, {b.type} 1, {b}",
        ]
        if x.opcode != "sdiv":
            return [*lines, f"{x.name} = {x.opcode} {a}, {t}.safe"]
        return [
            *lines,
            f"{t}.plain = sdiv {a}, {t}.safe",
            f"{t}.negated = sub {a.type} 0, {t}.plain",
            f"{t}.minus = icmp eq {b}, -1",
            f"{x.name} = select i1 {t}.minus, {a.type} {t}.negated, {a.type} {t}.plain",
        ]

    function.rewrite(defined)
