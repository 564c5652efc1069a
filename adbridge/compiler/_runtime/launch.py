"""The sizes of a launch."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..._base.errors import ArgumentError

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_THREADS = (1024, 1024, 64)
_MOST_SHARED = 227 * 1024
_MOST_RESIDENT = 1 << 13, 1 << 19
"""Blocks and threads. No GPU runs more at once."""


@dataclass(frozen=True)
class Launch:
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int

    @classmethod
    def of(cls, owner: str, grid: Any, block: Any, shared: Any) -> Launch:
        """A GPU's limits hold on the CPU too, so that what is tested there will launch."""
        launch = cls(
            _sizes(owner, "grid", grid, 0, _MOST_BLOCKS),
            _sizes(owner, "block", block, 1, _MOST_THREADS),
            _sizes(owner, "shared", shared, 0, (_MOST_SHARED,))[0],
        )
        if math.prod(launch.block) > _MOST_THREADS[0]:
            raise ArgumentError(
                f"{owner}: block={block} has over {_MOST_THREADS[0]} threads. Use more blocks."
            )
        return launch

    def require_resident(self, owner: str, most_blocks: int | None = None) -> None:
        """For a kernel that synchronises its grid. A device may give its own limit."""
        if most_blocks is None:
            most_blocks = min(_MOST_RESIDENT[0], _MOST_RESIDENT[1] // math.prod(self.block))
        if self.blocks > most_blocks:
            raise ArgumentError(
                f"{owner}: it synchronises its grid, so all blocks must run at once. At most "
                f"{most_blocks:,} of this size can, and grid= has {self.blocks:,}. Use fewer, and "
                "let each thread loop over several elements."
            )

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        return self.blocks * math.prod(self.block)


def _sizes(owner: str, what: str, given: Any, least: int, most: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not 0 < len(sizes) <= len(most) or not all(
        isinstance(n, numbers.Integral) and least <= int(n) <= limit
        for n, limit in zip(sizes, most, strict=False)
    ):
        raise ArgumentError(
            f"{owner}: {what}={given!r} cannot be launched. Give up to {len(most)} integers, "
            f"from {least} to at most {most}."
        )
    return (*map(int, sizes), *(1,) * (len(most) - len(sizes)))
