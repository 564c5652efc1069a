"""The tests of what coherence.py guesses. Values with strides are monotonic unless they wrap
around, so what holds in the first lane and in the last holds in all."""

from __future__ import annotations

from collections.abc import Mapping

from ...intrinsics.guards import WITHIN
from ...intrinsics.threads import USUALLY_UNIFORM
from ...ir.nodes import Instruction, Value
from ...ir.types import size_of
from .coherence import EXTREMES, WIDEST_STRIDE, period
from .guards import all_within
from .values import Values


def holds(values: Values, x: Instruction) -> str:
    """Whether the instruction has the stride that was guessed for it."""
    if x.callee == USUALLY_UNIFORM:
        return has_stride(values, values.use(x.operands[0]), x.type, values.stride(x.name) or 0)[0]
    name, emit = x.intrinsic or x.operation or x.opcode, values.emit
    sign = "u" if name[0] in "uzl" or name == "and" else "s"
    tests, firsts, lasts = [], [], []
    for operand in x.operands:
        span = (values.stride(operand.name) or 0) * (values.ir.width - 1)
        firsts.append(first := values.first(operand))
        lasts.append(last := Value(first.type, emit(f"add {first}, {span}")))
        tests += [emit(f"icmp {sign}{'ge' if span > 0 else 'le'} {last}, {first.name}")] * bool(
            span
        )
    ends = firsts, lasts
    if x.opcode == "icmp":
        one, other = (emit(f"icmp {name} {a}, {b.name}") for a, b in ends)
        tests.append(emit(f"icmp eq i1 {one}, {other}"))
    elif name in EXTREMES:
        is_lower = name.endswith("min") == values.diverges(x.operands[0])
        tests += (emit(f"icmp {sign}{'le' if is_lower else 'ge'} {a}, {b.name}") for a, b in ends)
    elif name not in ("sext", "zext"):
        (first, given), kind = firsts, x.type
        divisor = str(period(x) or given.name)
        if name in ("sdiv", "srem"):
            tests += emit(f"icmp sge {first}, 0"), emit(f"icmp sgt {kind} {divisor}, 0")
        rest = emit(f"{name[0] if name.endswith(('div', 'rem')) else 'u'}rem {first}, {divisor}")
        room, reach = emit(f"sub {kind} {divisor}, {rest}"), emit(f"sub {lasts[0]}, {first.name}")
        tests.append(emit(f"icmp ult {kind} {reach}, {room}"))
    return values.all_of(tests)


def decision(
    values: Values, condition: Value, code: Mapping[str, Instruction]
) -> tuple[str, str] | None:
    """Whether all lanes are sure to agree on a condition, and what it is then, from scalars alone.
    `code` has the instructions whose operands are at hand."""
    x, emit = code.get(condition.name), values.emit
    if not values.diverges(condition):
        return "true", values.first(condition).name
    if x and x.callee in WITHIN.values():
        return (passes, "true") if (passes := all_within(values, *x.operands)) else None
    if x and x.opcode == "icmp" and x.operation not in ("eq", "ne"):
        strides = [values.stride(v.name) for v in x.operands]
        if any(stride is None or abs(stride) >= WIDEST_STRIDE for stride in strides):
            return None
        one, other = map(values.first, x.operands)
        return holds(values, x), emit(f"icmp {x.operation} {one}, {other.name}")
    if not (x and x.opcode in ("and", "or", "xor", "select", "freeze")):
        return None
    parts = [found for v in x.operands if (found := decision(values, v, code))]
    if len(parts) < len(x.operands):
        return None
    given = ", ".join("i1 " * (x.opcode == "select" or not n) + p[1] for n, p in enumerate(parts))
    return values.all_of([sure for sure, _ in parts]), emit(f"{x.opcode} {given}")


def has_stride(values: Values, vector: Value, kind: str, stride: int) -> tuple[str, str]:
    """Whether a vector of that `kind` has it, bit for bit; and its first lane."""
    ir, emit = values.ir, values.emit
    defined = Value(vector.type, emit(f"freeze {vector}"))
    first = emit(f"extractelement {defined}, i32 0")
    words = ir.wide(kind if kind == "i1" else f"i{8 * size_of(kind)}")
    pair = defined, values.line(Value(kind, first), stride)
    one, other = (emit(f"bitcast {x} to {words}") for x in pair)
    return emit(ir.every(emit(f"icmp eq {words} {one}, {other}"))), first
