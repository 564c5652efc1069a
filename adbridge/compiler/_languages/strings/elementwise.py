"""The source and the launch of an elementwise kernel: a thread for each element."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...._base.spec import DType
from ..._abi.jobs import SMALL_BLOCK, WARP
from .unit import Launched, Operand, Unit, quoted

_MOST_ROWS = 65535


class Elementwise(NamedTuple):
    operation: str
    preamble: str
    loop_prep: str
    after_loop: str

    @property
    def outside_elements(self) -> str:
        """The text that sees only the numbers and the raw arrays."""
        return f"{self.loop_prep} {self.after_loop}"

    def launched(
        self,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        types: Mapping[str, DType],
        shape: Sequence[int],
        reduced: Sequence[int],
    ) -> Launched:
        """A block stays within one row if that is long, so that its lanes read neighbours."""
        unit = Unit(inputs, outputs, shape)
        cut = len(unit.axes) - 1 if unit.axes and unit.axes[-1].size >= WARP else 0
        outer, inner = unit.axes[:cut], unit.axes[cut:]
        rows, width = (math.prod(axis.size for axis in side) for side in (outer, inner))
        block = min(SMALL_BLOCK, -(-width // WARP) * WARP) or WARP
        length, row = unit.number(width), "_ab_Index(blockIdx.z * gridDim.y + blockIdx.y)"
        inside = f"_ab_column < {length}" + (f" && _ab_row < {unit.number(rows)}" if outer else "")
        has_indexer = "_ind" in "".join(self)
        body = [
            *[f"Indexer<{len(shape)}> _ind{{{unit.shape(shape)}}};" for _ in range(has_indexer)],
            f"{quoted('loop_prep', self.loop_prep)};",
            f"const _ab_Index _ab_row = {row if outer else 0};",
            "const _ab_Index _ab_column = _ab_Index(blockIdx.x) * blockDim.x + threadIdx.x;",
            f"if ({inside}) {{",
            f"const ptrdiff_t i = _ab_row * {length} + _ab_column;",
            *["_ind.set(i);"] * has_indexer,
            *unit.coordinates("_ab_row", outer),
            *unit.coordinates("_ab_column", inner),
            *unit.loads(),
            *unit.with_outputs("operation", self.operation, "i"),
            f"}}{quoted('after_loop', self.after_loop)};",
        ]
        layers = -(-rows // _MOST_ROWS) or 1
        grid = -(-width // block), -(-rows // layers), layers
        return Launched(unit.source(types, self.preamble, body), unit.numbers, grid, (block,))
