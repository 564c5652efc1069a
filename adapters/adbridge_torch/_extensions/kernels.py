"""One of an extension's kernels: from the bytes of a launch to its pointers and numbers."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adbridge.adapter import as_dtype
from adbridge.compiler.host_code import InPlaceKernel, InPlaceLaunch, KernelArg

from .._launches.launch import record_again, refuse_missing_terms
from .._launches.pointers import Pointer
from .._launches.recorded import run_at
from .._launches.wiring import Wiring
from .memory import Allocation

_CODES = dict(
    zip("bool int8 uint8 int16 uint16 int32 uint32 int64 uint64".split(), "?bBhHiIqQ", strict=True)
)
_CODES |= {"float16": "e", "bfloat16": "H", "float32": "f", "float64": "d"}
_POINTER = "P"
_SIZES = 7
"""The grid's, the block's and that of shared memory come first."""
Find = Callable[[int, InPlaceKernel, KernelArg], Pointer]
"""What an argument's address points to."""


def _code(arg: KernelArg) -> str:
    return _POINTER if arg.width else _CODES[arg.type]


def _from_bfloat16(bits: int) -> float:
    return float(struct.unpack("f", struct.pack("I", bits << 16))[0])


def dtype_for(arg: KernelArg) -> torch.dtype:
    return getattr(torch, arg.type, torch.uint8)


class Repeat(NamedTuple):
    """A launch, for other tensors like its first ones."""

    plan: InPlaceLaunch
    wiring: Wiring | None
    """If autograd records it."""
    unpack: Callable[[bytes], tuple[Any, ...]]
    starts: list[tuple[int, int]]
    """Each window's pointer among the unpacked numbers, and its offset from that."""
    pointers: list[int]
    """Their positions among the arguments."""
    written: list[int]
    """Among the pointers."""

    def run(self, packed: bytes, tensors: Sequence[Tensor]) -> None:
        refuse_missing_terms(self.plan.kernel.owner)
        numbers = self.unpack(packed)
        starts = [numbers[at] + offset for at, offset in self.starts]
        if self.wiring:
            record_again(self.wiring, dict(zip(self.pointers, tensors, strict=True)), starts)
        else:
            run_at(self.plan, [tensors[at] for at in self.written], starts, "cpu")


class ExtensionKernel:
    def __init__(
        self, kernel: InPlaceKernel, symbols: Mapping[str, tuple[Allocation, bool]]
    ) -> None:
        """`symbols` are the variables of its file, each with whether it is an array."""
        self.kernel, device = kernel, kernel.source.parsed.source
        placed = [*zip(kernel.args, kernel.layout(), strict=True)]
        own = [(arg, offset) for arg, offset in placed if arg.parameter < device.parameter_count]
        fields = [(arg.parameter, offset, _code(arg)) for arg, offset in own]
        self._accessors: dict[int, slice] = {}
        """Where each one's strides are among the fields. They follow its sizes in memory."""
        for at, (arg, _) in enumerate(own):
            if arg.rank:
                last, offset = own[at + arg.rank]
                self._accessors[at] = slice(len(fields), len(fields) + arg.rank)
                fields += [
                    (arg.parameter, offset + last.bytes * (1 + i), _code(last))
                    for i in range(arg.rank)
                ]
        self.fields = [
            (parameter, offset, struct.calcsize(code), code == _POINTER)
            for parameter, offset, code in fields
        ]
        """What include/runtime.cpp is to pack: a parameter, an offset in it, the bytes, and whether
        those are a pointer."""
        codes = "".join(code for *_, code in fields)
        self._unpack = struct.Struct(f"={_SIZES}I{codes.replace(_POINTER, 'Q')}").unpack
        self._count = len(own)
        self._pointers = [(at, arg) for at, (arg, _) in enumerate(own) if arg.width]
        self._bfloats = [
            at for at, (arg, _) in enumerate(own) if arg.type == "bfloat16" and not arg.width
        ]
        self._variables = [
            (
                arg,
                offset,
                *symbols[
                    device.variables[arg.parameter - device.parameter_count].rpartition("::")[2]
                ],
            )
            for arg, offset in placed[len(own) :]
        ]

    def arguments(
        self, packed: bytes, find: Find, device: torch.device
    ) -> tuple[list[Any], tuple[Any, Any, Any]]:
        """With the launch's sizes."""
        found = self._unpack(packed)
        values = [*found[_SIZES : _SIZES + self._count]]
        for at, arg in self._pointers:
            values[at] = find(values[at], self.kernel, arg) if values[at] else None
        for at, place in self._accessors.items():
            strides = found[_SIZES:][place]
            sizes = values[at + 1 : at + 1 + len(strides)]
            usual = [*accumulate([1, *sizes[:0:-1]], mul)][::-1]
            if values[at] and any(
                n > 1 and a != b for n, a, b in zip(sizes, strides, usual, strict=True)
            ):
                values[at] = values[at]._replace(strides=strides)
        for at in self._bfloats:
            values[at] = _from_bfloat16(values[at])
        for variable in self._variables:
            values.append(self._variable(*variable, find, device))
        return values, (found[:3], found[3:6], found[6])

    def repeat(self, done: InPlaceLaunch | Wiring) -> Repeat | None:
        """None if it has variables, which no key describes."""
        if self._variables:
            return None
        plan, wiring = (done.plan, done) if isinstance(done, Wiring) else (done, None)
        pointers = [at for at, _ in self._pointers]
        starts = [(_SIZES + x.members[0], x.start) for x in plan.windows]
        written = [*map(pointers.index, plan.written)]
        return Repeat(plan, wiring, self._unpack, starts, pointers, written)

    def _variable(
        self,
        arg: KernelArg,
        offset: int,
        memory: Allocation,
        is_array: bool,
        find: Find,
        device: torch.device,
    ) -> Any:
        if is_array:
            whole = memory.as_dtype(dtype_for(arg), device)
            return Pointer(whole[: memory.size // whole.itemsize])
        if arg.width:
            (address,) = struct.unpack_from("Q", memory.host.data, offset)
            return find(address, self.kernel, arg) if address else None
        if not memory.tensors():
            return memory.host[offset : offset + arg.bytes].view(as_dtype(arg.type))[0].item()
        number = memory.as_dtype(dtype_for(arg), device)[offset // arg.bytes]
        return Pointer(number) if number.is_floating_point() else number.item()
