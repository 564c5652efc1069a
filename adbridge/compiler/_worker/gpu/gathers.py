"""A pullback's sums as functions that give one thread's term, in one iteration of its loops.

A launch that can tell which threads add to an element has one thread collect those terms, with no
atomics. _runtime/gathers.py writes that thread.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..._abi.indices import Footprint
from ..._abi.indices import Loop as LoopStep
from ..._abi.jobs import Gathers, Term
from ..analysis.indices import Slicer
from ..ir.cfg import closure
from ..ir.nodes import Instruction, Value
from ..ir.types import number_of
from ..kernel import simplify
from ..kernel.induction import count_iterations, inductions
from ..kernel.nodes import Builder, If, Kernel, Loop, Node, Region, copied, is_pure, remove, zero
from ..kernel.structurise import structurise
from ..legalise import control
from ..optimise import lowering
from ..optimise.sums import is_sum, simple_atomics
from ..thread import Thread
from .backend import ThreadPrinter, slots_type
from .printer.statements import helpers_for, indented
from .printer.syntax import Expression, call, unary

_LONGEST_IF_LIGHT = 128
"""Instructions. To run many more again for each term would cost more than its atomic."""
_MOST_TERMS = 128


class _Place(NamedTuple):
    loops: tuple[Loop, ...]
    conditions: tuple[str, ...]


def _places(region: Region, place: _Place) -> Iterator[tuple[Node, _Place]]:
    for node in region:
        yield node, place
        if not isinstance(node, Instruction):
            is_loop = isinstance(node, Loop)
            inside = _Place(
                (*place.loops, node) if isinstance(node, Loop) else place.loops,
                place.conditions if is_loop else (*place.conditions, *node.uses),
            )
            for inner in node.regions:
                yield from _places(inner, inside)


def _only_adds(thread: Thread, atomics: Mapping[Instruction, int]) -> bool:
    """Whether a thread can run again, or in part, or in another's place."""
    objects, names = thread.objects(), thread.function.parameter_names
    changed = {names[slot] for slot in atomics.values()}
    return all(
        (is_sum(x) or number_of(x.operands[1].name) == 0)
        if x in atomics
        else is_pure(x)
        or x.opcode in ("br", "switch", "phi", "ret")
        or x.intrinsic in ("assume", "experimental.noalias.scope.decl")
        or (x.opcode == "load" and not x.ordering and changed.isdisjoint(objects.touched(x)))
        for x in thread.function
    )


def _slice(kernel: Kernel, places: Mapping[Node, _Place], x: Instruction) -> tuple[bool, bool]:
    """Whether its term follows from its loops' indices alone; and whether that is heavy work."""
    loops, conditions = places[x]
    inputs: dict[str, Sequence[str]] = {y.name: y.uses for y in kernel}
    carried, results = set[str](), set[str]()
    for node in places:
        if isinstance(node, Instruction):
            continue
        inputs |= {y.name: [*y.uses, *node.uses] for y in node.results}
        if isinstance(node, Loop) and node in loops:
            found = inductions(node)
            inputs |= {name: [y.start.name, y.step.name] for name, y in found.items()}
            carried |= {y.name for y in node.carried} - found.keys()
        elif isinstance(node, Loop):
            results |= {y.name for y in node.results}
    start = [x.operands[1].name, *conditions, *(loop.count for loop in loops)]
    needed = closure(start, lambda name: inputs.get(name, ()))
    is_heavy = len(needed) > _LONGEST_IF_LIGHT or not results.isdisjoint(needed)
    return all(loop.count for loop in loops) and carried.isdisjoint(needed), is_heavy


def _in_one_iteration(kernel: Kernel, region: Region, indices: Sequence[str]) -> None:
    """The loops with these indices become branches, and the indices parameters."""
    for at, node in enumerate(region):
        if isinstance(node, If):
            for arm in node.regions:
                _in_one_iteration(kernel, arm, indices)
        elif isinstance(node, Loop) and node.index in indices:
            build, found = Builder(kernel, []), inductions(node)
            for x in node.carried:
                y = found.get(x.name)
                value = y.at(build, node.index, y.start.name, y.step.name) if y else zero(x.type)
                build.effect(f"{x.name} = freeze {x.type} {value}")
            _in_one_iteration(kernel, node.body, indices)
            test = Builder(kernel, []).add(f"icmp ult i64 {node.index}, {node.count}")
            results = [x.but(operands=(Value(x.type, zero(x.type)),) * 2) for x in node.results]
            region[at : at + 1] = test, If(test.name, build.region + node.body, [], results)
            return


