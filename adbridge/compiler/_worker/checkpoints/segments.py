"""Turns a thread's function into one that runs a segment. Its state is in further parameters."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._abi.jobs import Checkpoints
from ..analysis.indices import OPERATIONS
from ..intrinsics.threads import THREAD_ID
from ..intrinsics.tiles import is_tile_operation
from ..ir import cfg, optimiser, parser
from ..ir.function import Function, Line
from ..ir.nodes import Instruction, Parameter, Value
from ..ir.types import integer_of, is_integer
from ..thread import Thread
from .eligible import eligible_loops
from .nests import join_nest
from .pointers import flatten_pointers

_DIVISIONS = "udiv", "sdiv", "urem", "srem"


class Variable(NamedTuple):
    """A part of the state."""

    type: str
    bytes: int


@dataclass
class Segments:
    """What the passes of this folder share."""

    thread: Thread
    checkpoints: Checkpoints
    state: list[Variable] = field(default_factory=list)
    """The first is the segment's number. The second says at which loop the thread has stopped, from
    1 on, or is 0 when it has ended."""
    primal: str = ""
    """A module with the function, before it is differentiated."""

    def add(self, kind: str, is_active: bool = False, name: str = "") -> str:
        assert kind != "ptr", "its shadow would flow forwards, and the state's flows backwards"
        thread, name = self.thread, name or self.thread.function.fresh()
        self.state.append(Variable(kind, optimiser.allocation_size(thread.module, kind)))
        thread.function.parameters.append(Parameter("ptr", name))
        thread.activity.is_active.append(is_active)
        return name


def split_into_segments(segments: Segments) -> None:
    """It needs LLVM's simplified and closed loops."""
    thread, eligible = segments.thread, eligible_loops(segments.thread)
    nests = [[eligible[x.number][at] for at in (0, *x.inner)] for x in segments.checkpoints.loops]
    flatten_pointers(thread)
    heads = [nest[0] for nest in nests]
    if any(nest[1:] for nest in nests):
        thread.optimise("register_to_memory")
        heads = [join_nest(thread.function, nest) if nest[1:] else nest[0] for nest in nests]
        thread.optimise("sroa", "dead_code_elimination", "loop_simplify", "lcssa")
        flatten_pointers(thread)  # `loop_simplify` may have hoisted one out of a loop
    function = thread.function
    outermost = [*cfg.cycles(function, function.blocks)]
    loops = [next(loop for loop in outermost if head in loop) for head in heads]
    active, start = thread.active(), next(iter(function.blocks))
    number, place = segments.add("i64"), segments.add("i32")
    for x in [x for x in function.entry if x.opcode == "alloca"]:
        segments.add(x.type, x.name in active, x.name)
        function.entry.remove(x)
    splitter = _Splitter(segments, active, place, loops)
    t, first = function.fresh(), 1
    blocks = {t: [f"{t}.segment = load i64, ptr {number}", f"{t}.place = load i32, ptr {place}"]}
    blocks[t] += [
        f"{t}.starts = icmp eq i64 {t}.segment, 0",
        f"br i1 {t}.starts, label {start}, label {t}.1",
    ]
    for n, (*_, iterations, count) in enumerate(segments.checkpoints.loops, 1):
        s, resume = f"{t}.{n}", splitter.split(n, f"{t}.{n}.before", iterations)
        blocks[s] = [
            f"{s}.segment = sub i64 {t}.segment, {first}",
            f"{s}.before = mul i64 {s}.segment, {iterations}",
            f"{s}.is_due = icmp ult i64 {s}.segment, {count}",
            f"{s}.is_here = icmp eq i32 {t}.place, {n}",
            f"{s}.both = and i1 {s}.is_due, {s}.is_here",
            f"br i1 {s}.both, label {resume}, label {t}.{n + 1}",
        ]
        first += count
    blocks[f"{t}.{len(blocks)}"] = ["ret void"]
    entries = {name: parser.instructions(*lines) for name, lines in blocks.items()}
    entries[t][:0] = splitter.prologue
    function.blocks = entries | function.blocks
    thread.optimise("sroa", "dead_code_elimination")


