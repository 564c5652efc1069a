"""Runs a loop on tiles with no strong zeros, and again with them only if that gave a NaN.

A strong zero matters only where a plain product is NaN, which then reaches one of the loop's
results. In the loop it would cost a selection for each product, and for each `dot` a reduction and
a branch, which keeps Triton from overlapping its loads with its work.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import reduce

from ...._abi.dtypes import FLOATS
from ...analysis.objects import Objects
from ...intrinsics import table, tiles
from ...intrinsics.tiles import Kind, tile_operation
from ...ir import parser
from ...ir.nodes import Instruction, Value
from ...kernel import simplify
from ...kernel.nodes import (
    Builder,
    If,
    Kernel,
    Loop,
    Region,
    copied,
    instructions,
    is_pure,
    phi,
    replace,
    zero,
)
from ...kernel.tiles import TileSizes
from ...optimise.fast_path import as_multiplication


def speculate(kernel: Kernel, takes_only_read: bool, switches: Mapping[str, str]) -> None:
    """A loop must be free to run twice. So it has no effects, but for those that a launch may turn
    off: `switches` has the condition for that, by their names. In a gathering kernel, the exchanges
    that take a cotangent only read it."""
    sizes = TileSizes(kernel, Objects(kernel))

    def is_quiet(x: Instruction) -> bool:
        is_read = x.opcode == "load" or (takes_only_read and x.operation == "xchg")
        return is_read or is_pure(x) or x.opcode == "phi" or x.name in switches

    def is_due(loop: Loop) -> bool:
        return all(map(is_quiet, instructions(loop.body))) and _would_gain(loop)

    def visit(region: Region) -> None:
        nodes, region[:] = [*region], []
        for node in nodes:
            if isinstance(node, Loop) and is_due(node):
                _in_two_versions(Builder(kernel, region), node, sizes, switches)
                continue
            for inner in () if isinstance(node, Instruction) else node.regions:
                visit(inner)
            region.append(node)

    visit(kernel.body)
    simplify.remove_dead_code(kernel, {x.name for x in kernel if is_quiet(x)} - {*switches})


def _would_gain(loop: Loop) -> bool:
    has_floats = any(x.type in FLOATS for x in loop.results)
    return has_floats and any(_plain(x) is not x for x in instructions(loop.body))


def _in_two_versions(
    build: Builder, loop: Loop, sizes: TileSizes, switches: Mapping[str, str]
) -> None:
    results, fast = loop.results, Builder(build.kernel, [])
    values = _plain_copy(fast, loop, switches)
    tests = [_has_nan(fast, x, sizes[y.name]) for x, y in zip(values, results, strict=True)]
    values.append(Value("i1", _joined(fast, "or", [*filter(None, tests)])))
    if flags := sorted({switches[x.name] for x in instructions(loop.body) if x.name in switches}):
        others = [*(zero(x.type) for x in results), "true"]
        pairs = zip(values, others, strict=True)
        joined = [phi(build.fresh(), x.type, x.name, other) for x, other in pairs]
        fast.region = [If(_joined(build, "and", flags), fast.region, [], joined)]
        values = [Value(x.type, x.name) for x in joined]
    loop.results = [x.but(name=build.fresh()) for x in results]
    triples = zip(results, loop.results, values, strict=False)
    chosen = [phi(x.name, x.type, careful.name, plain.name) for x, careful, plain in triples]
    build.region += [*fast.region, If(values[-1].name, [loop], [], chosen)]


def _plain_copy(build: Builder, loop: Loop, left_out: Container[str]) -> list[Value]:
    """Gives its results."""
    code = copied(build.kernel, [loop], names := dict[str, str]())
    pairs = zip(instructions([loop]), instructions(code), strict=True)
    replace(code, {copy: [_plain(copy)] * (x.name not in left_out) for x, copy in pairs})
    build.region += code
    return [Value(x.type, names[x.name]) for x in loop.results]


def _has_nan(build: Builder, x: Value, size: int) -> str:
    if x.type not in FLOATS:
        return ""
    total = build.value(tiles.call(Kind.SUM, x.type, [x], 1, size, 1)) if size > 1 else x.name
    return build.value(f"fcmp une {x.type} {total}, {total}")


def _joined(build: Builder, operation: str, tests: Sequence[str]) -> str:
    return reduce(lambda a, b: build.value(f"{operation} i1 {a}, {b}"), tests)


def _plain(x: Instruction) -> Instruction:
    """With no strong zeros."""
    if table.primitive_of(x) == "product":
        return parser.instruction(as_multiplication(x))
    if (found := tile_operation(x)) and found.kind is Kind.STRONG_DOT:
        text = tiles.call(Kind.DOT, x.type, found.operands, *found.numbers)
        return parser.instruction(f"{x.name} = {text}")
    return x
