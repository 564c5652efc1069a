"""A kernel with a role for each parameter: checks its arguments, compiles it and runs it."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._base.errors import ArgumentError
from .._base.memory import device_of
from .._base.spec import Array, DType, Spec
from ._host import CpuCode, host, loading_runtime
from ._jobs import cached
from ._launch import Code, GpuCode, Launch, slot_of
from ._recipe import run_on
from ._source import Leaf, Source
from ._worker.wrapper import C_TYPES

Steps = tuple[str, ...]
"""The differentiations to apply, innermost first: each is "vjp" or "jvp"."""
WIDTHS = (32, 16, 8, 1)
"""How many threads CPU code may run at once, in vector lanes."""
_LANE_REACH = 2**31 - 1024
"""Lanes address an array with 32 bits."""


@dataclass(frozen=True)
class Types:
    """The dtypes of one instance of a kernel."""

    template: tuple[tuple[str, str], ...]
    leaves: tuple[str, ...]


def _overlap(values: Sequence[Any], written: Iterable[int]) -> bool:
    """Lanes count on each parameter having an array of its own; a bare launch need not give it."""
    arrays = {i: x for i, x in enumerate(values) if isinstance(x, np.ndarray)}
    return any(
        np.may_share_memory(arrays[i], x)
        for i in arrays.keys() & written
        for j, x in arrays.items()
        if j != i
    )


class Program:
    def __init__(
        self,
        source: Source,
        owner: str,
        written: Iterable[str],
        dynamic: Iterable[str] = (),
        nondiff: Iterable[str] = (),
        inout: Iterable[str] = (),
    ) -> None:
        self.source, self.owner, self.leaves = source, owner, source.leaves
        self._written, self._dynamic, self._nondiff = set(written), set(dynamic), set(nondiff)
        self._inout = set(inout)
        self._codes: dict[Any, Any] = {}

    def is_array(self, leaf: Leaf) -> bool:
        return leaf.width > 0 or leaf.name in self._dynamic

    def varies(self, leaf: Leaf, dtype: str) -> bool:
        return self.is_array(leaf) and dtype.startswith("float") and leaf.name not in self._nondiff

    def types(self, arrays: Mapping[str, Spec | Array | None]) -> Types:
        """Settle the template's open types by the arrays, and check those against the kernel."""
        settled: dict[str, tuple[str, str]] = {}
        for leaf in sorted(self.leaves, key=lambda leaf: not leaf.width):
            if (x := arrays.get(leaf.name)) is None:
                continue
            dtype = x.dtype.name
            if dtype not in C_TYPES:
                raise self._unfit(leaf, x, "must be boolean, integer, float16, float32 or float64")
            needed, by = (
                settled.setdefault(leaf.type, (dtype, leaf.name)) if leaf.open else (leaf.type, "")
            )
            if not leaf.width and x.shape != ():
                raise self._unfit(leaf, x, "is a C scalar. Pass a number or a 0-d array")
            if leaf.width and dtype != needed:
                raise self._unfit(leaf, x, f"must be {needed}{by and f', as {by!r} is'}. Cast it")
            if leaf.width > 1 and x.shape[-1:] != (leaf.width,):
                raise self._unfit(leaf, x, f"needs a last axis of {leaf.width}")
        for name in self.source.parsed["free"]:
            if name not in settled:
                raise ArgumentError(
                    f"{self.owner}: no array settles the type '{name}'. Give it in template=."
                )
        template = {name: dtype for name, (dtype, _) in settled.items()}

        def dtype_of(leaf: Leaf) -> str:
            x = arrays.get(leaf.name)
            return (
                x.dtype.name if x is not None else template[leaf.type] if leaf.open else leaf.type
            )

        return Types(tuple(sorted(template.items())), tuple(map(dtype_of, self.leaves)))

    def _unfit(self, leaf: Leaf, x: Any, problem: str) -> ArgumentError:
        return ArgumentError(
            f"{self.owner}: '{leaf.name}' is {Spec(x.shape, x.dtype)}, but {problem}."
        )

    def number(self, leaf: Leaf, dtype_name: str, value: Any) -> np.generic:
        dtype: DType = np.dtype(dtype_name)
        if dtype.kind == "f":
            fits = isinstance(value, numbers.Real)
        else:
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            fits = isinstance(value, numbers.Integral | np.bool_) and low <= int(value) <= high
        if not fits:
            raise ArgumentError(
                f"{self.owner}: '{leaf.name}' must be a number that fits {dtype}, not {value!r}."
            )
        return dtype.type(value)

    def compile(
        self, types: Types, steps: Steps, target: str, variant: str = "", width: int = 1
    ) -> tuple[dict[str, Any], bytes]:
        """What a launch needs to know, and the code for "cpu" or a GPU such as "sm_90".

        The CPU has variants: "checked"; "atomic", which adds gradients up as a GPU does; and
        "lanes", which uses `width` lanes even where that is slower.
        """
        leaves = [
            {
                "name": leaf.name,
                "parameter": leaf.parameter,
                "path": leaf.path,
                "dtype": dtype,
                "pointer": leaf.width > 0,
                "array": self.is_array(leaf),
                "written": leaf.name in self._written,
                "given": leaf.name in self._inout or leaf.name not in self._written,
                "varies": self.varies(leaf, dtype),
            }
            for leaf, dtype in zip(self.leaves, types.leaves, strict=True)
        ]
        job = {
            key: self.source.parsed[key]
            for key in ("source", "name", "arguments", "rules", "parameters")
        }
        job |= {
            "types": dict(types.template),
            "leaves": leaves,
            "steps": list(steps),
            "variant": variant,
            "width": width,
        }
        job |= {"task": "build" if target == "cpu" or steps else "nvrtc", "target": target}
        return cached(self.owner, job | (host() if target == "cpu" else {}))

    def code(
        self, types: Types, steps: Steps, device: str, variant: str = "", width: int = 1
    ) -> Any:
        key = types, steps, device, variant, width
        if key not in self._codes:
            copies = 2 ** len(steps)
            if device == "cpu":
                with loading_runtime():
                    facts, code = self.compile(types, steps, "cpu", variant, width)
                self._codes[key] = CpuCode(self.owner, code, facts, copies)
            else:
                import cupy

                facts, code = self.compile(
                    types, steps, f"sm_{cupy.cuda.Device().compute_capability}"
                )
                self._codes[key] = GpuCode(self.owner, code, facts, copies)
            for name in facts.get("dropped", ()):
                warnings.warn(
                    f"{self.owner}: the kernel reads back what it writes to '{name}'. As that is "
                    "in nondiff=, no derivative flows through it. For a workspace, declare it in "
                    "saved= instead.",
                    stacklevel=2,
                )
        return self._codes[key]

    def cpu_code(self, types: Types, steps: Steps, launch: Launch, largest: int) -> CpuCode:
        """The code for a launch whose largest array has that many bytes."""
        most = 1 if largest >= _LANE_REACH else 16 if "float64" in types.leaves else 32
        fitting = [n for n in WIDTHS if n <= min(most, launch.block[0])]
        width = next((n for n in fitting[:-1] if launch.block[0] % n == 0), fitting[0])
        return self.code(types, steps, "cpu", width=width)

    def run(self, types: Types, steps: Steps, values: Sequence[Any], launch: Launch) -> None:
        """`values` has an array, a number or None for each leaf; then each set of shadows."""
        arrays = [x for x in values if not isinstance(x, np.generic | None)]
        code: Code
        if (device := device_of(arrays[0])) == "cpu":
            largest = max(x.size * max(x.itemsize, 4) for x in arrays)
            code = on_host = self.cpu_code(types, steps, launch, largest)
            if not steps and on_host.lanes > 1 and _overlap(values, on_host.written):
                code = self.code(types, steps, "cpu")
        else:
            code = self.code(types, steps, device)
            if not steps:
                values = [self._aligned(*pair) for pair in zip(self.leaves, values, strict=True)]
        given = [self._as_taken(code, slot, values) for slot in range(len(values))]
        if isinstance(code, CpuCode):
            run_on(code, given, launch)
        elif isinstance(code, GpuCode) and launch.blocks:
            code(given, launch)
        for slot in range(len(self.leaves), len(values)):
            copy, at = divmod(slot, len(self.leaves))
            is_result = self.leaves[at].name in self._written or ("vjp" in steps and copy % 2)
            if is_result and self.is_array(self.leaves[at]) and given[slot] is not values[slot]:
                with np.errstate(over="ignore"):
                    values[slot][...] = given[slot]

    def _as_taken(self, code: Code, slot: int, values: Sequence[Any]) -> Any:
        x, at = values[slot], slot % len(self.leaves)
        if x is None:
            return x
        if at in code.widened:
            return x.astype(np.float32)
        earlier = values[at : slot : len(self.leaves)] if code.runtime_activity else ()
        # Copy a tangent that aliases its primal, which Enzyme would read as inactive.
        aliases = not isinstance(x, np.generic) and slot_of(x) in map(slot_of, earlier)
        return x.copy() if aliases else x

    def _aligned(self, leaf: Leaf, x: Any) -> Any:
        """A GPU faults on a misaligned float4, as in a view of a flat array."""
        if (
            leaf.width < 2
            or x is None
            or x.data.ptr % min(leaf.align, leaf.width * x.itemsize) == 0
        ):
            return x
        if leaf.name in self._written:
            raise self._unfit(leaf, x, "its memory is not aligned for vectors. Pass a new array")
        return x.copy()
