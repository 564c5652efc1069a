"""Works out a kernel's integer arithmetic exactly, for each program of a Triton launch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._abi.indices import Node

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul xor eq ne lt le gt ge".split()},
    **{"and": operator.and_, "or": operator.or_, "min": np.minimum, "max": np.maximum},
    **{"shl": operator.lshift, "shr": operator.rshift, "rem": np.fmod, "select": np.where},
    **dict.fromkeys(["ext", "trunc"], np.asarray),
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "sub.sat": lambda a, b: a - np.minimum(a, b),
}


class Undefined(Exception):
    """Some program would divide by zero, or shift too far. It may never come to that."""


class ProgramNumbers:
    def __init__(
        self, nodes: Sequence[Node], grid: Sequence[int], scalars: Sequence[np.generic | None]
    ) -> None:
        """`scalars` are by the argument's position."""
        self._nodes, self._grid, self._scalars = nodes, grid, scalars
        self._known: dict[int, np.ndarray] = {}

    def of(self, position: int) -> np.ndarray:
        """As unsigned numbers. The grid's first axis changes fastest."""
        return np.broadcast_to(self._bits(position), self._grid[::-1]).ravel()

    def _bits(self, position: int) -> np.ndarray:
        if position not in self._known:
            found = self._computed(node := self._nodes[position]).astype(np.uint64)
            self._known[position] = found & np.uint64(2**node.bits - 1)
        return self._known[position]

    def _signed(self, position: int) -> np.ndarray:
        unused = 64 - self._nodes[position].bits
        return self._bits(position).view(np.int64) << unused >> unused

    def _computed(self, node: Node) -> np.ndarray:
        name, bits, operands, number, _ = node
        if name == "id" and number in (3, 4, 5):
            return np.arange(self._grid[number - 3]).reshape(-1, *[1] * (number - 3))
        if not operands:
            scalar = self._scalars[number] if name == "scalar" else None
            value = self._grid[number - 9] if name == "id" else number if scalar is None else scalar
            return np.array([int(value) % 2**64], np.uint64)
        has_sign = name not in _OPERATIONS  # its first letter says which
        given = [*map(self._signed if has_sign and name[0] in "sa" else self._bits, operands)]
        name = name[has_sign:]
        if (name in ("div", "rem") and not given[1].all()) or (
            name in ("shl", "shr") and self._bits(operands[1]).max() >= bits
        ):
            raise Undefined
        with np.errstate(over="ignore"):
            return np.asarray(_OPERATIONS[name](*given))
