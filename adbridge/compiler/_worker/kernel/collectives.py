"""Raises a ladder of shuffles to the reduction that it computes.

No spelling is matched. The integer arithmetic is run for each of a warp's 32 lanes, which shows
whose terms each lane has gathered. So loops and unrolled code, `xor` and `down`, cub and
cooperative groups all give the same operation. What is not raised is differentiated shuffle by
shuffle.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._abi.jobs import WARP
from ..intrinsics.table import primitive_of
from ..intrinsics.threads import FLOAT_SHUFFLES, SHUFFLES, THREAD_ID, reduction
from ..ir import parser
from ..ir.nodes import Instruction, Value
from . import simplify
from .constants import constant_of, folded, is_on_integers
from .nodes import (
    LABEL,
    If,
    Kernel,
    Loop,
    Node,
    Region,
    defined_in,
    instructions,
    named_after,
    walk,
)
from .uniformity import Uniformity

_LANES = frozenset(range(WARP))
_LONGEST_LADDER = 8
_KEEP_RESIDUES = "add", "sub", "mul", "and", "or", "xor", "sext", "zext", "trunc", "freeze"


class _Numbers(NamedTuple):
    """An integer in each lane."""

    values: tuple[int, ...]
    is_exact: bool = True
    """Otherwise they are right only modulo 32."""


class _Terms(NamedTuple):
    """A float that combines several lanes' values of `source`."""

    source: str
    operation: str
    """Empty while nothing has been combined."""
    lanes: tuple[frozenset[int], ...]
    """For each lane, whose values it has. Empty where a sum has one of them twice."""

    def width(self, active: frozenset[int]) -> int:
        """If each of these lanes has all the terms of its group of neighbours, that group's
        size."""
        size = len(self.lanes[min(active)]) if active and self.operation else 0
        groups = ((self.lanes[i], range(i & -size, (i & -size) + size)) for i in active)
        is_whole = size.bit_count() == 1 and all(own == {*group} for own, group in groups)
        return size if is_whole and size > 1 else 0


def raise_reductions(kernel: Kernel, uniformity: Uniformity) -> bool:
    """Gives whether there were any."""
    raiser = _Raiser(kernel, uniformity)
    used = {name for node in walk(kernel.body) for name in node.uses}
    ladders = {x for x in kernel if x.callee in FLOAT_SHUFFLES and x.name in used}
    ladders -= uniformity.controlled
    raiser.region(kernel.body, _LANES, True)
    raiser.insert(kernel.body)
    if raiser.reductions:
        simplify.remove_dead_code(kernel, {x.name for x in ladders})
    return bool(raiser.reductions)


class LaneNumbers:
    """A kernel's integers, in each lane of any warp."""

    def __init__(self, kernel: Kernel, uniformity: Uniformity) -> None:
        self._uniformity, self._known = uniformity, {x.name: x for x in kernel}
        self.found: dict[str, _Numbers | None] = {}

    def run(self, x: Instruction) -> None:
        is_integer = is_on_integers(x) and x.operands and x.opcode != "phi"
        self.found[x.name] = self._integer(x) if is_integer else None

    def of(self, name: str) -> _Numbers | None:
        if (number := constant_of(name)) is not None:
            return _Numbers((number,) * WARP)
        if not (found := self.found.get(name)) and (line := self._uniformity.line(name)):
            found = _Numbers(tuple(line[1] + line[0] * lane for lane in range(WARP)), False)
        return found

    def _integer(self, x: Instruction) -> _Numbers | None:
        given = [found for v in x.operands if (found := self.of(v.name))]
        if x.callee == THREAD_ID or len(given) < len(x.operands):
            return None
        is_exact, last = all(y.is_exact for y in given), constant_of(x.operands[-1].name) or 0
        if not is_exact:
            is_residue = (x.opcode == "and" and 0 < last < WARP) or (
                x.opcode == "urem" and last > 0 and not WARP % last
            )
            if not (is_residue or (x.opcode in _KEEP_RESIDUES and x.type != "i1")):
                return None
            is_exact = is_residue
        values = [folded(x, lane) for lane in zip(*(y.values for y in given), strict=True)]
        return None if None in values else _Numbers(tuple(n or 0 for n in values), is_exact)

    def exact(self, name: str) -> tuple[int, ...]:
        found = self.of(name)
        return found.values if found and found.is_exact else ()

    def where(self, condition: str, holds: bool) -> frozenset[int]:
        """It may say too many."""
        if tests := self.exact(condition):
            return frozenset(lane for lane in _LANES if tests[lane] == holds)
        x = self._known.get(condition)
        if x and x.opcode == "icmp" and x.operation == ("eq" if holds else "ne"):
            one, other = (self.of(v.name) for v in x.operands)
            if one and other:
                return frozenset(i for i in _LANES if not (one.values[i] - other.values[i]) % WARP)
        is_conjunction = x and holds and (x.opcode == "and" or x.operands[2:] == (("i1", "false"),))
        parts = (self.where(v.name, True) for v in x.operands[:2]) if x and is_conjunction else ()
        return _LANES.intersection(*parts)


