"""What holds while a vector is *coherent*: all of its lanes are active, and branch alike.

Most vectors are, for most of the time. So the wide function has a copy of its code for them, which
needs no masks. That copy also *guesses* that the lanes agree on `i < n`, `i / width` and
`min(i, n)`, as all vectors but those at an edge do. Each guess is tested. Where one fails, or where
lanes part, the *general* copy takes over, until the lanes have met again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from ...analysis.patterns import INTEGERS
from ...intrinsics.guards import WITHIN
from ...intrinsics.threads import BARRIER, COLLECTIVES, REQUESTS, SHUFFLES, USUALLY_UNIFORM
from ...ir.cfg import LATCH, closure
from ...ir.function import Function, Line
from ...ir.nodes import UNDEFINED, Instruction, Value
from ...ir.types import integer_of, signed
from .flow import Flow
from .offsets import Address, addresses, is_private

EXTREMES = "smin", "smax", "umin", "umax"
WIDEST_STRIDE = 1 << 16
"""Of a value that a guess is about."""


def period(x: Instruction) -> int | None:
    """For a division by a constant, or a shift or a mask that amounts to one, its divisor."""
    number = integer_of(x.operands[1].name)
    if number is None or x.opcode in ("udiv", "sdiv", "urem", "srem"):
        return number
    if x.opcode in ("lshr", "ashr"):
        return 1 << number % 64
    number += number & 1  # a mask's lowest bits are all ones, or all zeros
    return number & -number


def _tapes(where: Mapping[Instruction, Address]) -> dict[str, Instruction]:
    """The private arrays that have only one store, each with that."""
    stores = [(where[x].array, x) for x in where if x.stored and is_private(where[x].array)]
    counts = Counter(array for array, _ in stores)
    return {array: x for array, x in stores if counts[array] == 1}


def expect_taped_strides(function: Function) -> None:
    """An index that comes back from a tape is likely to have the stride that it went in with."""
    tapes = _tapes(where := addresses(function))

    def expected(x: Instruction) -> list[Line] | None:
        if x.opcode != "load" or x.type != "i32" or where[x].array not in tapes:
            return None
        load = x.but(name=function.fresh())
        return [load, f"{x.name} = call i32 @{USUALLY_UNIFORM}(i32 {load.name})"]

    function.rewrite(expected)


class Coherence:
    def __init__(
        self, flow: Flow, where: Mapping[Instruction, Address], known: Mapping[str, int], width: int
    ) -> None:
        """The general copy has the `known` strides too."""
        self._flow, self._where, self._known, self._width = flow, where, known, width
        self._blocks = {b: flow.blocks[b] for b in flow.order if not b.startswith(LATCH)}
        self._definitions = {x.name: x for code in self._blocks.values() for x in code if x.name}
        self.home = {x.name: b for b, code in self._blocks.items() for x in code}
        self._live: dict[str, set[str]] = {block: set() for block in self._blocks}
        """After each block's phis."""
        self._find_live()
        tapes, code = _tapes(where), self._definitions
        self._taped = {
            name: tapes[where[code[x.uses[0]]].array].operands[0]
            for name, x in code.items()
            if x.callee == USUALLY_UNIFORM and x.type == "i32" and name in flow.divergent
        }
        """For an index from a tape, what the forward sweep stored there."""
        self._in_addresses = self._slice(at.offset.name for at in where.values())
        self._in_addresses |= self._slice(
            self._taped[name].name for name in self._in_addresses & self._taped.keys()
        )
        self._unsuited = self._lasting_conditions() | self._only_for_branches()
        self._found: dict[str, int | None] = {}
        before = None
        while before != (before := dict(self._found)):
            for x in self._definitions.values():
                if x.name in flow.divergent and x.name not in known:
                    found = self._stride(x)
                    self._found[x.name] = found if self._found.get(x.name, found) == found else None
        self.strides = {name: n for name, n in self._found.items() if n is not None}
        """Of the divergent values that have one only while the vector is coherent. 0 is uniform."""
        self.guesses = {name for name in self.strides if self._is_guess(self._definitions[name])}

    def live_at(self, block: str, position: int) -> list[Value]:
        """Those with such a stride that are still needed, just before this instruction."""
        names = self._live_before(block, position) & self.strides.keys()
        return [Value(self._definitions[name].type, name) for name in sorted(names)]

    def _live_before(self, block: str, position: int) -> set[str]:
        code, live = self._blocks[block], set[str]()
        for target in code[-1].labels:
            phis = [x for x in self._blocks[target] if x.opcode == "phi"]
            live |= self._live[target] - {x.name for x in phis}
            live |= {name for x in phis for name, source in x.incoming if source == block}
        for x in (x for x in reversed(code[position:]) if x.opcode != "phi"):
            live.discard(x.name)
            live.update(x.uses, [self._where[x].offset.name] if x in self._where else ())
        return live & self._definitions.keys()

    def live_at_pauses(self) -> set[str]:
        """All that outlives a collective that may wait, but for what follows from the lane's number
        alone."""
        constant = set(self._flow.lane_numbers)
        for x in self._definitions.values():
            if x.uses and x.opcode not in ("phi", "call") and constant.issuperset(x.uses):
                constant.add(x.name)
        return {
            name
            for block, code in self._blocks.items()
            for at, x in enumerate(code)
            if x.callee == BARRIER or (x.callee in COLLECTIVES and not self._flow.is_full(block))
            for name in self._live_before(block, at + 1) - {x.name} - constant
        }

    def _find_live(self) -> None:
        before = None
        while before != (before := sum(map(len, self._live.values()))):
            for block in reversed(self._blocks):
                self._live[block] = self._live_before(block, 0)

    def _slice(self, names: Iterable[str]) -> set[str]:
        divergent = self._flow.divergent
        return closure(names, lambda n: self._definitions[n].uses if n in divergent else ())

    def _lasting_conditions(self) -> set[str]:
        """Those that outlive a loop's iteration. A wrong guess would keep the vector in the general
        copy for as long."""
        heads = (b.removeprefix(LATCH) for b in self._flow.order if b.startswith(LATCH))
        conditions = {n for n in self._flow.divergent if self._definitions[n].type == "i1"}
        live = (name for head in heads for name in self._live[head] & conditions)
        return closure(live, lambda name: conditions.intersection(self._definitions[name].uses))

    def _only_for_branches(self) -> set[str]:
        """The conditions that only their own block's branch needs, and those beside a shuffle."""
        found = {name for name, x in self._definitions.items() if x.type == "i1"}
        others = {
            name
            for block, code in self._blocks.items()
            for x in code
            for name in found.intersection(x.uses)
            if self.home[name] != block or x.opcode == "phi" or x.type not in ("i1", "void")
        }
        inputs = lambda name: found.intersection(self._definitions[name].uses)  # noqa: E731
        shuffling = {
            b for b, code in self._blocks.items() if any(x.callee in REQUESTS for x in code)
        }
        return found - closure(others, inputs) | {n for n in found if self.home[n] in shuffling}

    def _of(self, value: Value) -> int | None:
        if value.name not in self._flow.divergent:
            return 0
        return self._known.get(value.name, self._found.get(value.name))

    def _stride(self, x: Instruction) -> int | None:
        given = [*map(self._of, x.operands)]
        if x.opcode == "phi":
            return self._of_phi(x)
        if x.name in self._taped:
            return self._of(self._taped[x.name]) if x.name in self._in_addresses else None
        if x.callee == USUALLY_UNIFORM:
            return 0
        if x in self._where:
            array, offset = self._where[x]
            is_shared = x.opcode == "load" and array not in self._flow.by_lane
            return 0 if is_shared and self._of(offset) == 0 else None
        if x.callee in COLLECTIVES:
            return 0 if x.callee in SHUFFLES.values() and given[::2] == [0, 0] else None
        strides = [stride for stride in given if stride is not None]
        if len(strides) < len(given) or x.opcode == "getelementptr":
            return None
        if not any(strides):
            return 0
        if x.opcode == "icmp":
            return 0 if self._may_agree(x, *strides) else None
        found = self._arithmetic(x, strides) if x.type in INTEGERS else None
        return found and signed(found, x.type)

    def _of_phi(self, x: Instruction) -> int | None:
        """Where lanes meet, they often bring different values."""
        block, flow = self.home[x.name], self._flow
        if block in flow.joins and (x.name not in self._in_addresses or flow.is_exit(x, block)):
            return None
        if block in flow.joins and self._is_tally(x):
            return None
        unseen = flow.divergent - self._known.keys() - self._found.keys()
        given = {self._of(v) for v in x.operands if v.name not in unseen | UNDEFINED}
        return given.pop() if len(given) == 1 else None

    def _is_tally(self, phi: Instruction) -> bool:
        """As in `if (found) count++`. Once lanes differ in that, they do for good."""
        is_choice = len({*phi.uses}) > 1 and LATCH + self.home[phi.name] not in self._flow.blocks
        return is_choice and phi.name in self._slice(phi.uses)

    def _may_agree(self, test: Instruction, *strides: int) -> bool:
        if test.operation in ("eq", "ne"):
            return strides[0] == strides[1]
        code = (self._definitions[name] for name in test.uses if name in self._flow.divergent)
        is_of_lane = any(
            x.opcode in ("and", "urem", "srem") and 0 < (period(x) or 0) <= self._width
            for x in code
        )
        is_unsuited = test.name in self._unsuited and test.name not in self._in_addresses
        return max(map(abs, strides)) < WIDEST_STRIDE and not (is_of_lane or is_unsuited)

    def _arithmetic(self, x: Instruction, strides: list[int]) -> int | None:
        name, (a, b) = x.intrinsic or x.opcode, (strides[0], strides[-1])
        number = integer_of(x.operands[-1].name)
        if name in ("trunc", "freeze", "bitcast"):
            return a
        if name in ("add", "sub"):
            return a + b if name == "add" else a - b
        if name in ("mul", "shl") and number is not None:
            return a * (number if name == "mul" else 1 << number % 64)
        if name == "xor" and number == -1:
            return -a
        if name == "select":
            return b if strides[1] == b else None
        if max(abs(a), abs(b)) >= WIDEST_STRIDE:
            return None
        if name in ("sext", "zext"):
            return a
        if x.name not in self._in_addresses:
            return None
        if name in EXTREMES:
            return None if a and b else a or b
        if name not in ("udiv", "sdiv", "urem", "srem", "lshr", "ashr", "and") or b or a < 0:
            return None
        divisor, span = period(x), a * self._width
        if divisor is None and name in ("lshr", "ashr", "and"):
            return None
        if divisor is not None and (divisor <= 0 or (divisor % span and divisor < 4 * span)):
            return None
        is_remainder = name.endswith("rem") or (name == "and" and bool((number or 0) & 1))
        return a if is_remainder else 0

    def _is_guess(self, x: Instruction) -> bool:
        name = x.intrinsic or x.operation or x.opcode
        is_certain = name in "add sub mul shl xor trunc freeze bitcast select phi eq ne".split()
        is_certain |= x in self._where or x.callee in (*COLLECTIVES, *WITHIN.values())
        return not is_certain and any(self._of(v) != 0 for v in x.operands)
