"""The tests of checks/bounds.py for all lanes. Each gives the lanes that pass."""

from __future__ import annotations

from ...ir.nodes import Value
from .helpers import LIKELY, Helpers
from .values import Values


def within(ir: Helpers, base: str, index: str) -> str:
    """For operands of these types. Where the lanes have one base, 32 bits do for a narrow index."""
    wide, count = ir.wide("i64"), ir.wide("i32")
    name = f"lanes.within.{base == wide:d}.{index == wide:d}"
    parameters = f"{base} %base, {index} %index, i64 %step, i64 %limit"
    general = f"""{ir.splat("%steps", "i64", "%step")}
        {ir.splat("%limits", "i64", "%limit")}
        {f"%bases = freeze {wide} %base" if base == wide else ir.splat("%bases", "i64", "%base")}
        %wide = {"bitcast" if index == wide else "sext"} {index} %index to {wide}
        %bytes = mul {wide} %wide, %steps
        %offsets = add {wide} %bytes, %bases
        %inside = icmp ult {wide} %offsets, %limits
        ret {ir.masks} %inside"""
    if base == wide or index == wide:
        return ir.define(name, ir.masks, parameters, True, general)
    # Lanes serve only arrays whose limit fits in 31 bits.
    body = f"""%starts_inside = icmp ult i64 %base, %limit
        br i1 %starts_inside, label %narrow, label %general, {LIKELY}
        narrow:
        %before = udiv i64 %base, %step
        %room = sub i64 %limit, %base
        %last = sub i64 %room, 1
        %after = udiv i64 %last, %step
        %span = add i64 %before, %after
        %before32 = trunc i64 %before to i32
        %span32 = trunc i64 %span to i32
        {ir.splat("%befores", "i32", "%before32")}
        {ir.splat("%spans", "i32", "%span32")}
        %shifted = add {count} %index, %befores
        %fits = icmp ule {count} %shifted, %spans
        ret {ir.masks} %fits
        general:
        {general}"""
    return ir.define(name, ir.masks, parameters, True, body)


def _row_within(ir: Helpers, kind: str) -> str:
    """Whether offsets pass that rise evenly by `span` in all. They do if both ends do."""
    body = f"""%wide = {"bitcast" if kind == "i64" else "sext"} {kind} %first to i64
        %bytes = mul i64 %wide, %step
        %low = add i64 %bytes, %base
        %end = add i64 %low, %span
        %farthest = call i64 @llvm.umax.i64(i64 %low, i64 %end)
        %all = icmp ult i64 %farthest, %limit
        ret i1 %all"""
    parameters = f"i64 %base, {kind} %first, i64 %step, i64 %limit, i64 %span"
    return ir.define(f"lanes.row.within.{kind}", "i1", parameters, True, body)


def all_within(values: Values, base: Value, index: Value, step: Value, limit: Value) -> str:
    """A test on scalars alone. Empty if there is none."""
    of_base, of_index = values.stride(base.name), values.stride(index.name)
    if of_base is None or of_index is None or values.diverges(limit):
        return ""
    span = (of_base + of_index * int(step.name)) * (values.ir.width - 1)
    if abs(span) >= 2**31:
        return ""
    given = ", ".join(map(str, [values.first(base), values.first(index), step, values.use(limit)]))
    return values.emit(f"call i1 @{_row_within(values.ir, index.type)}({given}, i64 {span})")


def unless_all(ir: Helpers, each: str, base: str, index: str) -> str:
    """As the helper `each`, which it skips if its first parameter is true."""
    parameters = f"{base} %base, {index} %index, i64 %step, i64 %limit"
    body = f"""br i1 %all, label %whole, label %part, {LIKELY}
        whole:
        ret {ir.masks} splat (i1 true)
        part:
        %inside = call {ir.masks} @{each}({parameters})
        ret {ir.masks} %inside"""
    return ir.define(f"{each}.unless", ir.masks, f"i1 %all, {parameters}", True, body)
