"""Gives the thread's function the parameters that `SlotLayout` describes."""

from __future__ import annotations

from ..thread import KEEP_SIMPLE, Thread
from .shared_memory import shared_layout

_ENTRY = "adbridge_thread"


def number_by_slots(thread: Thread) -> None:
    """Until now, each set had its arguments and then a pointer for each shared variable."""
    slots, offsets = thread.instance.slots, shared_layout(thread.shared)[0]
    may_alias = thread.activity.needs_runtime_activity
    parameters, lines, arguments = [], [], []
    for number in range(slots.sets):
        for i, on in enumerate(thread.noalias(number)):
            name = f"%slot{slots.slot(number, i)}"
            parameters.append(f"ptr {'noalias' * (on and not may_alias)} {name}")
            arguments.append(f"ptr {name}")
        for i, offset in enumerate(offsets):
            name = f"%variable{number}.{i}"
            lines.append(f"  {name} = getelementptr i8, ptr %shared{number}, i64 {offset}")
            arguments.append(f"ptr {name}")
    parameters += [f"ptr %shared{number}" for number in range(slots.sets)]
    more = [f"{p.type} {p.name}" for p in thread.function.parameters[len(arguments) :]]
    head = f"define void @{_ENTRY}({', '.join(parameters + more)}) {' '.join(KEEP_SIMPLE)} {{"
    lines.append(f"  call void @{thread.entry}({', '.join(arguments + more)})")
    thread.module.add("\n".join([head, "start:", *lines, "  ret void", "}"]))
    thread.entry = _ENTRY
    thread.inline([_ENTRY], "sroa")
