"""A search, such as for the nearest point, owes its result to a few of its iterations.

Where it only picks floats, selections.py serves. But `fmin` and `fmax` share a derivative among the
values that tie. Such a search runs twice: once with no derivative, to find the iterations that
matter; and then over those alone. Only the second loop is linearised and reversed. Both round
alike, as prepare/fusion.py has seen to.
"""

from __future__ import annotations

from collections.abc import Collection, Container

from ..._abi.dtypes import FLOATS
from ..analysis.objects import Objects
from ..intrinsics.table import primitive_of
from ..ir.nodes import Instruction, Value
from ..ir.types import integer_of
from ..kernel.dependence import Dependence
from ..kernel.induction import count_iterations, inductions, note_last
from ..kernel.nodes import (
    Builder,
    If,
    Kernel,
    Loop,
    Region,
    copied,
    instructions,
    is_pure,
    phi,
    walk,
)
from ..kernel.simplify import remove_dead_code
from .selections import Selection

_FEWEST_ITERATIONS = 16
_MOST_NOTED = 128
"""After so many iterations that matter, the second loop runs all the rest."""
_WINS = {"minnum": "olt", "maxnum": "ogt"}


def has_no_effect(loop: Loop) -> bool:
    is_quiet = (
        is_pure(x) or x.opcode == "phi" or (x.opcode == "load" and not (x.flags or x.ordering))
        for x in instructions(loop.body)
    )
    return all(is_quiet)


def as_search(kernel: Kernel, loop: Loop, active: Collection[str]) -> Selection | Search | None:
    """`active` are the floats with a derivative. The loops have their counts."""
    is_short = 0 < (integer_of(loop.count) or 0) < _FEWEST_ITERATIONS
    if (
        is_short
        or loop.is_search
        or not any(x.name in active for x in loop.results)
        or not has_no_effect(loop)
    ):
        return None
    if (selection := Selection(kernel, loop, active)).is_one():
        return selection
    # With no count, a launch could not bound the second loop's storage.
    return search if loop.count and (search := Search(kernel, loop, active)).is_one() else None


def shorten_searches(kernel: Kernel, parameters: Collection[str]) -> int:
    """Those are the active ones. Gives how many searches there were."""
    found: list[Selection | Search] = []

    def visit(region: Region) -> None:
        nodes, region[:] = [*region], []
        for node in nodes:
            region.append(node)
            if isinstance(node, Loop) and (search := as_search(kernel, node, active)):
                search.split(Builder(kernel, region))
                found.append(search)
            elif not isinstance(node, Instruction):
                for inner in node.regions:
                    visit(inner)

    count_iterations(kernel)
    known = -1
    while known < (known := len(found)):  # what is computed again may be a search too
        active = Objects(kernel).active(parameters)
        visit(kernel.body)
        kernel.body[:0] = (
            x for one in found[known:] if isinstance(one, Search) for x in one.allocations
        )
        remove_dead_code(kernel)
    return len(found)


def skip_unseeded(kernel: Kernel, region: Region, reversed_searches: Container[Loop]) -> None:
    """Where threads share a search out, all but the winner have zeros to hand back. This is only
    for a derivative's last step, as a zero may have a tangent."""
    nodes, region[:], build = [*region], [], Builder(kernel, region)
    for node in nodes:
        for inner in () if isinstance(node, Instruction) else node.regions:
            skip_unseeded(kernel, inner, reversed_searches)
        is_on_floats = isinstance(node, Loop) and all(x.type in FLOATS for x in node.carried)
        if isinstance(node, Loop) and is_on_floats and node in reversed_searches:
            is_seeded = "false"
            for seed in (x.operands[0] for x in node.carried):
                own = build.value(f"fcmp une {seed}, 0.0")
                is_seeded = build.value(f"or i1 {own}, {is_seeded}")
            inside = [x.but(name=kernel.fresh()) for x in node.results]
            pairs = zip(node.results, inside, strict=True)
            results = [phi(x.name, x.type, y.name, "0.0") for x, y in pairs]
            node.results, node = inside, If(is_seeded, [node], [], results)
        region.append(node)


