"""Control flow that Enzyme reverses rightly.

Every loop gets one entry and one exit, by a variable that remembers where control was going.
Enzyme reverses a loop with two entries wrongly, and can crash on a jump out of nested loops.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ...._abi.dtypes import FLOATS
from ...intrinsics.table import call
from ...ir import parser
from ...ir.cfg import Edge, back_edges, cycles, edges, entries, exits, is_simple, loops
from ...ir.function import Function
from ...ir.nodes import Instruction, Value
from ...ir.types import is_integer
from ...thread import Thread

_HINTS = "llvm.lifetime", "llvm.assume", "llvm.experimental.noalias", "llvm.stack", "llvm.dbg"


def lower_switches(thread: Thread) -> None:
    thread.optimise("lower_switch")


def drop_hints(thread: Thread) -> None:
    """What only tells the optimiser something, `unreachable` included."""

    def dropped(x: Instruction) -> list[str] | None:
        if x.callee.startswith(_HINTS):
            return []
        return ["ret void"] if x.opcode == "unreachable" else None

    thread.function.rewrite(dropped)


def drop_endless_loops(thread: Thread) -> None:
    """A thread that enters a loop with no exit never ends, so it is never differentiated."""
    function = thread.function
    for loop in [*cycles(function, function.blocks.keys())]:
        if not exits(function, loop):
            heads = entries(function, loop)
            for block in loop:
                del function.blocks[block]
            function.blocks |= {head: [parser.instruction("ret void")] for head in heads}


def structure_loops(thread: Thread) -> None:
    if all(is_simple(thread.function, loop) for loop in loops(thread.function)):
        return
    thread.optimise("register_to_memory")  # with no phis, edges can be moved freely
    _structure(thread.function)
    thread.optimise("sroa", "dead_code_elimination")


def _structure(function: Function, blocks: Collection[str] | None = None) -> None:
    for loop in list(cycles(function, set(function.blocks if blocks is None else blocks))):
        before, heads = set(function.blocks), entries(function, loop)
        if len(heads) > 1:
            heads = [_funnel(function, [e for e in edges(function) if e[1] in heads], heads)]
        outside = before - set(loop)
        inside = _containing(function, heads[0], outside)
        _structure(function, set(inside) - set(heads))
        inside = _containing(function, heads[0], outside)
        if not is_simple(function, inside):
            leaving, again = exits(function, inside), back_edges(function, inside)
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
        blocks[label] = [parser.instruction(line) for line in lines]

    function.entry.insert(0, parser.instruction(f"{variable} = alloca i32"))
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


def zero_undefined_values(thread: Thread) -> None:
    """The reverse pass computes with them, though to no effect."""

    def zero(word: str) -> str:
        return "zeroinitializer" if word in ("undef", "poison") else word

    thread.function.rewrite(lambda x: None if x.opcode == "shufflevector" else [x.with_words(zero)])


def close_loops(thread: Thread) -> None:
    """LLVM's loop-closed form, in which a value leaves a loop only through a phi."""
    thread.optimise("loop_simplify", "lcssa")


def tape_loop_results(thread: Thread) -> None:
    """Asked to recompute a value that has left a loop, Enzyme may read its tape for that
    loop at an undefined iteration. Or it tapes the value anew in each pass of a later loop. So each
    goes through a call that cannot be repeated, and is taped once. It needs closed loops."""
    function, opaque = thread.function, thread.opaque
    every = [*loops(function)]
    for block in sorted({target for loop in every for _, target in exits(function, loop)}):
        code = function.blocks[block]
        count = sum(x.opcode == "phi" for x in code)
        for i, x in enumerate(code[:count]):
            value = Value(x.type, function.fresh())
            if x.type in FLOATS:
                line = f"{x.name} = {call('taped', [value])}"
            elif is_integer(x.type):
                line = opaque.hide(Instruction(x.name, "freeze", x.type, (value,)), "once")
            else:
                continue
            code[i] = x.but(name=value.name)
            code.insert(count, parser.instruction(line))


def hide_exit_tests(thread: Thread) -> None:
    """Enzyme rewrites a 64-bit counter's `j < n` as `j != n`. That never ends a do-while with
    n = 0, and is wrong if n changes. A counter with a step other than 1 is safe from it."""
    function, opaque = thread.function, thread.opaque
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
