"""Turns an atomic in shared memory into a load and a store, where no other thread comes to its
element between the same two barriers. A GPU would add a float there by a compare-and-swap loop.

The addresses are worked out for each thread of the block. The accesses between two barriers are
an *epoch*. That also shows which variables need no guards, as in a tree whose reach doubles.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import TypeAlias

from ..analysis.objects import Objects
from ..intrinsics.threads import BARRIER
from ..ir import optimiser
from ..ir.cfg import closure
from ..ir.nodes import Instruction
from ..kernel.nodes import If, Kernel, Loop, Region, instructions, walk
from ..kernel.numbers import BlockNumbers
from ..kernel.structurise import structurise
from ..kernel.uniformity import Uniformity
from ..legalise import control
from ..optimise.sums import is_sum_or_exchange, without_atomic
from ..thread import Shared, Thread

_MOST_STEPS, _MOST_WORK = 40, 1 << 19
"""Of a loop; and instructions times threads, which take about a second."""
_Access: TypeAlias = tuple[Instruction, str, tuple[tuple[int, int | None], ...]]
"""With its array, and each thread that may make it, with its offset."""


class _TooLong(Exception):
    pass


def _known_bytes(thread: Thread, variable: Shared) -> float:
    """0 for one that keeps its atomics, as its guards must tell those from the kernel's stores."""
    place = variable.region.place
    if place in thread.guards.claims or (variable.bytes is None and place in thread.guards.bounds):
        return 0
    return variable.bytes or math.inf


def drop_uncontended_atomics(thread: Thread) -> None:
    own = [0.0] * len(thread.instance.args) + [_known_bytes(thread, x) for x in thread.shared]
    pairs = zip(thread.function.parameter_names, own * thread.instance.slots.sets, strict=False)
    arrays, objects = {name: size for name, size in pairs if size}, thread.objects()
    atomics = {
        x.name
        for x in thread.function
        if is_sum_or_exchange(x) and set() < objects.touched(x) <= arrays.keys()
    }
    is_whole = objects.is_complete() and thread.is_one_function()
    if not (atomics and (block := thread.instance.block) and is_whole):
        return
    thread.run(control.lower_switches, control.give_loops_one_entry)
    kernel = structurise(function := thread.function)
    uniformity = Uniformity(kernel, function, thread.constant_parameters)
    if uniformity.waits_apart:
        return
    size = cache(partial(optimiser.allocation_size, thread.module))
    run = _Run(kernel, arrays, BlockNumbers(block, arrays, size))
    with suppress(_TooLong):
        alone = atomics.intersection(x.name for x in kernel) - run.contended(kernel.body)
        function.rewrite(lambda x: without_atomic(x, function.fresh()) if x.name in alone else None)
        names, each = function.parameter_names, len(own)
        thread.in_bounds = (
            {x.region.place for x in thread.shared}
            - {
                x.region.place  # which two variables of one name share
                for at, x in enumerate(thread.shared, len(thread.instance.args))
                if own[at] != x.bytes or run.unclear.intersection(names[at::each])
            }
        )


class _Run:
    def __init__(self, kernel: Kernel, arrays: Mapping[str, float], numbers: BlockNumbers) -> None:
        """`arrays` has the bytes of each."""
        self._numbers, self._sizes, self._left = numbers, arrays, _MOST_WORK
        objects, known = Objects(kernel), {x.name: x for x in kernel}
        self._arrays = {x: found for x in kernel if (found := objects.touched(x) & {*arrays})}
        tests = (n for x in walk(kernel.body) if not isinstance(x, Instruction) for n in x.uses)
        roots = [*tests, *(x.address or "" for x in self._arrays)]
        self._needed = closure(roots, lambda name: known[name].uses if name in known else ())
        self._epoch: list[_Access] = []
        self._contended: set[str] = set()
        self.unclear: set[str] = set()
        """The arrays that a thread may leave."""

    def contended(self, region: Region) -> set[str]:
        """The names of the accesses whose element another thread may come to."""
        self._region(region, range(self._numbers.threads))
        self._end_epoch()
        return self._contended

    def _end_epoch(self) -> None:
        threads, names = defaultdict[object, set[int]](set), defaultdict[object, set[str]](set)
        unclear = {
            array
            for x, array, places in self._epoch
            for last in [self._sizes[array] - self._numbers.size(x.type) if x.address else -1]
            if not all(at is not None and 0 <= at <= last for _, at in places)
        }
        self.unclear |= unclear
        for x, array, places in self._epoch:
            self._contended.update([x.name] * (array in unclear))
            for t, at in () if array in unclear else places:
                for word in range(
                    (at or 0) // 4, ((at or 0) + self._numbers.size(x.type) + 3) // 4
                ):
                    threads[array, word].add(t)
                    names[array, word].add(x.name)
        self._contended.update(*(names[word] for word in threads if len(threads[word]) > 1))
        self._epoch = []

    def _region(self, region: Region, active: Sequence[int]) -> None:
        """Some of the `active` threads may not come here."""
        for node in region:
            if isinstance(node, If):
                self._branch(node, active)
            elif isinstance(node, Loop):
                self._loop(node, active)
            elif node.callee == BARRIER:
                self._end_epoch()
            elif node in self._arrays or node.name in self._needed:
                self._instruction(node, active)

    def _instruction(self, x: Instruction, active: Sequence[int]) -> None:
        self._numbers.run(x)
        self._left -= self._numbers.threads if x in self._arrays or self._numbers[x.name] else 1
        if self._left < 0:
            raise _TooLong
        offsets = self._numbers[x.address or ""] or (None,) * self._numbers.threads
        for array in self._arrays.get(x, ()):
            self._epoch.append((x, array, tuple((t, offsets[t]) for t in active)))

    def _branch(self, branch: If, active: Sequence[int]) -> None:
        """With a barrier in an arm, the epoch may go on from either arm's end."""
        tests, before, ends = self._numbers[branch.condition], self._epoch, list[_Access]()
        for side, arm in enumerate(branch.regions):
            self._epoch = [*before]
            if own := [t for t in active if not tests or tests[t] != side]:
                self._region(arm, own)
                ends += self._epoch
        self._epoch = [*dict.fromkeys(ends)]
        for x in branch.results:
            self._numbers.join(branch.condition, x)

    def _loop(self, loop: Loop, active: Sequence[int]) -> None:
        numbers = self._numbers
        matters = any(x in self._arrays or x.callee == BARRIER for x in instructions(loop.body))
        numbers.copy(loop.carried, 0)
        going_on = active
        for _ in range(_MOST_STEPS * matters):
            self._region(loop.body, going_on)
            tests = numbers[loop.again]
            if not tests or None in (again := [tests[t] for t in going_on]):
                break
            if not any(again):
                numbers.copy(loop.results, 0)
                numbers.known |= {x.name: () for x in loop.results if going_on is not active}
                return
            going_on = going_on if all(again) else [t for t in going_on if tests[t]]
            numbers.copy(loop.carried, 1)
        numbers.known |= {x.name: () for x in (*loop.carried, *loop.results)}
        for _ in range(2 * matters):  # any iteration, and the one after it
            self._region(loop.body, active)
