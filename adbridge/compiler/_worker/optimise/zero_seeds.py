"""Skips the part of a loop's iteration that only hands on a cotangent, if that is zero.

It is zero in most iterations where the kernel chose among values, as in a search for the nearest
point. A zero wins every `product`, so all that is skipped would have added exactly 0.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ..._abi.dtypes import FLOATS
from ..analysis.objects import Objects
from ..intrinsics.table import primitive_of
from ..intrinsics.threads import ANY_LANE
from ..ir import cfg
from ..ir.function import Function, Line
from ..ir.nodes import BINARY, CASTS, COMPARISONS, Instruction
from ..ir.syntax import derived_name
from ..ir.types import number_of
from ..thread import Thread
from .sums import is_sum

_PURE = BINARY | CASTS | COMPARISONS | {"fneg", "select", "freeze", "getelementptr"}
_LEAST_SKIPPED = 12
"""Instructions, for the test to be worth making."""


def skip_zero_seeds(thread: Thread) -> None:
    _skip(thread.function, lanes=False)


def skip_zero_seeds_in_lanes(thread: Thread) -> None:
    """Where it is zero in all lanes."""
    _skip(thread.function, lanes=True)


def _is_zero(name: str) -> bool:
    return number_of(name) == 0


def _is_pure(x: Instruction) -> bool:
    return x.opcode in _PURE or bool(primitive_of(x))


def _is_often_zero(x: Instruction, known: Mapping[str, Instruction], is_in_head: bool) -> bool:
    if primitive_of(x) == "product":  # by the share of a maximum or a minimum
        return any(primitive_of(known[n]) in ("larger", "smaller") for n in x.uses if n in known)
    is_choice = x.opcode == "select" or (x.opcode == "phi" and not is_in_head)
    return is_choice and x.type in FLOATS and any(_is_zero(v.name) for v in x.operands)


def _skip(function: Function, lanes: bool) -> None:
    objects, users, known = Objects(function), function.users(), function.definitions()
    heads = {head for loop in cfg.loops(function) for head in cfg.entries(function, loop)}
    changes: dict[Instruction, list[Line]] = {}
    for block in sorted(cfg.looping_blocks(function)) if objects.is_complete() else ():
        code = function.blocks[block]
        for seed in [x for x in reversed(code) if _is_often_zero(x, known, block in heads)]:
            region = _Region(seed, code, objects, users)
            is_free = changes.keys().isdisjoint([seed, region.end, *region.code])
            if is_free and len(region.code) >= _LEAST_SKIPPED:
                changes |= {x: [] for x in region.code}
                changes[region.end] = [*region.guarded(function.fresh(), lanes), region.end]
    function.rewrite(changes.get)


class _Region:
    """The instructions of a block that can be skipped if `seed` is 0. They all move to `end`."""

    def __init__(
        self,
        seed: Instruction,
        code: Sequence[Instruction],
        objects: Objects,
        users: Mapping[str, Sequence[Instruction]],
    ) -> None:
        self._seed, self._users = seed, users
        self._otherwise = {seed.name: "0.0"}
        """What each result is if the region is skipped."""
        inside: set[Instruction] = set()
        summed: set[str] = set()
        for x in (x for x in code[code.index(seed) + 1 :] if x.opcode != "phi"):
            self.end, is_unused_sum = x, is_sum(x) and not users[x.name]
            if is_unused_sum and self._is_zero(x.operands[1].name):
                inside.add(x)
                summed |= objects.touched(x)
            elif value := self._if_skipped(x):
                inside.add(x)
                self._otherwise[x.name] = value
            else:
                is_other_load = x.opcode == "load" and summed.isdisjoint(objects.touched(x))
                needs_region = not self._otherwise.keys().isdisjoint({*x.uses} - {seed.name})
                if needs_region or not (_is_pure(x) or is_unused_sum or is_other_load):
                    break
        # What only the region needs goes with it; a load, if it passes no write on the way.
        written, passes_a_call = set[str](), False
        for x in reversed(code[: code.index(self.end)]):
            is_steady = not passes_a_call and written.isdisjoint(objects.touched(x))
            can_move = _is_pure(x) or (x.opcode == "load" and is_steady)
            is_needed = x is seed or x.name in self._otherwise.values()
            if can_move and not is_needed and inside.issuperset(users[x.name]):
                inside.add(x)
            passes_a_call |= bool(x.callee) and not _is_pure(x)
            written |= objects.touched(x) if x.stored else set()
        self.code = [x for x in code if x in inside]

    def _is_zero(self, name: str) -> bool:
        return _is_zero(self._otherwise.get(name, name))

    def _if_skipped(self, x: Instruction) -> str | None:
        """Its value then, if that is 0 or one of its operands."""
        if x.type not in FLOATS or self._otherwise.keys().isdisjoint(x.uses):
            return None
        name, given = primitive_of(x) or x.opcode, [v.name for v in x.operands]
        zeros = [*map(self._is_zero, given)]
        is_scaled = name == "mul" and any(math.isfinite(number_of(v) or math.inf) for v in given)
        if (name in ("product", "fneg", "fpext", "fptrunc") or is_scaled) and any(zeros):
            return "0.0"
        if name == "select" and all(zeros[1:]):
            return "0.0"
        if (name in ("fadd", "fsub") and zeros[1]) or (name == "fadd" and zeros[0]):
            kept = given[not zeros[1]]
            return self._otherwise.get(kept, kept)
        return None

    def guarded(self, t: str, lanes: bool) -> list[Line]:
        inside = set(self.code)
        results = [x for x in self.code if not inside.issuperset(self._users[x.name])]
        names = {x.name: derived_name(x.name, "unless zero") for x in results}
        test = f"call i1 @{ANY_LANE}(i1 {t}.own)" if lanes else f"or i1 {t}.own, false"
        return [
            f"{t}.own = fcmp une {self._seed.type} {self._seed.name}, 0.0",
            *(f"{t} = {test}", f"br label {t}.test", f"{t}.test:"),
            *(f"br i1 {t}, label {t}.work, label {t}.done", f"{t}.work:"),
            *(x.renamed(names).but(name=names.get(x.name, x.name)) for x in self.code),
            *(f"br label {t}.done", f"{t}.done:"),
            *(
                f"{x.name} = phi {x.type} [ {self._otherwise[x.name]}, {t}.test ], "
                f"[ {names[x.name]}, {t}.work ]"
                for x in results
            ),
        ]
