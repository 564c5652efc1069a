"""How a thread adds to gradients, starting from the GPU's form, in which every sum is atomic.

A float32 sum of millions of terms stalls. So a launch may give a gradient as float64, and say so by
setting the lowest bit of its address. compiler/_sums.py decides, from what `describe` finds.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from . import ir
from .legalise import control
from .legalise.objects import Objects, accesses
from .ssa import Function, Instruction, closure

_THREAD_OR_BLOCK = {str(which) for which in range(6)}


def _is_sum(x: Instruction) -> bool:
    return x.opcode == "atomicrmw" and x.operation in ("fadd", "fsub")


def widen_running_totals(function: Function, active: Collection[str], zero: str) -> None:
    """Before Enzyme: a float32 that a loop takes from outside goes in by way of float64, so its
    gradient is summed in that over the passes. Adding the float64 `zero` keeps the detour there.

    A loop that stores nothing is left alone: it is a float32 sum of that length itself.
    """
    home = {x.name: block for block, code in function.blocks.items() for x in code}
    known, detours = function.definitions(), {}
    uses: dict[Instruction, set[str]] = {}
    for loop in map(set, control.loops(function)):
        code = [x for block in loop for x in function.blocks[block]]
        if any(x.stored and x.type == "float" for x in code):
            for x in (x for x in code if x.opcode != "phi"):
                outer = {n for n in x.uses if n in active and n in home and home[n] not in loop}
                uses.setdefault(x, set()).update(
                    n for n in outer if known[n].type == "float" and known[n].opcode != "alloca"
                )
    for name in sorted({name for names in uses.values() for name in names}):
        detours[name] = wide = function.fresh()
        code = function.blocks[home[name]]
        after = max(code.index(known[name]) + 1, sum(x.opcode == "phi" for x in code))
        lines = (
            f"{wide}.plain = fpext float {name} to double",
            f"{wide} = fadd double {wide}.plain, {zero}",
        )
        code[after:after] = map(Instruction.parse, lines)

    def narrowed(x: Instruction) -> list[str | Instruction]:
        names = {name: function.fresh() for name in sorted(uses.get(x, ()))}
        lines = [f"{new} = fptrunc double {detours[old]} to float" for old, new in names.items()]
        return [*lines, x.renamed(names)]

    function.rewrite(narrowed)


def describe(function: Function, gradients: Collection[str]) -> dict[str, list[str]]:
    """The float32 gradients that are only added to, each with why its terms may be many.

    "uniform": all threads add at one address. "indirect": an address comes from data.
    "loop": a thread adds in a loop.
    """
    objects, known = Objects(function), function.definitions()
    looping = {b for loop in control.cycles(function, function.blocks.keys()) for b in loop}
    found: dict[str, set[str]] = {}
    other: set[str] = set()
    for block, code in function.blocks.items():
        for x, access in [(y, a) for y in code for a in accesses(y)]:
            reached = objects(access.pointer)
            if not (_is_sum(x) and x.type == "float" and reached <= set(gradients)):
                other |= reached
                continue
            names = closure([access.pointer], lambda n: known[n].uses if n in known else [])
            inputs = [known[name] for name in names if name in known]
            ids = {y.operands[0].name for y in inputs if y.callee == "adbridge_id"}
            # A C scalar is loaded from its parameter's own address.
            indirect = any(y.address in known for y in inputs if y.opcode == "load")
            stored = any(y.opcode == "alloca" or y.callee == "malloc" for y in inputs)
            reasons = {
                "uniform": not (ids & _THREAD_OR_BLOCK or stored),
                "indirect": indirect,
                "loop": block in looping,
            }
            other |= reached if len(reached) > 1 else set()
            for name in reached:
                found.setdefault(name, set()).update(filter(reasons.get, reasons))
    return {name: sorted(reasons) for name, reasons in found.items() if name not in other}


def allow_float64(
    text: str, name: str, gradients: Collection[str], apart: bool, has_doubles: bool
) -> str:
    """With `apart`, a launch that has no float64 gradient runs a copy that tests for none. Unless
    the kernel `has_doubles` of its own, that copy keeps its running totals in float32 too."""
    plain = ir.definition(text, name)[0]
    _test_each_sum(function := Function(plain), gradients)
    if not apart:
        return ir.replace(text, name, str(function))
    if not has_doubles:
        plain = re.sub(
            r"= fp(ext|trunc) (?=float .* to double|double .* to float)", "= bitcast ", plain
        )
        plain = re.sub(r"(?<![\w.%@$-])double\b", "float", plain).replace(".f64(", ".f32(")
    given = ", ".join(f"ptr {parameter}" for parameter in function.parameters)
    lines, tagged = [f"define void @{name}({given}) {{", "start:"], "false"
    for n, array in enumerate(gradients):
        lines += [
            f"%address{n} = ptrtoint ptr {array} to i64",
            f"%tag{n} = trunc i64 %address{n} to i1",
        ]
        lines.append(f"%some{n} = or i1 %tag{n}, {tagged}")
        tagged = f"%some{n}"
    lines.append(f"br i1 {tagged}, label %mixed, label %plain")
    copies = {"mixed": str(function), "plain": plain}
    for label in copies:
        lines += [f"{label}:", f"call void @{name}.{label}({given})", "ret void"]
    renamed = (code.replace(f"@{name}(", f"@{name}.{label}(", 1) for label, code in copies.items())
    return ir.replace(text, name, "\n".join([*lines, "}", *renamed]))


def _test_each_sum(function: Function, gradients: Collection[str]) -> None:
    objects = Objects(function)

    def either(x: Instruction) -> list[str] | None:
        if not _is_sum(x) or not (found := objects(x.operands[0].name) & set(gradients)):
            return None
        t, (pointer, term), (array,) = function.fresh(), x.operands, found
        return [
            f"{t}.start = ptrtoint ptr {array} to i64",
            f"{t}.tag = trunc i64 {t}.start to i1",
            f"br i1 {t}.tag, label {t}.wide, label {t}.narrow",
            f"{t}.wide:",
            f"{t}.address = ptrtoint {pointer} to i64",
            f"{t}.offset = sub i64 {t}.address, {t}.start",
            f"{t}.more = sub i64 {t}.offset, 1",
            f"{t}.at = getelementptr i8, {pointer}, i64 {t}.more",
            f"{t}.term = fpext {term} to double",
            f"{t}.old = atomicrmw {x.operation} ptr {t}.at, double {t}.term monotonic",
            f"br label {t}.done",
            f"{t}.narrow:",
            f"{x.name} = atomicrmw {x.text}",
            f"br label {t}.done",
            f"{t}.done:",
        ]

    function.rewrite(either)


def without_atomics(function: Function, contended: Collection[str]) -> None:
    """Plain loads and stores, but for the arrays that other cores write at the same time."""
    objects = Objects(function)

    def plain(x: Instruction) -> list[str] | None:
        if x.opcode != "atomicrmw" or x.operation not in ("fadd", "fsub", "xchg"):
            return None
        (pointer, term), t = x.operands, function.fresh()
        if objects(pointer.name) & {*contended, "?"}:
            return None
        lines = [f"{x.name} = load {x.type}, {pointer}, align 1"]
        if x.operation == "xchg":
            return [*lines, f"store {term}, {pointer}, align 1"]
        lines.append(f"{t} = {x.operation} contract {x.type} {x.name}, {term.name}")
        return [*lines, f"store {x.type} {t}, {pointer}, align 1"]

    function.rewrite(plain)
