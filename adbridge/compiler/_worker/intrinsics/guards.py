"""The intrinsics of the checks: sizes from the launch, alarms, and tickets."""

from __future__ import annotations

from ..ir.nodes import Instruction
from .entry import PURE, Intrinsic, lines_form

SLOT = "adbridge_slot"
"""The bits of the launch's slot with this number."""
DISTANCE = "adbridge_distance"
"""The bytes from its second pointer to its first."""
WITHIN = {kind: f"adbridge_within_{kind}" for kind in ("i32", "i64")}
"""Whether `base + index * step` is below `limit` as an unsigned number, by the type of the index.
The operands are in that order."""
ALARM = "adbridge_alarm"
"""Reports an `Alarm`. On the CPU it may end the launch; on a GPU it always does."""
TOUCH = "adbridge_touch"
"""Marks where the source accesses so many bytes, and whether it reads. Only a summary has it."""
CLAIM = "adbridge_claim"
"""Enters a ticket in a table. The operands are the table's address, 0 for none, or -1 for that of
shared memory; the index; and the ticket. In SIMD lanes a mask follows."""
TICKET_AT = "adbridge_ticket_at"
"""On a GPU, the ticket at an index of the table in a slot. The operands are the slot's number, the
index, and then the slot with the array's size and the offset in it. Past the end, it gives 0."""
_HIDDEN = "nounwind nomerge memory(inaccessiblemem: readwrite)"
_LOAD_SLOT = "{t}.slot = getelementptr i64, ptr %slots, i32 {a}"


def _claim_on_cpu(x: Instruction, t: str) -> list[str]:
    """include/claims.h takes arrays, with an element for each lane. It marks a row without them."""
    table, index, ticket, *mask = x.operands
    general = [
        f"store {index}, ptr %claim.indices, align 8",
        f"store {ticket}, ptr %claim.tickets, align 8",
        f"call void @adbridge_claim_elements(ptr %storage, ptr %ids, {table}, ptr %claim.indices, "
        f"ptr %claim.tickets, {mask[0] if mask else 'i32 1'})",
    ]
    if not mask:
        return general
    lanes = range(count := int(index.type[1:].partition(" ")[0]))
    return [
        f"{t}.starts = sub {index}, <{', '.join(f'i64 {lane}' for lane in lanes)}>",
        f"{t}.firsts = shufflevector {index}, {index.type} poison, <{count} x i32> zeroinitializer",
        f"{t}.follow = icmp eq {index.type} {t}.starts, {t}.firsts",
        f"{t}.bits = bitcast <{count} x i1> {t}.follow to i{count}",
        f"{t}.row = {'zext' if count < 32 else 'bitcast'} i{count} {t}.bits to i32",
        f"{t}.lanes = and {mask[0]}, {t}.row",
        f"{t}.first = extractelement {index}, i32 0",
        f"{t} = call i1 @adbridge_mark_row(ptr %storage, {table}, i64 {t}.first, i32 {t}.lanes)",
        f"br i1 {t}, label {t}.done, label {t}.general",
        *(f"{t}.general:", *general, f"br label {t}.done", f"{t}.done:"),
    ]


def _within(x: Instruction, t: str) -> list[str]:
    base, index, step, limit = x.operands
    return [
        f"{t}.index = {'bitcast' if index.type == 'i64' else 'sext'} {index} to i64",
        f"{t}.bytes = mul {step}, {t}.index",
        f"{t}.offset = add {base}, {t}.bytes",
        f"{x.name} = icmp ugt {limit}, {t}.offset",
    ]


_CLAIM = Intrinsic(
    cpu=_claim_on_cpu,
    cuda="claim({0}, {1}, {2})",
    declaration=f"declare void @{CLAIM}(i64, i64, i64) {_HIDDEN} willreturn",
)
CLAIM_IN_LANES = f"{CLAIM}_in_lanes"

GUARDS = {
    SLOT: Intrinsic(
        cpu=lines_form(_LOAD_SLOT, "{y} = load i64, ptr {t}.slot"),
        cuda="(long long)slots.at[{0}]",
        declaration=f"declare i64 @{SLOT}(i32) {PURE}",
    ),
    DISTANCE: Intrinsic(
        cpu=(
            lines_form(
                "{t}.to = ptrtoint ptr {a} to i64",
                "{t}.from = ptrtoint ptr {b} to i64",
                "{y} = sub i64 {t}.to, {t}.from",
            )
        ),
        cuda="distance({0}, {1})",
        declaration=f"declare i64 @{DISTANCE}(ptr, ptr) {PURE}",
    ),
    **{
        name: Intrinsic(
            cpu=_within,
            cuda="is_within({0}, {1}, {2}, {3})",
            declaration=f"declare i1 @{name}(i64, {kind}, i64, i64) {PURE}",
        )
        for kind, name in WITHIN.items()
    },
    ALARM: Intrinsic(
        cpu=lines_form("call void @adbridge_raise_alarm(ptr %storage, ptr %ids, i32 {a})"),
        declaration=f"declare void @{ALARM}(i32) {_HIDDEN} nofree",
    ),
    TOUCH: Intrinsic(
        declaration=f"declare void @{TOUCH}(ptr readnone captures(none), i64, i1) {_HIDDEN} "
        "willreturn"
    ),
    CLAIM: _CLAIM,
    CLAIM_IN_LANES: Intrinsic(cpu=_claim_on_cpu),
    TICKET_AT: Intrinsic(
        cuda="ticket_at(slots.at[{0}], {1}, slots.at[{2}], {3})",
        declaration=f"declare i64 @{TICKET_AT}(i32, i64, i32, i64) {PURE}",
    ),
}
