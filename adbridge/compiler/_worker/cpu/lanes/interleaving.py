"""Finds the accesses that together cover a stretch of memory, as those to a `float4`'s fields do.

Each by itself would go lane by lane. Together they are a few whole rows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import cache
from typing import TypeAlias

from ...ir.nodes import Instruction
from ...ir.types import integer_of, size_of
from .offsets import Address, is_private

MOST_FIELDS = 16
_Sum: TypeAlias = tuple[frozenset[tuple[str, int]], int]
"""Some values, each with its factor, and a constant. All are modulo 2**32."""


class Interleaving:
    def __init__(self, code: Mapping[str, Instruction], where: Mapping[Instruction, Address]):
        self._code, self._where, self._sum = code, where, cache(self._as_sum)

    def _as_sum(self, name: str) -> _Sum:
        x, number = self._code.get(name), integer_of(name)
        if number is not None:
            return frozenset(), number
        factors: Sequence[int] = ()
        if x and x.type in ("i32", "i64") and x.operands and x.operands[0].type in ("i32", "i64"):
            by = integer_of(x.operands[-1].name)
            known = {"add": (1, 1), "sub": (1, -1), "trunc": (1,), "sext": (1,), "zext": (1,)}
            known |= {} if by is None else {"mul": (by,), "shl": (1 << by % 64,)}
            factors = known.get(x.opcode, ())
        if not (x and factors):
            return frozenset([(name, 1)]), 0
        total, constant = Counter[str](), 0
        for factor, operand in zip(factors, x.operands, strict=False):
            terms, own = self._sum(operand.name)
            total.update({term: factor * times for term, times in terms})
            constant += factor * own
        return frozenset((term, n % 2**32) for term, n in total.items() if n % 2**32), constant

    def groups(
        self,
        block: Sequence[Instruction],
        stride: Callable[[str], int | None],
        guesses: Container[str],
    ) -> Iterator[list[Instruction]]:
        """Each in the order of its addresses. Nothing else between them comes to their array, or
        can leave the block; so all may as well happen at the first one, or at the last."""
        begun: dict[str, tuple[object, dict[int, Instruction]]] = {}
        for x in block:
            if x.name in guesses or (x.callee and not x.intrinsic):
                begun = {
                    array: found
                    for array, found in begun.items()
                    if x.name in guesses and all(y.opcode == "load" for y in found[1].values())
                }
            if x not in self._where or is_private(self._where[x].array):
                continue
            (array, offset), size = self._where[x], size_of(x.type)
            terms, constant = self._sum(offset.name)
            count, rest = divmod(stride(offset.name) or 0, size)
            key = terms, x.opcode, x.operation, x.type, count
            if begun.get(array, [None])[0] != key or constant in begun[array][1]:
                begun[array] = key, {}
            members = begun[array][1]
            members[constant] = x
            places = range(min(members), min(members) + count * size, size)
            if 1 < count <= MOST_FIELDS and not rest and members.keys() == {*places}:
                del begun[array]
                yield [members[at] for at in places]
