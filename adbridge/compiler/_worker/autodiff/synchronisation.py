"""Barriers and warp operations in a derivative."""

from __future__ import annotations

from ..intrinsics.threads import (
    BARRIER,
    COLLECTIVES,
    FLOAT_SHUFFLES,
    JOIN,
    JOIN_SITES,
    MASKED,
    REDUCTIONS,
    SYNCWARP,
    VOTES,
    is_for_whole_warp,
)
from ..ir import parser
from ..ir.function import Function, Line
from ..ir.nodes import Instruction
from ..kernel.structurise import structurise
from ..kernel.uniformity import Uniformity
from ..thread import Thread


def _may_diverge(thread: Thread) -> bool:
    """Whether a barrier or a warp operation may be left out by some of the threads that it is
    for."""
    given = structurise(thread.function), thread.function, thread.constant_parameters
    doubtful = {x for x in Uniformity(*given).controlled if x.callee in COLLECTIVES}
    if not (doubtful and thread.has_whole_warps) or any(x.callee == BARRIER for x in doubtful):
        return bool(doubtful)
    doubtful &= Uniformity(*given, in_warps=True).controlled
    return not all(thread.instance.converges and is_for_whole_warp(x) for x in doubtful)


def prepare_for_reverse_mode(thread: Thread) -> None:
    """There, a thread that has returned does not end. So if others may still synchronise, it keeps
    them company at their barriers; and as a mask may name its lane, each warp operation first finds
    the lanes that really come. The reverse sweep synchronises those same lanes: in the shuffle's
    transpose, or else at a warp barrier."""
    if not thread.has_barriers:
        return
    function, sites, active = thread.function, iter(range(JOIN_SITES)), thread.active()
    if may_diverge := _may_diverge(thread):
        _pad_barriers(function)
    objects = thread.objects()
    exchanged = (objects.written() - objects.private()) & objects.read()
    communicates = exchanged or not objects.is_complete()

    def mirrored(x: Instruction) -> list[Line] | None:
        if x.callee in REDUCTIONS and x.name not in active:
            return [x, f"call void @{SYNCWARP}(i32 -1)"] if communicates else None
        if x.callee not in MASKED:
            return None
        lanes = function.fresh() if may_diverge else x.operands[0].name
        lines: list[Line] = [
            f"{lanes} = call i32 @{JOIN}({x.operands[0]}, i32 {next(sites)})"
        ] * may_diverge
        lines += [x.with_operand(0, lanes)] * (x.callee != SYNCWARP)
        has_rule = x.callee in FLOAT_SHUFFLES and x.name in active
        return lines + [f"call void @{SYNCWARP}(i32 {lanes})"] * (not has_rule)

    function.rewrite(mirrored)


def _pad_barriers(function: Function) -> None:
    """A thread that has returned goes on waiting at barriers until none is still at work. Otherwise
    its reverse sweep would start while they still run forwards. It votes 0, as all may in a
    `__syncthreads_count`; but never twice in a row."""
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
