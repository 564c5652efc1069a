"""A derivative on tiles as a Python module for Triton."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ...._abi.dtypes import DTYPES
from ...._abi.jobs import Code, TileCode, TileGathers, TilePart
from ... import footprint
from ...analysis.indices import Slicer
from ...intrinsics.table import primitive_of
from ...intrinsics.tiles import helper
from ...ir.module import Module
from ...ir.nodes import Instruction
from ...ir.types import size_of
from ...kernel.induction import count_iterations
from ...kernel.lower import lower
from ...kernel.nodes import Builder, Kernel, Loop, Region, copied, is_pure, substitute, walk
from ...kernel.tiles import TileSizes
from ...thread import Thread
from ...tiles.simplify import simplify_tiles
from .arithmetic import elementwise
from .gathers import gathering, numbers
from .helpers import helpers_for
from .memory import ALIGNMENT, Memory
from .speculation import speculate
from .statements import Body, Names
from .sums import find_parts
from .syntax import Expression, NoTileForm, dtype, literal, spread

_WIDTH = 100


def emit(thread: Thread, kernel: Kernel, facts: Code, name: str) -> tuple[TileCode, dict[int, str]]:
    """It uses the thread and its kernel up. `facts` are those of the derivative's CUDA C++. Also
    gives the parameters' names, by slot."""
    kernel.fresh, thread.footprint = thread.function.fresh, facts.footprint._replace(allocations=())
    thread.stages.begin("print_triton")
    if thread.activity.needs_runtime_activity:
        raise NoTileForm("a pointer is chosen between two arrays")
    _tidy(thread, kernel)
    usual = replace(kernel, body=copied(kernel, kernel.body, {}, False))
    if not thread.is_for_people:
        speculate(usual, False, {})
    text, name, parameters, slots, body = _printed(thread, usual, name, {})
    memory = body.memory
    _record_allocations(thread, kernel, body.sizes)
    code = replace(
        facts,
        source=text,
        used=frozenset(memory.accesses),
        written=memory.written,
        only_added=memory.only_added,
        only_exchanged=memory.only_exchanged,
        long_sums=tuple(x for x in facts.long_sums if x.slot in memory.only_added),
        footprint=thread.footprint,
    )
    gathers = _gathers(thread, kernel, name, body) if _can_repeat(thread, kernel, memory) else None
    return TileCode(code, name, slots, tuple(sorted(memory.guarded)), gathers), parameters


class _Printed(NamedTuple):
    text: str
    name: str
    parameters: dict[int, str]
    slots: tuple[int, ...]
    body: Body


def _printed(thread: Thread, kernel: Kernel, name: str, numbers: Mapping[int, str]) -> _Printed:
    names, combiners = Names(), dict[int, str]()
    name, parameters = names.new(name), _parameters(thread, names)

    def combiner(number: int, results: int) -> str:
        combiners[number] = _combiner(thread, number, results)
        return f"combine_{number}"

    body = Body(thread, kernel, names, parameters, combiner, numbers)
    memory, has_tapes = body.memory, any(x.callee == "malloc" for x in kernel)
    slots = [slot for slot in parameters if slot in memory.accesses or thread.is_for_people]
    declared = [parameters[slot] + _annotation(thread, slot) for slot in slots]
    declared += [f"size_{at}: tl.int64" for at in sorted(memory.guarded)]
    if numbers:  # all programs share its scratch
        declared += ["scratch", *(f"{x}: tl.int32" for x in numbers.values() if x.islower())]
    elif has_tapes:
        declared += ["scratch", "scratch_bytes: tl.int64"]
    declared += [
        f"{word}_{axis}: tl.int32"
        for word in ("first", "programs")
        for axis in range(3)
        if body.has_waves
    ]
    lines = [
        "@triton.jit",
        *_head(name, declared),
        *(_SCRATCH[-1 if numbers else 0 :] if has_tapes else ()),
        *(body.lines or ["    pass"]),
    ]
    text = "\n\n\n".join([*combiners.values(), "\n".join(lines)])
    imports = "import triton\nimport triton.language as tl"
    imports += "\nfrom triton.language.extra import libdevice" * ("libdevice." in text)
    text = "\n\n\n".join([imports, *helpers_for(text), text]) + "\n"
    thread.stages.dump(text, "py")
    return _Printed(text, name, parameters, tuple(slots), body)


def _can_repeat(thread: Thread, kernel: Kernel, memory: Memory) -> bool:
    """Whether it is a pullback that only takes cotangents, and adds to gradients."""
    instance, program = thread.instance, thread.instance.source.triton
    if instance.steps != ("vjp",) or thread.is_for_people or not program or program.may_overlap:
        return False
    only_reads = all(is_pure(x) or x.address or x.opcode == "phi" for x in kernel)
    return only_reads and memory.written <= memory.only_added | memory.only_exchanged


