"""What an access depends on, and what it means for races."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from ..._abi.checks import Use
from ..intrinsics.threads import BARRIER, COLLECTIVES, VOTES
from ..ir import cfg
from ..ir.nodes import Instruction
from ..ir.types import integer_of, is_integer
from .objects import Access, Objects

_ATOMICS = "atomicrmw", "cmpxchg"


class Dependences:
    def __init__(self, objects: Objects, scalars: Collection[str], floats: Collection[str]) -> None:
        """`scalars` are the parameters that point to a C scalar. `floats` are the objects that hold
        only floats, which the optimiser may move as integers."""
        self._function = function = objects.function
        self._objects, self._scalars, self._floats = objects, scalars, floats
        self._known, self._users = function.definitions(), function.users()
        self.home = {x: block for block, code in function.blocks.items() for x in code}
        self.controls = cfg.control_dependences(function)
        self._order = {x: i for i, x in enumerate(function)}
        self._dominators = cfg.dominators(function)
        self._has_fence = any(x.opcode == "fence" for x in function)
        self._by_address: dict[str | None, list[Instruction]] = {}
        for x in function:
            self._by_address.setdefault(x.address, []).append(x)

    def _conditions(self, blocks: Iterable[str]) -> set[str]:
        branches = {source for block in blocks for source, _ in self.controls[block]}
        return {name for source in branches for name in self._function.blocks[source][-1].uses}

    def _inputs(self, name: str) -> Iterable[str]:
        """Which alternative a phi takes depends on the branches that lead to it."""
        x = self._known.get(name)
        return (
            [*x.uses, *self._conditions([*x.labels, self.home[x]] if x.labels else ())] if x else ()
        )

    def roots(self, x: Instruction, pointer: str = "") -> list[str]:
        """The values that decide whether `x` runs, and where its pointer goes."""
        return [*self._conditions([self.home[x]]), pointer]

    def slice(self, names: Iterable[str]) -> set[str]:
        """All that these values depend on. A local array counts as all that is stored in it."""

        def inputs(name: str) -> Iterator[str]:
            yield from self._inputs(name)
            if (x := self._known.get(name)) and x.opcode == "load":
                for local in self._objects.touched(x) & self._stored_locally.keys():
                    yield from self._stored_locally[local]

        return cfg.closure(names, inputs)

    @cached_property
    def _stored_locally(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {name: set() for name in self._objects.private()}
        for x in self._function:
            for name in self._objects.touched(x) & found.keys() if x.opcode != "load" else ():
                found[name].update(x.uses)
        return found

    @cached_property
    def _from_data(self) -> set[str]:
        dependants: dict[str, list[str]] = {}
        for name in self._known:
            for source in self._inputs(name):
                dependants.setdefault(source, []).append(name)
        data = (
            name
            for name, x in self._known.items()
            if (x.address and x.address not in self._scalars) or x.callee == VOTES
        )
        return cfg.closure(data, lambda name: dependants.get(name, ()))

    def depends_on_data(self, x: Instruction, pointer: str) -> bool:
        return not self._from_data.isdisjoint(self.roots(x, pointer))

    def loads_in(self, value: str) -> list[Instruction]:
        """Those that a value is computed from in its own thread, by arithmetic alone."""

        def inputs(name: str) -> list[str]:
            x = self._known.get(name)
            is_choice = x and (x.opcode in ("phi", "select") or x.callee in COLLECTIVES)
            return x.uses if x and not x.address and not is_choice else []

        found = (self._known.get(name) for name in sorted(cfg.closure([value], inputs)))
        return [x for x in found if x and x.opcode == "load"]

    def _precedes(self, x: Instruction, y: Instruction) -> bool:
        if self.home[x] == self.home[y]:
            return self._order[x] < self._order[y]
        return self.home[x] in self._dominators.get(self.home[y], ())

    def use(self, x: Instruction, access: Access) -> Use:
        if x.opcode in _ATOMICS:
            is_swap = x.opcode == "cmpxchg" or x.operation == "xchg"
            is_lock = is_swap and integer_of(x.operands[-1].name) is not None
            return (
                Use.ACQUIRE if self._users[x.name] and (is_lock or self._has_fence) else Use.ATOMIC
            )
        if not access.writes:
            later = (y for y in self._by_address.get(access.pointer, ()) if self._precedes(x, y))
            return Use.PEEK if any(map(_sets_safely, later)) else Use.READ
        if x.stored and any(y.address == x.address for y in self.loads_in(x.stored.name)):
            return Use.UPDATE
        if not (x.stored and is_integer(x.type)) or self._objects.touched(x) & {*self._floats}:
            return Use.STORE
        is_scattered = self.depends_on_data(x, access.pointer)
        return Use.SCATTERED_INTEGER_STORE if is_scattered else Use.INTEGER_STORE

    def is_needed(self, load: Instruction, outputs: Collection[str]) -> bool:
        """Whether its value reaches a write to one of these objects, whenever it is loaded."""
        conditions, reached = self.controls[self.home[load]], []

        def onward(name: str) -> Iterator[str]:
            for x in self._users.get(name, ()):
                incoming = x.incoming if x.opcode == "phi" else []
                blocks = [self.home[x], *(block for value, block in incoming if value == name)]
                is_choice = x.opcode == "select" or x.callee in COLLECTIVES
                if not is_choice and all(self.controls[b] <= conditions for b in blocks):
                    reached.append(x)
                    yield from [x.name] * bool(x.name)

        cfg.closure([load.name], onward)
        writes = (x for x in reached if x.stored)
        return any(not self._objects.touched(x).isdisjoint(outputs) for x in writes)

    def phases(self) -> dict[Instruction, frozenset[int]]:
        """For each instruction, the barriers that may be the latest; -1 if there may be none."""
        blocks, found = self._function.blocks, {}
        entering: dict[str, frozenset[int]] = dict.fromkeys(blocks, frozenset())
        due = [next(iter(blocks))]
        entering[due[0]] = frozenset([-1])
        while due:
            latest = entering[block := due.pop()]
            for x in blocks[block]:
                found[x] = latest = frozenset([self._order[x]]) if x.callee == BARRIER else latest
            for target in blocks[block][-1].labels:
                due += [target] * (not latest <= entering[target])
                entering[target] |= latest
        return found


def _sets_safely(x: Instruction) -> bool:
    is_flag = x.opcode == "store" and integer_of(x.operands[0].name) is not None
    return is_flag or x.opcode in _ATOMICS
