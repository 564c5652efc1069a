"""Loops that Enzyme reverses rightly.

Every loop gets one entry and one exit, by a variable that remembers where control was going.
Enzyme reverses a loop with two entries wrongly, and can crash on a jump out of nested loops.
For `structure`, the function must have no phis and no switches, so that edges can be moved freely.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from ..primitives import call
from ..ssa import FLOATS, Function, Instruction, Value, closure, is_integer
from .opaque import Opaque

Edge = tuple[str, str]


def cycles(function: Function, blocks: Collection[str]) -> Iterator[list[str]]:
    """The strongly connected parts of these blocks: the outermost loops among them."""
    onward = {b: [t for t in function.blocks[b][-1].targets if t in blocks] for b in blocks}
    back: dict[str, list[str]] = {b: [] for b in blocks}
    for b, targets in onward.items():
        for target in targets:
            back[target].append(b)
    placed: set[str] = set()
    for b in [b for b in function.blocks if b in blocks]:
        if b not in placed and b in (after := closure(onward[b], onward.__getitem__)):
            placed |= (loop := after & closure([b], back.__getitem__))
            yield [member for member in function.blocks if member in loop]


def edges(function: Function) -> list[Edge]:
    return [(b, t) for b, code in function.blocks.items() for t in dict.fromkeys(code[-1].targets)]


def entries(function: Function, loop: Collection[str]) -> list[str]:
    return [*dict.fromkeys(t for b, t in edges(function) if t in loop and b not in loop)]


def exits(function: Function, loop: Collection[str]) -> list[Edge]:
    return [(b, t) for b, t in edges(function) if b in loop and t not in loop]


def loops(function: Function, blocks: Collection[str] | None = None) -> Iterator[list[str]]:
    """All loops, each before those inside it."""
    for loop in cycles(function, set(function.blocks if blocks is None else blocks)):
        yield loop
        yield from loops(function, set(loop) - set(entries(function, loop)[:1] or loop))


def _back_edges(function: Function, loop: Collection[str]) -> list[Edge]:
    heads = entries(function, loop)
    return [(b, t) for b, t in edges(function) if t in heads and b in loop]


def is_simple(function: Function, loop: Collection[str]) -> bool:
    """Whether it has one entry, and at most one exit, which is at its start or at its end."""
    heads, again = entries(function, loop), _back_edges(function, loop)
    leaving = [b for b, _ in exits(function, loop)]
    return len(heads) == 1 and leaving in ([], heads, [again[0][0]] * (len(again) == 1))


def drop_endless(function: Function) -> None:
    """A thread that enters a loop with no exit never ends, so it is never differentiated."""
    for loop in [*cycles(function, function.blocks.keys())]:
        if not exits(function, loop):
            heads = entries(function, loop)
            for block in loop:
                del function.blocks[block]
            function.blocks |= {head: [Instruction.parse("ret void")] for head in heads}


def structure(function: Function, blocks: Collection[str] | None = None) -> None:
    for loop in list(cycles(function, set(function.blocks if blocks is None else blocks))):
        before, heads = set(function.blocks), entries(function, loop)
        if len(heads) > 1:
            heads = [_funnel(function, [e for e in edges(function) if e[1] in heads], heads)]
        outside = before - set(loop)
        inside = _containing(function, heads[0], outside)
        structure(function, set(inside) - set(heads))
        inside = _containing(function, heads[0], outside)
        if not is_simple(function, inside):
            leaving, again = exits(function, inside), _back_edges(function, inside)
            _funnel(function, again + leaving, [*heads, *dict.fromkeys(t for _, t in leaving)])


def _containing(function: Function, head: str, outside: Collection[str]) -> list[str]:
    """The loop's blocks, with those that funnels have added to it."""
    found = cycles(function, function.blocks.keys() - set(outside))
    return next(loop for loop in found if head in loop)


