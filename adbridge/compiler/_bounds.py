"""Checked mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._errors import OutOfBoundsError
from .._memory import namespace
from ._host import CpuCode
from ._launch import Launch
from ._program import Program, Types


def check_bounds(program: Program, types: Types, values: Sequence[Any], launch: Launch) -> None:
    """Run the kernel on host copies, with every access to an array or shared memory checked."""
    code: CpuCode = program.code(types, (), "cpu", "checked")
    copies = [
        x if x is None or isinstance(x, np.generic) else x.copy() if namespace(x) is np else x.get()
        for x in values
    ]
    shared, scratch = np.empty(code.static_shared + launch.shared, np.uint8), np.zeros(1024)
    arrays = [x if isinstance(x, np.ndarray) else None for x in (*copies, shared)]
    regions = [(0, 0) if x is None else (x.ctypes.data, x.nbytes) for x in arrays]
    table = np.array([len(regions), 0, 0, 0, scratch.ctypes.data, *np.ravel(regions)], np.int64)
    code.run_alone([*copies, table], launch, shared)
    region, offset, size = map(int, table[1:4])
    if size:
        x = arrays[region]
        name = f"'{program.leaves[region].name}'" if region < len(copies) else "shared memory"
        extent = (
            "is absent" if x is None else f"has {x.size} {'bytes' if x is shared else 'elements'}"
        )
        first = offset // (x.itemsize if x is not None else size)
        raise OutOfBoundsError(
            f"{program.owner}: an access of {size} bytes at index {first} of {name}, which "
            f"{extent}. Check the kernel's bounds test, and the sizes that it is given."
        )
