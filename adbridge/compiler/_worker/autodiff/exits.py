"""The test before a `break` needs no tape: it fails in every iteration but the last."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from ..ir.nodes import Instruction
from ..kernel.nodes import If, Kernel, Loop, Region, instructions, phi, walk

_TRUTH = {"true": True, "false": False}
_Branches = tuple[tuple[If, int], ...]


class Exit(NamedTuple):
    loop: Loop
    usual: str
    last: str
    """The loop's result that has its value in the last iteration."""


def add_exits(kernel: Kernel, loops: Collection[Loop], wanted: Collection[str]) -> dict[str, Exit]:
    """For those of the `wanted` values that can end these loops."""
    found = {}
    for loop in (x for x in loops if x.again):
        for name, branches in [x for x in _conditions(loop.body, ()) if x[0] in wanted]:
            known = {branch.condition: not side for branch, side in branches}
            for usual, holds in _TRUTH.items():
                if _follows(loop, known | {name: not holds}) is False:
                    last = name
                    for branch, side in reversed(branches):
                        values = [last, usual][:: -1 if side else 1]
                        branch.results.append(phi(last := kernel.fresh(), "i1", *values))
                    loop.results.append(result := phi(kernel.fresh(), "i1", last))
                    found[name] = Exit(loop, usual, result.name)
                    break
    return found


def _conditions(region: Region, branches: _Branches) -> Iterator[tuple[str, _Branches]]:
    """Those outside inner loops, each with the branches around it."""
    for node in region:
        own = [node] if isinstance(node, Instruction) else node.results
        yield from ((x.name, branches) for x in own if x.name and x.result_type == "i1")
        if isinstance(node, If):
            for side, arm in enumerate(node.regions):
                yield from _conditions(arm, (*branches, (node, side)))


def _follows(loop: Loop, known: Mapping[str, bool]) -> bool | None:
    """Whether another iteration does, if what is `known` decides that."""
    code = {x.name: x for x in instructions(loop.body)}
    tests = {x.name: n.condition for n in walk(loop.body) if isinstance(n, If) for x in n.results}

    @cache
    def value(name: str) -> bool | None:
        if name in known or name not in code or code[name].result_type != "i1":
            return known.get(name, _TRUTH.get(name))
        x = code[name]
        given = [value(v.name) for v in x.operands]
        if name in tests or x.opcode == "select":
            test, (one, other) = value(tests[name]) if name in tests else given[0], given[-2:]
            return (one if one == other else None) if test is None else one if test else other
        if x.opcode in ("and", "or") and (x.opcode == "or") in given:
            return x.opcode == "or"
        if x.opcode in ("and", "or", "xor") and None not in given:
            return given[0] != given[1] if x.opcode == "xor" else given[0]
        return None

    return value(loop.again)
