"""Makes each pointer an integer offset, which becomes a pointer again just before each use."""

from __future__ import annotations

from collections.abc import Iterator

from ..analysis.objects import UNKNOWN, Objects
from ..ir import optimiser
from ..ir.function import Function, Line
from ..ir.nodes import Instruction, Value
from ..ir.types import element_of
from ..thread import Thread

_DERIVED = "getelementptr", "phi", "select", "freeze"


def can_flatten(function: Function, objects: Objects) -> bool:
    """Each pointer must lead into one known object, and never through a struct's field."""

    def is_plain(x: Instruction) -> bool:
        if x.opcode == "alloca":
            return x in function.entry and not x.operands
        if x.type != "ptr":
            return True
        element = x.element
        for _ in x.operands[2:] if element else ():
            element = element_of(element)
        return (
            x.opcode in _DERIVED
            and bool(element) == bool(x.element)
            and len(objects(x.name) - {UNKNOWN}) == len(objects(x.name)) == 1
            and not any(v.type == "ptr" and (" " in v.name or v.name == "null") for v in x.operands)
        )

    return all(map(is_plain, function))


def flatten_pointers(thread: Thread) -> None:
    function, objects = thread.function, Objects(thread.function)
    derived = {x.name for x in function if x.type == "ptr" and x.opcode in _DERIVED}

    def offset(x: Value) -> Value:
        return Value("i64", x.name if x.name in derived else "0") if x.type == "ptr" else x

    def indexed(x: Instruction) -> Iterator[str]:
        total, element = offset(x.operands[0]).name, x.element
        for n, index in enumerate(x.operands[1:], 2):
            t = function.fresh()
            name = x.name if n == len(x.operands) else f"{t}.sum"
            yield f"{t} = {'bitcast' if index.type == 'i64' else 'sext'} {index} to i64"
            yield f"{t}.bytes = mul i64 {t}, {optimiser.allocation_size(thread.module, element)}"
            yield f"{name} = add i64 {total}, {t}.bytes"
            total, element = name, element_of(element)

    def flattened(x: Instruction) -> list[Line]:
        if x.name in derived:
            if x.opcode == "getelementptr":
                return [*indexed(x)]
            return [x.but(type="i64", operands=tuple(map(offset, x.operands)))]
        names = {name: function.fresh() for name in x.uses if name in derived}
        lines = [
            f"{new} = getelementptr i8, ptr {min(objects(old))}, i64 {old}"
            for old, new in names.items()
        ]
        return [*lines, x.renamed(names)]

    function.rewrite(flattened)
