"""Store-to-load forwarding from one loop to a later one, and across barriers.

A thread that writes `y[i]`, waits for a sum, and then divides `y[i]` by that, uses the array as
its own scratch. A pullback would have to fill that array, tape it, and copy its cotangent. So the
load computes the stored value again, and a store that is only overwritten goes.

It needs every access to the array to be at one address, as a function of the thread and the
iteration. Two threads that shared an element would then race in each store.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial

from .. import footprint
from ..analysis.objects import Objects
from ..autodiff.policy import Forward, Path
from ..intrinsics.threads import COLLECTIVES
from ..ir import optimiser, parser
from ..ir.nodes import Instruction
from ..ir.types import element_of, float_in, integer_of, size_of
from ..kernel import simplify
from ..kernel.lower import lower
from ..kernel.nodes import Builder, Kernel, Loop, Region, instructions, remove, replace
from ..kernel.structurise import structurise
from ..kernel.uniformity import Uniformity
from ..legalise.control import give_loops_one_entry
from ..thread import Thread
from .numbering import ValueNumbers
from .rematerialise import Declined, Rematerialiser, is_visible


def forward_stores(thread: Thread) -> None:
    objects, guards = thread.objects(), thread.guards
    is_ordered = thread.is_cooperative or guards.owners or guards.lock_step
    if is_ordered or thread.rules or not objects.is_complete():
        return
    if not (arrays := objects.written() & objects.read() & thread.active() - thread.extrema):
        return
    give_loops_one_entry(thread)
    kernel, constant = structurise(thread.function), thread.constant_parameters
    if Uniformity(kernel, thread.function, constant).waits_apart:
        return
    size = cache(partial(optimiser.allocation_size, thread.module))
    outputs, is_changed = kernel.parameter_names[: len(thread.instance.args)], False
    while any(_Array(kernel, constant, x, size).forward(x in outputs) for x in sorted(arrays)):
        is_changed = True
    if is_changed:
        simplify.remove_dead_code(kernel)
        lower(kernel, thread.function)
        if "vjp" in thread.instance.steps:
            footprint.record_accesses(thread)


class _Array:
    def __init__(
        self, kernel: Kernel, constant: Sequence[str], array: str, size: Callable[[str], int]
    ) -> None:
        self._kernel, self._size = kernel, size
        self._objects = objects = Objects(kernel)
        self._accesses = [x for x in kernel if array in objects.touched(x)]
        self._sweep = Forward(kernel, objects, constant)
        self._numbers = ValueNumbers(self._sweep, constant, size)

    def forward(self, is_output: bool) -> bool:
        """Gives whether anything changed."""
        try:
            elements = self._elements()
        except Declined:
            return False
        copies, dead = dict[Instruction, Region](), set[Instruction]()
        for accesses in elements:
            store, unread = None, None
            for x in accesses:
                if x.stored:
                    dead.update([unread] if unread else [])
                    store = unread = x
                elif store and (code := self._computed_again(store, x)):
                    copies[x] = code
                else:
                    unread = None
            is_read = any(not x.stored and x not in copies for x in accesses)
            dead.update([unread] if unread and not (is_output or is_read) else [])
        replace(self._kernel.body, copies)
        remove(self._kernel.body, dead)
        return bool(copies or dead)

    def _elements(self) -> list[list[Instruction]]:
        """For each element of an iteration's own, the accesses to it in their order."""
        paths = [self._sweep.places[x] for x in self._accesses]
        shared = sum(len({*steps}) == 1 for steps in zip(*paths, strict=False))
        found, patterns = defaultdict[int, list[Instruction]](list), set[Hashable]()
        for x, path in zip(self._accesses, paths, strict=True):
            is_plain = x.opcode in ("load", "store") and not (x.flags or x.ordering)
            if not (is_plain and float_in(x.type) and len(self._objects.touched(x)) == 1):
                raise Declined
            base, offset, _ = self._numbers.of_address(pointer := x.address or "")
            found[offset].append(x)
            stride = self._stride_in(path[shared:], pointer)
            patterns.add((base, x.type, stride, self._numbers.of_path(path)))
        if len(patterns) != 1:
            raise Declined
        size, first = size_of(self._accesses[0].type), min(found)
        if any((at - first) % size for at in found) or 0 < stride < max(found) + size - first:
            raise Declined
        if len(found) > 1 and not self._are_stored_together([x[0] for x in found.values()]):
            raise Declined
        return [*found.values()]

    def _are_stored_together(self, first: Sequence[Instruction]) -> bool:
        """Whether these are stores, with no synchronisation between them. Otherwise one thread's
        `s[t + 1]` may be another's `s[t]`, with no race."""
        code = [*self._kernel]
        between = code[code.index(first[0]) : code.index(first[-1])]
        return all(x.stored for x in first) and not any(x.callee in COLLECTIVES for x in between)

    def _stride_in(self, path: Path, pointer: str) -> int:
        """Its addresses in any two iterations differ by at least this. 0 is for no loop."""
        if not (loops := [node for node, _ in path if isinstance(node, Loop)]):
            return 0
        synchronises = any(x.callee in COLLECTIVES for x in instructions(loops[0].body))
        if loops[1:] or synchronises or not (stride := self._stride(pointer, loops[0])):
            raise Declined
        return stride

    def _stride(self, name: str, loop: Loop) -> int:
        """It rises or falls by a multiple of this in each iteration. 0 if it stays the same."""
        if loop not in self._sweep.loops(name):
            return 0
        if found := self._sweep.inductions.get(name):
            return self._step(loop, found.update, found.step.name)
        x = self._sweep.definitions[name]
        if not self._numbers.is_steady(x):
            raise Declined
        strides = [self._stride(v.name, loop) for v in x.operands]
        if not (varying := [at for at, stride in enumerate(strides) if stride]):
            return 0
        (at, *others), last = varying, integer_of(x.operands[-1].name)
        is_sum = x.is_addition or x.opcode == "sub"
        if not others and (is_sum or x.opcode in ("sext", "zext", "trunc")):
            return strides[at]
        if not others and x.opcode in ("mul", "shl") and last:
            return strides[at] * (abs(last) if x.opcode == "mul" else 1 << last)
        if others or x.opcode != "getelementptr":
            raise Declined
        element = x.element
        for _ in range(1, at):
            element = element_of(element)
        if not element:
            raise Declined
        return strides[at] * (self._size(element) if at else 1)

    def _step(self, loop: Loop, update: Instruction | None, step: str) -> int:
        """If all of a loop's counters have one step, that is not 0: it would never end."""
        counters = (self._sweep.inductions.get(x.name) for x in loop.carried)
        is_only = len({self._numbers.of(x.step.name) for x in counters if x}) == 1
        least = abs(integer_of(step) or 0) or int(is_only)
        if not (least and update and update.opcode in ("add", "sub", "getelementptr")):
            raise Declined
        return least * (self._size(update.element) if update.element else 1)

    def _computed_again(self, store: Instruction, load: Instruction) -> Region:
        """The code for the load's place. Empty if there is none that is short."""
        sweep, place, build = self._sweep, self._sweep.places[load], Builder(self._kernel, [])
        pairs = zip(sweep.places[store], place, strict=True)
        names = {
            a.index: b.index
            for (a, _), (b, _) in pairs
            if isinstance(a, Loop) and isinstance(b, Loop)
        }
        again = Rematerialiser(sweep, lambda name, _: name * is_visible(sweep, name, place))
        with suppress(Declined):
            found = again.value(store.operands[0].name, build, names)
            return [*build.region, parser.instruction(f"{load.name} = freeze {load.type} {found}")]
        return []
