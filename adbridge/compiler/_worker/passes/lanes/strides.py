"""Integers that rise by a constant from lane to lane, as most offsets do.

Only the low 32 bits are tracked. An offset has no more, and there the arithmetic is exact however
the wider values wrap.
"""

from __future__ import annotations

from ...intrinsics.threads import FIRST_THREAD, THREAD_ID
from ...ir.function import Function, Line
from ...ir.nodes import Instruction, Value
from ...ir.syntax import derived_name
from ...ir.types import integer_of
from . import NotVectorizable
from .flow import Flow


def first_lane(name: str) -> str:
    """The name of a strided value in lane 0."""
    return derived_name(name, "first")


def expose_warps(function: Function, width: int) -> None:
    """A vector starts at a multiple of its width. So `threadIdx.x / 32` is the same in all its
    lanes, and `threadIdx.x % 32` rises with them."""
    low = width - 1
    indices = {x.name for x in function if x.callee == THREAD_ID and x.operands[0].name == "0"}

    def exposed(x: Instruction) -> list[Line] | None:
        if x.callee == THREAD_ID and integer_of(x.operands[0].name) is None:
            raise NotVectorizable("it chooses between a thread's indices")
        if x.opcode not in ("and", "lshr", "ashr", "udiv", "sdiv", "urem", "srem"):
            return None
        (_, index), number = x.operands[0], integer_of(x.operands[1].name)
        if index not in indices or number is None:
            return None
        t, divisor = function.fresh(), 2 ** (number % 32) if "sh" in x.opcode else number
        first = f"{t} = call i32 @{FIRST_THREAD}()"
        keeps_lane = number & low == low if x.opcode == "and" else "rem" in x.opcode
        if not keeps_lane:
            return None if divisor & low else [first, x.with_operand(0, t)]
        if x.opcode != "and" and number & low:
            return None
        lane = f"{t}.lane = sub i32 {index}, {t}"
        start = x.with_operand(0, t).but(name=f"{t}.start")
        return [first, start, lane, f"{x.name} = add i32 {t}.start, {t}.lane"]

    function.rewrite(exposed)


def add_firsts(flow: Flow) -> dict[str, int]:
    """Gives each strided value's stride, and adds the scalar instruction for its first lane."""
    strides: dict[str, int] = {}
    for block in flow.order:  # on trust for what a loop brings back, which is checked below
        for x in flow.blocks[block]:
            if (
                x.name in flow.divergent
                and (stride := _stride(x, block, flow, strides)) is not None
            ):
                strides[x.name] = stride
    code = [(x, block) for block in flow.order for x in flow.blocks[block] if x.name in strides]
    while wrong := [x.name for x, block in code if not _holds(x, block, flow, strides)]:
        strides = {name: stride for name, stride in strides.items() if name not in wrong}
        code = [(x, block) for x, block in code if x.name in strides]
    for x, block in code:
        operands = tuple(Value(t, first_lane(v) if v in strides else v) for t, v in x.operands)
        instructions = flow.blocks[block]
        instructions.insert(
            instructions.index(x), x.but(name=first_lane(x.name), operands=operands)
        )
    return strides


def _known(x: Instruction, flow: Flow, strides: dict[str, int]) -> list[int | None]:
    return [strides.get(v) if v in flow.divergent else 0 for _, v in x.operands]


def _holds(x: Instruction, block: str, flow: Flow, strides: dict[str, int]) -> bool:
    if x.opcode == "phi":
        return set(_known(x, flow, strides)) == {strides[x.name]}
    return _stride(x, block, flow, strides) == strides[x.name]


def _stride(x: Instruction, block: str, flow: Flow, strides: dict[str, int]) -> int | None:
    known = _known(x, flow, strides)
    if not {x.type, *(kind for kind, _ in x.operands)} <= {"i32", "i64"}:
        return None
    if x.callee == THREAD_ID:
        return 1
    if x.callee:
        return None
    if x.opcode == "phi":
        return None if block in flow.joins else next(filter(None, known), None)
    if x.opcode in ("sext", "zext", "trunc"):
        return known[0]
    left, right = known[0], known[-1]
    if left is None or right is None:
        return None
    if x.opcode in ("add", "sub"):
        return (left + right if x.opcode == "add" else left - right) % 2**32
    if x.opcode in ("mul", "shl") and (constant := integer_of(x.operands[1].name)) is not None:
        return left * (constant if x.opcode == "mul" else 2 ** (constant % 64)) % 2**32
    return None
