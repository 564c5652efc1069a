"""Barriers and warp operations in reverse mode, where a thread that has returned does not end."""

from __future__ import annotations

from ..intrinsics.threads import (
    BARRIER,
    COLLECTIVES,
    FLOAT_SHUFFLES,
    JOIN,
    JOIN_SITES,
    MASKED,
    SYNCWARP,
    VOTES,
)
from ..ir import parser
from ..ir.function import Line
from ..ir.nodes import Instruction
from ..kernel.structurise import structurise
from ..kernel.uniformity import divergence
from ..thread import Thread


def _synchronises_uniformly(thread: Thread) -> bool:
    found = divergence(structurise(thread.function), thread.constant_parameters)
    return not any(x.callee in COLLECTIVES for x in found.controlled)


def pad_barriers(thread: Thread) -> None:
    """A thread that has returned keeps meeting the others at their barriers, until none is still at
    work. Otherwise its reverse pass would start while they still run forwards. It votes 0, as all
    may in a `__syncthreads_count`; but never twice in a row."""
    function = thread.function
    if not thread.has_barriers or _synchronises_uniformly(thread):
        return
    t, rounds = function.fresh(), 1 + (VOTES in function.callees())
    function.rewrite(lambda x: [f"br label {t}"] if x.opcode == "ret" else None)
    blocks = {
        t: [  # those that are waiting have counted the last barrier, if nobody voted there
            f"{t}.last = call i32 @{VOTES}()" if rounds > 1 else f"{t}.last = freeze i32 1",
            f"{t}.was_quiet = icmp eq i32 {t}.last, 0",
            f"{t}.first = zext i1 {t}.was_quiet to i32",
            f"br label {t}.pad",
        ],
        f"{t}.pad": [
            f"{t}.quiet = phi i32 [ {t}.first, {t} ], [ {t}.next, {t}.pad ]",
            f"call void @{BARRIER}(i32 0)",
            f"{t}.votes = call i32 @{VOTES}()",
            f"{t}.none = icmp eq i32 {t}.votes, 0",
            f"{t}.longer = add i32 {t}.quiet, 1",
            f"{t}.next = select i1 {t}.none, i32 {t}.longer, i32 0",
            f"{t}.over = icmp eq i32 {t}.next, {rounds}",
            f"br i1 {t}.over, label {t}.end, label {t}.pad",
        ],
        f"{t}.end": ["ret void"],
    }
    function.blocks |= {name: [*map(parser.instruction, lines)] for name, lines in blocks.items()}


def mirror_warp_operations(thread: Thread) -> None:
    """A mask may name lanes that have returned, so each operation first finds those that really
    come. The reverse pass meets the same lanes: in the shuffle's rule, or else at a barrier."""
    function, sites, active = thread.function, iter(range(JOIN_SITES)), thread.active()

    def mirrored(x: Instruction) -> list[Line] | None:
        if x.callee not in MASKED:
            return None
        lanes = function.fresh()
        lines: list[Line] = [f"{lanes} = call i32 @{JOIN}({x.operands[0]}, i32 {next(sites)})"]
        lines += [x.with_operand(0, lanes)] * (x.callee != SYNCWARP)
        has_rule = x.callee in FLOAT_SHUFFLES and x.name in active
        return lines + [f"call void @{SYNCWARP}(i32 {lanes})"] * (not has_rule)

    function.rewrite(mirrored)
