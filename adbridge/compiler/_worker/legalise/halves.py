"""Holds a derivative's 16-bit floats in 32 bits, so that gradients are summed in float32.

The values stay what they were, as each is still rounded where the kernel rounds it. An object with
halves in it becomes twice as large, and every offset into it doubles.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

from ..._abi.dtypes import DTYPES, WIDER
from ..._abi.refusals import NoDerivative
from ..analysis.objects import Objects
from ..intrinsics.table import call, primitive_of
from ..ir.function import Line
from ..ir.module import Module
from ..ir.nodes import Instruction
from ..ir.positions import message_prefix
from ..ir.types import float_in, is_integer, literal, narrow_number_of, size_of
from ..thread import Thread


def objects_to_widen(
    module: Module,
    objects: Objects,
    declared: Mapping[str, set[str]],
    floats: Mapping[str, set[str]],
) -> set[str]:
    """The objects with halves."""
    wide = {name for name, kinds in floats.items() if kinds & WIDER.keys() and name[0] == "%"}
    wide -= {name for name in wide if declared.get(name) == {"integer"}}
    if any(found & wide and not found <= wide for found in objects.choices()):
        raise NoDerivative(
            "a pointer is chosen between halves and other memory. Choose between the values"
        )
    integer_sizes: dict[str, set[int]] = defaultdict(set)
    for x in objects.function:
        pointers = {o for v in x.operands if v.type == "ptr" for o in objects(v.name)} & wide
        as_integer = bool(x.address) and is_integer(x.type)
        for name in pointers if as_integer else ():
            integer_sizes[name].add(size_of(x.type))
        # An integer keeps its size, so one cannot be read as a part of another.
        is_pure = all(declared.get(name, {""}) <= WIDER.keys() for name in pointers)
        is_mixed = any(len(integer_sizes[name]) > 1 for name in pointers)
        if pointers and (x.callee or (as_integer and (is_pure or is_mixed))):
            raise NoDerivative(
                f"{message_prefix(module, x)}it handles memory that has 16-bit floats as bytes. "
                "Index it under the types that it holds"
            )
    return wide


def widen_halves(thread: Thread) -> None:
    """Halves in an object that is not widened, a constant, stay 16 bits wide."""
    function, objects, wide = thread.function, thread.objects(), thread.activity.wide_objects
    for variable, name in zip(thread.shared[::-1], function.parameter_names[::-1], strict=False):
        variable.bytes = variable.bytes and variable.bytes * (1 + (name in wide))
    accessed = {(o, float_in(x.type)) for x in function if x.address for o in objects(x.address)}
    for at, (name, arg) in enumerate(
        zip(function.parameter_names, thread.instance.args, strict=False)
    ):
        own = DTYPES[arg.dtype].llvm
        if (
            name in wide
            and arg.is_array
            and own in WIDER
            and all(kind == own for o, kind in accessed if o == name)
        ):
            thread.activity.only_halves.add(at)

    def is_wide(pointer: str) -> bool:
        return not wide.isdisjoint(objects(pointer))

    def widened(x: Instruction) -> list[Line] | None:
        if x.opcode == "alloca":
            count = x.operands[0].name if x.operands else "1"
            twice = f"{x.name} = alloca [2 x {x.type}], i64 {count}, align 16"
            return [twice] if x.name in wide else None
        if x.opcode == "getelementptr":
            if not is_wide(x.operands[0].name):
                return None
            halfway = x.but(name=function.fresh(), flags=())  # the offset is added twice
            return [halfway, x.but(flags=()).with_operand(0, halfway.name)]
        if x.opcode.startswith("ptrto") and is_wide(x.operands[0].name):
            address = x.but(name=function.fresh())  # as a test of alignment expects it
            return [address, f"{x.name} = lshr {x.type} {address.name}, 1"]
        kinds = [x.type, *(operand.type for operand in x.operands)]
        if not (narrow := next((k for k in map(float_in, kinds) if k and k in WIDER), None)):
            return None
        if x.opcode == "load" and not is_wide(x.operands[0].name):
            load = x.but(name=function.fresh())
            return [load, f"{x.name} = fpext {narrow} {load.name} to {WIDER[narrow]}"]
        if x.opcode == "bitcast" or (x.callee and not primitive_of(x)):
            return [*_around(x, function.fresh())]
        y = x.with_words(partial(_wider_word, WIDER[narrow])).but(options=(), metadata={})
        if name := primitive_of(x):
            return [f"{x.name} = {call(name, y.operands)}"]
        if y.opcode in ("fpext", "fptrunc") and y.operands[0].type == y.type:
            return [f"{x.name} = {call('identity', y.operands)}"]
        return [y]

    function.rewrite(widened)


def _around(x: Instruction, t: str) -> Iterator[Line]:
    """What has no derivative keeps its narrow types."""
    for i, (kind, name) in enumerate(x.operands):
        if kind in WIDER and name[0] == "%":
            yield f"{t}.{i} = fptrunc {WIDER[kind]} {name} to {kind}"
            x = x.with_operand(i, f"{t}.{i}")
    if x.type in WIDER:
        yield from (x.but(name=t), f"{x.name} = fpext {x.type} {t} to {WIDER[x.type]}")
    else:
        yield x


def _wider_word(wider: str, word: str) -> str:
    number = narrow_number_of(word)
    return WIDER.get(word, word) if number is None else literal(wider, number)
