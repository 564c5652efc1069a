"""Older kernels count on a warp's lanes running in lock step, and leave barriers out."""

from __future__ import annotations

from ..._abi.checks import Place
from ..analysis.objects import UNKNOWN, Objects
from ..intrinsics.threads import ACTIVEMASK, SHARED_ADDRESS, SYNCWARP
from ..ir import parser
from ..thread import Thread


def run_in_lock_step(thread: Thread) -> None:
    """The lanes that are together synchronise before and after each access to the chosen places.
    This comes before the optimiser, which would keep an element in a register from one to the
    next."""
    function, objects = thread.function, Objects(thread.function)
    places: dict[str, Place] = {
        name: thread.argument_place(i) for i, name in enumerate(function.parameter_names)
    }
    for x in function:
        if x.callee == SHARED_ADDRESS:
            places[x.name] = thread.shared[int(x.operands[0].name)].region.place
    chosen = {UNKNOWN, *(name for name, at in places.items() if at in thread.guards.lock_step)}

    def synchronisation() -> list[str]:
        lanes = function.fresh()
        return [f"{lanes} = call i32 @{ACTIVEMASK}(i32 0)", f"call void @{SYNCWARP}(i32 {lanes})"]

    for code in function.blocks.values():
        found = [i for i, x in enumerate(code) if chosen & objects.touched(x)]
        for i in reversed([*found[:1], *(i + 1 for i in found)]):
            code[i:i] = map(parser.instruction, synchronisation())
