"""Fuses products with sums where the result decides something, so that it always rounds alike.

Left to itself, LLVM fuses a product only if nothing else uses it. So two copies of one expression
could differ in their last bit: the one that a maximum was taken of and the one that is compared
with that, or the one in a forward sweep and the one that its reverse sweep computes again. They
would then take different branches, or be rounded to different indices.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from ..intrinsics import table
from ..intrinsics.threads import FLOAT_SHUFFLES
from ..ir import cfg
from ..ir.nodes import Instruction, Value
from ..ir.types import float_in, is_integer, suffix_of
from ..thread import Thread

_FUSED = "float", "double"
_DECIDING = frozenset(
    "fcmp fptosi fptoui fptosi.sat fptoui.sat frem fmod floor ceil trunc round rint nearbyint "
    "maxnum minnum maximumnum minimumnum".split()
)


def fuse_before_decisions(thread: Thread) -> None:
    """Of two products in a sum, the left one is fused."""
    function = thread.function
    known, users = function.definitions(), function.users()
    deciding = _deciding(thread, known, users)

    def product_in(term: Value) -> tuple[Instruction, bool] | None:
        """With whether it is negated. One that is shuffled stays, as a term of a reduction."""
        x = known.get(term.name)
        if x and x.opcode == "fneg" and (found := product_in(x.operands[0])):
            return found[0], not found[1]
        if x and x.opcode == "fmul" and all(y.callee not in FLOAT_SHUFFLES for y in users[x.name]):
            return x, False
        return None

    def fused(x: Instruction) -> list[str] | None:
        is_sum = x.opcode in ("fadd", "fsub") and x.type in _FUSED
        for side in (0, 1) if is_sum and x.name in deciding else ():
            if found := product_in(x.operands[side]):
                product, is_negated = found
                given, lines = [*product.operands, x.operands[1 - side]], []
                is_difference = x.opcode == "fsub"
                negated = is_negated != (is_difference and side), False, is_difference and not side
                for at in (at for at in range(3) if negated[at]):
                    lines.append(f"{(name := function.fresh())} = fneg {given[at]}")
                    given[at] = Value(x.type, name)
                callee = f"{x.type} @llvm.fmuladd.{suffix_of(x.type)}"
                return [*lines, f"{x.name} = call {callee}({', '.join(map(str, given))})"]
        return None

    function.rewrite(fused)


def _deciding(
    thread: Thread, known: Mapping[str, Instruction], users: Mapping[str, list[Instruction]]
) -> set[str]:
    """The floats that a comparison, a maximum or a rounding to an integer depends on."""
    objects, stored = thread.objects(), defaultdict(list)
    for x in thread.function:
        if x.stored and float_in(x.type):
            for name in objects.touched(x):
                stored[name].append(x.stored.name)

    def floats_before(x: Instruction | None) -> Iterator[str]:
        if x and x.opcode == "load":
            yield from (value for name in objects.touched(x) for value in stored[name])
        elif x:
            yield from (v.name for v in x.operands if float_in(v.type))

    def decides(x: Instruction) -> bool:
        if x.opcode == "bitcast":  # to a key that sorts as the float does; not a sum by swaps
            is_key = any(y.opcode not in ("store", "cmpxchg") for y in users[x.name])
            return is_key and x.operands[0].type in _FUSED and is_integer(x.type)
        return (table.mathematical(x.callee) or x.intrinsic or x.opcode) in _DECIDING

    first = (name for x in filter(decides, thread.function) for name in floats_before(x))
    return cfg.closure(first, lambda name: floats_before(known.get(name)))
