"""Cancels a thread's own term from both sides of a test that decides whether it comes to a barrier.

In `for (int t = first + i; t < last + i; t += step)`, all threads make the same iterations. Once
that shows, no thread need wait for others that might have left. The sums are taken not to
overflow, as in C++: the optimiser has only lost that promise by reordering them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import cache

from ..intrinsics.threads import BARRIER
from ..ir.nodes import Instruction
from ..kernel import simplify
from ..kernel.barriers import has_barrier
from ..kernel.induction import inductions
from ..kernel.lower import lower_body
from ..kernel.nodes import Builder, Kernel, Loop, Region, phi, replace, walk
from ..kernel.structurise import structurise
from ..kernel.uniformity import Uniformity
from ..legalise import control
from ..thread import Thread

_PREDICATES = "eq", "ne", "slt", "sle", "sgt", "sge"


def cancel_own_terms(thread: Thread) -> None:
    if BARRIER not in thread.function.callees():
        return
    (trial := thread.copy()).run(control.lower_switches, control.give_loops_one_entry)
    kernel = structurise(function := trial.function)
    uniformity = Uniformity(kernel, function, thread.constant_parameters)
    if not uniformity.waits_apart:
        return
    terms = _Terms(kernel, uniformity)
    nodes = (x for x in walk(kernel.body) if not isinstance(x, Instruction) and has_barrier(x))
    tests = {terms.known.get(name): None for x in nodes for name in x.uses}
    changed = {x: terms.cancelled(x) for x in tests if x and terms.can_cancel(x)}
    replace(
        kernel.body, {x: [changed.get(x, x), *terms.after[x]] for x in {*changed, *terms.after}}
    )
    simplify.remove_dead_code(kernel)
    if changed and not Uniformity(kernel, function, thread.constant_parameters).waits_apart:
        lower_body(kernel, function)
        thread.module = trial.module


class _Terms:
    """An integer as a sum of values that differ among the threads, and of a common rest."""

    def __init__(self, kernel: Kernel, uniformity: Uniformity) -> None:
        self._kernel, self._is_uniform = kernel, uniformity.is_uniform
        self.known = {x.name: x for x in kernel}
        self._counters = {
            name: loop
            for loop in walk(kernel.body)
            if isinstance(loop, Loop)
            for name, x in inductions(loop).items()
            if x.update and x.update.opcode in ("add", "sub") and self._is_uniform(x.step.name)
        }
        self._own = cache(self._own_terms)
        self._rests: dict[str, str] = {}
        self.after = defaultdict[Instruction, Region](list)
        """The code that computes the rests."""

    def _is_sum(self, x: Instruction) -> bool:
        return x.is_addition or x.opcode in ("sub", "sext")

    def _own_terms(self, name: str) -> Counter[str]:
        found, x = Counter[str](), self.known.get(name)
        if not x or self._is_uniform(name):
            return found
        if name in self._counters:
            return self._own(x.operands[0].name)
        if not self._is_sum(x):
            return Counter([name])
        for at, operand in enumerate(x.operands):
            terms = self._own(operand.name)
            (found.subtract if at and x.opcode == "sub" else found.update)(terms)
        return found

    def can_cancel(self, x: Instruction) -> bool:
        is_signed = x.operation in _PREDICATES or "samesign" in x.flags
        is_test = x.opcode == "icmp" and is_signed and x.operands[0].type != "ptr"
        is_due = is_test and not self._is_uniform(x.name)
        return is_due and self._own(x.operands[0].name) == self._own(x.operands[1].name)

    def cancelled(self, x: Instruction) -> Instruction:
        """The same instruction, of its operands' rests. A loop needs `nsw` to have a count."""
        opcode = "add" if x.opcode == "or" else x.opcode
        flags = ("nsw",) * ("nsw" in x.flags and not self._counters.keys().isdisjoint(x.uses))
        x = x.but(opcode=opcode, flags=flags, operation=x.operation.replace("u", "s"))
        return x.renamed({name: self._rest(name) for name in x.uses})

    def _rest(self, name: str) -> str:
        if not (x := self.known.get(name)) or self._is_uniform(name):
            return name
        if name in self._rests:
            return self._rests[name]
        if loop := self._counters.get(name):
            own = self._rests[name] = self._kernel.fresh()
            loop.carried.append(phi(own, x.type, *(self._rest(v.name) for v in x.operands)))
            return own
        if not self._is_sum(x):
            return "0"
        rest = self.cancelled(x)
        return self._rests.get(name) or self._rests.setdefault(
            name, Builder(self._kernel, self.after[x]).copy(rest)
        )
