"""Computes a value again somewhere else: in a later loop, another iteration or another thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from ..autodiff.policy import Forward, Path
from ..intrinsics.entry import Simd
from ..intrinsics.table import INTRINSICS, primitive_of
from ..ir.nodes import Instruction
from ..kernel.nodes import Builder, If, Loop, phi

Names: TypeAlias = dict[str, str]
_LONGEST = 64
"""Instructions, for one value."""


class Declined(Exception):
    """An optimisation does not apply."""


class Rematerialiser:
    def __init__(self, sweep: Forward, given: Callable[[str, Builder], str]) -> None:
        """`given` has a value's name in the new place; or nothing, to have it computed there. It is
        also asked for the loops' indices."""
        self._sweep, self._given, self._left = sweep, given, _LONGEST

    def value(self, name: str, build: Builder, names: Names) -> str:
        """`names` has what was computed before, and gains what this computes."""
        if name in self._sweep.paths and name not in names:
            names[name] = self._given(name, build) or self._computed(name, build, names)
        return names.get(name, name)

    def _computed(self, name: str, build: Builder, names: Names) -> str:
        sweep, self._left = self._sweep, self._left - 1
        if self._left < 0 or name not in sweep.definitions or sweep.inputs(name) is None:
            raise Declined
        x, owner = sweep.definitions[name], sweep.owners.get(name)
        if isinstance(owner, Loop):
            found = sweep.inductions[name]
            given = owner.index, found.start.name, found.step.name
            return found.at(build, *(self.value(other, build, names) for other in given))
        if not owner:
            return build.copy(x.renamed({n: self.value(n, build, names) for n in x.uses}))
        sides = (lambda arm, v=v: self.value(v.name, arm, dict(names)) for v in x.operands)
        return chosen(build, self.value(owner.condition, build, names), x.type, *sides)


def chosen(build: Builder, condition: str, kind: str, *sides: Callable[[Builder], str]) -> str:
    """Each of the two `sides` writes an arm of a new branch, and gives its value."""
    branch = If(condition, [], [])
    arms = zip(sides, branch.regions, strict=True)
    values = [side(Builder(build.kernel, arm)) for side, arm in arms]
    branch.results.append(result := phi(build.fresh(), kind, *values))
    build.region.append(branch)
    return result.name


def is_visible(sweep: Forward, name: str, place: Path) -> bool:
    """For a value that is defined before that `place`."""
    path = sweep.paths[name]
    return path == place[: len(path)]


def is_costly(x: Instruction) -> bool:
    name = (primitive_of(x) or "").removeprefix("fast_")
    return name in INTRINSICS and INTRINSICS[name].simd is Simd.LIBRARY
