"""Checked mode: a run on host copies that finds bad accesses and races.

The table's layout is that of `Checks` in _worker/include/checks.h.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._base.errors import OutOfBoundsError, RaceError
from ..._base.memory import address_of, namespace
from ..._base.spec import Array
from .._abi.jobs import Code, Variant
from .host import load_kernel, out_of_memory, storage_limit
from .launch import Launch
from .plan import bits_of, shared_bytes
from .program import Program, Types

_HEADER_WORDS, _ELEMENT_BYTES = 13, 40
_OUT_OF_BOUNDS = 1
_VERBS = "reads", "stores to", "atomically updates"


class _Region(NamedTuple):
    name: str
    memory: np.ndarray | None
    item_bytes: int
    is_shared: bool = False


def check_accesses(program: Program, types: Types, values: Sequence[Any], launch: Launch) -> None:
    """`values` has an array, a number or `None` for each argument."""
    instance, code = program.instance(types, ()), program.cpu_code(types, (), Variant.CHECKED, 1)
    copies = [
        x if x is None or isinstance(x, np.generic) else x.copy() if namespace(x) is np else x.get()
        for x in values
    ]
    shared, scratch = np.empty(shared_bytes(instance, code, launch), np.uint8), np.zeros(1024)
    regions = [
        _Region(f"'{arg.name}'", x if isinstance(x, np.ndarray) else None, np.dtype(dtype).itemsize)
        for arg, dtype, x in zip(program.args, types.args, copies, strict=True)
    ]
    for name, start, size, item_bytes in code.shared_regions:
        regions.append(
            _Region(f"'{name}' in shared memory", shared[start:][:size], item_bytes, True)
        )
    words, histories = [*[0] * _HEADER_WORDS, _slot_of(scratch), len(regions)], []
    for region, granule in zip(regions, code.granules, strict=True):
        size = 0 if region.memory is None else region.memory.nbytes
        histories.append(np.zeros((size // granule + 1, _ELEMENT_BYTES), "u1") if granule else None)
        words += [_slot_of(region.memory), size, granule, region.is_shared, _slot_of(histories[-1])]
    table = np.array(words, np.int64)
    if not _run(code, [*map(_slot_of, [*copies, shared]), shared.size], launch, table):
        raise out_of_memory(program.owner, instance)
    fault, at, offset, size, *sides = table[:10].tolist()
    if not fault:
        return
    name, memory, item_bytes, _ = regions[at]
    place = f"index {offset // item_bytes} of {name}"
    if fault == _OUT_OF_BOUNDS:
        extent = "is absent" if memory is None else f"has {memory.nbytes // item_bytes} elements"
        raise OutOfBoundsError(
            f"{program.owner}: an access of {size} bytes at {place}, which {extent}. Check the "
            "kernel's bounds test, and the sizes that it is given."
        )
    kinds, blocks, threads = sides[:2], sides[2:4], sides[4:]
    first, second = (
        f"thread {_index(thread, launch.block)} of block {_index(block, launch.grid)} "
        f"{_VERBS[kind]} it"
        for kind, block, thread in zip(kinds, blocks, threads, strict=True)
    )
    cure = (
        "Put a __syncthreads() between them, or use atomicAdd"
        if blocks[0] == blocks[1]
        else "Give each block its own elements, or use atomicAdd"
    )
    raise RaceError(
        f"{program.owner}: a race at {place}: {first}, and {second}. Neither the result nor its "
        f"derivative is then defined. {cure}."
    )


def _slot_of(value: Any) -> int:
    return address_of(value) if isinstance(value, np.ndarray) else bits_of(value)


def _run(code: Code, slots: Sequence[int], launch: Launch, table: Array) -> bool:
    """All blocks on this thread. False if they ran out of memory."""
    pointer, index = ctypes.c_void_p, ctypes.c_int64
    signature = ctypes.CFUNCTYPE(ctypes.c_bool, pointer, pointer, index, index, pointer, index)
    given = (
        (ctypes.c_uint64 * len(slots))(*slots),
        (ctypes.c_uint32 * 6)(*launch.block, *launch.grid),
    )
    run = signature(load_kernel(code).run)
    return bool(run(*given, 0, launch.blocks, address_of(table), storage_limit()))


def _index(number: int, sizes: Sequence[int]) -> str:
    """As (x, y, z), or as x alone on one axis."""
    xyz = tuple(map(int, np.unravel_index(number, sizes, order="F")))
    return str(xyz if max(sizes[1:]) > 1 else xyz[0])
