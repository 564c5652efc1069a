"""Where a GPU keeps its tapes.

A short one of a known size becomes a local array, so that the launch needs no storage for it. Its
loop has a constant count. NVRTC unrolls such a one, and then keeps the array in registers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from ..analysis.objects import Objects
from ..ir import cfg, parser
from ..ir.function import Line
from ..ir.nodes import Instruction, Value
from ..ir.types import integer_of
from ..kernel.nodes import If, Kernel, Region
from ..thread import Thread

LARGEST_FOR_PEOPLE, _LARGEST = 1024, 64
"""In bytes."""
_WORDS = {"float"}, {"double"}, {"i32"}, {"i64"}


def _as_local_array(x: Instruction, largest: int) -> Instruction | None:
    size = (integer_of(x.operands[0].name) or 0) if x.callee == "malloc" else 0
    text = f"{x.name} = alloca [{size} x i8], align 16"
    return parser.instruction(text) if 0 < size <= largest else None


def place_in(kernel: Kernel, largest: int) -> None:
    """Those that are allocated only once."""

    def visit(region: Region) -> None:
        for at, node in enumerate(region):
            if isinstance(node, Instruction):
                region[at] = _as_local_array(node, largest) or node
            for arm in node.regions if isinstance(node, If) else ():
                visit(arm)

    visit(kernel.body)


def keep_in_registers(thread: Thread) -> None:
    """Not one that may grow, nor one whose address is stored."""
    function = thread.function
    if "malloc" not in function.callees():
        return
    objects, looping = Objects(function), cfg.looping_blocks(function)
    mixed = {name for found in objects.choices() for name in found}
    once = (x for block, code in function.blocks.items() if block not in looping for x in code)
    arrays = {
        x: array
        for x in once
        if (array := _as_local_array(x, _LARGEST)) and x.name not in mixed
        if not objects.holders(x.name)
    }
    function.rewrite(lambda x: [] if x in arrays else None)
    function.entry[:0] = arrays.values()


def join_tapes(thread: Thread) -> None:
    """Those of one length become one array of records. Each would take two registers for its
    address, where a field takes none."""
    function = thread.function
    if "malloc" not in function.callees() or not (objects := Objects(function)).is_complete():
        return
    known, kinds = function.definitions(), _simple_tapes(objects)
    alike = defaultdict[Hashable, list[Instruction]](list)
    for block, code in function.blocks.items():
        for x in (x for x in code if x.name in kinds):
            size = known.get(x.operands[0].name)
            length = size.operands if size and size.opcode == "mul" else x.operands
            alike[block, kinds[x.name], length, x.attributes].append(x)
    records = {x.name: own for own in alike.values() for x in own if len(own) > 1}

    def joined(x: Instruction) -> list[Line] | None:
        if own := records.get(x.name):
            if x is not own[0]:
                return [f"{x.name} = getelementptr i8, ptr {own[0].name}, i64 0"]
            size = function.fresh()
            return [f"{size} = mul {x.operands[0]}, {len(own)}", x.with_operand(0, size)]
        if x.opcode == "getelementptr" and (tape := min(objects(x.name), default="")) in records:
            own = records[tape]
            field = Value("i64", str(own.index(known[tape])))
            return [x.but(element=f"[{len(own)} x {x.element}]", operands=(*x.operands, field))]
        return None

    function.rewrite(joined)


def _simple_tapes(objects: Objects) -> dict[str, str]:
    """Those that are only accessed element by element, each with its type."""
    function, kinds = objects.function, defaultdict[str, set[str]](set)
    known = function.definitions()
    unclear = {name for found in objects.choices() for name in found} | objects.in_rules
    for x in function:
        pointers = [v.name for v in x.operands if v.type == "ptr"]
        computed = [n for n in pointers if n in known and known[n].opcode == "getelementptr"]
        if x.opcode == "getelementptr" and len(x.operands) == 2 and not computed:
            for name in objects(x.name):
                kinds[name].add(x.element)
        elif x.address and computed == [x.address] and known[x.address].element == x.type:
            continue
        elif computed or x.address or x.opcode not in ("phi", "freeze"):
            unclear.update(*map(objects, pointers))
    tapes = (x.name for x in function if x.callee == "malloc" and x.name not in unclear)
    return {name: min(kinds[name]) for name in tapes if kinds[name] in _WORDS}
