"""How many SIMD lanes a launch on the CPU can use."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..._base.spec import Spec
from .._abi.dtypes import DTYPES
from .._abi.jobs import LARGEST_GRID, WARP, Code, Instance
from .launch import Launch

WIDTHS = (32, 16, 8, 1)
"""How many threads CPU code may run at once, in SIMD lanes."""
_LANE_REACH = 2**31 - 1024
"""Lanes address an array with 32 bits."""
_MOST_STORED = 64 << 20
"""By a vector of threads that could take turns instead."""
_LEAST_WORK = 1 << 14
"""With this many threads, or elements in an array, a launch repays more compiling: code for
coherent vectors, and lanes for threads that synchronise, which take three times as long."""


def is_large(launch: Launch, specs: Sequence[Spec]) -> bool:
    """Each thread may also read all of an array, as in a search or a product."""
    elements = max([0, *(x.size for x in specs)])
    is_quadratic = launch.threads * elements >= (_LEAST_WORK // 8) ** 2
    return is_quadratic or max(launch.threads, elements) >= _LEAST_WORK


def unit_of(launch: Launch) -> int:
    """As in `CpuForm`."""
    unit = math.gcd(launch.block[0], WARP)
    return unit if unit >= WIDTHS[-2] and max(launch.grid) <= LARGEST_GRID else 1


def lane_width(
    instance: Instance, launch: Launch, specs: Sequence[Spec], is_large: bool
) -> tuple[int, str]:
    """The lanes to ask for; and if that is 1, why."""
    least = 4 if instance.steps else 1  # a derivative holds halves in float32
    if any(x.size * max(x.dtype.itemsize, least) >= _LANE_REACH for x in specs):
        return 1, "an array has 2 GiB or more"
    if not is_large and instance.source.may_synchronise:
        return 1, "its threads synchronise, and the launch is small"
    most = 16 if any(DTYPES[arg.dtype].llvm == "double" for arg in instance.args) else 32
    *fitting, one = (n for n in WIDTHS if n <= min(most, launch.block[0]))
    if not fitting:
        return one, f"its block is narrower than {WIDTHS[-2]} threads"
    return next((n for n in fitting if launch.block[0] % n == 0), fitting[0]), ""


def why_unsuited(code: Code, launch: Launch, most_stored: int) -> str:
    """Empty, unless this code is in lanes and the launch must do without."""
    if code.has_warps and launch.block[0] % WARP and launch.block[0] < math.prod(launch.block):
        return "its warps span several rows of the block"
    if code.lanes > 1 and not code.has_barriers and most_stored * code.lanes > _MOST_STORED:
        return "its loops may store too much"
    return ""
