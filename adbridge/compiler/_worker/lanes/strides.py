"""Integers that rise by a constant from lane to lane, as most offsets do.

Only the low 32 bits are tracked. An offset has no more, and there the arithmetic is exact however
the wider values wrap.
"""

from __future__ import annotations

from dataclasses import replace

from .flow import Flow
from .listing import Instruction, Operand

FIRST = ".first"
"""After a strided value's name, it names lane 0's value."""


def add_firsts(flow: Flow) -> dict[str, int]:
    """Gives each strided value's stride, and adds the scalar instruction for its first lane."""
    strides: dict[str, int] = {}
    for block in flow.order:  # on trust for what a loop brings back, which is checked below
        for x in flow.blocks[block]:
            if x.name in flow.varying and (stride := _stride(x, block, flow, strides)) is not None:
                strides[x.name] = stride
    code = [(x, block) for block in flow.order for x in flow.blocks[block] if x.name in strides]
    while wrong := [x.name for x, block in code if not _holds(x, block, flow, strides)]:
        strides = {name: stride for name, stride in strides.items() if name not in wrong}
        code = [(x, block) for x, block in code if x.name in strides]
    for x, block in code:
        operands = [Operand(t, v + FIRST if v in strides else v) for t, v in x.operands]
        instructions = flow.blocks[block]
        instructions.insert(
            instructions.index(x), replace(x, name=x.name + FIRST, operands=operands)
        )
    return strides


def _known(x: Instruction, flow: Flow, strides: dict[str, int]) -> list[int | None]:
    return [strides.get(v) if v in flow.varying else 0 for _, v in x.operands]


def _holds(x: Instruction, block: str, flow: Flow, strides: dict[str, int]) -> bool:
    if x.opcode == "phi":
        return set(_known(x, flow, strides)) == {strides[x.name]}
    return _stride(x, block, flow, strides) == strides[x.name]


def _stride(x: Instruction, block: str, flow: Flow, strides: dict[str, int]) -> int | None:
    known = _known(x, flow, strides)
    if not {x.type, *(kind for kind, _ in x.operands)} <= {"i32", "i64"}:
        return None
    if x.detail == "adbridge_id":
        return 1
    if x.opcode == "phi":
        return None if block in flow.joins else next(filter(None, known), None)
    if x.opcode in ("sext", "zext", "trunc"):
        return known[0]
    left, right = known[0], known[-1]
    if left is None or right is None:
        return None
    if x.opcode in ("add", "sub"):
        return (left + right if x.opcode == "add" else left - right) % 2**32
    if x.opcode in ("mul", "shl") and (constant := x.operands[1].value).lstrip("-").isdigit():
        return left * (int(constant) if x.opcode == "mul" else 2 ** (int(constant) % 64)) % 2**32
    return None
