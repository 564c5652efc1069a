"""Where a kernel chooses among loads, as a search does between its first element and a later one,
each load's sum takes the cotangent and leaves zero for the next. One atomic can serve them all."""

from __future__ import annotations

from typing import NamedTuple

from ..analysis.objects import Objects
from ..ir.nodes import Instruction
from ..ir.types import number_of
from ..kernel.lower import lower_body
from ..kernel.nodes import Builder, If, Kernel, Region, phi
from ..optimise.sums import is_sum, simple_atomics, slots_by_use
from ..thread import Thread
from .regions import as_kernel


class _Taken(NamedTuple):
    """A sum that was taken out of a branch."""

    has_run: str
    address: str
    term: str


def merge_exclusive_sums(thread: Thread) -> None:
    known, added = thread.function.definitions(), slots_by_use(thread)[0]
    sums = {x.name for x, slot in simple_atomics(thread).items() if is_sum(x) and slot in added}
    terms = (known.get(known[name].operands[1].name) for name in sums)
    if len(sums) > 1 and any(x and x.opcode in ("phi", "select") for x in terms):
        merger = _Merger(kernel := as_kernel(thread), sums)
        if merger.region(kernel.body):
            lower_body(kernel, thread.function)


class _Merger:
    def __init__(self, kernel: Kernel, sums: set[str]) -> None:
        """The `sums` go to arrays that nothing reads, so they may be put off."""
        self._kernel, self._sums, self._objects = kernel, sums, Objects(kernel)

    def region(self, region: Region) -> bool:
        """Gives whether it changed."""
        nodes, region[:], has_changed = [*region], [], False
        build = Builder(self._kernel, region)
        for x in nodes:
            if not isinstance(x, Instruction):
                has_changed |= any([*map(self.region, x.regions)])
            elif x.name in self._sums and (found := self._taken(region, x.operands[1].name, x)):
                for at, own in enumerate(found[1:]):
                    kind = x.operands[at].type
                    chosen = f"select i1 {found.has_run}, {kind} {own}, {x.operands[at]}"
                    x = x.with_operand(at, build.value(chosen))
                has_changed = True
            region.append(x)
        return has_changed

    def _taken(self, region: Region, term: str, last: Instruction) -> _Taken | None:
        """A sum like the `last`, which runs only where the `term` is zero."""
        array = min(self._objects.touched(last))
        if number_of(term) == 0:
            for x in (x for x in region if isinstance(x, Instruction) and x.name in self._sums):
                is_alike = (x.type, x.operation) == (last.type, last.operation)
                if is_alike and self._objects.touched(x) == {array}:
                    region.remove(x)
                    return _Taken("true", *(v.name for v in x.operands))
        for x in (x for x in region if isinstance(x, Instruction) and x.name == term):
            others = [v.name for v in x.operands[1:] if number_of(v.name) != 0]
            if x.opcode == "select" and len(others) == 1:
                return self._taken(region, others[0], last)
        branches = (node for node in region if isinstance(node, If))
        for branch, result in ((x, y) for x in branches for y in x.results if y.name == term):
            arms = zip(branch.regions, result.operands, strict=True)
            if any(found := [self._taken(arm, v.name, last) for arm, v in arms]):
                sides = zip(*(x or _Taken("false", array, "0.0") for x in found), strict=True)
                kinds = zip(("i1", "ptr", last.type), sides, strict=True)
                results = [phi(self._kernel.fresh(), kind, *pair) for kind, pair in kinds]
                branch.results += results
                return _Taken(*(x.name for x in results))
        return None
