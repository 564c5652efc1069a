"""What must happen before the optimiser runs, while the code still says what the source did."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ..._abi.dtypes import BY_BUILTIN, FLOATS, WIDER
from ..intrinsics import formulas, table
from ..intrinsics.opaque import Opaque
from ..intrinsics.table import INTRINSICS, call
from ..ir import cfg, parser
from ..ir.function import Function, Line
from ..ir.module import Module
from ..ir.nodes import Instruction, Value
from ..thread import Thread

_INSTRUCTIONS = {"fmul": "mul", "fdiv": "div", "frem": "fmod"}
_SAME_HERE = {"maximumnum": "maxnum", "minimumnum": "minnum"}
"""They differ only in signalling NaNs."""
_MOST_FIELDS = 64
_SUMS = "add", "sub", "bitcast"


def introduce_primitives(thread: Thread) -> None:
    """Leave no operation on floats but sums, so that no rewriting can change a slope."""
    for function in thread.module.definitions():
        function.rewrite(partial(_as_primitive, function, thread.opaque))
    formulas.declare_primitives(thread.module)


def _as_primitive(function: Function, opaque: Opaque, x: Instruction) -> list[Line] | None:
    if (name := _primitive_for(x)) and x.type in FLOATS:
        return [f"{x.name} = {call(name, x.operands)}"]
    if x.opcode in ("fadd", "fsub"):
        return [x.but(flags=("contract", *x.flags))]
    if x.opcode == "fptrunc" and x.type in WIDER:
        rounded = Value(x.operands[0].type, function.fresh())
        return [
            f"{rounded.name} = {call(f'round_to_{x.type}', x.operands)}",
            f"{x.name} = fptrunc {rounded} to {x.type}",
        ]
    if x.opcode == "fcmp" or x.intrinsic in ("is.fpclass", "fptosi.sat", "fptoui.sat"):
        return [opaque.hide(x)]
    return None


def _primitive_for(x: Instruction) -> str | None:
    if x.opcode != "call":
        return _INSTRUCTIONS.get(x.opcode)
    name = table.mathematical(x.callee) or ""
    found = INTRINSICS.get(name := _SAME_HERE.get(name, name))
    return name if found and found.code and len(x.operands) == found.arity else None


def split_struct_copies(thread: Thread) -> None:
    """Copy a struct that has floats field by field. The optimiser would move it as one integer."""
    for function in thread.module.definitions():
        function.rewrite(partial(_by_field, thread.module, function))


def _fields(module: Module, node: str) -> Iterator[tuple[int, int, str]]:
    """Each field's offset, size and type, from clang's alias information. An array or a union has
    no type."""

    def items(name: str) -> list[str]:
        return parser.node_items(module.metadata[name])

    parts = items(node)
    for offset, size, tag in zip(parts[::3], map(int, parts[1::3]), parts[2::3], strict=True):
        name = items(items(tag)[1])[0]
        first_word = name.partition(" ")[0]
        if name in BY_BUILTIN and BY_BUILTIN[name].llvm in FLOATS:
            kind = BY_BUILTIN[name].llvm
        elif " " in name and (first_word == "any" or first_word.removeprefix("p").isdigit()):
            kind = "ptr"  # "any pointer", or as in "p1 float"
        else:
            kind = f"i{8 * size}" if name != "omnipotent char" and size in (1, 2, 4, 8) else ""
        yield int(offset), size, kind


def _by_field(module: Module, function: Function, x: Instruction) -> list[str] | None:
    if "tbaa.struct" not in x.metadata or x.intrinsic != "memcpy":
        return None
    fields = [*_fields(module, x.metadata["tbaa.struct"])]
    if len(fields) > _MOST_FIELDS or not any(kind in (*FLOATS, "ptr") for *_, kind in fields):
        return None
    loads, stores = [], []
    for offset, size, kind in fields:
        at = function.fresh()
        loads.append(f"{at}.from = getelementptr i8, {x.operands[1]}, i64 {offset}")
        stores.append(f"{at}.to = getelementptr i8, {x.operands[0]}, i64 {offset}")
        if kind:
            loads.append(f"{at} = load {kind}, ptr {at}.from")
            stores.append(f"store {kind} {at}, ptr {at}.to")
        else:
            given = f"ptr {at}.to, ptr {at}.from, i64 {size}, i1 false"
            stores.append(f"call void @llvm.memcpy.p0.p0.i64({given})")
    return loads + stores


def wrap_sums_of_data(thread: Thread) -> None:
    """An index that comes from data may be the greatest integer, as that of an infinite float is.
    Told that `i + 1` cannot overflow, the optimiser would test it in a way that lets it through."""
    # In the optimiser's own order. Or else a choice between a local array and null stays for good.
    thread.inline([thread.entry, *thread.rule_functions], "simplify_cfg", "sroa")
    function, users, scalars = thread.function, thread.function.users(), thread.scalar_parameters
    data = (
        x.name
        for x in function
        if x.intrinsic == "fptosi.sat" or (x.opcode == "load" and x.address not in scalars)
    )
    sums = cfg.closure(data, lambda name: (x.name for x in users[name] if x.opcode in _SUMS))
    function.rewrite(lambda x: [x.but(flags=())] if x.name in sums and "nsw" in x.flags else None)


def reveal_comparisons(thread: Thread) -> None:
    """After differentiation, no rewriting can lose a slope."""
    thread.opaque.define(thread.module)
