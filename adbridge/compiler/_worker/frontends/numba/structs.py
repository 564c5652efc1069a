"""Numba loads and stores whole structs, such as complex numbers. Our passes expect scalars."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from ...ir.function import Function
from ...ir.nodes import Instruction
from ...ir.syntax import sequence_parts, split
from ...thread import Thread


def split_struct_accesses(thread: Thread) -> None:
    for function in thread.module.definitions():
        function.rewrite(partial(_by_fields, function))


def _scalars(kind: str, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], str]]:
    if kind[0] not in "{[":
        yield path, kind
        return
    array = sequence_parts(kind)
    for i, field in enumerate([array[1]] * array[0] if array else split(kind[1:-1])):
        yield from _scalars(field, (*path, i))


def _by_fields(function: Function, x: Instruction) -> list[str] | None:
    if x.opcode not in ("load", "store") or x.type[0] not in "{[":
        return None
    lines, whole = [], "poison"
    for path, kind in _scalars(x.type):
        t, indices = function.fresh(), ", ".join(map(str, path))
        steps = ", ".join(f"i32 {i}" for i in (0, *path))
        lines.append(f"{t}.at = getelementptr {x.type}, ptr {x.address}, {steps}")
        if x.stored:
            lines += [f"{t} = extractvalue {x.stored}, {indices}", f"store {kind} {t}, ptr {t}.at"]
        else:
            lines.append(f"{t} = load {kind}, ptr {t}.at")
            lines.append(f"{t}.in = insertvalue {x.type} {whole}, {kind} {t}, {indices}")
            whole = f"{t}.in"
    if x.stored:
        return lines
    return [*lines, f"{x.name} = select i1 true, {x.type} {whole}, {x.type} poison"]
