"""Finds the floats whose value has no effect on a kernel's results, in exact arithmetic.

It is an abstract interpretation, with each branch held as it was taken. responses.py has the
domain. A value that fits no rule becomes a cause itself, and is traced to the causes before it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial

from ..._abi.jobs import WARP
from ..analysis.objects import Objects, is_block_move
from ..intrinsics.table import primitive_of
from ..intrinsics.threads import FLOAT_SHUFFLES, REDUCTIONS
from ..intrinsics.tiles import Kind as TileKind
from ..intrinsics.tiles import TileOperation, tile_operation
from ..ir.cfg import closure
from ..ir.nodes import Instruction, Value
from ..ir.types import number_of
from ..kernel.nodes import If, Kernel, Loop, Region, defined_in
from ..kernel.tiles import TileSizes, has_tiles
from ..kernel.uniformity import Uniformity
from .responses import (
    INFINITE,
    INVARIANT,
    ZERO,
    Atom,
    Change,
    Kind,
    Response,
    Role,
    added,
    mapped,
    multiplied,
    own,
    quotient,
    response,
    scaled,
)

_BASES = {"": 1.0, "2": math.log(2), "10": math.log(10)}
EXPONENTIALS = {f"exp{base}": rate for base, rate in _BASES.items()}
_LOGARITHMS = {f"log{base}": 1 / rate for base, rate in _BASES.items()}
_POWERS = {"fabs": 1.0, "sqrt": 0.5, "rsqrt": -0.5}
_COPIES = "freeze", "fpext", "fptrunc", "identity", "round_to_half", "round_to_bfloat", "carry"
_MOST_ROUNDS = 4
_SHUFFLED = "shuffled"
"""An object for the floats of shuffles that lanes may reach at different places in the code."""


def operation_of(x: Instruction) -> str:
    return (primitive_of(x) or x.opcode).removeprefix("fast_").removesuffix("_rn")


def is_times_zero(x: Instruction, known: Mapping[str, Instruction]) -> bool:
    """As in `norm * 0 + factor`, by which kernels give one tile the layout of another."""

    def is_zero(name: str) -> bool:
        found = tile_operation(known[name]) if name in known else None
        is_repeated = found and found.kind is TileKind.REPEAT
        return is_zero(found.operands[0].name) if found and is_repeated else number_of(name) == 0

    return (
        operation_of(x) == "mul"
        and primitive_of(x) is not None
        and any(is_zero(v.name) for v in x.operands)
    )


def without_effect(
    kernel: Kernel,
    causes: Collection[str],
    active: Collection[str],
    results: Collection[str],
    uniformity: Callable[[int], Uniformity],
) -> tuple[set[str], dict[str, Response]]:
    """Those of the `causes` that nothing in the arrays of `results` depends on; and each value's
    response. Only the `active` floats have a derivative. `uniformity` gives that analysis for
    groups of so many threads."""
    changed = set[str]()
    while True:  # optimistically, no memory is perturbed
        analysis = _Analysis(kernel, causes, active, changed, uniformity)
        analysis.region(kernel.body)
        origins = analysis.origins
        for targets, names in analysis.writes.values():
            for target in targets:
                origins[target] |= names
        if (found := {x for x in analysis.arrays if origins[x]}) <= changed:
            return {*causes} - closure(results, origins.__getitem__), analysis.responses
        changed |= found


class _Analysis:
    def __init__(
        self,
        kernel: Kernel,
        causes: Collection[str],
        active: Collection[str],
        changed: Collection[str],
        uniformity: Callable[[int], Uniformity],
    ) -> None:
        self._causes, self._active, self._changed = causes, active, changed
        self._uniformity, self._objects = uniformity, Objects(kernel)
        self._known = {x.name: x for x in kernel}
        self._sizes = TileSizes(kernel, self._objects) if has_tiles(kernel) else None
        shuffles = {x for x in kernel if x.callee in FLOAT_SHUFFLES}
        self._shuffles_pair = not shuffles or shuffles.isdisjoint(uniformity(WARP).controlled)
        floats = {x.type for x in kernel if x.name in active and not x.address}
        self._add = partial(added, tolerance=2.0 ** (-50 if "double" in floats else -22))
        self.responses: dict[str, Response] = {}
        self.origins: dict[str, set[str]] = defaultdict(set)
        """For a cause, the causes and the objects that its own δ follows from."""
        self.writes: dict[Instruction, tuple[set[str], set[str]]] = {}
        """The objects that each may write, and the causes of what it writes."""
        self.arrays = {_SHUFFLED, *kernel.parameter_names, *self._objects.private()}

    def _of(self, value: Value) -> Response:
        if (number := number_of(value.name)) is None:
            return self.responses.get(value.name, INVARIANT)
        return ZERO if number == 0 else INFINITE if math.isinf(number) else INVARIANT

    def _causes_of(self, values: Iterable[Value]) -> set[str]:
        return {x.name for v in values for x in self._of(v).atoms if x.role is Role.CAUSE}

    def _own(self, x: Instruction) -> Response:
        self.origins[x.name] = self._causes_of(x.operands)
        return own(x.name)

    def region(self, region: Region) -> None:
        for node in region:
            if isinstance(node, Instruction):
                self.responses[node.name] = self._instruction(node)
                continue
            inside = defined_in([node])
            if isinstance(node, Loop):
                self._loop(node, inside)
            for arm in node.regions if isinstance(node, If) else ():
                self.region(arm)
            self.responses |= self._joined(node.results, inside)

    def _loop(self, loop: Loop, inside: Collection[str]) -> None:
        """By induction: what holds of the carried values at the start holds in the next one."""
        assumed = {x.name: self._of(x.operands[0]) for x in loop.carried}
        for _ in range(_MOST_ROUNDS):
            self.responses |= assumed
            self.region(loop.body)
            if assumed == (assumed := self._joined(loop.carried, inside)):
                return
        self.responses |= {x.name: own(x.name) for x in loop.carried if x.name in self._active}
        self.region(loop.body)
        for x in loop.carried:
            self._own(x)

    def _joined(self, phis: Sequence[Instruction], inside: Collection[str]) -> dict[str, Response]:
        """Where the sides differ, a value becomes a cause, as a running maximum does. Others may
        then follow from such a *leader*, as the sums beside that maximum do."""
        found: dict[str, Response] = {}
        leaders: list[Instruction] = []

        def is_scaled(x: Instruction) -> bool:
            sides = [*map(self._of, x.operands)]
            return any(y.change for y in sides) and all(y.suits(Kind.SCALE) for y in sides)

        for x in sorted(phis, key=lambda x: (is_scaled(x), self._size(x.name))):
            led = (self._led(x, y, move, inside) for y in leaders for move in self._moves(x))
            if known := self._common(x, inside) or next(filter(None, led), None):
                found[x.name] = known
                continue
            found[x.name] = self._own(x)._replace(kind=Kind.SCALE if is_scaled(x) else Kind.SHIFT)
            leaders += [x] * (
                is_scaled(x) or all(self._of(v).suits(Kind.SHIFT) for v in x.operands)
            )
        return found

    def _moves(self, x: Instruction) -> list[tuple[Hashable, ...]]:
        """The axes along which a leader may have to be repeated to match it. One is empty."""
        atoms = (atom for v in x.operands for atom in self._of(v).atoms if self._sizes)
        return [(), *sorted({atom.moves[-1] for atom in atoms if atom.moves}, key=str)]

    def _common(self, x: Instruction, inside: Collection[str]) -> Response | None:
        found = self._alike([self._of(v) for v in x.operands[-2:]])
        if found and x.name not in self._active:
            return INVARIANT if found.change else found
        return found if found and found.is_independent_of(inside) else None

    def _alike(self, sides: Sequence[Response]) -> Response | None:
        """What holds of a value that is one of these."""
        if not (first := next((x for x in sides if x.change), None)):
            return sides[0] if len({x.kind for x in sides}) == 1 else INVARIANT
        fixed = (x for x in sides if not x.is_free(first.kind))
        negated = scaled(first.change, -1)
        agree = all(x.kind is first.kind and not self._add(x.change, negated) for x in fixed)
        return first if agree else None

    def _led(
        self,
        x: Instruction,
        leader: Instruction,
        axis: tuple[Hashable, ...],
        inside: Collection[str],
    ) -> Response | None:
        """As a factor whose change is a multiple of the `leader`'s, and a rest from outside."""
        responses = own(leader.name), *map(self._of, leader.operands)
        cause, *theirs = (mapped(y, partial(self._spread, (), axis)) for y in responses)
        if not cause or not all(theirs):
            return None
        sides = zip(map(self._of, x.operands), filter(None, theirs), strict=True)
        pairs = [(one, other.change) for one, other in sides if not one.is_free(Kind.SCALE)]
        ratio = next((quotient(one.change, other) for one, other in pairs if other), {})
        rests = []
        for one, other in pairs:
            if (part := multiplied(scaled(ratio, -1), other)) is None or not one.suits(Kind.SCALE):
                return None
            rests.append(response(Kind.SCALE, self._add(one.change, part)))
        rest, part = self._alike(rests), multiplied(ratio, cause.change)
        if not (rest and part):
            return None
        is_visible = all(y.is_independent_of(inside) for y in (rest, Response(Kind.SCALE, ratio)))
        return response(Kind.SCALE, self._add(rest.change, part)) if is_visible else None

    def _instruction(self, x: Instruction) -> Response:
        is_exchange = x.callee in FLOAT_SHUFFLES and not self._shuffles_pair
        if reached := {_SHUFFLED} if is_exchange else self._objects.touched(x):
            copied = reached.intersection(self._changed) if is_block_move(x) else set()
            self.writes[x] = reached, self._causes_of(x.operands) | copied
            self.origins[x.name] = reached.intersection(self._changed)
            return own(x.name) if x.name in self._active and self.origins[x.name] else INVARIANT
        if x.name in self._causes:
            return self._own(x)
        if is_times_zero(x, self._known):
            return ZERO
        if x.name not in self._active:
            is_copy = operation_of(x) in _COPIES and x.operands[0].name[0] != "%"
            return self._of(x.operands[0]) if is_copy else INVARIANT
        given = [*map(self._of, x.operands)]
        if not any(one.change for one in given):
            return INVARIANT
        return self._computed(x, given) or self._own(x)

    def _computed(self, x: Instruction, given: Sequence[Response]) -> Response | None:
        name, first = operation_of(x), given[0]
        if name in _COPIES:
            return given[-1]
        if name == "select":
            return self._alike(given[1:])
        if name == "fneg":
            return _negated(first)
        if name in ("fadd", "add", "fsub"):
            return self._sum(first, _negated(given[1]) if name == "fsub" else given[1])
        if name in ("mul", "div", "fdivide"):
            return self._product(x.operands, Role.FACTOR if name == "mul" else Role.DIVISOR)
        if name in ("fma", "fmuladd"):
            product = self._product(x.operands[:2], Role.FACTOR)
            return product and self._sum(product, given[2])
        if name in EXPONENTIALS and first.kind is Kind.SHIFT:
            return Response(Kind.SCALE, scaled(first.change, EXPONENTIALS[name]))
        if name in _LOGARITHMS and first.kind is Kind.SCALE:
            return Response(Kind.SHIFT, scaled(first.change, _LOGARITHMS[name]))
        if name in _POWERS and first.kind is Kind.SCALE:
            return Response(Kind.SCALE, scaled(first.change, _POWERS[name]))
        if x.callee in FLOAT_SHUFFLES:
            return mapped(given[1], partial(self._shuffled, x.operands[2].name))
        if REDUCTIONS.get(x.callee) == "fadd" and first.kind is Kind.SCALE:
            width = int(x.operands[1].name)
            return first if all(self._is_uniform(atom, width) for atom in first.atoms) else None
        return self._on_tiles(found, given) if (found := tile_operation(x)) else None

    def _sum(self, one: Response, other: Response) -> Response | None:
        if one.suits(Kind.SHIFT) and other.suits(Kind.SHIFT):
            return response(Kind.SHIFT, self._add(one.change, other.change))
        return self._alike([one, other])

    def _product(self, operands: Sequence[Value], role: Role) -> Response | None:
        """The second operand has that `role`."""
        one, other = map(self._of, operands)
        if one.suits(Kind.SCALE) and other.suits(Kind.SCALE):
            sign = 1 if role is Role.FACTOR else -1
            return response(Kind.SCALE, self._add(one.change, scaled(other.change, sign)))
        if one.change and other.change:
            return None
        if other.change:
            return self._product(operands[::-1], role) if role is Role.FACTOR else None
        found = multiplied(one.change, self._as_factor(operands[1].name, role))
        return response(Kind.SHIFT, found) if found else None

    def _as_factor(self, name: str, role: Role) -> Change:
        if (number := number_of(name)) is not None:
            is_usable = number and math.isfinite(number)
            return {frozenset(): number if role is Role.FACTOR else 1 / number} if is_usable else {}
        found = tile_operation(x) if (x := self._known.get(name)) else None
        if found and found.kind is TileKind.REPEAT and self._size(found.operands[0].name) == 1:
            return self._as_factor(found.operands[0].name, role)
        return {frozenset([Atom(name, role)]): 1.0}

    def _is_uniform(self, atom: Atom, width: int) -> bool:
        """Whether each group of so many neighbouring threads agrees on it."""
        if atom.moves:
            return width <= WARP and self._uniformity(width).is_uniform(str(atom.moves[-1][0]))
        x = self._known.get(atom.name)
        is_of_group = x and x.callee in REDUCTIONS and int(x.operands[1].name) >= width
        return bool(is_of_group) or self._uniformity(width).is_uniform(atom.name)

    def _shuffled(self, lane: str, atom: Atom) -> Atom:
        """`lane` names the one that is read."""
        moved = atom._replace(moves=(*atom.moves, (lane,)))
        return atom if self._is_uniform(atom, WARP) else moved

    def _size(self, name: str) -> int:
        return self._sizes[name] if self._sizes else 1

    def _spread(self, old: tuple[Hashable, ...], new: tuple[Hashable, ...], x: Atom) -> Atom | None:
        """One that is repeated along the `old` axis, as repeated along the `new` one instead.
        Either may be empty, for no axis."""
        if not x.moves and self._size(x.name) == 1:
            return x
        if old and x.moves[-1:] != (old,):
            return None
        return x._replace(moves=(*x.moves[: -1 if old else None], *[new] * bool(new)))

    def _on_tiles(self, x: TileOperation, given: Sequence[Response]) -> Response | None:
        if x.kind is TileKind.REPEAT:
            return mapped(given[0], partial(self._spread, (), x.numbers))
        if not all(one.suits(Kind.SCALE) for one in given):
            return None
        if x.kind is TileKind.SUM:
            return mapped(given[0], partial(self._spread, x.numbers, ()))
        if x.kind is not TileKind.DOT:
            return None
        batch, rows, length, columns = x.numbers
        by_rows = partial(self._spread, (batch * rows, length, 1), (batch * rows, columns, 1))
        by_columns = partial(self._spread, (batch, length, columns), (batch, rows, columns))
        left, right = mapped(given[0], by_rows), mapped(given[1], by_columns)
        return left and right and response(Kind.SCALE, self._add(left.change, right.change))


def _negated(x: Response) -> Response:
    return Response(Kind.SHIFT, scaled(x.change, -1)) if x.kind is Kind.SHIFT else x
