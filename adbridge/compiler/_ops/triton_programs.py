"""The sources of one Triton function: one for each set of dtypes and constants."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from ..._base.errors import ArgumentError
from ..._base.static import static_key
from .._abi.dtypes import DTYPES
from .._abi.jobs import WARP, DeviceSource, KernelArg, ParsedKernel, TritonJob
from .._abi.ttir import BYTE_FLOATS, TritonProgram
from .._driver.cache import with_outputs
from .._driver.source import Source
from .._driver.triton import TritonFunction
from .._languages.triton.arguments import Split
from .._languages.triton.function import Function

_ENTRY = "adbridge_triton"


class Specialised(NamedTuple):
    source: Source
    threads: int
    written: frozenset[str]


class TritonSources:
    def __init__(self, owner: str, function: Function) -> None:
        self._owner, self._function = owner, function
        self._known: dict[Hashable, Specialised] = {}

    def find(
        self, split: Split, options: Mapping[str, Any], may_overlap: bool = False
    ) -> Specialised:
        """`options` are Triton's for a launch, with `num_warps`."""
        owner, function, types = self._owner, self._function, split.kinds
        num_warps = options["num_warps"]
        if num_warps not in (1, 2, 4, 8, 16, 32):
            raise ArgumentError(f"{owner}: num_warps={num_warps!r} must be a power of 2, up to 32.")
        constants = {
            f"{function.jit.arg_names[p[0]]}{p[1:] or ''}": x for p, x in split.constants.items()
        }
        key = *split.signature.values(), static_key(owner, constants), *options.items(), may_overlap
        if key not in self._known:
            functions = function.lowered(owner, split, int(num_warps))
            sizes = (kind.size for f in functions for x in f.walk() for kind in x.types)
            threads = min(WARP * int(num_warps), max([WARP, *sizes]))
            program = TritonProgram(functions, threads, may_overlap)
            args = tuple(map(_argument, range(len(types)), types, types.values()))
            device = DeviceSource("", _ENTRY, (), len(args), (), triton=program)
            parsed = with_outputs(owner, TritonJob(ParsedKernel(device, args, (), 0)))
            written = frozenset(arg.name for arg in parsed.args if not arg.const)
            asserts = any(x.name == "tt.assert" for x in program.operations())
            options = {
                **options,
                "num_warps": int(num_warps),
                "debug": asserts,
                "sanitize_overflow": False,
            }
            given = split.signature, split.constants, tuple(map(split.paths.get, types))
            own = TritonFunction(function.jit, *given, options, split.obstacle)
            self._known[key] = Specialised(
                Source(owner, function.place, parsed, own), threads, written
            )
        return self._known[key]


def _argument(position: int, name: str, kind: str) -> KernelArg:
    """`kind` is as a `Split` has it."""
    dtype = DTYPES["float32" if kind[1:] in BYTE_FLOATS else kind.lstrip("*")]
    return KernelArg(name, position, "", dtype.name, False, dtype.bytes, int(kind[0] == "*"))
