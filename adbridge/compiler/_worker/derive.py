"""Enzyme's part. Each step doubles a function's pointers: all values, then all their shadows.

The result has the GPU's form, in which threads add to a gradient atomically.
"""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

from . import NoDerivative, ir, primitives, ssa, sums
from .body import KEEP_SIMPLE, NAME, Body, unaliased
from .legalise import control, products
from .legalise.objects import Objects
from .legalise.opaque import INACTIVE
from .legalise.pipeline import Legal
from .thread import HEAP
from .toolchain import enzyme, enzyme_refusal

_ZERO = "%adbridge.zero."
"""With a float type after it, a parameter that is 0 and that Enzyme takes to be active."""
_MODES = {"vjp": "__enzyme_autodiff", "jvp": "__enzyme_fwddiff"}


def differentiate(body: Body, legal: Legal, job: dict[str, Any], folder: Path) -> tuple[str, str]:
    """The IR, still in primitives, and the name of the function that has every step applied."""
    name, leaves, steps = NAME, job["leaves"], job["steps"]

    def activity(i: int) -> str:
        unneeded = steps == ["vjp"] and i < len(leaves) and leaves[i]["written"]
        unneeded = unneeded and i not in legal.read and not legal.runtime_activity
        return "enzyme_const" if not legal.active[i] else f"enzyme_dup{'noneed' * unneeded}"

    activities = [*map(activity, range(len(legal.active)))]
    # So that Enzyme need not store what it can load again. Across a barrier, shadows change too.
    noalias = unaliased(job, body.barriers) + [False] * len(body.shared)
    types = [
        f'"enzyme_type"="{{[-1]:Pointer, [-1,-1]:Float@{kind}}}"' if kind and active else ""
        for kind, active in zip(legal.floats, legal.active, strict=True)
    ]
    text = ir.without_lines(body.text)
    for number, rule in enumerate(body.rules):
        table = {2: "derivative", 3: "gradient"}[len(rule)]
        entries = ", ".join(f'ptr @"{part}"' for part in rule)
        text += f"@__enzyme_register_{table}_{number} = global [{len(rule)} x ptr] [{entries}]\n"
    for number, step in enumerate(steps):
        attributes = [f"{'noalias' * on} {types[i % len(types)]}" for i, on in enumerate(noalias)]
        function = ssa.functions(text)[name]
        objects = Objects(function, body.roots[1:])
        sources = zip(function.parameters, legal.active * 2**number, strict=True)
        active = objects.active([parameter for parameter, on in sources if on])
        if step == "vjp":
            text = ir.with_declarations(text, products.DECLARATIONS)
            sums.widen_running_totals(function, active, f"{_ZERO}double")
            products.expose(function, active)
            control.hide_recurrences(function, active, _ZERO)
            _mark_stores(objects)
        # Enzyme's own trip counts may subtract addresses, which a next step would take as active.
        function.rewrite(lambda x: [body.opaque.hide(x)] if x.opcode.startswith("ptrto") else None)
        _annotate(function, attributes)
        _settle_activity(function, active)
        text = ir.replace(text, name, str(function))
        text = body.opaque.declare(primitives.declare(text, with_rules=True))
        text = re.sub(
            r"^declare .*@adbridge_(id|any_working)\(.*", rf"\g<0> {INACTIVE}", text, flags=re.M
        )
        inner, name = name, f"adbridge_step{number}"
        noalias += [not body.barriers and flag for flag in noalias]
        text += _step(inner, name, activities * 2**number, step, legal.runtime_activity)
        text, printed = enzyme(text, folder)
        if not text:
            raise NoDerivative(enzyme_refusal(printed))
        text = ir.flatten(primitives.define_rules(text), [name], "sroa", "aggressive_dce")
        if step == "vjp":
            function = ssa.functions(text)[name]
            if any(map(_reads_undefined, function)):
                raise NoDerivative("Enzyme loses track of a loop in it. Simplify its nested loops")
            products.restore(function)
            _free_outgrown(function)
            text = ir.replace(text, name, str(function))
            text = ir.with_declarations(body.declare(text), HEAP)
    text = ir.edit(text, name, _exchange_marked) if "vjp" in steps else text
    return body.opaque.define(text), name


def _annotate(function: ssa.Function, attributes: list[str]) -> None:
    """Tell Enzyme what each access moves, which is what its type says. It reads that from alias
    tags; each type has a root of its own, so the tags say nothing about aliasing."""

    def tagged(x: ssa.Instruction) -> list[ssa.Instruction]:
        kept = {}
        # Zero bits fit any type; Enzyme clears a struct's shadow with them, field by field.
        if x.opcode in ("load", "store") and x.type != "half" and x.operands[0].name != "0":
            name = "int" if ssa.is_integer(x.type) else "any pointer" if x.type == "ptr" else x.type
            kind = f'!{{!"{name}", !{{!"root of {name}"}}, i64 0}}'
            kept["tbaa"] = f"!{{{kind}, {kind}, i64 0}}"
        return [ssa.Instruction(x.name, x.opcode, x.text, kept)]

    function.rewrite(tagged)
    function.head = function.plain_head(attributes, KEEP_SIMPLE)


