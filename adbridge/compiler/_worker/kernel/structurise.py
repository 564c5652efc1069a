"""Turns a reducible control-flow graph into nested branches and loops, and duplicates no code.

The blocks are placed along the dominator tree. One with a single predecessor stands in that
branch. Any other follows its dominator, behind a flag that says whether control has jumped there.
So `break`, `continue`, `return` and `goto` all become flags. Flags, phis and values that leave
their region are at first *variables*, and become results of the branches and loops that set them.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Collection
from graphlib import TopologicalSorter
from typing import NamedTuple, TypeAlias

from ..ir import cfg
from ..ir.function import Function
from ..ir.nodes import Instruction, Value
from . import simplify
from .nodes import LABEL, If, Kernel, Loop, Region, label_in, named_after, phi

_Variables: TypeAlias = "ChainMap[str | _Flag | _Next, Value]"
_RETURN = "return"


class _Flag(NamedTuple):
    """Control has jumped to this block, and has not run it yet."""

    target: str
    is_back_edge: bool = False


class _Next(NamedTuple):
    """A loop header's phi in the next iteration."""

    name: str


def structurise(function: Function) -> Kernel:
    kernel = Kernel(function.parameter_names, [], function.fresh)
    entry = next(iter(function.blocks))
    graph = _Graph(_Source(function), cfg.reached_from(function, [entry]), entry)
    graph.place(entry, kernel.body, ChainMap())
    simplify.remove_dead_code(kernel)
    simplify.fold_results(kernel)
    simplify.remove_dead_code(kernel)
    kernel.labels = {x.name: label_in(x.name) for x in kernel if LABEL in x.name}
    return kernel


class _Source:
    def __init__(self, function: Function) -> None:
        self.function, self.blocks, self.fresh = function, function.blocks, function.fresh
        home = {x.name: block for block, code in self.blocks.items() for x in code}
        self.leave_their_block = {
            name
            for block, code in self.blocks.items()
            for x in code
            for name in x.uses
            if home.get(name) != block or x.opcode == "phi"
        }

    def phis(self, block: str) -> list[Instruction]:
        return [x for x in self.blocks[block] if x.opcode == "phi"]


def _read(variables: _Variables, name: str) -> str:
    return found.name if (found := variables.get(name)) else name


def _flag(variables: _Variables, flag: _Flag) -> str:
    return found.name if (found := variables.get(flag)) else "false"


class _Graph:
    """The function, or one loop's body. An inner loop counts as one node, so it is acyclic."""

    def __init__(
        self, source: _Source, blocks: Collection[str], head: str, around: Collection[str] = ()
    ) -> None:
        """`around` are the headers of the loops that it is in, its own included."""
        self._source, self._around, function = source, around, source.function
        edges = [
            (b, t) for b in function.blocks if b in blocks for t in source.blocks[b][-1].labels
        ]
        self._loops: dict[str, list[str]] = {}
        node_of = {block: block for block in blocks}
        for loop in cfg.cycles(function, set(blocks) - {head}):
            (header,) = {t for b, t in edges if t in loop and b not in loop}
            self._loops[header] = loop
            node_of |= dict.fromkeys(loop, header)
        onward: dict[str, list[str]] = {node: [] for node in node_of.values()}
        sources: dict[str, dict[str, None]] = {head: {}}
        for block, target in edges:
            if target in blocks and target != head and node_of[block] != node_of[target]:
                onward[node_of[block]].append(target)
                sources.setdefault(target, {})[node_of[block]] = None
        dominators = cfg.dominators_from(head, onward)
        self._in_branch = {
            node
            for node, before in sources.items()
            if len(before) == 1 and self._loops.keys().isdisjoint(before)
        }
        self._following: dict[str, list[str]] = defaultdict(list)
        """For each node, the others that it immediately dominates, each after its predecessors."""
        for node in TopologicalSorter(sources).static_order():
            if node != head and node not in self._in_branch:
                self._following[dominators[node][-2]].append(node)

    def place(self, node: str, region: Region, variables: _Variables) -> set[_Flag]:
        """Appends the node and all that it dominates. Gives the jumps that leave those."""
        pending = (self._loop if node in self._loops else self._block)(node, region, variables)
        for target in self._following[node]:
            pending.remove(flag := _Flag(target))
            if not pending:
                pending = self.place(target, region, variables)
                continue
            branch, inner = If(_flag(variables, flag), [], []), variables.new_child()
            pending |= self.place(target, branch.then, inner)
            self._merge(branch, region, variables, inner, variables.new_child())
        return pending

    def _block(self, block: str, region: Region, variables: _Variables) -> set[_Flag]:
        *code, end = self._source.blocks[block]
        for x in (x for x in code if x.opcode != "phi"):
            position = {kind: node for kind, node in x.metadata.items() if kind == "dbg"}
            region.append(
                x.renamed({n: _read(variables, n) for n in x.uses}).but(metadata=position)
            )
            if x.name in self._source.leave_their_block:
                variables[x.name] = Value(x.result_type, x.name)
        if len(set(end.labels)) < 2:
            jumps = [self._jump(block, target, region, variables) for target in end.labels[:1]]
            return jumps[0] if jumps else {_Flag(_RETURN)}
        branch = If(_read(variables, end.operands[0].name), [], [])
        arms = [variables.new_child() for _ in end.labels]
        pending = [*map(self._jump, [block] * 2, end.labels, branch.regions, arms)]
        self._merge(branch, region, variables, *arms)
        return pending[0] | pending[1]

    def _jump(self, block: str, target: str, region: Region, variables: _Variables) -> set[_Flag]:
        flag = _Flag(target, target in self._around)
        variables.update(
            {
                _Next(x.name) if flag.is_back_edge else x.name: Value(
                    x.type, _read(variables, x.operands[x.labels.index(block)].name)
                )
                for x in self._source.phis(target)
            }
        )
        if target in self._in_branch:
            return self.place(target, region, variables)
        variables[flag] = Value("i1", "true")
        return {flag}

    def _merge(self, branch: If, region: Region, variables: _Variables, *arms: _Variables) -> None:
        changed = {key: value.type for arm in arms for key, value in arm.maps[0].items()}
        for key, kind in changed.items():
            unset = Value(kind, "false" if isinstance(key, _Flag) else "undef")
            values = (arm.get(key, unset).name for arm in arms)
            branch.results.append(
                merged := phi(named_after(self._source.fresh(), key), kind, *values)
            )
            variables[key] = Value(kind, merged.name)
        region.append(branch)

    def _loop(self, header: str, region: Region, variables: _Variables) -> set[_Flag]:
        source, inner, back = self._source, variables.new_child(), _Flag(header, True)
        loop, phis = Loop(source.fresh(), []), source.phis(header)
        inner.update({x.name: Value(x.type, x.name) for x in phis})
        body = _Graph(source, self._loops[header], header, {*self._around, header})
        pending = body.place(header, loop.body, inner) - {back}
        loop.again = inner.pop(back).name
        for x in phis:
            later = inner.pop(_Next(x.name)).name
            loop.carried.append(phi(x.name, x.type, variables[x.name].name, later))
        for key, (kind, name) in inner.maps[0].items():
            loop.results.append(last := phi(named_after(source.fresh(), key), kind, name))
            variables[key] = Value(kind, last.name)
        region.append(loop)
        return pending
