"""Makes `product` nearly free.

A product differs from a multiplication only where that gives NaN, and a NaN spreads through all the
sums and products after it. So each stretch of such arithmetic runs with plain multiplications. Only
if one of its results is NaN does it run again, carefully. Its stores wait until that is known.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from .legalise.objects import UNKNOWN, Objects
from .primitives import SUFFIX, call, number_of, primitive_of
from .ssa import FLOATS, Function, Instruction

ANY = "adbridge_any"
"""Whether a condition holds in any lane; for one thread, the condition itself."""
DECLARATION = f"declare i1 @{ANY}(i1) nounwind willreturn memory(none)\n"
_LINEAR = "fadd", "fsub", "fneg", "select", "fpext", "fptrunc"
_RARELY = {"prof": '!{!"branch_weights", i32 1, i32 2000}'}


def fold_constants(function: Function) -> None:
    """Products with a constant need no care, and those with the tangent of a constant vanish.
    So do the zeros that Enzyme starts its sums with; the kernel's own sums have a flag."""
    values: dict[str, str] = {}

    def folded(x: Instruction) -> list[str | Instruction]:
        x = x.renamed(values)
        name = primitive_of(x) or x.opcode
        if name not in ("product", "fadd", "identity", "kept") or x.type not in FLOATS:
            return [x]
        numbers = [number_of(v.name) for v in x.operands]
        if name == "product" and 0 in numbers:
            values[x.name] = "0.0"
        elif name in ("identity", "kept"):
            values[x.name] = x.operands[0].name
        elif name == "fadd" and 0 in numbers and "contract" not in x.text:
            values[x.name] = x.operands[1 - numbers.index(0)].name
        elif name == "product" and any(n is not None and math.isfinite(n) for n in numbers):
            return [f"{x.name} = {call('mul', x.operands)}"]
        return [x]

    function.rewrite(folded)
    function.substitute(values)


def add(function: Function, lanes: bool) -> None:
    objects, users = Objects(function), function.users()
    stretch: dict[str, Instruction] = {}
    waiting: list[Instruction] = []

    def version(x: Instruction, which: str) -> Instruction:
        y = x.renamed({name: _name(name, which) for name in stretch})
        if which == "fast" and primitive_of(x) == "product":
            return Instruction.parse(f"{_name(x.name, which)} = {call('mul', y.operands)}")
        return Instruction(_name(x.name, which), y.opcode, y.text)

    def slow_path(t: str) -> Iterator[str | Instruction]:
        """Its inputs pass a fence. If it shared work with the fast path, that would have to keep
        every intermediate value, and could fuse nothing."""
        given = {v for x in stretch.values() for v in x.operands if v.name not in stretch}
        fenced = {}
        for n, v in enumerate(sorted(v for v in given if v.type in FLOATS and v.name[0] == "%")):
            fenced[v.name] = f"{t}.input{n}"
            yield f"{t}.input{n} = call {v.type} @llvm.arithmetic.fence.{SUFFIX[v.type]}({v})"
        yield from (version(x, "slow").renamed(fenced) for x in stretch.values())

    def finish() -> Iterator[str | Instruction]:
        inside = set(stretch.values())
        results = [x for x in stretch.values() if not inside.issuperset(users[x.name])]
        t, odd = function.fresh(), "false"
        reaches_result: set[Instruction] = set()  # a NaN there shows in a later result
        for x in reversed(stretch.values()):
            later = [y for y in users[x.name] if y in inside and y.opcode != "select"]
            if any(y in results or y in reaches_result for y in later):
                reaches_result.add(x)
        for n, x in enumerate(x for x in results if x not in reaches_result):
            yield f"{t}.nan{n} = fcmp uno {x.type} {_name(x.name, 'fast')}, 0.0"
            yield f"{t}.odd{n} = or i1 {t}.nan{n}, {odd}"
            odd = f"{t}.odd{n}"
        if results:
            yield f"{t} = call i1 @{ANY}(i1 {odd})" if lanes else f"{t} = or i1 {odd}, false"
            yield from (f"br label {t}.test", f"{t}.test:")
            yield Instruction("", "br", f"i1 {t}, label {t}.slow, label {t}.done", _RARELY)
            yield f"{t}.slow:"
            yield from slow_path(t)
            yield from (f"br label {t}.done", f"{t}.done:")
        for x in results:
            fast, slow = (_name(x.name, which) for which in ("fast", "slow"))
            yield f"{x.name} = phi {x.type} [ {fast}, {t}.test ], [ {slow}, {t}.slow ]"
        yield from waiting
        stretch.clear()
        waiting.clear()

    def split(x: Instruction) -> list[str | Instruction]:
        name, follows = primitive_of(x), not stretch.keys().isdisjoint(x.uses)
        linear = x.type in FLOATS and (x.opcode in _LINEAR or name == "mul")
        if name == "product" or (follows and linear):
            stretch[x.name] = x
            return [version(x, "fast")]
        if follows and x.stored and not (x.name and users[x.name]):
            waiting.append(x)
            return []
        if x.address:
            here, touched = (
                objects(x.address),
                {o for y in waiting for o in objects(y.address or "")},
            )
            ends = bool(waiting) and (UNKNOWN in here | touched or not here.isdisjoint(touched))
        else:
            ends = not x.name or x.callee == "malloc"  # a branch, or a call with an effect
        return [*finish(), x] if stretch and (follows or ends) else [x]

    function.rewrite(split)


def _name(name: str, which: str) -> str:
    plain = name[1:].strip('"')
    return f'%"{plain} {which}"'
