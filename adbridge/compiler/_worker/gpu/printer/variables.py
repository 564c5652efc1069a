"""Out of SSA form: which values are written into the expressions that use them, and which of the
others share a variable. A loop's sum is then one variable, and needs no copies."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import count
from typing import NamedTuple

from ...intrinsics.table import primitive_of
from ...intrinsics.threads import THREAD_ID
from ...ir.nodes import Instruction
from ...kernel.nodes import If, Kernel, Loop, Region, defined_in, is_pure, walk

_DEEPEST = 4
"""The levels of operators in one expression."""


class _Use(NamedTuple):
    stretch: int
    """A run of one region's instructions in which no memory changes."""
    region: int
    depth: int


def _is_free(x: Instruction) -> bool:
    """Whether it costs nothing to write again at each use."""
    is_copy = x.opcode == "freeze" or primitive_of(x) in ("identity", "detach", "carry")
    return (
        is_copy or x.opcode in ("getelementptr", "sext", "zext", "trunc") or x.callee == THREAD_ID
    )


def _only_reads(x: Instruction) -> bool:
    return is_pure(x) or (x.opcode == "load" and not x.ordering and "volatile" not in x.flags)


def last_uses(loop: Loop) -> list[str]:
    """What it reads at the end of each iteration."""
    return [
        loop.again or loop.count,
        *(x.operands[-1].name for x in (*loop.carried, *loop.results)),
    ]


class Variables:
    def __init__(self, kernel: Kernel, scalars: Collection[str]) -> None:
        """`scalars` are the parameters that point to a C scalar."""
        self._labels, self._scalars = kernel.labels, scalars
        self.inlined: dict[str, Instruction] = {}
        self.uses: dict[str, list[_Use]] = defaultdict(list)
        self._stretches = count()
        self._choose_inlined(kernel.body, [])
        self._leaves: dict[str, frozenset[str]] = {}
        known = {x.name: x for x in kernel if x.opcode != "alloca" and x.name not in self.inlined}
        copies = [
            (x.name, v.name)
            for x in reversed([*kernel])
            for v in x.operands[::-1]
            if x.opcode == "phi" and v.name in known
        ]
        self._copied = {name for pair in copies for name in pair}
        self._conflicts: dict[str, set[str]] = defaultdict(set)
        self._live_before(kernel.body, set())
        self.groups = {name: [name] for name in self._copied}
        """The values that share each one's variable."""
        for one, other in copies:
            self._join(self.groups[one], self.groups[other])

    def _choose_inlined(self, region: Region, last: Iterable[str], test: str = "") -> None:
        """Backwards, so that a value's uses are known first. The `last` are copied at its end,
        where a loop also makes its `test`."""
        stretch = next(self._stretches)

        def use(names: Iterable[str], times: int = 1) -> None:
            for name in names:
                self.uses[name] += [_Use(stretch, id(region), 0)] * times

        use(last, 2)  # a value that is copied may come to share the copy's variable
        use([test])
        for node in reversed(region):
            if isinstance(node, Loop):
                self._choose_inlined(node.body, last_uses(node)[1:], node.again)
                stretch = next(self._stretches)
                use((x.operands[0].name for x in node.carried), 2)
                use([node.count] * (node.is_reversed or not node.again), 2)
            elif isinstance(node, If):
                for side, arm in enumerate(node.regions):
                    self._choose_inlined(arm, (x.operands[side].name for x in node.results))
                stretch = next(self._stretches)
                use(node.uses)
            elif self._can_inline(node, stretch, id(region)):
                self.inlined[node.name] = node
                deeper = [
                    u._replace(depth=u.depth + (not _is_free(node)))
                    for u in self.uses[node.name][:2]
                ]
                for name in node.uses:
                    self.uses[name] += deeper
            else:
                stretch = stretch if _only_reads(node) else next(self._stretches)
                use(node.uses)

    def _can_inline(self, x: Instruction, stretch: int, region: int) -> bool:
        if x.opcode == "load" and x.address in self._scalars:
            return True
        if not _only_reads(x) or x.name in self._labels or x.type[0] in "<[{%":
            return False
        if _is_free(x):
            return True
        first, *others = self.uses[x.name] or [_Use(stretch, region, 0)]
        is_near = first.stretch == stretch if x.opcode == "load" else first.region == region
        return is_near and not others and first.depth < _DEEPEST

    def leaves(self, names: Iterable[str]) -> Iterator[str]:
        """The values with variables that these are computed from."""
        for name in names:
            if name not in self.inlined:
                yield name
                continue
            if name not in self._leaves:
                self._leaves[name] = frozenset(self.leaves(self.inlined[name].uses))
            yield from self._leaves[name]

    def _read(self, names: Iterable[str]) -> set[str]:
        return self._copied.intersection(self.leaves(names))

    def _assign(self, phis: list[Instruction], side: int, live: set[str]) -> set[str]:
        """All at once. Gives what is live before. Two with one value do not conflict."""
        for x in phis:
            own = x.operands[side]
            others = (y.name for y in phis if y.operands[side] != own)
            self._conflict(x.name, {*others, *live.difference(y.name for y in phis)})
        return live.difference(x.name for x in phis) | self._read(
            x.operands[side].name for x in phis
        )

    def _conflict(self, name: str, others: Iterable[str]) -> None:
        if name in self._copied:
            self._conflicts[name].update(others)

    def _live_before(self, region: Region, live: set[str]) -> set[str]:
        """Liveness analysis. A value conflicts with all that are live where it is assigned."""
        for node in reversed(region):
            if isinstance(node, If):
                ends = (self._assign(node.results, side, live) for side in (0, 1))
                one, other = map(self._live_before, node.regions, ends)
                live = one | other | self._read(node.uses)
            elif isinstance(node, Loop):
                used = [*last_uses(node), *(n for x in walk(node.body) for n in x.uses)]
                outer = live | self._read(used)
                outer -= defined_in([node])
                last = self._assign(node.carried + node.results, -1, outer) | self._read(used[:1])
                self._live_before(node.body, last)
                live = self._assign(node.carried, 0, outer) | self._read(
                    node.uses[-1:]
                ) - defined_in([node])
            elif node.name not in self.inlined:
                live = live - {node.name}
                self._conflict(node.name, live)
                live |= self._read(node.uses)
        return live

    def _join(self, one: list[str], other: list[str]) -> None:
        labels = {self._labels.get(name) for name in one + other} - {None}
        sides = (one, other), (other, one)
        if one is other or len(labels) > 1:
            return
        if all(self._conflicts[name].isdisjoint(b) for a, b in sides for name in a):
            one += other
            self.groups |= dict.fromkeys(other, one)
