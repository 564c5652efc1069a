"""A shuffle and its transpose in registers, where all of a warp's lanes take part.

Each takes the instruction, and gives its value as that is held. A negative source reads 0.
"""

from __future__ import annotations

from ...._abi.jobs import WARP
from ...ir.nodes import Instruction, Value
from ...ir.types import size_of
from .helpers import LIKELY, Helpers
from .values import Values


def _permute(ir: Helpers, kind: str) -> str:
    """A helper that gives each lane the value of the lane that it names."""
    values, words, count = ir.wide(kind), ir.offsets, size_of(kind) // 4
    halves, lines = f"<{WARP * count} x i32>", [f"%memory = alloca [3 x {words}]"]
    lines += (f"%at{n} = getelementptr {words}, ptr %memory, i32 {n}" for n in range(3))
    lines += [f"store {words} %named, ptr %at2", f"%words = bitcast {values} %given to {halves}"]
    for n in range(count):
        lines.append(
            f"""%part{n} = shufflevector {halves} %words, {halves} poison,
                {words} {ir.ramp(count, n)}
            store {words} %part{n}, ptr %at1
            call void @adbridge_permute(ptr %at0, ptr %at1, ptr %at2)
            %found{n} = load {words}, ptr %at0"""
        )
    order = ", ".join(f"i32 {lane + WARP * n}" for lane in range(WARP) for n in range(count))
    lines.append(
        f"""%all = shufflevector {words} %found0, {words} %found{count - 1}, {halves} <{order}>
        %found = bitcast {halves} %all to {values}
        ret {values} %found"""
    )
    ir.definitions["permute"] = "declare void @adbridge_permute(ptr, ptr, ptr)\n"
    parameters = f"{values} %given, {words} %named"
    return ir.define_long(f"lanes.permute.{kind}", values, parameters, "\n".join(lines))


def _sources(values: Values, x: Instruction) -> Value:
    """Where groups of lanes name masks of their own, none reads from another group."""
    (mask, _, source, _), emit, words = x.operands, values.emit, values.ir.offsets
    given = values.use(source, True)
    if not values.diverges(mask):
        return given
    moved = emit(f"lshr {values.use(mask)}, {emit(f'and {given}, splat (i32 {WARP - 1})')}")
    is_named = f"{values.ir.masks} {emit(f'trunc {words} {moved} to {values.ir.masks}')}"
    return Value(words, emit(f"select {is_named}, {given}, {words} splat (i32 -1)"))


def shuffle(values: Values, x: Instruction) -> str:
    (_, value, source, _), emit, ir = x.operands, values.emit, values.ir
    given, kind = values.use(value, True), values.held_as(x.name, x.type)
    if kind == x.type:
        lane = values.first(source)
        found = emit(f"extractelement {given}, i32 {emit(f'and {lane}, {WARP - 1}')}")
        test = f"i1 {emit(f'icmp sge {lane}, 0')}"
    else:
        lanes = _sources(values, x)
        found = emit(f"call {kind} @{_permute(ir, x.type)}({given}, {lanes})")
        test = f"{ir.masks} {emit(f'icmp sge {lanes}, zeroinitializer')}"
    return emit(f"select {test}, {kind} {found}, {kind} zeroinitializer")


def unshuffle(values: Values, x: Instruction) -> str:
    ir, kind = values.ir, values.ir.wide(x.type)
    (seeds, readers), sources = (values.use(v, True) for v in x.operands[1::2]), _sources(values, x)
    if values.diverges(x.operands[2]):
        return values.emit(f"call {kind} @{_unshuffle(ir, x.type)}({seeds}, {sources}, {readers})")
    adder = ir.intrinsic("vector.reduce.fadd", x.type)
    is_sent = f"{ir.masks} {values.emit(f'icmp sge {sources}, zeroinitializer')}"
    sent = f"{kind} {values.emit(f'select {is_sent}, {seeds}, {kind} zeroinitializer')}"
    total = Value(x.type, values.emit(f"call reassoc {x.type} {adder}({x.type} -0.0, {sent})"))
    lanes = values.emit(f"and {values.use(x.operands[2], True)}, splat (i32 {WARP - 1})")
    is_it = f"{ir.masks} {values.emit(f'icmp eq {ir.offsets} {lanes}, {ir.ramp(1)}')}"
    return values.emit(f"select {is_it}, {kind} {values.splat(total)}, {kind} zeroinitializer")


def _unshuffle(ir: Helpers, kind: str) -> str:
    """Most often each lane is read by itself, or by the one that was guessed, or by both."""
    values, words, masks, lane = ir.wide(kind), ir.offsets, ir.masks, ir.ramp(1)
    adds = ir.each_lane(
        [Value(values, "%seeds"), Value(words, "%targets")],
        kind,
        f"""%at = getelementptr {kind}, ptr %sums, i32 %targets.one
        %old = load {kind}, ptr %at
        %result = fadd {kind} %old, %seeds.one
        store {kind} %result, ptr %at""",
    )
    parameters = f"ptr %sums, {values} %seeds, {words} %targets, {masks} %mask"
    scatter = ir.define(f"lanes.unshuffle.{kind}.apart", values, parameters, False, adds)
    body = f"""%sums = alloca {values}
        %targets = and {words} %sources, splat (i32 {WARP - 1 - 2**31})
        %stays = icmp eq {words} %targets, {lane}
        %is_sent = icmp sge {words} %targets, zeroinitializer
        %leaves = xor {masks} %is_sent, %stays
        %goals = select {masks} %stays, {words} splat (i32 -1), {words} %targets
        %theirs = call {words} @{_permute(ir, "i32")}({words} %goals, {words} %readers)
        %is_read = icmp eq {words} %theirs, {lane}
        %own = select {masks} %stays, {values} %seeds, {values} zeroinitializer
        {ir.word_of("%sent", "%leaves")}
        {ir.word_of("%served", "%is_read")}
        %sent.count = call i32 @llvm.ctpop.i32(i32 %sent)
        %served.count = call i32 @llvm.ctpop.i32(i32 %served)
        %is_all = icmp eq i32 %sent.count, %served.count
        br i1 %is_all, label %guessed, label %apart, {LIKELY}
        guessed:
        %moved = call {values} @{_permute(ir, kind)}({values} %seeds, {words} %readers)
        %term = select {masks} %is_read, {values} %moved, {values} zeroinitializer
        %total = fadd {values} %own, %term
        ret {values} %total
        apart:
        store {values} %own, ptr %sums
        call {values} @{scatter}(ptr %sums, {values} %seeds, {words} %targets, {masks} %leaves)
        %found = load {values}, ptr %sums
        ret {values} %found"""
    parameters = f"{values} %seeds, {words} %sources, {words} %readers"
    return ir.define_long(f"lanes.unshuffle.{kind}", values, parameters, body)
