"""Replaces intrinsics by the forms in their table."""

from __future__ import annotations

from collections.abc import Sequence

from ..intrinsics import table
from ..intrinsics.table import INTRINSICS, primitive_of
from ..ir.function import Function, Line
from ..ir.nodes import Instruction, Value
from ..ir.types import float_in, is_vector, suffix_of
from ..thread import Thread


def lower_primitives(thread: Thread) -> None:
    """Sums may then fuse with them, as under nvcc."""
    for function in thread.module.definitions():

        def lowered(x: Instruction, function: Function = function) -> Sequence[Line] | None:
            if x.opcode in ("fadd", "fsub", "fmul") and "contract" not in x.flags:
                return [x.but(flags=("contract", *x.flags))]
            code = INTRINSICS[name].code if (name := primitive_of(x)) else None
            return code(x, function.fresh()) if code else None

        function.rewrite(lowered)


def lower_for_cpu(thread: Thread) -> None:
    def lowered(x: Instruction) -> Sequence[Line] | None:
        form = INTRINSICS[x.callee].cpu if table.is_thread_intrinsic(x.callee) else None
        return form(x, thread.function.fresh()) if form else None

    thread.function.rewrite(lowered)


_ROUNDING = "fptrunc", "fadd", "fsub", "fmul", "fdiv"


def _to_odd_float(t: str, wide: Value, floats: str, words: str, flags: str) -> list[str]:
    """`t` is `wide` cut to a float, whose last bit is set if any were lost. That can be rounded
    again as if for the first time."""
    return [
        f"{t}.near = fptrunc {wide} to {floats}",
        f"{t}.back = fpext {floats} {t}.near to {wide.type}",
        f"{t}.is_inexact = fcmp one {wide}, {t}.back",
        f"{t}.is_below = fcmp olt {wide}, {t}.back",
        f"{t}.is_negative = fcmp olt {wide}, zeroinitializer",
        f"{t}.is_outward = xor {flags} {t}.is_below, {t}.is_negative",
        f"{t}.is_over = and {flags} {t}.is_outward, {t}.is_inexact",
        f"{t}.over = zext {flags} {t}.is_over to {words}",
        f"{t}.lost = zext {flags} {t}.is_inexact to {words}",
        f"{t}.word = bitcast {floats} {t}.near to {words}",
        f"{t}.cut = sub {words} {t}.word, {t}.over",
        f"{t}.marked = or {words} {t}.cut, {t}.lost",
        f"{t} = bitcast {words} {t}.marked to {floats}",
    ]


def round_to_bfloat(thread: Thread) -> None:
    """By integer arithmetic, for scalars and vectors. The processors that have an instruction for
    it flush subnormals there, and the others would make a call for each lane."""

    def lowered(x: Instruction) -> list[str] | None:
        if float_in(x.type) != "bfloat" or x.opcode not in _ROUNDING:
            return None
        t, lines, value = thread.function.fresh(), list[str](), x.operands[0]
        floats, words, shorts, flags = (
            x.type.replace("bfloat", k) for k in ("float", "i32", "i16", "i1")
        )
        if x.opcode != "fptrunc":
            lines += [f"{t}.{i} = fpext {v} to {floats}" for i, v in enumerate(x.operands)]
            lines.append(f"{t} = {x.opcode} {floats} {t}.0, {t}.1")
            value = Value(floats, t)
        elif value.type != floats:
            lines, value = _to_odd_float(t, value, floats, words, flags), Value(floats, t)
        sixteen, one, half = (f"splat (i32 {n})" if is_vector(words) else n for n in (16, 1, 32767))
        return [
            *lines,
            f"{t}.bits = bitcast {value} to {words}",
            f"{t}.high = lshr {words} {t}.bits, {sixteen}",
            f"{t}.odd = and {words} {t}.high, {one}",
            f"{t}.half = add {words} {t}.odd, {half}",
            f"{t}.sum = add {words} {t}.bits, {t}.half",
            f"{t}.rounded = lshr {words} {t}.sum, {sixteen}",
            f"{t}.is_nan = fcmp uno {value}, {value.name}",
            f"{t}.chosen = select {flags} {t}.is_nan, {words} {half}, {words} {t}.rounded",
            f"{t}.short = trunc {words} {t}.chosen to {shorts}",
            f"{x.name} = bitcast {shorts} {t}.short to {x.type}",
        ]

    thread.function.rewrite(lowered)


def split_sincos(thread: Thread) -> None:
    """The optimiser may join a sine and a cosine in one call whose result is a pair, which neither
    SIMD lanes nor CUDA have."""
    pairs = {x.name: x for x in thread.function if x.intrinsic == "sincos"}

    def split(x: Instruction) -> list[str] | None:
        if x.opcode != "extractvalue" or x.operands[0].name not in pairs:
            return None
        name, (angle,) = ("sin", "cos")[int(x.options[0])], pairs[x.operands[0].name].operands
        return [f"{x.name} = call {x.type} @llvm.{name}.{suffix_of(x.type)}({angle})"]

    if pairs:
        thread.function.rewrite(split)
        thread.optimise("dead_code_elimination")
