"""A kernel's `__shared__` variables, from clang's globals to parameters of the thread."""

from __future__ import annotations

import re
from dataclasses import dataclass

from . import ir, primitives, ssa
from .legalise.objects import scalars_of


@dataclass
class Shared:
    """A `__shared__` variable. All `extern` ones are one, which has no size."""

    name: str
    bytes: int | None
    scalars: set[str]
    """The scalar types in its declaration."""
    item_bytes: int


def name_uses(text: str, shared: list[Shared]) -> str:
    """Each use of a `__shared__` variable becomes a call that gives its address. The optimiser then
    cannot assume that it may be read at any time, or that no other thread writes to it."""
    use = re.compile(rf"call [^@\n]*@llvm\.threadlocal\.address\.p0\([^@]*({ir.NAME})\)( #\d+)?")
    if not (names := dict.fromkeys(found[1] for found in use.finditer(text))):
        return text
    module, layout = ir.parse(text), ir.host_machine().target_data
    variables = {variable.name: variable for variable in module.global_variables}
    numbers: dict[str, int] = {}
    for name in names:
        variable = variables[name[1:].strip('"')]
        kind = variable.global_value_type
        item = re.sub(r"\[\d+ x |\]", "", str(kind).partition(" = ")[0])
        one = Shared(_plain_name(variable.name), None, set(), max(ir.bytes_of(item, text), 1))
        if not variable.is_declaration:
            one.bytes = layout.get_abi_size(kind)
            one.scalars = scalars_of(item, text)
        same = [i for i, known in enumerate(shared) if known.bytes is one.bytes is None]
        numbers[name] = same[0] if same else len(shared)
        shared += [] if same else [one]
    text = use.sub(lambda found: f"call ptr @adbridge_shared(i32 {numbers[found[1]]})", text)
    return f"{text}declare ptr @adbridge_shared(i32) {primitives.PURE}\n"


def _plain_name(symbol: str) -> str:
    """A variable's own name, which ends its mangled one."""
    for found in re.finditer(r"(?<!\d)\d+", symbol) if symbol.startswith("_Z") else ():
        end = found.end() + int(found[0])
        if end <= len(symbol) and re.fullmatch(r"E?(_\d|__\d+_)?", symbol[end:]):
            return symbol[found.end() : end]
    return symbol


def as_parameters(function: ssa.Function, shared: list[Shared]) -> list[Shared]:
    """Adds a parameter for each that is still used, and gives those."""
    calls = [x for x in function if x.callee == "adbridge_shared"]
    first = len(function.parameters)
    names: dict[str, str] = {}

    def addressed(x: ssa.Instruction) -> list[str] | None:
        if x not in calls:
            return None
        # The optimiser may have merged the calls of two branches into one with a choice of numbers.
        chosen, lines = f"%adbridge_p{first + used.index(possible[x][0])}", []
        for number in possible[x][1:]:
            t = function.fresh()
            other = f"%adbridge_p{first + used.index(number)}"
            lines += [f"{t}.is = icmp eq {x.operands[0]}, {number}"]
            lines += [f"{t} = select i1 {t}.is, ptr {other}, ptr {chosen}"]
            chosen = t
        names[x.name] = chosen
        return lines

    known = [x.operands[0].name for x in calls]
    possible = {
        x: [int(n)] if n.isdigit() else [*range(len(shared))]
        for x, n in zip(calls, known, strict=True)
    }
    used = sorted({number for numbers in possible.values() for number in numbers})
    function.rewrite(addressed)
    function.substitute(names)
    function.parameters += [f"%adbridge_p{first + i}" for i in range(len(used))]
    return [shared[number] for number in used]