class _Splitter:
    """Values that outlive a segment, and phis, first move to *slots*, so that edges can move."""

    def __init__(
        self, segments: Segments, active: Collection[str], place: str, loops: Sequence[list[str]]
    ) -> None:
        self.function = function = segments.thread.function
        self.place, self.loops, self.known = place, loops, function.definitions()
        named = zip(function.parameter_names, segments.thread.instance.args, strict=False)
        self.scalars = {name for name, arg in named if not arg.is_array}
        self.unconditional = {*function.entry}
        self.prologue: list[Instruction] = []
        """What every segment starts with: the slots, and the integers that it can compute again."""
        self.is_hoisted: dict[str, bool] = {}
        self.heads = [cfg.entries(function, loop)[0] for loop in loops]
        self.counters: dict[Instruction, tuple[str, str]] = {}
        """The phis that rise by a fixed step, each with its start and that step."""
        live = [
            [name for name in _live_at(function, head) if not self._hoist(name)]
            for head in self.heads
        ]
        phis = [[x for x in function.blocks[head] if x.opcode == "phi"] for head in self.heads]
        for loop, own, names in zip(loops, phis, live, strict=True):
            names += [x.name for x in own if not self._is_counter(x, loop)]
        function.rewrite(lambda x: [] if self.is_hoisted.get(x.name) else None)
        self.saved = [[self.known[name] for name in names] for names in live]
        values = dict.fromkeys(x for own in self.saved for x in own)
        self.state = {x.name: segments.add(x.type, x.name in active) for x in values}
        after = {target for loop in loops for _, target in cfg.exits(function, loop)}
        moved = [x for block in (*self.heads, *sorted(after)) for x in function.blocks[block]]
        self.phi_slots = self._phis_to_slots(
            [x for x in moved if x.opcode == "phi" and x not in self.counters]
        )
        carried = {x.name for own in phis for x in own}
        self.slots = self._values_to_slots([x for x in values if x.name not in carried])
        self.slots |= {name: self.phi_slots[name] for name in carried & self.phi_slots.keys()}

    def _hoist(self, name: str) -> bool:
        """To the prologue, if it is an integer that depends on the launch alone."""
        if name not in self.known:
            return name[0] not in "%@"
        if name not in self.is_hoisted:
            x = self.known[name]
            operation = x.intrinsic or x.opcode
            is_safe = operation in (*OPERATIONS, "icmp", "bitcast", "freeze")
            is_safe |= x.callee == THREAD_ID or is_tile_operation(x)
            if operation in _DIVISIONS:
                is_safe = x in self.unconditional or (integer_of(x.operands[1].name) or 0) > 0
            self.is_hoisted[name] = is_integer(x.type) and (
                x.address in self.scalars or (is_safe and all(map(self._hoist, x.uses)))
            )
            self.prologue += [x] * self.is_hoisted[name]
        return self.is_hoisted[name]

    def _is_counter(self, phi: Instruction, loop: Collection[str]) -> bool:
        """Such a phi is computed from the segment's number, and so stays an affine form of it."""
        start, again = (next(v for v, b in phi.incoming if (b in loop) is x) for x in (False, True))
        if (x := self.known.get(again)) and x.opcode == "add" and x.uses.count(phi.name) == 1:
            step = next(v.name for v in x.operands if v.name != phi.name)
            if self._hoist(start) and self._hoist(step):
                self.counters[phi] = start, step
        return phi in self.counters

    def _slot(self, kind: str) -> str:
        self.prologue += parser.instructions(f"{(name := self.function.fresh())} = alloca {kind}")
        return name

    def _phis_to_slots(self, phis: Sequence[Instruction]) -> dict[str, str]:
        blocks, slots = self.function.blocks, {x.name: self._slot(x.type) for x in phis}
        for x in phis:
            for value, block in dict.fromkeys(x.incoming):
                blocks[block][-1:-1] = parser.instructions(
                    f"store {x.type} {value}, ptr {slots[x.name]}"
                )
        self.function.rewrite(
            lambda x: [f"{x.name} = load {x.type}, ptr {slots[x.name]}"] if x in phis else None
        )
        return slots

    def _values_to_slots(self, values: Sequence[Instruction]) -> dict[str, str]:
        function, slots = self.function, {x.name: self._slot(x.type) for x in values}
        types = {x.name: x.type for x in values}

        def loaded(name: str) -> tuple[str, list[Instruction]]:
            new = function.fresh()
            return new, parser.instructions(f"{new} = load {types[name]}, ptr {slots[name]}")

        def changed(x: Instruction) -> list[Line]:
            found = {name: loaded(name) for name in x.uses if name in slots and x.opcode != "phi"}
            loads = (load for _, lines in found.values() for load in lines)
            return [*loads, x.renamed({name: new for name, (new, _) in found.items()})]

        function.rewrite(changed)
        for code in function.blocks.values():
            for x in [x for x in code if x.name in slots]:
                after = max(code.index(x) + 1, sum(y.opcode == "phi" for y in code))
                code[after:after] = parser.instructions(
                    f"store {x.type} {x.name}, ptr {slots[x.name]}"
                )
        for code in function.blocks.values():
            for x in [x for x in code if x.opcode == "phi" and x not in self.counters]:
                given = {pair: pair[0] for pair in x.incoming}
                for name, block in (pair for pair in given if pair[0] in slots):
                    given[name, block], function.blocks[block][-1:-1] = loaded(name)
                operands = tuple(Value(x.type, given[pair]) for pair in x.incoming)
                code[code.index(x)] = x.but(operands=operands)
        return slots

    def split(self, number: int, before: str, iterations: int) -> str:
        """Makes the loop one of exactly `iterations`, so that its tapes' size is known. Those after
        the loop's own last do nothing. `before` is the count in earlier segments. Gives the block
        at which a segment starts."""
        function, loop, head = self.function, self.loops[number - 1], self.heads[number - 1]
        blocks, t, goal = function.blocks, function.fresh(), self._slot("i32")
        leaving = cfg.exits(function, loop)
        targets = [f"{t}.stop", *dict.fromkeys(target for _, target in leaving)]
        for block, _ in [edge for edge in cfg.edges(function) if edge[1] == head]:
            blocks[block][-1] = blocks[block][-1].renamed(
                {head: f"{t}.tail" if block in loop else targets[0]}
            )
        for block, target in leaving:
            blocks[block][-1] = blocks[block][-1].renamed(
                {target: f"{t}.exit{targets.index(target)}"}
            )
        for i, x in reversed([*enumerate(blocks[head])]):
            if x in self.counters:
                s, (start, step) = function.fresh(), self.counters[x]
                blocks[head][i : i + 1] = parser.instructions(
                    f"{s} = {'bitcast' if x.type == 'i64' else 'trunc'} i64 {t}.count to {x.type}",
                    f"{s}.gone = mul {x.type} {s}, {step}",
                    f"{x.name} = add {x.type} {start}, {s}.gone",
                )

        def copies(sources: dict[str, str], to: dict[str, str]) -> list[str]:
            named = ((x, function.fresh()) for x in self.saved[number - 1])
            return [
                line
                for x, s in named
                for line in (
                    f"{s} = load {x.type}, ptr {sources[x.name]}",
                    f"store {x.type} {s}, ptr {to[x.name]}",
                )
            ]

        added = {
            t: [
                *copies(self.state, self.slots),
                f"store i32 0, ptr {goal}",
                f"store i32 0, ptr {self.place}",
                f"br label {t}.head",
            ],
            f"{t}.head": [
                f"{t}.iteration = phi i64 [ 0, {t} ], [ {t}.next, {t}.tail ]",
                f"{t}.count = add i64 {before}, {t}.iteration",
                f"{t}.goal = load i32, ptr {goal}",
                f"{t}.runs = icmp eq i32 {t}.goal, 0",
                f"br i1 {t}.runs, label {head}, label {t}.tail",
            ],
            f"{t}.tail": [
                f"{t}.next = add nuw nsw i64 {t}.iteration, 1",
                f"{t}.ends = icmp eq i64 {t}.next, {iterations}",
                f"br i1 {t}.ends, label {t}.test{len(targets) - 1}, label {t}.head",
            ],
            f"{t}.test0": [f"br label {targets[0]}"],
            targets[0]: [
                *copies(self.slots, self.state),
                f"store i32 {number}, ptr {self.place}",
                "ret void",
            ],
        }
        for i in range(1, len(targets)):
            added[f"{t}.exit{i}"] = [f"store i32 {i}, ptr {goal}", f"br label {t}.tail"]
            added[f"{t}.test{i}"] = [
                f"{t}.goal{i} = load i32, ptr {goal}",
                f"{t}.is{i} = icmp eq i32 {t}.goal{i}, {i}",
                f"br i1 {t}.is{i}, label {targets[i]}, label {t}.test{i - 1}",
            ]
        blocks |= {name: parser.instructions(*lines) for name, lines in added.items()}
        return t


def _live_at(function: Function, head: str) -> list[str]:
    """The values from before an outermost loop that are used in it, or after it."""
    later = cfg.reached_from(function, [head])
    used = {
        name
        for block in later
        for x in function.blocks[block]
        for name in ([v for v, b in x.incoming if b in later] if x.opcode == "phi" else x.uses)
    }
    return [
        x.name
        for b, code in function.blocks.items()
        if b not in later
        for x in code
        if x.name in used
    ]
