"""Gives an element of a gradient all its terms at once, where several loops add to it.

A softmax reads its row in each pass, so its pullback would add to the gradient in each. Here the
last of those sums computes the others' terms again, as a person's backward does. A launch can then
store the total, and needs no float32 copy of a 16-bit gradient.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import cache, partial

from ..._abi.indices import Fusion
from ..analysis.indices import Slicer
from ..analysis.objects import Objects
from ..autodiff.policy import Forward, Path
from ..intrinsics.threads import SUMS_FUSE
from ..ir import optimiser
from ..ir.nodes import Instruction, Value
from ..kernel.induction import count_iterations, reverse_countdown
from ..kernel.lower import lower, lower_body
from ..kernel.nodes import Builder, If, Kernel, Loop, Region, phi, replace, walk
from ..optimise.sums import simple_atomics, slots_by_use, takes_cotangent
from ..rewrite.numbering import ValueNumbers
from ..rewrite.polynomials import Polynomials
from ..rewrite.rematerialise import Declined, Rematerialiser, is_visible
from ..thread import Thread
from .regions import as_kernel

_OF_A_BLOCK = 0, 1, 2, 6, 7, 8
"""Among a thread's ids: threadIdx and blockDim."""


def fuse_sums(thread: Thread) -> None:
    """The old form stays, for a launch that does not meet the conditions of a `Fusion`."""
    (added, exchanged), atomics = slots_by_use(thread), simple_atomics(thread)
    sums = {x.name: slot for x, slot in atomics.items() if slot in added}
    if len(sums) == len({*sums.values()}) or not thread.is_one_function():
        return
    seeds = {
        x.name: slot for x, slot in atomics.items() if slot in exchanged and takes_cotangent(x)
    }
    count_iterations(kernel := as_kernel(thread))
    for loop in [x for x in walk(kernel.body) if isinstance(x, Loop)]:
        reverse_countdown(kernel, loop)
    fuser = _Fuser(thread, kernel, seeds)
    alike = defaultdict[Hashable, list[Instruction]](list)
    for x in (x for x in kernel if x.name in sums):
        alike[fuser.polynomials.of(x.address or ""), x.type, x.operation].append(x)
    first, code = Builder(kernel, []), dict[Instruction, Region]()
    is_on = first.value(f"call i1 @{SUMS_FUSE}()")
    for *earlier, last in alike.values():
        build = Builder(kernel, [])
        total = last.operands[1].name
        for x in earlier:
            with suppress(Declined):
                term = fuser.term(x, last, inner := Builder(kernel, []))
                more = phi(build.fresh(), x.type, inner.value(f"fadd {term}, {total}"), total)
                build.region.append(If(is_on, inner.region, [], [more]))
                total, code[x] = more.name, [If(is_on, [], [x])]
                thread.fused_sums.add(x.name)
        code[last] = [*build.region, last.with_operand(1, total)]
    if thread.fused_sums:
        replace(kernel.body, code)
        kernel.body[:0] = first.region
        lower_body(kernel, thread.function)
        gradients = frozenset(sums[name] for name in thread.fused_sums)
        fusion = Fusion(gradients, frozenset(fuser.cotangents), frozenset(fuser.counts))
        thread.footprint = thread.footprint._replace(nodes=(*fuser.slicer.nodes,), fusion=fusion)


class _Fuser:
    def __init__(self, thread: Thread, kernel: Kernel, seeds: Mapping[str, int]) -> None:
        """`seeds` has the exchanges that take a cotangent, each with its slot."""
        self._seeds, self.cotangents, self.counts = seeds, set[int](), set[tuple[int, int]]()
        self._sweep = Forward(kernel, Objects(kernel), constant := thread.constant_parameters)
        size = cache(partial(optimiser.allocation_size, thread.module))
        self._numbers = ValueNumbers(self._sweep, constant, size)
        self.polynomials = Polynomials(self._sweep, self._numbers, size)
        lower(kernel, function := thread.function.copy(thread.entry))
        known = thread.scalar_parameters, thread.footprint.nodes
        self.slicer = Slicer(thread.module, function, *known)

    def term(self, x: Instruction, last: Instruction, build: Builder) -> Value:
        """Of a sum, in the place of the `last` one."""
        sweep, place, slots = self._sweep, self._sweep.places[last], set[int]()
        shared = sum(a == b for a, b in zip(sweep.places[x], place, strict=False))
        names, counts = self._in_step(sweep.places[x][shared:], place[shared:])

        def given(name: str, build: Builder) -> str:
            if (is_at_hand := is_visible(sweep, name, place)) or name not in self._seeds:
                return name * is_at_hand
            slots.add(self._seeds[name])
            seed = sweep.definitions[name]
            address = again.value(seed.address or "", build, dict(names))
            return build.copy(seed.with_operand(0, address))

        again = Rematerialiser(sweep, given)
        found = again.value(x.operands[1].name, build, dict(names))
        self.cotangents |= slots
        self.counts |= counts
        return Value(x.type, found)

    def _in_step(self, one: Path, other: Path) -> tuple[dict[str, str], set[tuple[int, int]]]:
        """For paths with the same iterations, in one loop or none. Gives its index in the other,
        and the counts that a launch must find equal for that."""
        (old, before, inside), (new, outside, within) = map(_around_a_loop, (one, other))
        if bool(old) != bool(new) or self._tests(inside) != self._tests(within):
            raise Declined
        if not (old and new):
            return {}, set()
        is_alike = self._tests(before) == self._tests(outside)
        if is_alike and self._numbers.of(old.count) == self._numbers.of(new.count):
            return {old.index: new.index}, set()
        return {old.index: new.index}, {(self._count(old, before), self._count(new, outside))}

    def _tests(self, branches: Path) -> set[Hashable]:
        return {*self._numbers.of_path(branches)}

    def _count(self, loop: Loop, branches: Path) -> int:
        """The node for its count, which is 0 where the `branches` skip it."""
        slicer = self.slicer
        found, none = (slicer.node(Value("i64", name)) for name in (loop.count, "0"))
        for branch, side in branches:
            test = slicer.node(Value("i1", branch.uses[0]))
            found = slicer.chosen(test, *[found, none][:: -1 if side else 1])
        if not slicer.is_exact(found, _OF_A_BLOCK):
            raise Declined
        return found


def _around_a_loop(path: Path) -> tuple[Loop | None, Path, Path]:
    """Its only loop, and the branches outside and inside that."""
    loops = [(at, node) for at, (node, _) in enumerate(path) if isinstance(node, Loop)]
    if not loops:
        return None, (), path
    (at, loop), *others = loops
    if others or not loop.count:
        raise Declined
    return loop, path[:at], path[at + 1 :]
