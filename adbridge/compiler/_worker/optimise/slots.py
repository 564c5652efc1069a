"""Gives the thread's function the parameters that `SlotLayout` describes."""

from __future__ import annotations

from ..ir import parser
from ..prepare.shared_memory import shared_layout
from ..thread import KEEP_SIMPLE, Shared, Thread

_ENTRY = "adbridge_thread"


def separate_variables(thread: Thread) -> dict[str, tuple[Shared, int]]:
    """The shared variables that guards must tell apart, in every set, each with its offset. Those
    stay parameters of their own until `join_shared_variables`."""
    guarded = {*thread.guards.bounds, *thread.guards.claims}
    placed = [*enumerate(zip(thread.shared, shared_layout(thread.shared)[0], strict=True))]
    if not any(variable.region.place in guarded for variable in thread.shared):
        return {}
    sets = range(thread.instance.slots.sets)
    return {f"%variable{number}.{i}": pair for number in sets for i, pair in placed}


def _address(name: str, offset: int) -> str:
    number = name.removeprefix("%variable").partition(".")[0]
    return f"{name} = getelementptr i8, ptr %shared{number}, i64 {offset}"


def number_by_slots(thread: Thread) -> None:
    """Until now, each set had its arguments and then a pointer for each shared variable."""
    slots, offsets = thread.instance.slots, shared_layout(thread.shared)[0]
    may_alias, separate = thread.activity.needs_runtime_activity, separate_variables(thread)
    if thread.function.parameters[slots.count + slots.sets * len(offsets) :]:
        separate = {}  # checked mode has its guards already
    parameters, lines, arguments = [], [], []
    for number in range(slots.sets):
        for i, on in enumerate(thread.noalias(number)):
            name = f"%slot{slots.slot(number, i)}"
            parameters.append(f"ptr {'noalias' * (on and not may_alias)} {name}")
            arguments.append(f"ptr {name}")
        for i, offset in enumerate(offsets):
            name = f"%variable{number}.{i}"
            lines += [f"  {_address(name, offset)}"] * (not separate)
            arguments.append(f"ptr {name}")
    parameters += [f"ptr %shared{number}" for number in range(slots.sets)]
    parameters += [f"ptr {name}" for name in separate]
    more = [f"{p.type} {p.name}" for p in thread.function.parameters[len(arguments) :]]
    head = f"define void @{_ENTRY}({', '.join(parameters + more)}) {' '.join(KEEP_SIMPLE)} {{"
    lines.append(f"  call void @{thread.entry}({', '.join(arguments + more)})")
    thread.module.add("\n".join([head, "start:", *lines, "  ret void", "}"]))
    thread.entry = _ENTRY
    thread.inline([_ENTRY], "sroa")


def join_shared_variables(thread: Thread) -> None:
    function, separate = thread.function, separate_variables(thread)
    lines = [
        _address(name, separate[name][1]) for name in function.parameter_names if name in separate
    ]
    function.parameters = [p for p in function.parameters if p.name not in separate]
    function.entry[:0] = map(parser.instruction, lines)
    if lines:  # the optimiser may have noted that it never touches the blocks that they lie in
        own = [
            p._replace(attributes="noalias" * ("noalias" in p.attributes))
            for p in function.parameters
        ]
        function.parameters = own
