"""Reads an input itself, in the place of a copy in shared memory or in a local array.

A copy's adjoint would take an atomic in shared memory for each read, and a tape for each tile; and
the halos of neighbouring blocks would meet in global atomics. Without the copy, the threads no
longer synchronise, and a launch can gather each element's gradient.

A load computes what the store to its element did, as that store's thread and in its iteration.
instances.py finds those from the element's offset.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial

from ..._abi.checks import Space
from ..analysis.objects import Objects
from ..autodiff.policy import Forward
from ..intrinsics.threads import BARRIER, COLLECTIVES, THREAD_ID, VOTES
from ..ir import optimiser, parser
from ..ir.nodes import Instruction
from ..ir.types import element_of, integer_of, is_scalar, size_of
from ..kernel import barriers, simplify
from ..kernel.lower import lower
from ..kernel.nodes import Builder, Kernel, Loop, Region, remove, replace, zero
from ..kernel.structurise import structurise
from ..kernel.uniformity import Uniformity
from ..legalise import control
from ..thread import KEEP_SIMPLE, Thread
from .delays import read_delayed_values_again
from .instances import Instances, fitted
from .rematerialise import (
    Declined,
    Names,
    Rematerialiser,
    chosen,
    is_costly,
    is_visible,
)
from .unrolling import unroll_over_local_arrays

_MOST_STORES, _MOST_LOCAL_LOADS = 16, 4
_BLOCK_DIM = 6
"""Among a thread's ids."""


def read_from_sources(thread: Thread) -> None:
    guards, objects = thread.guards, thread.objects()
    is_guarded = any(place.space is not Space.ARGUMENT for place in guards.bounds)
    is_ordered = thread.is_cooperative or guards.owners or guards.lock_step
    if is_guarded or is_ordered or thread.rules or not objects.is_complete():
        return
    if thread.shared and thread.instance.block:
        _without_shared_memory(thread)
    _rewrite(thread, _without_local_copies, read_delayed_values_again)
    if _has_local_arrays(thread) and _rewrite(trial := thread.copy(), unroll_over_local_arrays):
        thread.module = thread.module if _has_local_arrays(trial) else trial.module


def _has_local_arrays(thread: Thread) -> bool:
    return any(x.opcode == "alloca" for x in thread.function)


def _rewrite(thread: Thread, *changes: Callable[[Thread, Kernel], bool]) -> bool:
    """Each of the `changes` gives whether it made any."""
    trial = thread.copy()
    trial.run(control.lower_switches, control.give_loops_one_entry, control.drop_hints)
    kernel = structurise(trial.function)
    if not any([change(trial, kernel) for change in changes]):
        return False
    simplify.remove_dead_code(kernel)
    lower(kernel, trial.function)
    trial.function.reset_attributes(KEEP_SIMPLE)
    trial.optimise("simplify_gently")
    thread.module = trial.module
    return True


def _without_shared_memory(thread: Thread) -> None:
    """All of it, or none: otherwise only global atomics would take the place of shared ones."""
    waits_otherwise = not (COLLECTIVES - {BARRIER} | {VOTES}).isdisjoint(thread.function.callees())
    if waits_otherwise or not _rewrite(trial := thread.copy(), _without_shared_copies):
        return
    if _has_local_arrays(trial):  # as for a tile of sums in registers
        trial.optimise("unroll")
    if not _has_local_arrays(trial):
        del trial.function.parameters[len(thread.instance.args) :]
        thread.module, thread.shared, thread.needs_its_block = trial.module, [], True
        thread.note_collectives()


def _without_shared_copies(thread: Thread, kernel: Kernel) -> bool:
    uniformity = Uniformity(kernel, thread.function, thread.constant_parameters)
    if uniformity.waits_apart:
        return False
    arrays = kernel.parameter_names[len(thread.instance.args) :]
    try:
        copies = [
            _Copy(thread, kernel, name, variable.bytes, uniformity)
            for name, variable in zip(arrays, thread.shared, strict=True)
        ]
        code = {x: copy.read(x) for copy in copies for x in copy.loads}
    except Declined:
        return False
    replace(kernel.body, code)
    remove(kernel.body, {x for copy in copies for x in copy.stores})
    barriers.drop_idle_barriers(kernel)
    simplify.remove_dead_code(kernel)
    _assume_block(kernel, thread.instance.block)
    return not any(x.callee == BARRIER or not {*arrays}.isdisjoint(x.uses) for x in kernel)


