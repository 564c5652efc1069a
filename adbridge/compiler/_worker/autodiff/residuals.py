"""Partial evaluation: joins the two sweeps, and gives the reverse one each primal value it names.

Such a *residual* is taken from a tape or computed again. That happens just before its first use,
in the region that mirrors its own, so what was outside a loop stays outside.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from ..analysis.objects import Objects
from ..ir.nodes import Instruction
from ..ir.types import float_in
from ..kernel import simplify
from ..kernel.nodes import (
    Builder,
    If,
    Kernel,
    Loop,
    Node,
    Region,
    copied,
    instructions,
    is_pure,
    phi,
    remove,
    walk,
)
from . import products
from .exits import add_exits
from .policy import Forward, choose_taped, recomputed, total_cost
from .staging import Staging
from .tapes import Tapes


def supply_residuals(
    kernel: Kernel,
    reverse: Region,
    mirrored: Mapping[Loop, Loop],
    constant: Collection[str],
    size_of: Callable[[str], int],
    rules: Collection[str] = (),
    staging: Staging | None = None,
    prefers_work: bool = False,
    may_divide: bool = False,
    shuffles: Collection[str] = (),
) -> tuple[list[Instruction], list[Instruction]]:
    """The kernel is the forward sweep, and becomes both. It never writes the `constant` objects.
    Gives what loops save for the reverse sweep, and what that computes again. If it
    `prefers_work` to memory, an inner loop that is reversed also runs again for its results. If it
    `may_divide`, a running product is undone where that makes the tapes smaller. It may make the
    `shuffles` again."""

    def plan(
        ignored: Collection[Node] = (), undone: Collection[str] = ()
    ) -> tuple[Forward, set[str], set[str]]:
        second, kernel.body = set(reverse), kernel.body + reverse
        simplify.remove_dead_code(kernel)
        reverse[:] = [node for node in kernel.body if node in second]
        kernel.body = [node for node in kernel.body if node not in second]
        whole = [mirrored[x] for x in walk(reverse) if isinstance(x, Loop) and not x.again]
        found = products.add_states(kernel, whole, undone) if undone else {}
        # A product often ends its loop, and no quotient may decide that.
        ended = (loop for loop in whole if any(x.name in found for x in loop.carried))
        tests = {
            x.name for x in instructions([*ended]) if any(float_in(v.type) for v in x.operands)
        }
        exits = add_exits(kernel, whole, {*undone, *tests}) if undone else {}
        forward = Forward(
            kernel, Objects(kernel, rules), constant, staging.loads if staging else ()
        )
        forward.exits, forward.shuffles = exits, shuffles
        forward.divide_back(found)
        needed = {name for node in walk(reverse) if node not in ignored for name in node.uses}
        if loops := forward.repeatable(kernel):
            forward.repeated = loops
            forward.divide_back(found)
            idle = _idle_loops(forward, choose_taped(forward, needed))
            again = {mirrored[x] for x in walk(reverse) if isinstance(x, Loop) and prefers_work}
            forward.repeated = {
                loop: found
                for loop, found in loops.items()
                if _outermost(forward, loop) in idle or (loop in again and not loop.is_search)
            }
        return forward, (taped := choose_taped(forward, needed)), recomputed(forward, needed, taped)

    if staging and (arrays := {*staging.loads.values()}):
        *_, again = plan({*walk([*staging.code(arrays)])})
        wanted = {array for name, array in staging.loads.items() if name in again}
        remove(reverse, staging.code(arrays - wanted))
        staging.keep(wanted, kernel.body)
    forward, taped, again = plan()
    undone: set[str] = set()
    for kinds in ("float", "double") * may_divide, ("i1",):
        more = {name for name in taped if forward.definitions[name].result_type in kinds}
        if more := more if "i1" in kinds else more & forward.owners.keys():
            cost, (forward, taped, again) = total_cost(forward, taped), plan((), undone | more)
            if total_cost(forward, taped) < cost:
                undone |= more
            else:
                forward, taped, again = plan((), undone)
    tapes = Tapes(kernel, forward, size_of)
    top = _Scope([], {})
    _Supplier(kernel, forward, taped, tapes, mirrored).region(reverse, [top])
    tapes.insert(kernel.body)
    kernel.body += top.region
    simplify.remove_dead_code(kernel)
    simplify.fuse_branches(kernel.body)
    saved, repeated = (
        [x for n, x in forward.definitions.items() if n in s] for s in (taped, again)
    )
    return saved, repeated


def _outermost(forward: Forward, loop: Loop) -> Loop:
    return next(node for node, _ in forward.places[loop] if isinstance(node, Loop))


def _idle_loops(forward: Forward, taped: Collection[str]) -> set[Loop]:
    """Those that the forward sweep need not run at all, as most grid-stride loops. To run a loop in
    one of them again costs nothing."""
    busy = {forward.loops(name)[0] for name in taped}
    read = forward.objects.read()
    for loop in (x for x in forward.places if isinstance(x, Loop) and x not in busy):
        effects = (
            x for x in instructions(loop.body) if not (is_pure(x) or x.opcode in ("phi", "load"))
        )
        if loop.results or any(not x.stored or forward.objects.touched(x) & read for x in effects):
            busy.add(loop)
    return {x for x in forward.places if isinstance(x, Loop)} - busy


class _Scope(NamedTuple):
    """A region of the reverse sweep, while it is written."""

    region: Region
    names: dict[str, str]
    """Of the residuals from the forward region that it mirrors."""
    loop: Loop | None = None
    """The one whose body it is."""


class _Supplier:
    def __init__(
        self,
        kernel: Kernel,
        forward: Forward,
        taped: Collection[str],
        tapes: Tapes,
        mirrored: Mapping[Loop, Loop],
    ) -> None:
        self._kernel, self._forward, self._taped = kernel, forward, taped
        self._tapes, self._mirrored = tapes, mirrored

    def region(self, region: Region, scopes: list[_Scope]) -> None:
        """Writes it to the last of the scopes."""
        for node in region:
            if isinstance(node, Instruction):
                node = self._supplied(node, scopes)
            elif isinstance(node, If):
                node.condition = self._residual(node.condition, scopes)
                for arm in node.regions:
                    self._inner(arm, scopes, {})
            else:
                node.count = self._residual(node.count, scopes)
                self._inner(node.body, scopes, {self._mirrored[node].index: node.index}, node)
            scopes[-1].region.append(node)

    def _inner(
        self, region: Region, scopes: list[_Scope], names: dict[str, str], loop: Loop | None = None
    ) -> None:
        nodes, region[:] = [*region], []
        self.region(nodes, [*scopes, _Scope(region, names, loop)])

    def _supplied(self, x: Instruction, scopes: list[_Scope]) -> Instruction:
        return x.renamed({name: self._residual(name, scopes) for name in x.uses})

    def _residual(self, name: str, scopes: list[_Scope]) -> str:
        if not (depth := len(self._forward.paths.get(name, ()))):  # it is visible already
            return name
        names = scopes[depth].names
        if name not in names:
            names[name] = self._fetched(name, scopes[: depth + 1])
            if label := self._kernel.labels.get(name):
                self._kernel.labels.setdefault(names[name], label)
        return names[name]

    def _fetched(self, name: str, scopes: list[_Scope]) -> str:
        forward, build = self._forward, Builder(self._kernel, scopes[-1].region)
        x, is_lost = forward.definitions[name], forward.inputs(name) is None
        if not forward.loops(name):
            if is_lost or forward.is_worth_keeping(x):
                return self._tapes.exported(name)
        elif is_lost or name in self._taped:
            array, slot = (self._residual(part, scopes) for part in self._tapes.tape(name))
            kind = x.result_type
            at = build.value(f"getelementptr inbounds {kind}, ptr {array}, i64 {slot}")
            return build.value(f"load {kind}, ptr {at}")
        if (product := forward.products.get(name)) and (reverse := scopes[-1].loop):
            product = products.Product(*(self._residual(part, scopes) for part in product))
            return products.divided_back(reverse, x.type, product, build)
        if end := forward.exits.get(name):
            (own,) = (x.loop for x in scopes if x.loop and self._mirrored[x.loop] is end.loop)
            last = self._residual(end.last, scopes)
            own.carried.append(phi(name := build.fresh(), "i1", last, end.usual))
            return name
        owner = forward.owners.get(name)
        if isinstance(owner, Loop) and name not in forward.inductions:
            loop, inputs = forward.repeated[owner]
            names = {other: self._residual(other, scopes) for other in inputs}
            build.region += copied(self._kernel, [loop], names)
            scopes[-1].names.update({y.name: names[y.name] for y in loop.results})
            return names[name]
        if isinstance(owner, Loop):
            found = forward.inductions[name]
            given = owner.index, found.start.name, found.step.name
            return found.at(build, *(self._residual(part, scopes) for part in given))
        if isinstance(owner, If):
            branch = If(self._residual(owner.condition, scopes), [], [])
            arms = zip(x.operands, branch.regions, strict=True)
            values = [self._residual(v.name, [*scopes, _Scope(arm, {})]) for v, arm in arms]
            branch.results.append(phi(name := build.fresh(), x.type, *values))
            build.region.append(branch)
            return name
        return build.copy(self._supplied(x, scopes))
