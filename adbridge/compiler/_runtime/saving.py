"""Which loops' results a launch on the CPU saves for its pullback, and the program that does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, final

import numpy as np

from ..._base.errors import Error
from ..._base.spec import Spec
from .._abi.checks import NO_GUARDS
from .._abi.jobs import Instance, KernelArg
from .._abi.saving import ARGUMENTS, SIZES, WORDS, Savable, SavableLoop
from .._abi.slots import Steps
from .affine import Affine, Scope, Variable
from .checks.checker import Checker
from .lanes import is_large
from .launch import Launch
from .plan import Binding
from .program import Program, Types

_LEAST_SKIPPED, _LEAST_IN_ALL = 128, 1 << 21
"""Instructions: for each word that is saved, and in the whole launch."""
_MANY_SKIPPED, _MOST_BYTES = 512, 16 << 20
"""With so many for each word, the words may take so much, though the arguments take less."""
_MOST_ORIGINS = 8
"""In words. More spill from the registers, and cost the kernel more than its pullback gains."""
_UNBOUNDED, _GUESS = 1 << 30, 64
"""So many iterations are no real bound, as where data decides; the guess takes their place."""
_LARGEST = 1 << 30
"""In bytes. The code addresses the words with 32 bits."""


class Saving(NamedTuple):
    loops: tuple[int, ...]
    """As `Instance.saved_loops`."""
    sizes: tuple[np.generic, ...]
    """The values of the `SIZES`."""
    spec: Spec
    finds: tuple[str, ...]

    def types(self, own: Types) -> Types:
        return own._replace(args=(*own.args, *["int32"] * len(ARGUMENTS)))


def saving_for(
    program: Program, types: Types, launch: Launch, bindings: Sequence[Binding]
) -> Saving | None:
    """`bindings` are the kernel's own. A kernel with no derivative is refused later, if ever."""
    source, specs = program.source.parsed.source, [x.spec for x in bindings if x.spec]
    if (
        source.triton
        or source.rules
        or program.checked
        or not (launch.blocks and is_large(launch, specs))
    ):
        return None
    try:
        checker = program.checker(types, launch, bindings)
        if checker:
            checker.compile_ahead()
        found = program.savable(types, checker.guards(("vjp",)) if checker else NO_GUARDS)
    except Error:
        return None
    return _chosen(
        found, Scope(found.nodes, launch, [x.for_proofs for x in bindings]), launch, specs
    )


def _chosen(found: Savable, root: Scope, launch: Launch, specs: Sequence[Spec]) -> Saving | None:
    loops, box, rows, skipped = [], [1, 1, 1], 0, 0
    for number, loop in enumerate(found.loops):
        runs, work = _counts(loop, root)
        if runs and work >= _LEAST_SKIPPED * loop.words and loop.origins <= _MOST_ORIGINS:
            loops.append(number)
            rows, skipped = rows + runs * loop.words, skipped + runs * work
            box = [*map(max, box, _blocks_that_come(root.at(loop.paths[0]), launch))]
    threads = math.prod(box) * math.prod(launch.block)
    most = sum(x.size * x.dtype.itemsize for x in specs)
    most = min(max(most, _MOST_BYTES * (skipped >= _MANY_SKIPPED * rows)), _LARGEST)
    if not loops or threads * skipped < _LEAST_IN_ALL or 4 * threads * rows > most:
        return None
    finds = tuple(dict.fromkeys(found.loops[number].finds for number in loops))
    return Saving((*loops,), (*map(np.int32, (*box, rows)),), Spec(rows * threads, "int32"), finds)


def _counts(loop: SavableLoop, root: Scope) -> tuple[int, int]:
    """How often a thread may run it, and its instructions each time."""
    scopes = [*map(root.at, loop.paths)]
    if not scopes[0].is_reached:
        return 0, 0
    counts = [[x.range[1] + 1 for x in scope.counters.values()] for scope in scopes]
    around = len(counts[0]) - 1
    work = sum(
        length * math.prod(n if n < _UNBOUNDED else _GUESS for n in own[around:])
        for scope, own, length in zip(scopes, counts, loop.lengths, strict=True)
        if scope.is_reached
    )
    return math.prod(counts[0][:around]), work


def _blocks_that_come(scope: Scope, launch: Launch) -> list[int]:
    """Along each axis. A grid is often fixed, and far larger than the work."""
    ids = (Variable("id", 3 + axis, (0, size - 1)) for axis, size in enumerate(launch.grid))
    return [scope.range(Affine(frozenset([(x, 1)])))[1] + 1 for x in ids]


@final
class SavingProgram(Program):
    """Its kernel writes the words, and its pullback reads them. The checks are the `base`'s."""

    def __init__(self, base: Program, loops: tuple[int, ...]) -> None:
        words = KernelArg(WORDS, -1, "", "int32", False, 4, width=1)
        args = *base.args, words, *(replace(words, name=name, width=0) for name in SIZES)
        source = replace(base.source, parsed=replace(base.source.parsed, args=args))
        roles = base.roles._replace(outputs=(*base.roles.outputs, WORDS))
        super().__init__(source, base.owner, roles, base.checked)
        self._base, self._loops, self._speculations = base, loops, base._speculations

    def _new_instance(self, types: Types, steps: Steps) -> Instance:
        found = super()._new_instance(types, steps)
        args, at = [*found.args], len(self._base.args)
        args[at] = replace(args[at], is_input=bool(steps), is_output=not steps)
        return replace(found, args=tuple(args), saved_loops=self._loops)

    def checker(
        self,
        types: Types,
        launch: Launch,
        bindings: Sequence[Binding],
        overlaps: Sequence[Sequence[int]] = (),
    ) -> Checker | None:
        own = types._replace(args=types.args[: len(self._base.args)])
        return self._base.checker(own, launch, bindings, overlaps)


def saving_program(base: Program, saving: Saving) -> Program:
    if saving.loops not in base.variants:
        base.variants[saving.loops] = SavingProgram(base, saving.loops)
    return base.variants[saving.loops]
