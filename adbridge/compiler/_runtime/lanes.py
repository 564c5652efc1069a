"""How many SIMD lanes a launch on the CPU can use."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..._base.spec import Spec
from .._abi.dtypes import DTYPES
from .._abi.jobs import WARP, Code, Instance
from .affine import Scope
from .launch import Launch
from .plan import bits_of
from .storage import most_stored

WIDTHS = (32, 16, 8, 1)
"""How many threads CPU code may run at once, in SIMD lanes."""
_LANE_REACH = 2**31 - 1024
"""Lanes address an array with 32 bits."""
_MOST_STORED = 64 << 20
"""By a vector of threads that could take turns instead."""
_LEAST_WORK = 1 << 14
"""Threads that meet take three times as long to compile in lanes. A launch repays that if it has
this many threads, or this many elements in an array."""


def lane_width(instance: Instance, launch: Launch, specs: Sequence[Spec]) -> tuple[int, str]:
    """The lanes to ask for; and if that is 1, why."""
    least = 4 if instance.steps else 1  # a derivative holds halves in float32
    if any(x.size * max(x.dtype.itemsize, least) >= _LANE_REACH for x in specs):
        return 1, "an array has 2 GiB or more"
    work = max([launch.threads, *(x.size for x in specs)])
    if work < _LEAST_WORK and instance.source.seems_to_meet:
        return 1, "its threads meet, and the launch is small"
    most = 16 if any(DTYPES[arg.dtype].llvm == "double" for arg in instance.args) else 32
    *fitting, one = (n for n in WIDTHS if n <= min(most, launch.block[0]))
    if not fitting:
        return one, f"its block is narrower than {WIDTHS[-2]} threads"
    return next((n for n in fitting if launch.block[0] % n == 0), fitting[0]), ""


def stored_by_a_thread(code: Code, launch: Launch, numbers: Sequence[np.generic | None]) -> int:
    """A bound in bytes, as `most_stored` gives it. `numbers` has the C scalars by their slots."""
    nodes, _, allocations = code.footprint
    if not (allocations and launch.blocks):
        return 0
    return most_stored(Scope(nodes, launch, [*map(bits_of, numbers)]), allocations)


def why_unsuited(code: Code, launch: Launch, numbers: Sequence[np.generic | None]) -> str:
    """Empty, unless this code is in lanes and the launch must do without."""
    if code.has_warps and launch.block[0] % WARP and launch.block[0] < math.prod(launch.block):
        return "its warps span several rows of the block"
    takes_more = code.lanes > 1 and not code.has_barriers
    if takes_more and stored_by_a_thread(code, launch, numbers) * code.lanes > _MOST_STORED:
        return "its loops may store too much"
    return ""
