"""Moves what a thread allocates into the launch's buffer. include/gpu_storage.h has the layout."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial

from ..analysis.objects import UNKNOWN, Objects, is_block_move
from ..intrinsics.threads import COLLECTIVES, STOP_IF_ASKED, THREAD_ID
from ..ir import optimiser
from ..ir.function import Line
from ..ir.nodes import Instruction
from ..thread import Thread

_WORD = 4
_DECLARATIONS = """
declare ptr @adbridge_allocate(i64)
declare ptr @adbridge_locate(ptr, i32, i32)
declare void @adbridge_move(ptr, ptr, i64)
declare void @adbridge_fill(ptr, i8, i64)
declare i32 @adbridge_id_in_grid(i32)
"""


def interleave_storage(thread: Thread) -> None:
    function, objects = thread.function, Objects(thread.function)
    stored = {x.name for x in function if x.callee == "malloc"}
    size_of = cache(partial(optimiser.allocation_size, thread.module))
    temporaries: list[str] = []

    def may_be_stored(pointer: str) -> bool:
        found = objects(pointer) or {UNKNOWN}
        return pointer[0] == "%" and not found.isdisjoint({*stored, UNKNOWN})

    def by_words(x: Instruction, t: str) -> Iterator[str]:
        """Through a local copy, so that it serves any type. The optimiser removes the copy."""
        assert x.address
        size, is_certain = size_of(x.type), set() < objects(x.address) <= stored
        unit = min(_WORD, size & -size, x.alignment or _WORD)
        known = f"i32 {is_certain:d}, i32 {unit == _WORD:d}"
        temporaries.append(f"{t} = alloca {x.type}, align 16")
        if x.stored:
            yield f"store {x.stored}, ptr {t}"
        for at in range(0, size, unit):
            own, there, kind = f"{t}.own{at}", f"{t}.there{at}", f"i{8 * unit}"
            yield f"{own} = getelementptr i8, ptr {t}, i64 {at}"
            yield f"{t}.at{at} = getelementptr i8, ptr {x.address}, i64 {at}"
            yield f"{there} = call ptr @adbridge_locate(ptr {t}.at{at}, {known})"
            source, target = (own, there) if x.stored else (there, own)
            yield f"{t}.word{at} = load {kind}, ptr {source}"
            yield f"store {kind} {t}.word{at}, ptr {target}"
        if not x.stored:
            yield f"{x.name} = load {x.type}, ptr {t}"

    def moved(x: Instruction) -> list[Line] | None:
        if x.callee == "malloc":
            return [f"{x.name} = call ptr @adbridge_allocate({x.operands[0]})"]
        if x.callee == "free":  # a thread's storage lasts until it ends
            return []
        if x.callee == THREAD_ID:
            return [f"{x.name} = call i32 @adbridge_id_in_grid({x.operands[0]})"]
        if x.opcode in ("load", "store") and x.address and may_be_stored(x.address):
            return [*by_words(x, function.fresh())]
        if is_block_move(x) and any(may_be_stored(v.name) for v in x.operands if v.type == "ptr"):
            to, source, count, _ = x.operands
            name, t = "move" if source.type == "ptr" else "fill", function.fresh()
            widened = f"{t} = {'bitcast' if count.type == 'i64' else 'zext'} {count} to i64"
            return [widened, f"call void @adbridge_{name}({to}, {source}, i64 {t})"]
        return None

    function.rewrite(moved)
    first = function.entry[0]
    function.rewrite(lambda x: [*temporaries, x] if x is first else None)
    thread.module.add(_DECLARATIONS)


def stop_with_the_block(thread: Thread) -> None:
    """A thread whose storage has run out ends at once. Those that it should have met would go on
    with junk, and might take an address from it. So after each meeting they look, and end too."""
    for function in thread.module.definitions():
        function.rewrite(
            lambda x: [x, f"call void @{STOP_IF_ASKED}()"] if x.callee in COLLECTIVES else None
        )