def _assume_block(kernel: Kernel, block: Sequence[int]) -> None:
    """So that the optimiser can undo most of the divisions that find an element's store."""
    build, code = Builder(kernel, []), dict[Instruction, Region]()
    for axis, size in enumerate(block):
        is_inside = build.value(f"icmp ult i32 {build.thread_id(axis)}, {size}")
        build.effect(f"call void @llvm.assume(i1 {is_inside})")
        for x in kernel:
            which = x.operands[0].name if x.callee == THREAD_ID else ""
            if which == str(_BLOCK_DIM + axis) or (which, size) == (str(axis), 1):
                number = size * (which != str(axis))
                code[x] = [parser.instruction(f"{x.name} = freeze i32 {number}")]
    replace(kernel.body, code)
    kernel.body[:0] = build.region


def _without_local_copies(thread: Thread, kernel: Kernel) -> bool:
    """Unless they are read more often than written, in which case their adjoints save work."""
    found = False
    for array in [x for x in kernel if x.opcode == "alloca"]:
        size = optimiser.allocation_size(thread.module, array.type) * array.array_size
        with suppress(Declined):
            copy = _Copy(thread, kernel, array.name, size, None)
            if 0 < len(copy.loads) <= _MOST_LOCAL_LOADS and not copy.is_read_in_inner_loops():
                replace(kernel.body, {x: copy.read(x) for x in copy.loads})
                remove(kernel.body, copy.stores)
                found = True
    return found


