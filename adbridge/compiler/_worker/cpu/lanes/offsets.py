"""Brings a function into the form that the vectoriser takes.

All values are scalar numbers. A pointer becomes a 32-bit byte offset into its array, so lanes serve
arrays below 2 GiB. The only pointers left are `getelementptr i8, ptr %array, i32 %offset`, each
just before its access. A thread's local arrays and tapes are in *private* arrays: one for each
group of them that a pointer may be chosen among.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...._abi.dtypes import FLOATS, WIDER
from ...._abi.jobs import WARP
from ...analysis.objects import UNKNOWN, Objects, is_block_move
from ...intrinsics import table
from ...intrinsics.guards import ALARM, CLAIM, DISTANCE, SLOT, WITHIN
from ...intrinsics.table import INTRINSICS
from ...intrinsics.threads import (
    ALLOCATE,
    ANY_LANE,
    COLLECTIVES,
    DOUBLING,
    FREE_TO_MARK,
    OVERRUN,
    SET_MARK,
    THREAD_ID,
    VOTES,
)
from ...ir import optimiser
from ...ir.cfg import closure
from ...ir.function import Function, Line
from ...ir.module import Module
from ...ir.nodes import BINARY, CASTS, COMPARISONS, UNDEFINED, Instruction, Parameter, Value
from ...ir.syntax import derived_name
from ...ir.types import element_of, integer_of, is_scalar, literal, size_of
from ...thread import Thread
from . import NotVectorizable

_PRIVATE, WORD = "%private.", 4
_MOST_INSTRUCTIONS, _MOST_FROM_TILES = 3600, 12_000
"""A longer function would take too long to compile. Code from tiles is many short loops, which
compile more quickly, and it is ten times as slow without lanes."""
_NUMBERS = frozenset([*FLOATS, "i1", "i8", "i16", "i32", "i64"])
_ARITHMETIC = BINARY | COMPARISONS | {"fneg", "freeze", "select", "phi", "br", "ret", "unreachable"}
_CONVERSIONS = CASTS - {"ptrtoint", "ptrtoaddr", "inttoptr", "addrspacecast"}
_ACCESSES = "load", "store", "atomicrmw"
_HINTS = "llvm.assume", "llvm.experimental.noalias", "llvm.lifetime"
_THREAD_CALLS = {THREAD_ID, ANY_LANE, VOTES, SET_MARK, FREE_TO_MARK, OVERRUN, *COLLECTIVES}
_THREAD_CALLS |= {SLOT, ALARM, CLAIM, *WITHIN.values()}


class Address(NamedTuple):
    array: str
    offset: Value


def is_private(array: str) -> bool:
    return array.startswith(_PRIVATE)


def addresses(function: Function) -> dict[Instruction, Address]:
    """Where each access goes, once `pointers_to_offsets` has run."""
    known = function.definitions()
    found = {x: known[x.address].operands for x in function if x.address}
    return {x: Address(array.name, offset) for x, (array, offset) in found.items()}


def expand_saturation(thread: Thread) -> None:
    """The processors have no vector instruction for a saturating conversion."""
    function = thread.function

    def expanded(x: Instruction) -> list[str] | None:
        if x.intrinsic not in ("fptosi.sat", "fptoui.sat"):
            return None
        t, kind, (value,) = function.fresh(), x.type, x.operands
        if value.type in WIDER:
            raise NotVectorizable("it converts a half to an integer")
        is_signed = x.intrinsic == "fptosi.sat"
        end = 2 ** (int(kind[1:]) - is_signed)
        least = -end if is_signed else 0
        return [
            f"{t}.plain = {'fptosi' if is_signed else 'fptoui'} {value} to {kind}",
            f"{t}.below = fcmp olt {value}, {literal(value.type, least)}",
            f"{t}.above = fcmp oge {value}, {literal(value.type, end)}",
            f"{t}.nan = fcmp uno {value}, 0.0",
            f"{t}.low = select i1 {t}.below, {kind} {least}, {kind} {t}.plain",
            f"{t}.high = select i1 {t}.above, {kind} {end - 1}, {kind} {t}.low",
            f"{x.name} = select i1 {t}.nan, {kind} 0, {kind} {t}.high",
        ]

    function.rewrite(expanded)


def mask_before_shifting(thread: Thread) -> None:
    """LLVM writes `threadIdx.x / 64 * 16` as a shift and then a mask. The lanes differ after that
    shift. If the mask comes first too, it is plain that they agree."""
    function, known = thread.function, thread.function.definitions()

    def masked(x: Instruction) -> list[Line] | None:
        shift = known.get(x.operands[0].name) if x.opcode == "and" else None
        if not shift or shift.opcode not in ("shl", "lshr"):
            return None
        by, mask = (integer_of(y.operands[1].name) for y in (shift, x))
        if by is None or mask is None:
            return None
        t, modulus = function.fresh(), 1 << 8 * size_of(x.type)
        mask = (mask << by) % modulus if shift.opcode == "lshr" else mask % modulus >> by
        first = f"{t}.masked = and {shift.operands[0]}, {mask}"
        moved = shift.but(name=t, flags=()).with_operand(0, f"{t}.masked")
        return None if mask % WARP else [first, moved, x.with_operand(0, t)]

    function.rewrite(lambda x: masked(x) if x.type in ("i32", "i64") else None)


def canonicalise_loops(thread: Thread) -> None:
    """One return, no switches, and a value leaves a loop only through a phi."""
    first = "dead_code_elimination", "unify_function_exit_nodes", "lower_switch"
    thread.optimise(*first, "loop_simplify", "lcssa")


def _private_arrays(objects: Objects) -> dict[str, str]:
    own, choices = objects.private(), {frozenset(found) for found in objects.choices()}
    arrays: dict[str, str] = {}
    for n, name in enumerate(sorted(own)):
        if name not in arrays:
            group = closure([name], lambda o: (x for c in choices if o in c for x in c & own))
            arrays |= dict.fromkeys(group, f"{_PRIVATE}{n}")
    return arrays


def pointers_to_offsets(thread: Thread) -> None:
    function, objects = thread.function, Objects(thread.function)
    most = _MOST_FROM_TILES if thread.was_derived_as_tiles else _MOST_INSTRUCTIONS
    if sum(map(len, function.blocks.values())) > most:
        raise NotVectorizable("it is too long")
    private, groups, known = objects.private(), _private_arrays(objects), function.definitions()
    arrays = {*function.parameter_names, *thread.module.globals, *groups.values()}
    with_pointers = {
        name for x in function if x.stored and x.type == "ptr" for name in objects.touched(x)
    }

    def array_of(pointer: str) -> str:
        array, *others = {groups.get(o, o) for o in objects(pointer)} or {UNKNOWN}
        if others or array not in arrays:
            raise NotVectorizable("a pointer is chosen between arrays, or is null")
        return array

    def offset(x: Value) -> Value:
        """Null may be any offset, as code that compares such a pointer is declined."""
        if x.type != "ptr":
            return x
        if x.name in UNDEFINED:
            return Value("i32", "undef")
        at_start = x.name == "null" or array_of(x.name) == x.name
        return Value("i32", "0" if at_start else x.name)

    def is_never_null(pointer: str) -> bool:
        def sources(name: str) -> list[str]:
            return (
                [v.name for v in known[name].operands if v.type == "ptr"] if name in known else []
            )

        found = closure([pointer], sources)
        return "null" not in found and not any(known[n].address for n in found & known.keys())

    def located(x: Instruction, positions: Sequence[int]) -> Iterator[Line]:
        for position in positions:
            at, pointer = function.fresh(), x.operands[position]
            yield f"{at} = getelementptr i8, ptr {array_of(pointer.name)}, {offset(pointer)}"
            x = x.with_operand(position, at)
        if x.type == "ptr":  # memory holds its offset
            stored = [offset(x.stored)] if x.opcode == "store" and x.stored else []
            x = x.but(type="i32", operands=(*stored, x.operands[-1]))
        yield x

    def converted(x: Instruction) -> Sequence[Line] | None:
        if x.callee.startswith(_HINTS) or x.callee == "free":
            return []
        if x.name in private:
            size = _bytes_allocated(thread.module, x)
            grows = DOUBLING * (DOUBLING in thread.module.attributes_of(x))
            return [f"{x.name} = call i32 @{ALLOCATE}(ptr {groups[x.name]}, {size}) {grows}"]
        if x.callee == DISTANCE:
            (to, start), t = map(offset, x.operands), function.fresh()
            if len({array_of(pointer.name) for pointer in x.operands}) > 1:
                raise NotVectorizable("a pointer is chosen between arrays, or is null")
            return [f"{t} = sub {to}, {start.name}", f"{x.name} = sext i32 {t} to i64"]
        if is_block_move(x):
            if (touched := objects.touched(x)) & with_pointers and not touched <= private:
                raise NotVectorizable("it keeps pointers in memory")
            return [*located(x, [i for i, v in enumerate(x.operands) if v.type == "ptr"])]
        # LLVM counts a loop on pointers by the difference of their addresses.
        is_cast = x.opcode == "ptrtoint" and x.type == "i64" and is_never_null(x.operands[0].name)
        if is_cast and not is_private(array := array_of(x.operands[0].name)):
            t = function.fresh()
            return [
                f"{t}.array = ptrtoint ptr {array} to i64",
                f"{t} = sext {offset(x.operands[0])} to i64",
                f"{x.name} = add i64 {t}.array, {t}",
            ]
        if reason := _obstacle(x):
            raise NotVectorizable(reason)
        pointers = [v for v in x.operands if v.type == "ptr"]
        if (position := x.address_position) is not None:
            touched = objects.touched(x)
            if x.type in ("ptr", "i1") and (not touched <= private or x.opcode == "atomicrmw"):
                raise NotVectorizable("it keeps pointers or single bits in memory")
            if x.opcode == "load" and x.type == "i64" and touched & with_pointers:
                raise NotVectorizable("it may copy a pointer as an integer")
            return [*located(x, [position])]
        if x.opcode == "getelementptr":
            return [*_offset_arithmetic(thread.module, x, offset(x.operands[0]))]
        if x.type == "ptr":
            array_of(x.name)
            return [x.but(type="i32", operands=tuple(map(offset, x.operands)))]
        if x.opcode == "or" and "disjoint" in x.flags:
            return [x.but(opcode="add", flags=("nsw",))]
        if x.opcode != "icmp" or not pointers:
            return None
        if pointers[1].name == "null" and pointers[0].name in arrays:  # the array may be absent
            return None
        reached = {name for pointer in pointers for name in objects(pointer.name)}
        if len(reached) > 1 or not all(objects(v.name) and is_never_null(v.name) for v in pointers):
            raise NotVectorizable("it compares pointers into different arrays")
        order = x.operation.replace("u", "s")  # one may point to just before its array
        return [x.but(operands=tuple(map(offset, pointers)), operation=order, flags=())]

    function.rewrite(converted)
    function.parameters += [Parameter("ptr", name) for name in sorted({*groups.values()})]


def _bytes_allocated(module: Module, x: Instruction) -> Value:
    if x.callee:
        return x.operands[0]
    count = integer_of(x.operands[0].name) if x.operands else 1
    if count is None:
        raise NotVectorizable("it has a local array of variable length")
    return Value("i64", str(count * optimiser.allocation_size(module, x.type)))


def _obstacle(x: Instruction) -> str | None:
    if x.opcode == "call":
        name = table.mathematical(x.callee)
        if x.callee not in _THREAD_CALLS and not (name and INTRINSICS[name].simd):
            return f"it calls {x.intrinsic or x.callee}"
    elif x.opcode not in (*_ARITHMETIC, *_CONVERSIONS, *_ACCESSES, "getelementptr"):
        return f"it has LLVM's '{x.opcode}'"
    takes_pointers = x.callee and any(v.type == "ptr" for v in x.operands)
    kinds = {x.type, *(v.type for v in x.operands)} - {"void", "ptr"}
    if other := kinds - _NUMBERS or ({"ptr"} if takes_pointers else None):
        return f"it computes with values of LLVM's type {min(other)}"
    if any(" " in v.name for v in x.operands if v.name[0] not in "%@"):
        return "it has a constant expression"
    return None


def _offset_arithmetic(module: Module, x: Instruction, total: Value) -> Iterator[str]:
    """A getelementptr as 32-bit sums. They have no flags such as `nsw`, since an idle lane computes
    too, and need not keep such a promise."""
    element = x.element
    for n, index in enumerate(x.operands[1:]):
        if not element:
            raise NotVectorizable("it indexes the fields of a struct")
        name = derived_name(x.name, f"index {n}")
        scaled, added = derived_name(name, "bytes"), derived_name(name, "sum")
        if index.type != "i32":
            yield f"{name} = {'trunc' if index.type == 'i64' else 'sext'} {index} to i32"
            index = Value("i32", name)
        size = (
            size_of(element) if is_scalar(element) else optimiser.allocation_size(module, element)
        )
        yield f"{scaled} = mul {index}, {size}"
        yield f"{added} = add {total}, {scaled}"
        total, element = Value("i32", added), element_of(element)
    yield f"{x.name} = add {total}, 0"