class Search:
    def __init__(self, kernel: Kernel, loop: Loop, active: Collection[str]) -> None:
        self._kernel, self.loop, self._active = kernel, loop, active
        self._counters = inductions(loop)
        self._state = [x for x in loop.carried if x.name not in self._counters]
        self._best = [x for x in self._state if x.name in active]
        self._known = {x.name: x for x in instructions(loop.body)}
        branches = (node for node in walk(loop.body) if isinstance(node, If))
        self._owners = {x.name: branch for branch in branches for x in branch.results}
        self.allocations: Region = []

    def _choices(self, name: str) -> list[str]:
        """The values that this one is chosen among, if it is."""
        x = self._known.get(name)
        if x and (x.opcode == "select" or name in self._owners or primitive_of(x) in _WINS):
            return [v.name for v in x.operands[-2:]]
        return []

    def _leaves(self, name: str, depth: int = 8) -> set[str]:
        choices = self._choices(name) if depth else []
        return {leaf for other in choices for leaf in self._leaves(other, depth - 1)} or {name}

    def is_one(self) -> bool:
        """Whether it only chooses among floats, by comparing them with its best so far."""
        loop, best = self.loop, {x.name for x in self._best}
        code, later = [*self._known.values()], {x.operands[1].name for x in self._best}
        if any(x.name in self._active and x.operands[0].name not in later for x in loop.results):
            return False
        body = Kernel([], loop.body, self._kernel.fresh)
        derived = Dependence(body, best).values
        for x in self._state:
            leaves = self._leaves(x.operands[1].name)
            if x.name not in leaves or (x.name in best and leaves & derived - best):
                return False
        return any(x.type == "i1" or primitive_of(x) in _WINS for x in code if x.name in derived)

    def extremum(self) -> tuple[str, Value, Value] | None:
        """If it carries one maximum or minimum: the comparison by which a rival wins, the best so
        far, and the rival. What else it carries, such as the winner's index, is no part of that."""
        step = self._known[self._best[0].operands[1].name]
        if self._best[1:] or not (wins := _WINS.get(primitive_of(step) or "")):
            return None
        own, rival = step.operands[:: 1 if step.operands[0].name == self._best[0].name else -1]
        body = Kernel([], self.loop.body, self._kernel.fresh)
        derived = Dependence(body, [x.name for x in self._state]).values
        return (
            (wins, own, rival)
            if own.name == self._best[0].name and rival.name not in derived
            else None
        )

    def _is_kept(self, variable: str, name: str, build: Builder) -> str:
        """Whether this value is still the variable, with its very derivative."""
        if name == variable or variable not in self._leaves(name):
            return str(name == variable).lower()
        x, sides = self._known[name], self._choices(name)
        if branch := self._owners.get(name):
            arms = (Builder(self._kernel, arm) for arm in branch.regions)
            kept = [self._is_kept(variable, *pair) for pair in zip(sides, arms, strict=True)]
            branch.results.append(found := phi(build.fresh(), "i1", *kept))
            return found.name
        one, other = (self._is_kept(variable, side, build) for side in sides)
        if x.opcode == "select":
            return build.value(f"select {x.operands[0]}, i1 {one}, i1 {other}")
        own, rival = x.operands[:: 1 if other == "false" else -1]
        wins = build.value(f"fcmp {_WINS[primitive_of(x) or '']} {own}, {rival.name}")
        return build.value(f"and i1 {wins}, {one if other == 'false' else other}")

    def split(self, after: Builder) -> None:
        loop, names = self.loop, {x.name: after.fresh() for x in self.loop.carried}
        names[loop.index] = after.fresh()
        body, inside = copied(self._kernel, loop.body, names), Builder(self._kernel, loop.body)
        is_kept, extremum = "true", self.extremum()
        for x in self._best if extremum else self._state:
            own = self._is_kept(x.name, x.operands[1].name, inside)
            is_kept = inside.value(f"and i1 {is_kept}, {own}")
        last = note_last(loop, is_kept, False, after, 0)
        second = Loop(after.fresh(), [], is_search=True)
        build = Builder(self._kernel, second.body)
        count, index = (
            self._ties(*extremum, last, second, after)
            if extremum
            else self._noted(is_kept, last, second, after)
        )
        second.count = after.value(f"call i64 @llvm.umin.i64(i64 {count}, i64 {loop.count})")
        build.effect(f"{names[loop.index]} = add i64 {index}, 0")
        for name, counter in self._counters.items():
            value = counter.at(build, index, counter.start.name, counter.step.name)
            build.effect(f"{names[name]} = freeze {counter.start.type} {value}")
        second.body += body
        second.carried = [x.renamed(names).but(name=names[x.name]) for x in self._state]
        second.results = [x.renamed(names) for x in loop.results if x.name in self._active]
        loop.results = [x for x in loop.results if x.name not in self._active]
        after.region.append(second)

    def _ties(
        self, wins: str, own: Value, rival: Value, last: str, second: Loop, after: Builder
    ) -> tuple[str, str]:
        """The second loop's count and the iteration that it is at, for an `extremum`. Nothing
        before the last outright winner matters."""
        loop = self.loop
        inside = Builder(self._kernel, loop.body)
        has_won = inside.value(f"fcmp {wins} {rival}, {own.name}")
        first = note_last(loop, has_won, True, after, 0)
        count = after.value(f"add i64 {after.value(f'sub i64 {last}, {first}')}, 1")
        return count, Builder(self._kernel, second.body).value(f"add i64 {first}, {second.index}")

    def _noted(self, is_kept: str, last: str, second: Loop, after: Builder) -> tuple[str, str]:
        """As `_ties`, from a list of the iterations that change anything. It starts with 0."""
        loop, build = self.loop, Builder(self._kernel, second.body)
        notes = Builder(self._kernel, self.allocations).value(f"alloca [{_MOST_NOTED} x i64]")
        inside = Builder(self._kernel, loop.body)

        def place(build: Builder, number: str) -> str:
            return f"ptr {build.value(f'getelementptr inbounds i64, ptr {notes}, i64 {number}')}"

        def noted(count: str) -> str:
            has_room = inside.value(f"icmp ult i32 {count}, {_MOST_NOTED}")
            is_first = inside.value(f"icmp eq i64 {loop.index}, 0")
            changes = inside.value(f"select i1 {is_kept}, i1 {is_first}, i1 {has_room}")
            arm = Builder(self._kernel, (branch := If(changes, [], [])).then)
            at = place(arm, arm.value(f"zext i32 {count} to i64"))
            arm.effect(f"store i64 {loop.index}, {at}")
            more = arm.value(f"add nuw nsw i32 {count}, 1")
            branch.results.append(found := phi(arm.fresh(), "i32", more, count))
            loop.body.append(branch)
            return found.name

        later = noted(own := after.fresh())
        loop.carried.append(phi(own, "i32", "0", later))
        loop.results.append(result := phi(after.fresh(), "i32", later))
        count = after.value(f"zext i32 {result.name} to i64")
        highest = after.value(f"add i64 {count}, -1")
        latest = after.value(f"load i64, {place(after, highest)}")
        number = build.value(f"call i64 @llvm.umin.i64(i64 {second.index}, i64 {highest})")
        beyond = build.value(f"sub i64 {second.index}, {number}")
        index = build.value(f"add i64 {build.value(f'load i64, {place(build, number)}')}, {beyond}")
        return after.value(f"add i64 {count}, {after.value(f'sub i64 {last}, {latest}')}"), index
