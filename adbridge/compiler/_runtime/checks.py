"""Checked mode: a run on host copies that finds bad accesses, races and undefined warp operations.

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
from .._abi.jobs import Code, CpuForm, Variant
from .host import load_kernel, out_of_memory, storage_limit
from .launch import Launch
from .plan import bits_of, shared_bytes
from .program import Program, Types

_HEADER_WORDS, _ELEMENT_BYTES = 18, 76
_BLIND_READ, _FILLER = slice(13, 16), 16
"""Among the header's words."""
_OUT_OF_BOUNDS, _RACE, _ABSENT_LANE, _NOT_IN_MASK, _BAD_WIDTH = range(1, 6)
_OTHER_FILLERS = 977, -983
_VERBS = "reads", "stores to", "atomically updates"


class _Region(NamedTuple):
    name: str
    memory: np.ndarray | None
    item_bytes: int
    is_shared: bool = False


class _Trial(NamedTuple):
    header: list[int]
    regions: list[_Region]
    arrays: list[bytes]


def check_accesses(program: Program, types: Types, values: Sequence[Any], launch: Launch) -> None:
    """`values` has an array, a number or `None` for each argument."""
    code = program.cpu_code(types, (), CpuForm(Variant.CHECKED))
    trial = _trial(program, types, code, values, launch, 0)
    if trial.header[0] in (_OUT_OF_BOUNDS, _RACE):
        raise _memory_fault(program.owner, trial, launch)
    if trial.header[0]:
        raise _warp_fault(program.owner, trial.header, code, launch)
    # Reading from a lane that takes no part is harmless, unless the value matters.
    site, thread, block = trial.header[_BLIND_READ]
    for filler in _OTHER_FILLERS if site else ():
        other = _trial(program, types, code, values, launch, filler)
        if other.header[0] or other.arrays != trial.arrays:
            raise RaceError(
                f"{program.owner}: its result depends on a value that CUDA leaves undefined. First "
                f"at {code.warp_sites[site - 1]}, {_thread(thread, block, launch)} shuffles from a "
                "lane that has returned, does not exist, or is not in the mask. Let all lanes take "
                "part, or ignore what comes from the others."
            )


def _warp_fault(owner: str, header: Sequence[int], code: Code, launch: Launch) -> RaceError:
    fault, site, mask, *_ = header
    who = _thread(header[8], header[6], launch)
    problem = {
        _ABSENT_LANE: f"the mask {mask:#010x} names {who}, which is waiting elsewhere. Let all "
        "those lanes make the same call, or take the mask from __ballot_sync before the branch",
        _NOT_IN_MASK: f"{who} is not in its own mask, {mask:#010x}. Add its lane, or leave it out",
        _BAD_WIDTH: f"{who} shuffles with a width other than 1, 2, 4, 8, 16 or 32. Change it",
    }[fault]
    return RaceError(
        f"{owner}: CUDA leaves the warp operation at {code.warp_sites[site]} undefined: {problem}."
    )


def _trial(
    program: Program, types: Types, code: Code, values: Sequence[Any], launch: Launch, filler: int
) -> _Trial:
    """`filler` is what a lane gets from one that takes no part."""
    instance = program.instance(types, ())
    copies = [
        x
        if x is None or isinstance(x, np.generic)
        else (x if namespace(x) is np else x.get()).astype(dtype)
        for x, dtype in zip(values, types.args, strict=True)
    ]
    known = np.zeros((1024, 32), np.uint32)
    shared, scratch = np.empty(shared_bytes(instance, code, launch), np.uint8), np.zeros(1024)
    regions = [
        _Region(f"'{arg.name}'", x if isinstance(x, np.ndarray) else None, np.dtype(dtype).itemsize)
        for arg, dtype, x in zip(program.args, types.args, copies, strict=True)
    ]
    for name, start, size, item_bytes in code.shared_regions:
        regions.append(
            _Region(f"'{name}' in shared memory", shared[start:][:size], item_bytes, True)
        )
    words, histories = [*[0] * _HEADER_WORDS, _slot_of(scratch), _slot_of(known), len(regions)], []
    words[_FILLER] = filler
    for region, granule in zip(regions, code.granules, strict=True):
        size = 0 if region.memory is None else region.memory.nbytes
        histories.append(np.zeros((size // granule + 1, _ELEMENT_BYTES), "u1") if granule else None)
        words += [_slot_of(region.memory), size, granule, region.is_shared, _slot_of(histories[-1])]
    table = np.array(words, np.int64)
    if not _run(code, [*map(_slot_of, [*copies, shared]), shared.size], launch, table):
        raise out_of_memory(program.owner, instance)
    arrays = [x.tobytes() for x in copies if x is not None] if table[_BLIND_READ].any() else []
    return _Trial(table[:_HEADER_WORDS].tolist(), regions, arrays)


def _memory_fault(owner: str, trial: _Trial, launch: Launch) -> OutOfBoundsError | RaceError:
    fault, at, offset, size, *sides = trial.header[:10]
    name, memory, item_bytes, _ = trial.regions[at]
    place = f"index {offset // item_bytes} of {name}"
    if fault == _OUT_OF_BOUNDS:
        extent = "is absent" if memory is None else f"has {memory.nbytes // item_bytes} elements"
        return OutOfBoundsError(
            f"{owner}: an access of {size} bytes at {place}, which {extent}. Check the "
            "kernel's bounds test, and the sizes that it is given."
        )
    kinds, blocks, threads = sides[:2], sides[2:4], sides[4:]
    first, second = (
        f"{_thread(thread, block, launch)} {_VERBS[kind]} it"
        for kind, block, thread in zip(kinds, blocks, threads, strict=True)
    )
    cure = (
        "Put a __syncthreads() between them, or use atomicAdd"
        if blocks[0] == blocks[1]
        else "Give each block its own elements, or use atomicAdd"
    )
    return RaceError(
        f"{owner}: a race at {place}: {first}, and {second}. Neither the result nor its "
        f"derivative is then defined. {cure}."
    )


def _slot_of(value: Any) -> int:
    return address_of(value) if isinstance(value, np.ndarray) else bits_of(value)


def _run(code: Code, slots: Sequence[int], launch: Launch, table: Array) -> bool:
    """All blocks on this thread. False if they ran out of memory."""
    pointer, index = ctypes.c_void_p, ctypes.c_int64
    signature = ctypes.CFUNCTYPE(
        ctypes.c_int, pointer, pointer, index, index, pointer, index, ctypes.c_bool
    )
    given = (
        (ctypes.c_uint64 * len(slots))(*slots),
        (ctypes.c_uint32 * 6)(*launch.block, *launch.grid),
    )
    run = signature(load_kernel(code).run)
    return not run(*given, 0, launch.blocks, address_of(table), storage_limit(), False)


def _thread(thread: int, block: int, launch: Launch) -> str:
    return f"thread {_index(thread, launch.block)} of block {_index(block, launch.grid)}"


def _index(number: int, sizes: Sequence[int]) -> str:
    """As (x, y, z), or as x alone on one axis."""
    xyz = tuple(map(int, np.unravel_index(number, sizes, order="F")))
    return str(xyz if max(sizes[1:]) > 1 else xyz[0])
