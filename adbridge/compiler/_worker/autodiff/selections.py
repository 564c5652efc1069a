"""A loop that only picks floats, as for the nearest three points, need not be reversed at all.

Each float that it carries gets an *origin*: the *candidate* that the float is, and the iterations
that this came from. The loop runs with no derivative, and picks origins wherever it picks floats.
Each result then takes its derivative from its candidate, which is computed again.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

from ..._abi.dtypes import FLOATS
from ..intrinsics.table import call
from ..ir.cfg import closure
from ..ir.nodes import Instruction, Value
from ..kernel.dependence import Dependence
from ..kernel.induction import index_type, inductions
from ..kernel.nodes import (
    Builder,
    If,
    Kernel,
    Loop,
    Node,
    Region,
    copied,
    instructions,
    phi,
    remove,
    walk,
    zero,
)

_MOST_COPIES = 64
"""Of candidates, for all results together."""
_Place: TypeAlias = list[tuple[Region, Node]]
"""The branches and loops around a value, and then the node that defines it; each in its region."""


class Selection:
    """An origin has a number for each depth of loops. The first also counts the candidates: those
    from outside come first, and then those of each iteration."""

    def __init__(
        self,
        kernel: Kernel,
        loop: Loop,
        active: Collection[str],
        loads: Sequence[str] = (),
        moved: Mapping[str, list[str]] | None = None,
        stored: Sequence[str] = (),
    ) -> None:
        """`active` are the floats with a derivative. The rest is for a loop that writes to arrays:
        all `loads` from those; what each that is `moved` may be; and the floats that are stored."""
        self._moved = moved or {}
        self._kernel, self.loop = kernel, loop
        self._results = [x for x in loop.results if x.name in active]
        self._places: dict[str, _Place] = {}
        self._known: dict[str, Instruction] = {}
        self._note([loop], [])
        loops = [node for node in walk([loop]) if isinstance(node, Loop)]
        self._counters = {one: inductions(one) for one in loops}
        self._state = {
            one: [x.name for x in one.carried if x.name not in self._counters[one]] for one in loops
        }
        self._derived = {
            one: Dependence(Kernel([], one.body, kernel.fresh), [*self._state[one], *loads]).values
            for one in loops
        }
        self._choices: dict[str, list[str]] = {}
        """What each is chosen among."""
        self._candidates: dict[str, None] = {}
        self._is_one = all(
            map(self._follow, [*(x.operands[0].name for x in self._results), *stored])
        )
        self._inner = [name for name in self._candidates if name in self._places]
        self._outer = [name for name in self._candidates if name not in self._places]
        self._first_inner = len(self._outer)
        self._starts: dict[Loop, Builder] = {}

    def _note(self, region: Region, around: _Place) -> None:
        for node in region:
            place = [*around, (region, node)]
            own = [node] if isinstance(node, Instruction) else [*node.results]
            own += node.carried if isinstance(node, Loop) else ()
            self._places |= {x.name: place for x in own}
            self._known |= {x.name: x for x in own}
            for inner in () if isinstance(node, Instruction) else node.regions:
                self._note(inner, place)

    def _loops(self, name: str) -> list[Loop]:
        """Those in whose iterations it is computed."""
        x, place = self._known.get(name), self._places.get(name, [])
        return [node for _, node in place if isinstance(node, Loop) and x not in node.results]

    def _follow(self, name: str) -> bool:
        """Whether it is chosen among candidates that depend on no earlier iteration."""
        if name in self._choices:
            return True
        if not any(name in self._derived[one] for one in self._loops(name)):
            self._candidates[name] = None
            return True
        x = self._known[name]
        if name in self._moved:
            self._choices[name] = self._moved[name]
            return True
        if x.opcode != "phi" and (x.opcode != "select" or x.operands[0].type != "i1"):
            return False
        self._choices[name] = [v.name for v in x.operands[-2:]]
        return all(map(self._follow, self._choices[name]))

    def is_one(self) -> bool:
        return bool(self._choices) and self._has_few_candidates(0)

    def _has_few_candidates(self, arrays: int) -> bool:
        copies = len(self._inner) * (len(self._results) + arrays)
        are_scalars = all(x.type in FLOATS for x in self._results)
        return self._is_one and are_scalars and 0 < copies <= _MOST_COPIES

    def split(self, after: Builder) -> None:
        kinds, origins = self._follow_origins(after)
        self._derive_results(kinds, origins, after)
        self._carry_origins(kinds, origins)

    def _follow_origins(self, after: Builder) -> tuple[list[str], dict[str, list[str]]]:
        """The types of an origin's numbers; and their names, for each candidate and each choice."""
        loop, nests = self.loop, {name: self._loops(name) for name in self._inner}
        depths = range(max(map(len, nests.values())))
        levels = [{nest[depth] for nest in nests.values() if nest[depth:]} for depth in depths]
        kinds = [max(index_type(self._kernel, one) for one in level) for level in levels]
        kinds[0] = "i64" if self._inner[1:] else kinds[0]
        origins = {name: [after.fresh() for _ in kinds] for name in self._choices}
        origins |= {name: [str(at), *["0"] * len(kinds[1:])] for at, name in enumerate(self._outer)}
        self._starts = starts = {one: Builder(self._kernel, []) for x in levels for one in x}
        for number, (name, nest) in enumerate(nests.items(), self._first_inner):
            first, *others = (
                starts[one].value(f"trunc i64 {one.index} to i32") if kind == "i32" else one.index
                for one, kind in zip(nest, kinds, strict=False)
            )
            first = starts[loop].value(f"mul {kinds[0]} {first}, {len(nests)}")
            first = starts[loop].value(f"add {kinds[0]} {first}, {number}")
            origins[name] = [first, *others, *["0"] * len(kinds[len(nest) :])]
        return kinds, origins

    def _derive_results(
        self, kinds: Sequence[str], origins: Mapping[str, list[str]], after: Builder
    ) -> None:
        results = [x for x in self.loop.results if x not in self._results]
        for x in self._results:
            last, value = x.operands[0].name, x.but(name=after.fresh())
            own = [phi(after.fresh(), *pair) for pair in zip(kinds, origins[last], strict=True)]
            results += *own, value
            again = self._recomputed(x.type, [last], [Value(y.type, y.name) for y in own], after)
            both = [Value(x.type, name) for name in (value.name, again)]
            after.effect(f"{x.name} = {call('carry', both)}")
        self.loop.results = results

    def _carry_origins(self, kinds: Sequence[str], origins: Mapping[str, list[str]]) -> None:
        """Only now does the body change, so that the candidates' copies had none of this."""
        for name in (name for name in self._choices if name not in self._moved):
            among = map(origins.__getitem__, self._choices[name])
            for kind, origin, *given in zip(kinds, origins[name], *among, strict=True):
                self._choose_likewise(self._known[name], phi(origin, kind, *given))
        for one, start in self._starts.items():
            one.body[:0] = start.region
        self.loop.is_search = True

    def _choose_likewise(self, x: Instruction, twin: Instruction) -> None:
        region, node = self._places[x.name][-1]
        if isinstance(node, Instruction):
            twin = twin.but(opcode="select", operands=(x.operands[0], *twin.operands))
            region.insert(region.index(node) + 1, twin)
        elif isinstance(node, Loop) and x in node.carried:
            node.carried.append(twin)
        else:
            node.results.append(twin)

    def _from_before(self, kind: str, first: str, build: Builder) -> str:
        """What an array held before the loop, if that is the origin."""
        return zero(kind)

    def _recomputed(
        self, kind: str, among: Sequence[str], origin: Sequence[Value], after: Builder
    ) -> str:
        possible = closure(among, lambda name: self._choices.get(name, ()))
        first, *indices = (
            after.value(f"zext {x} to i64") if x.type == "i32" else x.name for x in origin
        )
        value = self._from_before(kind, first, after)
        for number, name in enumerate(self._outer):
            if name in possible:
                is_it = after.value(f"icmp eq i64 {first}, {number}")
                value = after.value(f"select i1 {is_it}, {kind} {name}, {kind} {value}")
        is_inner = after.value(f"icmp uge i64 {first}, {self._first_inner}")
        rank = after.value(f"sub i64 {first}, {self._first_inner}")
        index, which = (
            after.value(f"{op} i64 {rank}, {len(self._inner)}") for op in ("udiv", "urem")
        )
        for number, name in enumerate(self._inner):
            if name in possible:
                is_it = after.value(f"icmp eq i64 {which}, {number}")
                branch = If(after.value(f"and i1 {is_inner}, {is_it}"), [], [])
                found = self._candidate(name, [index, *indices], Builder(self._kernel, branch.then))
                branch.results.append(phi(after.fresh(), kind, found, value))
                after.region.append(branch)
                value = branch.results[0].name
        return value

    def _candidate(self, name: str, indices: Sequence[str], build: Builder) -> str:
        """In iterations that are known to have come to it. What else is copied is dead code."""
        names, at = dict[str, str](), dict(zip(self._loops(name), indices, strict=False))
        for region, node in (place := self._places[name]):
            is_last = node is place[-1][1] and node not in at
            build.region += copied(self._kernel, region[: region.index(node) + is_last], names)
            if isinstance(node, Loop) and node in at:
                names[node.index] = at[node]
                for own, counter in self._counters[node].items():
                    start, step = (names.get(v.name, v.name) for v in (counter.start, counter.step))
                    names[own] = counter.at(build, at[node], start, step)
        remove(build.region, {x for x in instructions(build.region) if x.stored})
        return names[name]