def _funnel(function: Function, moved: Sequence[Edge], targets: Sequence[str]) -> str:
    """Lead the edges through one new block, which sends each on to its target."""
    variable, blocks = function.fresh(), function.blocks
    tests = [f"{variable}.test{i}" for i in range(len(targets) - 1)]

    def add(label: str, *lines: str) -> None:
        blocks[label] = [Instruction.parse(line) for line in lines]

    function.entry.insert(0, Instruction.parse(f"{variable} = alloca i32"))
    for n, (block, target) in enumerate(moved):
        note = f"store i32 {targets.index(target)}, ptr {variable}"
        add(f"{variable}.edge{n}", note, f"br label {tests[0]}")
        blocks[block][-1] = blocks[block][-1].renamed({target: f"{variable}.edge{n}"})
    for i, (test, otherwise) in enumerate(zip(tests, [*tests[1:], targets[-1]], strict=True)):
        add(
            test,
            f"{test}.goal = load i32, ptr {variable}",
            f"{test}.here = icmp eq i32 {test}.goal, {i}",
            f"br i1 {test}.here, label {targets[i]}, label {otherwise}",
        )
    return tests[0]


def hide_recurrences(function: Function, active: Collection[str], zero: str) -> None:
    """Enzyme has short cuts for a loop's `a = c ? b : a` and `a /= b`, which are wrong if the loop
    also uses each `a`. Adding `zero`, followed by the float type, hides the pattern."""
    known, users = function.definitions(), function.users()
    around = {x: set(loop) for loop in loops(function) for b in loop for x in function.blocks[b]}
    home = {x: block for block, code in function.blocks.items() for x in code}

    def hidden(x: Instruction) -> list[str | Instruction] | None:
        if x.opcode not in ("select", "fdiv") or x.name not in active or x not in around:
            return None
        phis = [known[n] for n in x.uses if n in active and n in known and known[n].opcode == "phi"]
        phis = [phi for phi in dict.fromkeys(phis) if x.name in phi.uses]
        others = [
            y
            for y in users[x.name]
            if y not in phis and (y.name in active or y.stored)
            if any(home[y] in around.get(phi, ()) for phi in phis)
        ]
        if x.opcode == "select" and not others and len(phis) == 1:
            return None  # a plain running maximum, for which the short cut stores nothing
        names = {phi.name: function.fresh() for phi in phis}
        sums = [f"{new} = fadd {x.type} {old}, {zero}{x.type}" for old, new in names.items()]
        return [*sums, x.renamed(names)]

    function.rewrite(hidden)


def keep_results(function: Function, opaque: Opaque) -> None:
    """Asked to recompute a value that has left a loop, Enzyme may read what it stored for that
    loop at an undefined pass. So each integer, and each float that leaves nested loops, goes
    through a call that cannot be repeated, and is stored. It needs loop-closed form."""
    every = [*loops(function)]
    nests = [loop for loop in every if any(set(inner) < set(loop) for inner in every)]
    after_nests = {target for nest in nests for _, target in exits(function, nest)}
    for block in sorted({target for loop in every for _, target in exits(function, loop)}):
        code = function.blocks[block]
        count = sum(x.opcode == "phi" for x in code)
        for i, x in enumerate(code[:count]):
            value = Value(x.type, function.fresh())
            if x.type in FLOATS and block in after_nests:
                line = f"{x.name} = {call('kept', [value])}"
            elif is_integer(x.type):
                line = opaque.hide(Instruction(x.name, "freeze", str(value)), "once")
            else:
                continue
            code[i] = Instruction(value.name, "phi", x.text)
            code.insert(count, Instruction.parse(line))


def hide_exit_tests(function: Function, opaque: Opaque) -> None:
    """Enzyme rewrites a 64-bit counter's `j < n` as `j != n`. That never ends a do-while with
    n = 0, and is wrong if n changes. A counter with a step other than 1 is safe from it."""
    known = function.definitions()

    def strides(name: str) -> bool:
        x = known.get(name)
        if not x or x.opcode != "add" or any(v.name in ("1", "-1") for v in x.operands):
            return False
        return any(name in known[n].uses for n in x.uses if n in known and known[n].opcode == "phi")

    branches = (
        function.blocks[b][-1] for loop in loops(function) for b, _ in exits(function, loop)
    )
    tests = {known.get(branch.operands[0].name) for branch in branches if branch.operands}

    def hidden(x: Instruction) -> list[str] | None:
        if x not in tests or x.opcode != "icmp" or x.operation in ("eq", "ne"):
            return None
        safe = x.operands[0].type != "i64" or any(strides(v.name) for v in x.operands)
        return None if safe else [opaque.hide(x)]

    function.rewrite(hidden)
