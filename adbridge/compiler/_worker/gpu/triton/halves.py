"""The float32 values of a derivative that are only 16-bit floats, widened. They are printed under
their own type, so that a product of two is one for the 16-bit tensor cores."""

from __future__ import annotations

from collections.abc import Mapping

from ...analysis.objects import Objects
from ...intrinsics.table import primitive_of
from ...intrinsics.tiles import Kind, tile_operation
from ...ir.nodes import Instruction
from ...ir.types import number_of
from ...kernel.nodes import Kernel

_ANY = "either"


def narrow_values(kernel: Kernel, objects: Objects, arrays: Mapping[str, str]) -> dict[str, str]:
    """Their types. `arrays` has those of the parameters that hold such floats at first."""
    changed = {
        o for x in kernel if x.stored and not _is_zero(x.stored.name) for o in objects.touched(x)
    }
    found, copies = dict[str, str](), dict[str, list[str]]()
    for x in (x for x in kernel if x.name and x.type == "float"):
        if (name := primitive_of(x) or "").startswith("round_to_"):
            found[x.name] = name.removeprefix("round_to_")
        elif (
            x.address
            and len(reached := objects(x.address)) == 1
            and reached <= arrays.keys() - changed
        ):
            found[x.name] = arrays[min(reached)]
        elif sources := _copied(x):
            found[x.name], copies[x.name] = _ANY, [n for n in sources if not _is_zero(n)]
    known = None
    while known != (known := dict(found)):  # the greatest fixed point
        for name in copies.keys() & found.keys():
            kinds = {found.get(source, "") for source in copies[name]} - {_ANY}
            if len(kinds) > 1 or "" in kinds:
                del found[name]
            elif kinds:
                found[name] = kinds.pop()
    return {name: kind for name, kind in found.items() if kind != _ANY}


def _is_zero(name: str) -> bool:
    return number_of(name) == 0


def _copied(x: Instruction) -> list[str]:
    """The values that it only chooses between, or moves."""
    operation = tile_operation(x)
    moves = operation and operation.kind in (Kind.REPEAT, Kind.SWAP)
    is_copy = moves or x.opcode in ("phi", "select")
    return [v.name for v in x.operands if v.type == "float"] if is_copy else []
