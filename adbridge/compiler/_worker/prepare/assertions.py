"""`assert` and `__trap`, which our headers turn into calls of one function."""

from __future__ import annotations

from ..._abi.checks import Alarm
from ..intrinsics.guards import ALARM
from ..ir import parser
from ..ir.nodes import Instruction
from ..ir.positions import message_prefix
from ..thread import ASSERTION_FAILED, Thread

GPU_ONLY = "adbridge_gpu_only"
"""Our headers call it, with a kind and a name, in place of what only a GPU has."""
_PTX = "it reaches inline PTX that is more than one plain instruction. Write that in CUDA C++"


def is_ptx(thread: Thread, x: Instruction) -> bool:
    """Whether it is an alarm that stands for inline PTX."""
    number = int(x.operands[0].name) - Alarm.ASSERTION if x.callee == ALARM else -1
    return number >= 0 and thread.assertions[number].endswith(_PTX)


def failing(thread: Thread, text: str) -> str:
    """An instruction that ends the launch with this text."""
    thread.assertions += (text,)
    return f"call void @{ALARM}(i32 {Alarm.ASSERTION + len(thread.assertions) - 1})"


def lower_assertions(thread: Thread) -> None:
    """Each becomes an alarm; or nothing, where the launch has proved them or wants no checks. The
    code after an alarm stays, so that no proof counts on an assertion that may fail."""
    module = thread.module

    def lowered(x: Instruction) -> list[str] | None:
        if x.callee not in (ASSERTION_FAILED, GPU_ONLY) and x.intrinsic != "trap":
            return None
        texts = (module.globals[name].initialiser for name in x.uses if name in module.globals)
        text = parser.c_string(next(texts, "")) or "it traps"
        if x.callee == GPU_ONLY:
            if text != "ptx" or not thread.guards.allows_ptx:
                return None
            text = _PTX
        if not thread.guards.has_assertions:
            return []
        return [failing(thread, message_prefix(module, x) + text)]

    for function in module.definitions():
        if not function.callees().isdisjoint([ASSERTION_FAILED, GPU_ONLY, "llvm.trap"]):
            function.rewrite(lowered)
