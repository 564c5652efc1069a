"""Makes the tapes that Enzyme wrote cheaper."""

from __future__ import annotations

from ...analysis.objects import Objects, accesses
from ...ir.function import Line
from ...ir.nodes import Instruction
from ...thread import Thread
from .step import Step

_FIRST_PASSES = 8


def grow_less_often(step: Step) -> None:
    """For a loop of unknown length, Enzyme copies the tape to a zeroed one of twice the size, in a
    block named `grow`. It finds those passes by `ctpop` of their number, and the size by `ctlz`.
    Here the first tape serves several passes. None is zeroed, as for a loop of known length."""
    function, users, known = step.function, step.function.users(), step.function.definitions()
    growing = {
        x for label, code in function.blocks.items() if label.startswith("%grow") for x in code
    }
    tests = {
        known[name]
        for *_, branch in function.blocks.values()
        if any(label.startswith("%grow") for label in branch.labels)
        for both in branch.uses
        for test in known[both].uses
        for name in known[test].uses
        if known[name].intrinsic == "ctpop" and len(users[name]) == 1
    }
    if len({x.uses[0] for x in growing if x.intrinsic == "ctlz"} ^ {x.uses[0] for x in tests}):
        return  # not in the form that is expected

    def changed(x: Instruction) -> list[Line] | None:
        if x in growing and x.intrinsic == "memset":
            return []
        if x in growing and x.intrinsic == "ctlz":
            t = function.fresh()
            least = f"{t} = call i64 @llvm.umax.i64({x.operands[0]}, i64 {_FIRST_PASSES // 2})"
            return [least, x.with_operand(0, t)]
        if x in tests:
            t = function.fresh()
            return [
                f"{t}.later = sub {x.operands[0]}, 2",
                f"{t}.fits = icmp ult i64 {t}.later, {_FIRST_PASSES - 1}",
                f"{t} = select i1 {t}.fits, i64 -1, {x.operands[0]}",
                x.with_operand(0, t),
            ]
        return None

    function.rewrite(changed)


def drop_unread_tapes(thread: Thread) -> None:
    """Enzyme tapes every operand of a rule, needed or not. No target frees a tape by itself."""
    function = thread.function
    function.rewrite(lambda x: [] if x.callee == "free" else None)
    if "malloc" not in function.callees():
        return
    thread.inline([thread.entry], "aggressive_dce")
    function = thread.function
    if not (objects := Objects(function)).is_complete():
        return
    unread = {x.name for x in function if x.callee == "malloc"}
    for x in function:
        if x.opcode != "store" and not (x.intrinsic == "memcpy" and _only_grows(objects, x)):
            unread -= {o for a in accesses(x) if a.reads or x.name for o in objects(a.pointer)}
    written = {x: objects.touched(x) for x in function}
    function.rewrite(lambda x: [] if written[x] and written[x] <= unread else None)


def _only_grows(objects: Objects, x: Instruction) -> bool:
    return len(objects.touched(x)) == 1
