"""Control flow that can be structurised: two-way branches, and one entry to each loop."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..ir import parser
from ..ir.cfg import Edge, cycles, edges, entries, exits, loops
from ..ir.function import Function
from ..ir.nodes import UNDEFINED, Instruction
from ..thread import Thread

_HINTS = "llvm.lifetime", "llvm.assume", "llvm.experimental.noalias", "llvm.stack", "llvm.dbg"


def lower_switches(thread: Thread) -> None:
    thread.optimise("lower_switch")


def drop_hints(thread: Thread) -> None:
    """What only tells the optimiser something, `unreachable` included. So does `free`, as a
    thread's storage lasts until it ends; and a reverse sweep may still read it."""

    def dropped(x: Instruction) -> list[str] | None:
        if x.callee.startswith(_HINTS) or x.callee == "free":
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


def give_loops_one_entry(thread: Thread) -> None:
    """A `goto` into a loop goes to a new header, and a variable remembers where it was going."""
    if all(len(entries(thread.function, loop)) == 1 for loop in loops(thread.function)):
        return
    thread.optimise("register_to_memory")  # with no phis, edges can be moved freely
    _make_reducible(thread.function, set(thread.function.blocks))
    thread.optimise("sroa", "dead_code_elimination")


def _make_reducible(function: Function, blocks: set[str]) -> None:
    for loop in list(cycles(function, blocks)):
        outside, heads = function.blocks.keys() - loop, entries(function, loop)
        if len(heads) > 1:
            heads = [_funnel(function, [e for e in edges(function) if e[1] in heads], heads)]
        _make_reducible(function, set(_containing(function, heads[0], outside)) - set(heads))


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
    """The reverse sweep computes with them, though to no effect."""

    def zero(word: str) -> str:
        return "zeroinitializer" if word in UNDEFINED else word

    thread.function.rewrite(lambda x: None if x.opcode == "shufflevector" else [x.with_words(zero)])


def close_loops(thread: Thread) -> None:
    """LLVM's loop-closed form, in which a value leaves a loop only through a phi."""
    thread.optimise("loop_simplify", "lcssa")