class _Copy:
    """An array that is filled once, or once in each iteration of a loop, and only then read."""

    def __init__(
        self,
        thread: Thread,
        kernel: Kernel,
        array: str,
        size: int | None,
        uniformity: Uniformity | None,
    ) -> None:
        """`size` is in bytes. A local array needs no `uniformity`."""
        self._kernel, self._array, self._uniformity = kernel, array, uniformity
        self._objects, self._constant = Objects(kernel), {*thread.constant_parameters}
        self._size = cache(partial(optimiser.allocation_size, thread.module))
        self._sweep = sweep = Forward(kernel, self._objects, self._constant)
        accesses = [x for x in kernel if array in self._objects.touched(x)]
        self.stores = [x for x in accesses if x.opcode == "store"]
        self.loads = accesses[len(self.stores) :]
        if len(self.stores) > _MOST_STORES or len({x.type for x in accesses}) > 1:
            raise Declined
        if any(x.opcode != "load" for x in self.loads) or not all(map(self._is_plain, accesses)):
            raise Declined
        paths = zip(*(sweep.places[x] for x in accesses), strict=False)
        common = [steps[0] for steps in paths if len({*steps}) == 1]
        block = thread.instance.block if uniformity else ()
        self._instances = {
            x: Instances(sweep, x, sweep.places[x][len(common) :], array, block, self._size)
            for x in self.stores
        }
        self._offsets = [at for found in self._instances.values() for at in found.by_offset]
        self._item = size_of(accesses[0].type) if accesses else 1
        self._check({node for node, _ in common if isinstance(node, Loop)}, size)

    def _is_plain(self, x: Instruction) -> bool:
        is_certain = len(self._objects.touched(x)) == 1 and not (x.flags or x.ordering)
        return is_certain and is_scalar(x.type) and x.type != "ptr"

    def _check(self, loops: set[Loop], size: int | None) -> None:
        """An element that an iteration of the `loops` left out would keep an earlier value."""
        sweep, offsets = self._sweep, self._offsets
        if loops and any(found.guards for found in self._instances.values()):
            raise Declined
        is_inside = all(0 <= at * self._item < (size or math.inf) for at in offsets)
        if not is_inside or len({*offsets}) < len(offsets):
            raise Declined
        for store, load in ((x, y) for x in self.stores for y in self.loads):
            around = {node for node, _ in {*sweep.places[store]} & {*sweep.places[load]}}
            if any(isinstance(node, Loop) for node in around - loops):
                raise Declined
            if self._uniformity and not sweep.has_barrier_between(store, load):
                raise Declined

    def is_read_in_inner_loops(self) -> bool:
        def depth(x: Instruction) -> int:
            return sum(isinstance(node, Loop) for node, _ in self._sweep.places[x])

        return max(map(depth, self.loads)) > max(map(depth, self.stores), default=0)

    def read(self, load: Instruction) -> Region:
        """The code for its place. An element that nothing stores to is 0."""
        offset = self._offset(load.address or "", build := Builder(self._kernel, []))
        modulus, residue = self._congruence(load.address or "")
        stores = [
            x
            for x, found in self._instances.items()
            if any((at * self._item - residue) % modulus == 0 for at in found.by_offset)
        ]
        found = zero(load.type)
        # One branch after another. In a chain of `else`, LLVM would merge their sums into one whose
        # address is chosen, which no gather can invert.
        for store in stores:
            if not (domain := fitted(dict.fromkeys(self._instances[store].by_offset, 0))):
                raise Declined
            sides = partial(self._stored, store, load, offset), lambda _, kept=found: kept
            found = chosen(build, domain.covers(build, offset), load.type, *sides)
        return [*build.region, parser.instruction(f"{load.name} = freeze {load.type} {found}")]

    def _stored(self, store: Instruction, load: Instruction, offset: str, build: Builder) -> str:
        sweep, instances, place = self._sweep, self._instances[store], self._sweep.places[load]

        def given(name: str, build: Builder) -> str:
            x = sweep.definitions.get(name)
            is_alike = not self._uniformity or self._uniformity.is_uniform(name)
            if is_alike and is_visible(sweep, name, place):
                return name
            kind = x.result_type if x else "i64"
            if kind in ("i32", "i64") and (fit := instances.fit(name, kind)):
                return fit.value(build, offset, kind)
            is_own = x and x.callee == THREAD_ID and not is_alike
            if is_own or (x and (is_costly(x) or not self._objects.touched(x) <= self._constant)):
                raise Declined
            return ""

        again = Rematerialiser(sweep, given)

        def guarded(guards: Sequence[tuple[str, int]], names: Names, build: Builder) -> str:
            if not guards:
                return again.value(store.operands[0].name, build, names)
            (condition, side), *others = guards
            test = again.value(condition, build, names)
            sides = partial(guarded, others, dict(names)), lambda _: zero(load.type)
            return chosen(build, test, load.type, *sides[:: -1 if side else 1])

        return guarded(instances.guards, {}, build)

    def _steps(self, pointer: str) -> list[tuple[str, str, int]]:
        """Its offset is the sum of these indices, each with its type and its bytes."""
        if pointer == self._array:
            return []
        x = self._sweep.definitions.get(pointer)
        if not (x and x.opcode == "getelementptr"):
            raise Declined
        found, element = self._steps(x.operands[0].name), x.element
        for kind, index in x.operands[1:]:
            if not element or kind not in ("i32", "i64"):
                raise Declined
            found.append((index, kind, self._size(element)))
            element = element_of(element)
        return found

    def _offset(self, pointer: str, build: Builder) -> str:
        """In elements. Only indices that might cancel could be large enough to wrap around."""
        total, steps = "0", self._steps(pointer)
        flag = "nsw" * (sum(integer_of(index) is None for index, *_ in steps) < 2)
        for index, kind, size in steps:
            narrow = index if kind == "i32" else build.value(f"trunc i64 {index} to i32")
            term = build.value(f"mul {flag} i32 {narrow}, {size}")
            total = build.value(f"add {flag} i32 {total}, {term}")
        return build.value(f"ashr i32 {total}, {self._item.bit_length() - 1}")

    def _congruence(self, pointer: str) -> tuple[int, int]:
        """A modulus, and the offset's residue. It tells a struct's fields apart."""
        steps = [(integer_of(index), size) for index, _, size in self._steps(pointer)]
        modulus = math.gcd(*(size for number, size in steps if number is None))
        return modulus or 2**32, sum((number or 0) * size for number, size in steps)
