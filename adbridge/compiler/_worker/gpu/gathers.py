"""A pullback's sums as functions that give one thread's term, in one iteration of its loops.

A launch that can tell which threads add to an element has one thread collect those terms, with no
atomics. _runtime/gathers.py writes that thread.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from ..._abi.indices import Footprint
from ..._abi.indices import Loop as LoopStep
from ..._abi.jobs import WARP, Gathers, Handed, Term
from ..analysis.indices import Slicer
from ..ir.nodes import Instruction, Value
from ..ir.types import size_of
from ..kernel import simplify
from ..kernel.induction import count_iterations, inductions
from ..kernel.lower import lower_body
from ..kernel.nodes import (
    Builder,
    If,
    Kernel,
    Loop,
    Region,
    copied,
    instructions,
    remove,
    walk,
    zero,
)
from ..kernel.uniformity import Uniformity
from ..optimise import lowering
from ..optimise.sums import is_sum, simple_atomics, takes_cotangent
from ..thread import Thread
from .backend import IDS, ThreadPrinter, slots_type
from .broadcasts import read_as_the_sender
from .printer.statements import helpers_for, indented
from .printer.syntax import Expression, call, unary
from .regions import as_kernel, with_forward_indices
from .terms import Place, Slicing, hand_over, take_over

_MOST_TERMS = 128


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
            *(f"uint3 {x}" for x in IDS),  # these hide CUDA's own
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


def find_terms(thread: Thread, gathered: Collection[int]) -> tuple[Gathers | None, Footprint]:
    """The footprint gains the terms' addresses. With slots that are `gathered`, the thread becomes
    the launch before that; otherwise it is used up, and terms that need one are not printed."""
    thread.stages.begin("find_terms")
    counts = Counter(slot for x, slot in simple_atomics(thread).items() if is_sum(x))
    is_whole = thread.is_one_function() and thread.objects().is_complete()
    if not (0 < counts.total() <= _MOST_TERMS and is_whole):
        return None, thread.footprint
    thread.run(lowering.split_sincos)
    kernel = as_kernel(thread)
    function, atomics = thread.function, simple_atomics(thread)
    slots = {x.name: slot for x, slot in atomics.items() if is_sum(x)}
    exchanges = {x: slot for x, slot in atomics.items() if not is_sum(x)}
    seeds = {x.name: slot for x, slot in exchanges.items() if takes_cotangent(x)}
    count_iterations(kernel)
    looping = instructions([x for x in walk(kernel.body) if isinstance(x, Loop)])
    if max(counts.values()) == 1 and not any(x.name in slots for x in looping):
        return None, thread.footprint  # where single sums collide, few elements get many terms
    read_as_the_sender(thread, kernel, seeds)
    sliced = with_forward_indices(kernel, function)
    shared = function.parameter_names[thread.instance.slots.count :]
    slicing = Slicing(kernel, {*thread.objects().written(), *shared}, seeds)
    sums = {x: slicing.places[x].loops for x in kernel if x.name in slots}
    slicer = Slicer(thread.module, sliced, thread.scalar_parameters, thread.footprint.nodes)
    paths = {
        x.name: (slicer.path(x), slicer.node(x.operands[0])) for x in sliced if x.name in slots
    }
    slices, left_out = slicing.slices(sums), {*exchanges.values()}
    for x, loops in sums.items():
        depth = sum(isinstance(step, LoopStep) for step in paths[x.name][0])
        left_out.update([slots[x.name]] * (x not in slices or depth != len(loops)))
    chosen = {*(gathered or counts)} - left_out
    slices = {x: own for x, own in slices.items() if slots[x.name] in chosen}
    needed = {name for own in slices.values() for name in own.handed}
    handed = {name: at for at, name in enumerate(n for n in slicing.known if n in needed)}
    groups = defaultdict[tuple[tuple[Loop, ...], bool, bool], list[Instruction]](list)
    for x, own in slices.items():
        groups[sums[x], own.is_heavy, bool(own.handed)].append(x)
    terms, texts = list[Term](), [slots_type(thread)]
    for part, ((loops, is_heavy, takes_any), group) in enumerate(groups.items()):
        numbers = {x.name: at for at, x in enumerate(group, len(terms))}
        taken = {name: handed[name] for x in group for name in slices[x].handed}
        common = is_heavy, tuple(sorted(taken.values()))
        terms += [Term(part, slots[x.name], *paths[x.name], x.type, *common) for x in group]
        if gathered or not takes_any:
            lines = _function(thread, kernel, loops, numbers, taken, seeds)
            texts.append("\n".join([f"namespace part{part} {{", *lines, "}"]))
    text = "\n\n".join([*texts, _adding_totals(thread, kernel, terms)])
    shared_by = _sharers(
        thread, kernel, {x: slicing.places[slicing.known[x]] for x in handed}, seeds
    )
    sizes = (Handed(size_of(slicing.known[x].type), slicing.depth(x), shared_by[x]) for x in handed)
    found = Gathers("\n\n".join([*helpers_for(text), text]), tuple(terms), tuple(sizes))
    if gathered:
        remove(kernel.body, slices)
        hand_over(kernel, handed)
        simplify.remove_dead_code(kernel, seeds)
        lower_body(kernel, thread.function)
        thread.finish_stage()
    return found if terms else None, thread.footprint._replace(nodes=tuple(slicer.nodes))


def _adding_totals(thread: Thread, kernel: Kernel, terms: Sequence[Term]) -> str:
    """The function by which a gather hands in the total for one element of a gradient."""
    printer = ThreadPrinter(thread, kernel, {})
    lines = [
        f"  if (slot == {slot}) {printer.to_adjoint(slot, True, kind, pointer, f'({kind})total')};"
        for slot, kind in sorted({(x.slot, x.type) for x in terms})
        for pointer in [f"({kind}*)slots.at[{slot}] + index"]
    ]
    head = "__device__ void add_total(const Slots& slots, int slot, long long index, T total) {"
    return "\n".join([f"template <class T> {head}", *lines, "}"])


def _sharers(
    thread: Thread, kernel: Kernel, places: Mapping[str, Place], seeds: Collection[str]
) -> dict[str, int]:
    """How many neighbouring threads have the same value of each."""
    if not (places and thread.has_whole_warps):
        return dict.fromkeys(places, 1)
    analysed = partial(Uniformity, kernel, thread.function, thread.constant_parameters, True)
    found = analysed()
    alike = {x.name for x in kernel if x.name in seeds and found.is_uniform(x.operands[0].name)}
    found = analysed(assumed=alike)
    return {
        name: WARP if found.is_uniform(name) and not any(map(found.diverges, x.loops)) else 1
        for name, x in places.items()
    }


def _function(
    thread: Thread,
    kernel: Kernel,
    loops: Sequence[Loop],
    terms: Mapping[str, int],
    handed: Mapping[str, int],
    seeds: Mapping[str, int],
) -> list[str]:
    """For sums in these `loops`. They and the `handed` values come with their numbers."""
    names = dict[str, str]()
    part = Kernel(kernel.parameter_names, copied(kernel, kernel.body, names), kernel.fresh)
    terms, handed, seeds = (
        {names[name]: number for name, number in x.items() if name in names}
        for x in (terms, handed, seeds)
    )
    take_over(part, handed)
    _in_one_iteration(part, part.body, indices := [names[x.index] for x in loops])
    simplify.keep_only(part, terms)
    printer = _Printer(thread, part, seeds)
    printer.terms = terms
    function = printer.function(indices)
    return [*printer.types.definitions, *function]
