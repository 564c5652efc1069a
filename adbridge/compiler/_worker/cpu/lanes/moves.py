"""`memcpy` and `memset` as loads and stores, once `pointers_to_offsets` has run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...analysis.objects import is_block_move
from ...intrinsics.threads import COPY_TAPE, DOUBLING
from ...ir.nodes import Instruction, Value
from ...ir.types import integer_of
from ...thread import Thread
from . import NotVectorizable
from .offsets import WORD, is_private

_MOST_UNROLLED = 32
"""In bytes."""
_ALIGNED = tuple(f"align {WORD << n}" for n in range(6))


def expand_moves(thread: Thread) -> None:
    function, known = thread.function, thread.function.definitions()

    def expanded(x: Instruction) -> list[str] | None:
        if not is_block_move(x):
            return None
        t, (_, source, count, _) = function.fresh(), x.operands
        places = [known[v.name].operands for v in x.operands if v.type == "ptr"]
        allocation = known.get(places[0][1].name)
        if allocation and DOUBLING in allocation.attributes and source.type == "ptr":
            return [
                f"call void @{COPY_TAPE}({places[0][0]}, {places[0][1]}, {places[1][1]}, {count})"
            ]
        if x.intrinsic == "memmove" and places[0][0] == places[1][0]:
            raise NotVectorizable("it moves memory within an array")
        marks = x.operand_attributes or ("", "")
        doubtful = [
            offset
            for (array, offset), mark in zip(places, marks, strict=False)
            if is_private(array.name) and not any(f"{a} " in f"{mark} " for a in _ALIGNED)
        ]
        size = integer_of(count.name)
        if size is not None and size <= _MOST_UNROLLED and not (size % WORD or doubtful):
            steps = range(0, size, WORD)
            return [s for at in steps for s in _step(f"{t}.{at}", "i32", str(at), places, source)]
        return [*_loops(t, count, doubtful, places, source)]

    function.rewrite(expanded)


def _step(
    t: str, kind: str, at: str, places: Sequence[Sequence[Value]], source: Value
) -> Iterator[str]:
    for n, (array, offset) in enumerate(places):
        yield f"{t}.offset{n} = add {offset}, {at}"
        yield f"{t}.at{n} = getelementptr i8, {array}, i32 {t}.offset{n}"
    if source.type == "ptr":
        yield f"{t}.value = load {kind}, ptr {t}.at1"
    elif kind == "i8":
        yield f"{t}.value = bitcast {source} to i8"
    else:
        yield f"{t}.byte = zext {source} to i32"
        yield f"{t}.value = mul i32 {t}.byte, {0x01010101}"
    yield f"store {kind} {t}.value, ptr {t}.at0"


def _loops(
    t: str,
    count: Value,
    doubtful: Sequence[Value],
    places: Sequence[Sequence[Value]],
    source: Value,
) -> Iterator[str]:
    """Whole words while the `doubtful` offsets allow, and then bytes."""
    yield f"{t}.count = {'trunc' if count.type == 'i64' else 'bitcast'} {count} to i32"
    yield f"{t}.whole0 = and i32 {t}.count, {-WORD}"
    for n, offset in enumerate(doubtful):
        yield f"{t}.odd{n} = and {offset}, {WORD - 1}"
        yield f"{t}.even{n} = icmp eq i32 {t}.odd{n}, 0"
        yield f"{t}.whole{n + 1} = select i1 {t}.even{n}, i32 {t}.whole{n}, i32 0"
    whole = f"{t}.whole{len(doubtful)}"
    for kind, step, start, end in ("i32", WORD, "0", whole), ("i8", 1, whole, f"{t}.count"):
        s = f"{t}.{kind}"
        yield from (f"br label {s}.before", f"{s}.before:", f"br label {s}.test", f"{s}.test:")
        yield f"{s}.done = phi i32 [ {start}, {s}.before ], [ {s}.next, {s}.body ]"
        yield f"{s}.more = icmp ult i32 {s}.done, {end}"
        yield from (f"br i1 {s}.more, label {s}.body, label {s}.after", f"{s}.body:")
        yield from _step(s, kind, f"{s}.done", places, source)
        yield from (f"{s}.next = add i32 {s}.done, {step}", f"br label {s}.test", f"{s}.after:")