def _settle_activity(function: ssa.Function, active: set[str]) -> None:
    """Enzyme mishandles a rule of which only some operands are active. So a call of a primitive is
    either marked inactive, or an active zero, a new parameter, is added to each of its operands.
    The optimiser removes those sums later."""

    def settled(x: ssa.Instruction) -> list[str] | None:
        if not (name := primitives.primitive_of(x)):
            return None
        if x.name not in active:
            return [f'{x.name} = {primitives.call(name, x.operands)} "enzyme_inactive"']
        given = [ssa.Value(x.type, function.fresh()) for _ in x.operands]
        lines = []
        for new, old in zip(given, x.operands, strict=True):
            if math.isnan(primitives.number_of(old.name) or 0):  # the sum would be folded to it
                lines.append(f"{new.name}.nan = {primitives.call('sign', [old])}")
                old = ssa.Value(old.type, f"{new.name}.nan")
            lines.append(f"{new.name} = fadd {old}, {_ZERO}{x.type}")
        return [*lines, f"{x.name} = {primitives.call(name, given)}"]

    function.rewrite(settled)
    zeros = "".join(f", {kind} {_ZERO}{kind}" for kind in ssa.FLOATS)
    function.head = f"{zeros}) ".join(function.head.rsplit(") ", 1))


def _mark_stores(objects: Objects) -> None:
    """The reverse of a store reads the shadow and zeroes it. Where a warp's threads all store the
    same value, each would read it first, and count the gradient again. `volatile`, which no kernel
    here has of its own, passes on to those two steps, so that they can be found and made one."""
    function = objects.function

    def marked(x: ssa.Instruction) -> list[str] | None:
        if x.opcode != "store" or x.type not in ssa.FLOATS:
            return None
        local = objects(x.operands[1].name).isdisjoint(function.parameters)
        return None if local else [f"store volatile {x.text}"]

    function.rewrite(marked)


def _reads_undefined(x: ssa.Instruction) -> bool:
    """Enzyme was given no undefined value, so one in an address or a sum is its own mistake."""
    return x.opcode in ("getelementptr", "load", "br", "icmp", "fadd", "fmul") and any(
        operand.name in ("undef", "poison") for operand in x.operands
    )


def _free_outgrown(function: ssa.Function) -> None:
    """For a loop of unknown length, Enzyme copies the stored values to ever larger buffers, in a
    block named `grow`. In a GPU's module it leaves out freeing the old one."""
    for label, code in function.blocks.items():
        fresh = {x.name for x in code if x.callee == "malloc" and label.startswith("%grow")}
        for x in [x for x in code if x.callee.startswith("llvm.memcpy")]:
            if x.operands[0].name in fresh:
                release = ssa.Instruction.parse(f"call void @free({x.operands[1]})")
                code.insert(code.index(x) + 1, release)


def _exchange_marked(function: str) -> str:
    pair = re.compile(
        rf"= load volatile (\w+), ptr ({ir.NAME}), (align \d+).*\n((?: .*\n)*?)"
        r" +store volatile \1 (0\.0+e\+00|0xH0000), ptr \2,.*\n"
    )
    while pair.search(function):
        function = pair.sub(r"= atomicrmw xchg ptr \2, \1 \5 monotonic, \3\n\4", function)
    if "load volatile" in function:
        raise NoDerivative("the reverse of one of its stores cannot be made atomic")
    return function.replace("store volatile", "store")


def _step(inner: str, outer: str, activities: list[str], step: str, runtime_activity: bool) -> str:
    count = len(activities)
    given = ['metadata !"enzyme_runtime_activity"'] * runtime_activity
    for i, activity in enumerate(activities):
        given += [f'metadata !"{activity}"', f"ptr %p{i}"]
        given += [] if activity == "enzyme_const" else [f"ptr %p{count + i}"]
    for kind in ssa.FLOATS:
        zero = f"{kind} -0.0"
        given += [zero] if step == "vjp" else ['metadata !"enzyme_dup"', zero, zero]
    return f"""
declare void @{_MODES[step]}(...)
@llvm.used = appending global [1 x ptr] [ptr @{outer}], section "llvm.metadata"
define void @{outer}({", ".join(f"ptr %p{i}" for i in range(2 * count))}) {{
  call void (...) @{_MODES[step]}(ptr @{inner}, {", ".join(given)})
  ret void
}}
"""
