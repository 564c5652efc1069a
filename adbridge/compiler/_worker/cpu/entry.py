"""What both targets need to call a thread's function from a launch's slots."""

from __future__ import annotations

from ..ir.module import Module
from ..thread import KEEP_SIMPLE, Thread


def call_thread(thread: Thread, *more: str) -> str:
    """IR that calls it, given the pointers %slots and %shared."""
    slots, arguments = thread.instance.slots, []
    lines = [
        f"%bytes.at = getelementptr i64, ptr %slots, i64 {slots.shared_bytes}",
        "%bytes = load i64, ptr %bytes.at",
        f"%stride = udiv i64 %bytes, {slots.sets}",
    ]
    for slot in range(slots.count):
        lines.append(f"%slot{slot} = getelementptr ptr, ptr %slots, i64 {slot}")
        if is_array := thread.instance.arg_at(slot).is_array:
            lines.append(f"%array{slot} = load ptr, ptr %slot{slot}")
        arguments.append(f"ptr %{'array' if is_array else 'slot'}{slot}")
    for number in range(slots.sets):
        lines.append(f"%offset{number} = mul i64 %stride, {number}")
        lines.append(f"%shared{number} = getelementptr i8, ptr %shared, i64 %offset{number}")
        arguments.append(f"ptr %shared{number}")
    lines.append(f"call void @{thread.entry}({', '.join([*arguments, *more])})")
    return "\n".join(f"  {line}" for line in lines)


def lift_limits(module: Module) -> None:
    """Those that kept the code simple for the passes."""
    module.remove_attributes(set(KEEP_SIMPLE) - {"nounwind"})