def _gathers(thread: Thread, kernel: Kernel, name: str, usual: Body) -> TileGathers | None:
    """The thread's function is the kernel, lowered."""
    slicer = Slicer(thread.module, thread.function, thread.scalar_parameters)
    if not (parts := find_parts(kernel, usual.sizes, slicer)):
        return None
    memory, described = usual.memory, []
    for part in parts:
        slots = tuple(memory.slot_of(x.operands[0].name) for x in part.sums)
        sizes = (usual.sizes[x.name] * size_of(x.result_type) for x in part.saved.values())
        saved = sum(size + -size % ALIGNMENT for size in sizes)
        described.append(TilePart(slots, tuple(sorted(part.keys)), part.counts, saved))
    sole = tuple(slot for slot in sorted(memory.only_added) if len(memory.accesses[slot]) == 1)
    found = _printed(thread, gathering(kernel, parts), name, numbers(parts))
    assert found.body.memory.accesses.keys() == memory.accesses.keys()
    return TileGathers(found.text, tuple(slicer.nodes), tuple(described), sole)


_SCRATCH = (
    "    program = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)",
    "    scratch += (program * tl.num_programs(0) + tl.program_id(0)) * scratch_bytes",
    "    used = tl.full([], 0, tl.int64)",
)


def _tidy(thread: Thread, kernel: Kernel) -> None:
    """It drops the copies, and has Triton count each loop that it can."""
    if "vjp" not in thread.instance.steps:
        count_iterations(kernel)
    copies: dict[str, str] = {}

    def visit(region: Region) -> None:
        for at, node in enumerate(region):
            if isinstance(node, Instruction):
                region[at] = x = thread.opaque.revealed(node)
                if x.opcode == "freeze" or primitive_of(x) in ("identity", "carry"):
                    copies[x.name] = x.operands[0].name
                continue
            if isinstance(node, Loop):
                node.again *= not node.count or node.is_reversed
                steady = (x for x in node.carried if x.operands[1].name == x.name)
                copies.update((x.name, x.operands[0].name) for x in steady)
            for inner in node.regions:
                visit(inner)

    visit(kernel.body)
    for name in copies:  # each comes after its source
        copies[name] = copies.get(copies[name], copies[name])
        if name in kernel.labels:
            kernel.labels.setdefault(copies[name], kernel.labels[name])
    substitute(kernel.body, copies)
    simplify_tiles(kernel)


def _parameters(thread: Thread, names: Names) -> dict[int, str]:
    """Each argument, and then its shadows."""
    instance, found = thread.instance, {}
    for at, arg in enumerate(instance.args):
        for number in range(instance.slots.sets if thread.activity.is_active[at] else 1):
            found[instance.slots.slot(number, at)] = names.new(
                "d_" * bool(number) + arg.declared.name
            )
    return found


def _annotation(thread: Thread, slot: int) -> str:
    if (arg := thread.instance.arg_at(slot)).is_array:
        return ""
    kind = "i1" if arg.dtype == "bool" else DTYPES[arg.dtype].llvm
    return f": {dtype(kind, arg.dtype.startswith('u'))}"


def _head(name: str, declared: list[str]) -> list[str]:
    lines = [f"def {name}("]
    for one in (f"{text}, " for text in declared):
        lines += ["    "] * (len(lines[-1] + one) > _WIDTH)
        lines[-1] += one
    return [*(line.rstrip() for line in lines[:-1]), lines[-1].removesuffix(", ") + "):"]


def _combiner(thread: Thread, number: int, results: int) -> str:
    """The function that a reduction or a scan combines with."""
    module = Module(thread.helpers)
    functions = [module.functions[helper(number, at)] for at in range(results)]
    given = [Expression(f"p{at}", x.type) for at, x in enumerate(functions[0].parameters)]
    lines, returned = ["@triton.jit", f"def combine_{number}({', '.join(map(str, given))}):"], []
    for function in functions:
        values = dict(zip(function.parameter_names, given, strict=True))
        for x in function:
            operands = [values.get(v.name) or literal(v) for v in x.operands]
            if x.opcode == "ret":
                returned.append(spread(operands[0], ()).text)
            elif is_pure(x) and x.operands:
                value = spread(elementwise(x, operands, {}), ())
                values[x.name] = Expression(f"v{len(lines) - 1}", value.type)
                lines.append(f"    {values[x.name]} = {value}")
            elif x.opcode != "br" or x.operands:
                raise NoTileForm("the function of a reduction or a scan has a branch")
    return "\n".join([*lines, f"    return {', '.join(returned)}"])


def _record_allocations(thread: Thread, kernel: Kernel, sizes: TileSizes) -> None:
    """A whole program's."""
    for region in (
        kernel.body,
        *(r for x in [*walk(kernel.body)] for r in getattr(x, "regions", ())),
    ):
        nodes, region[:] = [*region], []
        for x in nodes:
            if isinstance(x, Instruction) and x.callee == "malloc":
                size = Builder(kernel, region).value(f"mul {x.operands[0]}, {sizes.held(x.name)}")
                x = x.with_operand(0, size)
            region.append(x)
    lower(kernel, thread.function)
    footprint.record_allocations(thread)
