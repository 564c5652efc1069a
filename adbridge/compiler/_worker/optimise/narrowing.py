"""Lets a derivative read 16-bit inputs where they are, with no float32 copy.

legalise/halves.py has doubled every offset into such an array, by adding it twice. A gradient
needs that room. An array that is only read does not, so here each offset is added once again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ..._abi.dtypes import DTYPES
from ..analysis.objects import Objects
from ..ir.function import Line
from ..ir.nodes import Instruction
from ..thread import Thread


def narrow_inputs(thread: Thread) -> None:
    """And their tangents."""
    instance, slots = thread.instance, thread.instance.slots
    given = (s for s in range(slots.count) if not slots.is_adjoint(s))
    narrow(thread, [slot for slot in given if not instance.arg_at(slot).is_output])


def narrow(thread: Thread, slots: Sequence[int]) -> None:
    """Those of these slots that allow it. What is stored in them must be rounded already."""
    function, instance, activity = thread.function, thread.instance, thread.activity
    per_set, kinds = len(function.parameters) // instance.slots.sets, {}
    for slot in slots:
        number, at = divmod(slot, len(instance.args))
        if at in activity.only_halves and not instance.source.rules:
            kinds[function.parameter_names[number * per_set + at]] = slot
    if not kinds or not (objects := Objects(function)).is_complete():
        return
    known, users = function.definitions(), function.users()
    halfway = {name for name in known if is_halfway(name, known)}
    obstacles = {name for found in objects.choices() for name in found}
    for x in function:
        for pointer in _obstructed(x, halfway, known):
            obstacles |= objects(pointer)
    kinds = {name: slot for name, slot in kinds.items() if name not in obstacles}

    def narrowed(x: Instruction) -> list[Line] | None:
        is_access = x.address and x.type != "ptr"
        pointer = x.operands[0].name if x.opcode.startswith("ptrto") else is_access and x.address
        if not (pointer and (found := objects(pointer) & kinds.keys())):
            return None
        t, half = function.fresh(), DTYPES[instance.arg_at(kinds[min(found)]).dtype].llvm
        kind = x.type.replace("float", half)
        if x.opcode == "load":
            return [
                f"{t} = load {kind}, ptr {pointer}, align 2",
                f"{x.name} = fpext {kind} {t} to {x.type}",
            ]
        if x.opcode == "store":
            return [
                f"{t} = fptrunc {x.stored} to {kind}",
                f"store {kind} {t}, ptr {pointer}, align 2",
            ]
        return [x.but(name=t), f"{x.name} = shl {x.type} {t}, 1"]  # it is halved next

    firsts = (name for name in sorted(halfway) if objects(name) & kinds.keys())
    seconds = {second.name: name for name in firsts for second in users[name]}
    function.rewrite(narrowed)
    function.substitute(seconds)
    activity.narrowed |= {*kinds.values()}


def is_halfway(name: str, known: Mapping[str, Instruction]) -> bool:
    """Whether it is an address to which an offset has been added only once so far."""
    is_odd = False
    while (x := known.get(name)) and x.opcode == "getelementptr":
        name, is_odd = x.operands[0].name, not is_odd
    return is_odd


def _obstructed(
    x: Instruction, halfway: set[str], known: Mapping[str, Instruction]
) -> Iterator[str]:
    """The pointers that it uses in a way that narrowing would change."""
    for pointer in (v.name for v in x.operands if v.type == "ptr"):
        if pointer in halfway:
            first = known[pointer]
            if (x.opcode, x.element, x.operands[1:]) != (
                first.opcode,
                first.element,
                first.operands[1:],
            ):
                yield pointer
        elif x.callee or (pointer == x.address and (x.ordering or x.flags)):
            yield pointer