class _Printer(ThreadPrinter):
    terms: Mapping[str, int]

    def function(self, indices: Sequence[str]) -> list[str]:
        own = [self.name(f"index{at}") for at in range(len(indices))]
        self.values |= {
            x: Expression(name, "long long") for x, name in zip(indices, own, strict=True)
        }
        lines = [f"{declared} = {given};" for declared, given in self.slot_parameters()]
        listed = [
            "const Slots& slots",
            *(f"uint3 {x}" for x in _IDS),
            *(f"long long {x}" for x in own),
        ]
        head = "template <class F> __device__ __forceinline__ void"
        head += f" terms({', '.join(listed)}, F add_term) {{"
        return [head, *indented([*lines, *self.body()]), "}"]

    def access(self, x: Instruction, given: Sequence[Expression]) -> Expression:
        if x.name not in self.terms:
            return super().access(x, given)
        term = unary("-", given[1]) if x.operation == "fsub" else given[1]
        return call("add_term", self.types(x.type), self.terms[x.name], term)


_IDS = "threadIdx", "blockIdx", "blockDim", "gridDim"
"""These hide CUDA's own."""


def find_terms(thread: Thread) -> tuple[Gathers | None, Footprint]:
    """It uses the thread up. The footprint gains the terms' addresses."""
    thread.stages.begin("find_terms")
    atomics = simple_atomics(thread)
    counts = Counter(slot for x, slot in atomics.items() if is_sum(x))
    if thread.shared or not 0 < counts.total() <= _MOST_TERMS or not _only_adds(thread, atomics):
        return None, thread.footprint
    thread.run(
        lowering.split_sincos,
        control.lower_switches,
        control.drop_hints,
        control.give_loops_one_entry,
    )
    atomics = simple_atomics(thread)
    slots = {x.name: slot for x, slot in atomics.items()}
    count_iterations(kernel := structurise(thread.function))
    places = dict(_places(kernel.body, _Place((), ())))
    sums = [x for x in kernel if is_sum(x)]
    if max(counts.values()) == 1 and not any(places[x].loops for x in sums):
        return None, thread.footprint  # where those collide, few elements get many terms
    slicer = Slicer(
        thread.module, thread.function, thread.scalar_parameters, thread.footprint.nodes
    )
    paths = {x.name: (slicer.path(x), slicer.node(x.operands[0])) for x in atomics if is_sum(x)}
    groups = defaultdict[tuple[tuple[Loop, ...], bool], list[Instruction]](list)
    left_out = {slot for x, slot in atomics.items() if not is_sum(x)}
    for x in sums:
        is_free, is_heavy = _slice(kernel, places, x)
        depth = sum(isinstance(step, LoopStep) for step in paths[x.name][0])
        left_out.update([slots[x.name]] * (not is_free or depth != len(places[x].loops)))
        groups[places[x].loops, is_heavy].append(x)
    terms, texts, numbers = list[Term](), list[str](), itertools.count()
    for (loops, is_heavy), own in groups.items():
        if not (own := [x for x in own if slots[x.name] not in left_out]):
            continue
        part = Kernel(
            kernel.parameter_names,
            copied(kernel, kernel.body, names := dict[str, str]()),
            kernel.fresh,
        )
        numbered, indices = (
            {names[x.name]: next(numbers) for x in own},
            [names[x.index] for x in loops],
        )
        remove(part.body, {x for x in part if is_sum(x) and x.name not in numbered})
        _in_one_iteration(part, part.body, indices)
        simplify.remove_dead_code(part, {names[name] for name in slots} - numbered.keys())
        printer = _Printer(thread, part, {names[name]: slot for name, slot in slots.items()})
        printer.terms = numbered
        terms += [Term(len(texts), slots[x.name], *paths[x.name], x.type, is_heavy) for x in own]
        function = printer.function(indices)
        texts.append(
            "\n".join(
                [f"namespace part{len(texts)} {{", *printer.types.definitions, *function, "}"]
            )
        )
    text = "\n\n".join([slots_type(thread), *texts])
    found = Gathers("\n\n".join([*helpers_for(text), text]), tuple(terms))
    return found if terms else None, thread.footprint._replace(nodes=tuple(slicer.nodes))
