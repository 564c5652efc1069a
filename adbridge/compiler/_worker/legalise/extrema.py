"""A maximum or a minimum of floats by atomics: the thread whose float wins stores it.

Each atomic *offers* a float. Once the result is final, the thread that offered those very bits
claims the element, by swapping a marker in. So of several that tie, just one takes the derivative.

In an argument's array the result is final only when the launch ends. So the derivative is launched
twice, and the second time finds the results in that array. The kernel's own results would not do:
its code may round differently, and then nobody would win. In shared memory it is final at the next
barrier, until which a thread keeps a list of its offers.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from ..._abi.refusals import NoDerivative
from ..analysis.objects import Objects, accesses
from ..intrinsics.guards import DISTANCE, SLOT
from ..intrinsics.table import call, primitive_of
from ..intrinsics.threads import BARRIER
from ..ir import cfg, parser
from ..ir.function import Function, Line
from ..ir.nodes import Instruction, Value
from ..ir.positions import message_prefix
from ..kernel import simplify
from ..kernel.dependence import Dependence
from ..kernel.nodes import Kernel, Loop, Node, Region, is_pure, walk
from ..thread import Thread
from .activity import declared_types

_FLOATS = {"i32": "float", "i64": "double"}
_MARKERS = {"i32": 0x7FC5A5A5, "i64": 0x7FFDA5A5A5A5A5A5}
"""NaNs that no operation gives."""
_EXTREMA = "max", "min", "umax", "umin", "fmax", "fmin"
_LOOP = "this loop of atomicCAS is no sum, maximum or minimum of floats. Use one of those"
_UNFINISHED = (
    "it uses an atomic maximum or minimum before that is final, which depends on the order of the "
    "threads. Read it in another kernel, or from shared memory after a barrier"
)


class _Guard(NamedTuple):
    condition: str
    holds: bool


def offers(thread: Thread, objects: Objects) -> dict[Instruction, str]:
    """The atomics that may take an extremum of floats, each with its object."""
    declared, known, found = declared_types(thread), thread.function.definitions(), {}
    arguments = thread.function.parameter_names[: len(thread.instance.args)]
    for x in thread.function:
        if x.stored and (x.opcode == "cmpxchg" or x.operation in _EXTREMA):
            name, *others = objects.touched(x) or {""}
            kind, made = _FLOATS.get(x.stored.type, x.stored.type), known.get(x.stored.name)
            origins = (
                {k for o in objects.touched(made) for k in declared.get(o, ())} if made else {}
            )
            is_float = bool(made and (made.opcode == "bitcast" or origins == {kind}))
            has_floats = declared.get(name) == {kind} or (is_float and name not in arguments)
            if (
                kind in _FLOATS.values()
                and has_floats
                and not others
                and name in thread.function.parameter_names
            ):
                found[x] = name
    return found


def raise_swapping_extrema(thread: Thread, kernel: Kernel, arrays: Collection[str]) -> None:
    """A loop of compare-and-swap becomes `atomicrmw fmax` or `fmin`. What the thread finds in these
    arrays may decide whether it makes an offer, and nothing else."""
    objects, known = Objects(kernel), {x.name: x for x in kernel}
    arguments = kernel.parameter_names[: len(thread.instance.args)]
    touching = [x for x in kernel if x.name and not objects.touched(x).isdisjoint(arrays)]
    expected = (x.operands[1].name for x in touching if x.opcode == "cmpxchg")
    peeks = cfg.closure(
        expected, lambda n: known[n].uses if n in known and not known[n].address else []
    )
    seeds = {
        x.name
        for x in touching
        if x.stored or x.name in peeks or objects.touched(x) <= {*arguments}
    }
    while True:  # a loop that ends by what it finds has no other way to count
        found = Dependence(kernel, seeds).values
        loops = (x for x in walk(kernel.body) if isinstance(x, Loop) and x.again in found)
        if (more := {x.name for loop in loops for x in loop.carried}) <= seeds:
            break
        seeds |= more
    raiser = _Raiser(
        thread,
        known,
        found,
        {x for x in touching if x.opcode == "cmpxchg" or x.operation in _EXTREMA},
    )
    kernel.body = [*raiser.region(kernel.body, ())]
    raiser.refuse_other_tests()
    simplify.remove_dead_code(kernel)


class _Raiser:
    def __init__(
        self,
        thread: Thread,
        known: Mapping[str, Instruction],
        found: Collection[str],
        atomics: Collection[Instruction],
    ) -> None:
        """`found` are the values that depend on what the arrays held."""
        self._thread, self._known, self._found, self._atomics = thread, known, found, atomics
        self._offered: set[str] = set()
        self._tests: set[str] = set()

    def _refuse(self, x: Instruction, problem: str) -> NoDerivative:
        return NoDerivative(message_prefix(self._thread.module, x) + problem)

    def _plain(self, name: str) -> str:
        """Before any casts of its bits."""
        x = self._known.get(name)
        return (
            self._plain(x.uses[0]) if x and x.opcode in ("bitcast", "freeze") and x.uses else name
        )

    def region(self, region: Region, guards: tuple[_Guard, ...]) -> Iterator[Node]:
        """Without the branches and loops that depend on what was found."""
        for node in region:
            if isinstance(node, Instruction):
                yield from self._instruction(node, guards)
            elif any(name in self._found for name in node.uses):
                self._tests.update(node.uses)
                for side, inner in enumerate(node.regions):
                    yield from self.region(inner, (*guards, _Guard(node.uses[0], not side)))
            else:
                for inner in node.regions:
                    inner[:] = self.region([*inner], guards)
                node.results = [x for x in node.results if x.name not in self._found]
                if isinstance(node, Loop):
                    node.carried = [x for x in node.carried if x.name not in self._found]
                yield node

    def _instruction(self, x: Instruction, guards: tuple[_Guard, ...]) -> Iterator[Instruction]:
        if x.opcode == "cmpxchg" and x in self._atomics and x.address not in self._found:
            operation, value = self._offer(x, guards)
            kind, t = _FLOATS[x.operands[2].type], self._thread.function.fresh()
            source = self._known[value].type if value in self._known else x.operands[2].type
            yield parser.instruction(f"{t} = bitcast {source} {value} to {kind}")
            line = f"{x.name} = atomicrmw {operation} ptr {x.address}, {kind} {t} monotonic"
            yield parser.instruction(line, x.metadata)
        elif (is_pure(x) or x.opcode == "load") and x.name in self._found:
            return
        elif any(name in self._found for name in x.uses):
            raise self._refuse(x, _UNFINISHED)
        elif x in self._atomics:
            self._offered.add(self._plain(x.operands[1].name))
            yield x
        elif guards and not (is_pure(x) or x.opcode == "load"):
            raise self._refuse(x, _UNFINISHED)
        else:
            yield x

    def _offer(self, swap: Instruction, guards: tuple[_Guard, ...]) -> tuple[str, str]:
        """The operation, and the value that is offered."""
        value, operation = self._plain(swap.operands[2].name), ""
        if (x := self._known.get(value)) and value in self._found:
            choices = [self._plain(v.name) for v in x.operands[-2:]]
            own = [name for name in choices if name not in self._found]
            if len(own) != 1 or not all(map(self._is_as_found, {*choices} - {*own})):
                raise self._refuse(swap, _LOOP)
            value, operation = (
                own[0],
                {"maxnum": "fmax", "minnum": "fmin"}.get(primitive_of(x) or "", ""),
            )
            guards = (_Guard(x.operands[0].name, choices[0] == value),) * (x.opcode == "select")
        tests = (self._direction(*guard, value) for guard in reversed(guards))
        if not (operation := operation or next(filter(None, tests), "")):
            raise self._refuse(swap, _LOOP)
        self._offered.add(value)
        return operation, value

    def _is_as_found(self, name: str) -> bool:
        """Whether it is what the array held, unchanged."""

        def moved(name: str) -> list[str]:
            x = self._known.get(name)
            return [] if not x or x.address else [v.name for v in x.operands if v.type != "i1"]

        steps = (self._known.get(n) for n in cfg.closure([name], moved))
        moves = "phi", "select", "bitcast", "freeze", "extractvalue", "load", "cmpxchg"
        return all(x.opcode in moves for x in steps if x)

    def _direction(self, condition: str, holds: bool, value: str) -> str:
        """From a comparison of the value with what was found."""
        if not (x := self._known.get(condition)):
            return ""
        if x.opcode == "xor" and x.operands[1].name == "true":
            return self._direction(x.operands[0].name, not holds, value)
        x = self._thread.opaque.revealed(x)
        sides = [self._plain(v.name) for v in x.operands]
        if x.opcode != "fcmp" or value not in sides or x.operation[1] not in "gl":
            return ""
        return "fmax" if ((x.operation[1] == "g") == (sides[0] == value)) == holds else "fmin"

    def refuse_other_tests(self) -> None:
        """Every offer is now made. So no dropped test may have been about anything else."""

        def inputs(name: str) -> list[str]:
            x = self._known.get(name)
            return x.uses if x and x.type == "i1" else []

        for name in sorted(cfg.closure(self._tests, inputs).intersection(self._found)):
            x = self._thread.opaque.revealed(self._known[name]) if name in self._known else None
            if x and x.opcode in ("icmp", "fcmp"):
                sides = {self._plain(v.name) for v in x.operands} - self._offered
                if not sides.issubset(self._found):
                    raise self._refuse(x, _UNFINISHED)


def _bits(x: Instruction, t: str) -> tuple[Value, Value, list[str]]:
    """An offer as a float and as an integer, and the lines that define those."""
    assert x.stored
    word = next(k for k, kind in _FLOATS.items() if x.stored.type in (k, kind))
    value = Value(_FLOATS[word], f"{t}.value")
    lines = [
        f"{value.name} = bitcast {x.stored} to {value.type}",
        f"{t}.plain = {call('detach', [value])}",
        f"{t}.bits = bitcast {value.type} {t}.plain to {word}",
    ]
    return value, Value(word, f"{t}.bits"), lines


def _detached(x: Instruction, t: str) -> Instruction:
    """The offer itself, after the lines of `_bits`, with no derivative."""
    return x.with_operand(1, f"{t}.bits" if x.type in _FLOATS else f"{t}.plain")


def _claim(t: str, pointer: str, bits: Value) -> list[str]:
    """Defines `{t}.wins`."""
    marker = f"{bits.type} {_MARKERS[bits.type]}"
    return [
        f"{t}.swap = cmpxchg ptr {pointer}, {bits}, {marker} monotonic monotonic",
        f"{t}.wins = extractvalue {{ {bits.type}, i1 }} {t}.swap, 1",
    ]


def store_winners_in_arguments(thread: Thread) -> None:
    function, objects = thread.function, thread.objects()
    named = dict(zip(function.parameter_names, thread.instance.args, strict=False))
    arrays = thread.extrema & named.keys()
    if not arrays:
        return
    others = [x for x in function if objects.touched(x) & arrays and x.operation not in _EXTREMA]
    has_sums = any(x.operation for x in others)
    thread.guards = thread.guards._replace(runs_twice=True)

    def by_launch(t: str, first: Instruction, *second: str) -> list[Line]:
        return [
            f"{t}.launch = call i64 @{SLOT}(i32 {thread.guard_slots.is_first})",
            f"{t}.is_first = icmp ne i64 {t}.launch, 0",
            f"br i1 {t}.is_first, label {t}.first, label {t}.second",
            *(f"{t}.first:", first, f"br label {t}.done"),
            *(f"{t}.second:", *second, f"br label {t}.done", f"{t}.done:"),
        ]

    def claimed(x: Instruction) -> list[Line] | None:
        if x in others and not x.operation:
            is_input = any(named[name].is_input for name in objects.touched(x) & arrays)
            if has_sums or is_input or x.uses != [x.address] or not objects.touched(x) <= arrays:
                raise NoDerivative(
                    f"{message_prefix(thread.module, x)}it stores to an array in which it takes a "
                    "maximum by atomics. Fill that array beforehand, and name it in inout="
                )
            return by_launch(function.fresh(), x)
        if x.operation not in _EXTREMA or not objects.touched(x) & arrays:
            return None
        value, bits, lines = _bits(x, t := function.fresh())
        marker = Value(value.type, f"{t}.marker")
        second = [
            *_claim(t, x.operands[0].name, bits),
            f"br i1 {t}.wins, label {t}.store, label {t}.done",
            f"{t}.store:",
            f"{marker.name} = bitcast {bits.type} {_MARKERS[bits.type]} to {value.type}",
            f"{t}.marked = {call('carry', [marker, value])}",
            f"store {value.type} {t}.marked, ptr {x.address}",
        ]
        return [*lines, *by_launch(t, _detached(x, t), *second)]

    function.rewrite(claimed)


def store_winners_in_shared_memory(thread: Thread) -> None:
    """An entry of the list has the next entry, an offset, the float, and whether it has won."""
    function, objects = thread.function, thread.objects()
    arrays = thread.extrema - {*function.parameter_names[: len(thread.instance.args)]}
    sites = [x for x in function if x.operation in _EXTREMA and objects.touched(x) & arrays]
    if not sites:
        return
    for site in sites:
        for x in _before_the_next_barrier(function, site):
            if any(a.reads and objects(a.pointer) & objects.touched(site) for a in accesses(x)):
                raise NoDerivative(message_prefix(thread.module, x) + _UNFINISHED)
    lists = {x: function.fresh() for x in sites}

    def settled(x: Instruction) -> list[Line] | None:
        if x in lists:
            (array,) = objects.touched(x)
            value, _, lines = _bits(x, t := function.fresh())
            return [
                *lines,
                _detached(x, t),
                f"{t}.last = load ptr, ptr {lists[x]}",
                f"{t} = call ptr @malloc(i64 32)",
                *_fields(t, t),
                f"store ptr {t}.last, ptr {t}",
                f"{t}.offset = call i64 @{DISTANCE}(ptr {x.address}, ptr {array})",
                f"store i64 {t}.offset, ptr {t}.offset.at",
                f"store {value}, ptr {t}.value.at",
                f"store ptr {t}, ptr {lists[x]}",
            ]
        if x.callee != BARRIER and x.opcode != "ret":
            return None
        lines = []
        for stores in False, True:
            lines.append(f"call void @{BARRIER}(i32 1)")
            for site, head in lists.items():
                (array,), word = objects.touched(site), _bits(site, "")[1].type
                lines += _settling(function.fresh(), head, array, word, stores)
        return [*lines, x]

    function.rewrite(settled)
    for head in lists.values():
        function.entry[:0] = map(
            parser.instruction, [f"{head} = alloca ptr", f"store ptr null, ptr {head}"]
        )
    thread.has_barriers = True
    thread.optimise("sroa")


def _fields(t: str, entry: str) -> Iterator[str]:
    for number, field in enumerate(("offset", "value", "wins"), 1):
        yield f"{t}.{field}.at = getelementptr i64, ptr {entry}, i64 {number}"


def _settling(t: str, head: str, array: str, word: str, stores: bool) -> Iterator[str]:
    """A loop over one list. It claims; or else it `stores` the winners, and empties the list."""
    value = Value(_FLOATS[word], f"{t}.value")
    yield from (f"{t}.first = load ptr, ptr {head}", f"br label {t}.start", f"{t}.start:")
    yield from (f"br label {t}.test", f"{t}.test:")
    yield f"{t} = phi ptr [ {t}.first, {t}.start ], [ {t}.next, {t}.tail ]"
    yield from (f"{t}.ends = icmp eq ptr {t}, null", f"br i1 {t}.ends, label {t}.end, label {t}.do")
    yield from (f"{t}.do:", *_fields(t, t), f"{t}.offset = load i64, ptr {t}.offset.at")
    yield f"{t}.address = getelementptr i8, ptr {array}, i64 {t}.offset"
    yield f"{value.name} = load {value.type}, ptr {t}.value.at"
    if stores:
        yield f"{t}.wins = load i1, ptr {t}.wins.at"
        yield from (f"br i1 {t}.wins, label {t}.store, label {t}.tail", f"{t}.store:")
        yield f"store {value}, ptr {t}.address"
    else:
        yield f"{t}.plain = {call('detach', [value])}"
        yield f"{t}.bits = bitcast {value.type} {t}.plain to {word}"
        yield from _claim(t, f"{t}.address", Value(word, f"{t}.bits"))
        yield f"store i1 {t}.wins, ptr {t}.wins.at"
    yield from (f"br label {t}.tail", f"{t}.tail:", f"{t}.next = load ptr, ptr {t}")
    yield from (f"br label {t}.test", f"{t}.end:", *[f"store ptr null, ptr {head}"] * stores)


def _before_the_next_barrier(function: Function, start: Instruction) -> set[Instruction]:
    following: dict[Instruction, list[Instruction]] = {}
    for code in function.blocks.values():
        following |= {x: [y] for x, y in pairwise(code)}
        following[code[-1]] = [function.blocks[label][0] for label in code[-1].labels]
    return cfg.closure([start], lambda x: [] if x.callee == BARRIER else following[x])