class _Raiser:
    def __init__(self, kernel: Kernel, uniformity: Uniformity) -> None:
        self._kernel, self._uniformity = kernel, uniformity
        self._numbers = LaneNumbers(kernel, uniformity)
        self._terms: dict[str, _Terms | None] = {}
        self._repeated: set[str] = set()
        """The values of the loop that is being run, which differ from one iteration to the next."""
        self.reductions: dict[str, dict[int, Instruction]] = {}
        """For a value, and for each width, what replaces it."""
        self._convergent: set[str] = set()
        """The values that all lanes compute together."""

    def _terms_of(self, name: str) -> _Terms | None:
        own = _Terms(name, "", tuple(frozenset([lane]) for lane in range(WARP)))
        return self._terms.get(name) or (None if name in self._repeated else own)

    def _chosen(self, condition: str, names: Sequence[str]) -> _Terms | None:
        tests, (one, other) = self._numbers.exact(condition), map(self._terms_of, names)
        if not (tests and one and other and one.source == other.source):
            return None
        operation, *others = {one.operation, other.operation} - {""} or {""}
        lanes = tuple(a if t else b for t, a, b in zip(tests, one.lanes, other.lanes, strict=True))
        return None if others else _Terms(one.source, operation, lanes)

    def _float(self, x: Instruction) -> _Terms | None:
        names = [v.name for v in x.operands]
        if x.opcode == "select":
            return self._chosen(names[0], names[1:])
        if x.callee in SHUFFLES.values():
            found, sources = self._terms_of(names[1]), self._numbers.exact(names[2])
            pairs = [*zip(self._numbers.exact(names[0]), sources, strict=False)]
            is_defined = pairs and all(lane in _LANES and mask >> lane & 1 for mask, lane in pairs)
            if not (found and is_defined) or x in self._uniformity.controlled:
                return None
            return found._replace(lanes=tuple(found.lanes[lane] for lane in sources))
        operation = "fadd" if x.opcode == "fadd" else primitive_of(x) or ""
        if operation not in ("fadd", "maxnum", "minnum") or not any(map(self._terms.get, names)):
            return None
        one, other = map(self._terms_of, names)
        if not (one and other and one.source == other.source):
            return None
        lanes = tuple(
            a | b if a and b and (operation != "fadd" or not a & b) else frozenset()
            for a, b in zip(one.lanes, other.lanes, strict=True)
        )
        is_alike = {one.operation, other.operation} <= {"", operation}
        return _Terms(one.source, operation, lanes) if is_alike else None

    def _evaluate(self, x: Instruction) -> None:
        self._numbers.run(x)
        self._terms[x.name] = self._float(x) if x.type in ("float", "double") else None

    def _copy(self, phis: Sequence[Instruction], side: int) -> None:
        names = {x.name: x.operands[side].name for x in phis}
        numbers = {new: self._numbers.of(old) for new, old in names.items()}
        self._terms |= {new: self._terms_of(old) for new, old in names.items()}
        self._numbers.found |= numbers

    def _run(self, region: Region) -> bool:
        """Without changing it. Gives whether that could be done."""
        for node in region:
            if isinstance(node, Loop):
                return False
            if isinstance(node, Instruction):
                self._evaluate(node)
            elif all(map(self._run, node.regions)):
                self._merge(node)
            else:
                return False
        return True

    def _merge(self, branch: If) -> None:
        for x in branch.results:
            self._terms[x.name] = self._chosen(branch.condition, [v.name for v in x.operands])

    def _run_ladder(self, loop: Loop) -> None:
        """If it has a few iterations, which all lanes are known to make."""
        self._copy(loop.carried, 0)
        self._repeated = defined_in([loop])
        for _ in range(_LONGEST_LADDER):
            if not self._run(loop.body) or len(again := {*self._numbers.exact(loop.again)}) != 1:
                break
            self._copy(loop.carried if 1 in again else loop.results, -1)
            if 0 in again:
                break
        inside, self._repeated = self._repeated - {x.name for x in loop.results}, set()
        self._numbers.found |= dict.fromkeys(inside)
        self._terms |= dict.fromkeys(inside)

    def _replaced(self, x: Instruction, active: frozenset[int]) -> Instruction:
        names = {}
        for kind, name in x.operands:
            terms = self._terms.get(name) if name in self._convergent else None
            if terms and (width := terms.width(active)):
                made = self.reductions.setdefault(name, {})
                if width not in made:
                    text = reduction(terms.operation, Value(kind, terms.source), width)
                    own = named_after(self._kernel.fresh(), name if LABEL in name else terms.source)
                    made[width] = parser.instruction(f"{own} = {text}")
                names[name] = made[width].name
        return x.renamed(names)

    def region(self, region: Region, active: frozenset[int], is_convergent: bool) -> None:
        """No lanes but the `active` ones come here. If it `is_convergent`, all come together."""
        for at, node in enumerate(region):
            if isinstance(node, Instruction):
                self._evaluate(node)
                if not self._terms[node.name]:
                    region[at] = self._replaced(node, active)
                self._convergent.update([node.name] * is_convergent)
                continue
            is_uniform = is_convergent and not self._uniformity.diverges(node)
            if isinstance(node, If):
                for side, arm in enumerate(node.regions):
                    self.region(
                        arm, active & self._numbers.where(node.condition, not side), is_uniform
                    )
                self._merge(node)
            else:
                if is_uniform and any(x.callee in FLOAT_SHUFFLES for x in instructions(node.body)):
                    self._run_ladder(node)
                if not any(self._terms.get(x.name) for x in node.results):
                    self.region(node.body, active, is_uniform)
                    node.carried = [self._replaced(x, active) for x in node.carried]
            node.results = [
                x if self._terms.get(x.name) else self._replaced(x, active) for x in node.results
            ]
            self._convergent.update(x.name for x in node.results * is_convergent)

    def insert(self, region: Region) -> None:
        """Each reduction follows the value that it replaces."""

        def with_reductions(node: Node) -> Iterator[Node]:
            yield node
            for inner in () if isinstance(node, Instruction) else node.regions:
                self.insert(inner)
            for x in [node] if isinstance(node, Instruction) else node.results:
                yield from self.reductions.get(x.name, {}).values()

        region[:] = [x for node in region for x in with_reductions(node)]
