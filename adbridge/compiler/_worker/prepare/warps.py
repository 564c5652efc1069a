"""Warp operations, and `volatile`, which older kernels use in their place."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..analysis.objects import Objects, accesses
from ..intrinsics.opaque import is_opaque
from ..intrinsics.table import call
from ..intrinsics.threads import ACTIVEMASK, BARRIER, FLOAT_SHUFFLES, JOIN_SITES, SYNCWARP
from ..ir import cfg, parser
from ..ir.function import Function, Line
from ..ir.nodes import Instruction
from ..thread import Thread


class _Access(NamedTuple):
    object: str
    writes: bool
    is_volatile: bool


def is_volatile(x: Instruction) -> bool:
    return x.address is not None and "volatile" in x.flags


def order_volatile_accesses(thread: Thread) -> None:
    """Where barriers lie between the writes and the reads, `volatile` is only a hint. Where they do
    not, the kernel counts on a warp's lanes running in step, so they synchronise before each
    access."""
    function = thread.function
    if not any(map(is_volatile, function)):
        return
    objects = Objects(function)
    in_step = {*_without_barriers(function, objects)} & {*function.parameter_names}

    def ordered(x: Instruction) -> list[Line] | None:
        if not is_volatile(x):
            return None
        lanes = function.fresh()
        collective = (
            f"{lanes} = call i32 @{ACTIVEMASK}(i32 0)",
            f"call void @{SYNCWARP}(i32 {lanes})",
        )
        plain = x.but(flags=tuple(flag for flag in x.flags if flag != "volatile"))
        return [*collective, plain] if objects.touched(x) & in_step else [plain]

    function.rewrite(ordered)
    thread.optimise("sroa")
    thread.note_collectives()


def _without_barriers(function: Function, objects: Objects) -> Iterator[str]:
    """The objects with a read and a write, one of them volatile, and no barrier between them."""
    pending: dict[str, set[_Access]] = {block: set() for block in function.blocks}
    due = [*function.blocks]
    while due:
        earlier = set(pending[block := due.pop()])
        for x in function.blocks[block]:
            earlier = set() if x.callee in (BARRIER, SYNCWARP) else earlier
            for name, writes in ((o, a.writes) for a in accesses(x) for o in objects(a.pointer)):
                others = (y for y in earlier if y.object == name and y.writes != writes)
                yield from (name for y in [*others] if y.is_volatile or is_volatile(x))
                earlier.add(_Access(name, writes, is_volatile(x)))
        for target in function.blocks[block][-1].labels:
            due += [target] * (not earlier <= pending[target])
            pending[target] |= earlier


def spin_waits(function: Function) -> Iterator[Instruction]:
    """The volatile loads that a loop repeats until another thread has changed what they read."""
    if not any(map(is_volatile, function)):
        return
    objects = Objects(function)
    for loop in cfg.loops(function):
        code = [x for block in loop for x in function.blocks[block]]
        if any(x.callee == BARRIER for x in code):
            continue
        inside = {x.name: x for x in code}
        written = {o for x in code for a in accesses(x) if a.writes for o in objects(a.pointer)}
        tests = [n for b, _ in cfg.exits(function, loop) for n in function.blocks[b][-1].uses]
        for name in cfg.closure(tests, lambda n: inside[n].uses if n in inside else []):  # noqa: B023
            x = inside.get(name)
            if x and is_volatile(x) and x.address not in inside:
                yield from [x] * (objects.touched(x) - written <= {*function.parameter_names})


def number_convergence_points(thread: Thread) -> None:
    """On a GPU, lanes that a branch has parted reconverge after it. The CPU's scheduler does the
    same by running those at the earliest `__activemask` first. Each iteration of a loop ends in
    one."""
    function = thread.function
    if ACTIVEMASK not in function.callees():
        return
    blocks = function.blocks
    try:
        order = cfg.arrange(
            [*blocks], next(iter(blocks)), {b: blocks[b][-1].labels for b in blocks}
        )
    except cfg.Irreducible:
        order = [*blocks]
    asking = {block for block, code in blocks.items() if any(x.callee == ACTIVEMASK for x in code)}
    heads = {
        h for loop in cfg.loops(function) if asking & {*loop} for h in cfg.entries(function, loop)
    }
    count = JOIN_SITES
    for name in order:
        code = blocks[name.removeprefix(cfg.LATCH)]
        if name.startswith(cfg.LATCH) and name.removeprefix(cfg.LATCH) in heads:
            line = f"{function.fresh()} = call i32 @{ACTIVEMASK}(i32 {(count := count + 1)})"
            code.insert(sum(x.opcode == "phi" for x in code), parser.instruction(line))
        for i, x in enumerate(code if name in blocks else ()):
            if x.callee == ACTIVEMASK:
                code[i] = x.with_operand(0, str(count := count + 1))


def share_ties_between_lanes(thread: Thread) -> None:
    """In `a > b ? a : b`, where `b` is another lane's `a`, two lanes with equal values would each
    credit a different one. A softmax of equal numbers would then get a wrong gradient, though it
    has no kink there. So such a tie shares evenly, as in `fmax`."""
    function = thread.function
    if FLOAT_SHUFFLES.isdisjoint(function.callees()):
        return
    known = function.definitions()

    def is_shuffle_of(pair: Collection[str]) -> bool:
        found = (known[name] for name in pair if name in known)
        return any(x.callee in FLOAT_SHUFFLES and x.operands[1].name in pair for x in found)

    def shared(x: Instruction) -> list[Line] | None:
        if x.opcode != "select" or not (test := known.get(x.operands[0].name)):
            return None
        pair, t = x.operands[1:], function.fresh()
        names = {value.name for value in pair}
        if not (is_opaque(test) and {*test.uses} == names and is_shuffle_of(names)):
            return None
        return [
            x.but(name=t),
            thread.opaque.hide(Instruction(f"{t}.tie", "fcmp", "i1", pair, operation="oeq")),
            f"{t}.either = {call('maxnum', pair)}",
            f"{x.name} = select i1 {t}.tie, {x.type} {t}.either, {x.type} {t}",
        ]

    function.rewrite(shared)
