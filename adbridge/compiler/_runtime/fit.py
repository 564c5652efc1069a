"""Fits a derivative's CUDA C++ to one launch, by the definitions that go before it.

That needs only NVRTC, so one entry of our own compiler's serves launches of every size.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from .._abi.jobs import HANDED_DEPTH, Code


class Form(enum.Enum):
    """Of the sums and exchanges on an adjoint."""

    ATOMIC = enum.auto()
    PLAIN = enum.auto()
    """No two threads come to one element."""
    STORED = enum.auto()
    """Each element of this gradient gets one term at most, so it need not be read for that."""
    READ_ONLY = enum.auto()
    """Each element of this cotangent is taken once, so it need not be zeroed behind that."""
    ABSENT = enum.auto()
    """A gradient that nobody wants, or a cotangent of zeros."""


class Table(NamedTuple):
    """Of the values that a launch hands over to a gather."""

    threads: int
    layouts: tuple[tuple[int, ...], ...]
    """For each value, its first byte, the counts of its loops, and its `sharers`."""
    bytes: int


class Fit(NamedTuple):
    threads: int
    """The most in a block. The registers are limited to suit."""
    forms: frozenset[tuple[int, Form]] = frozenset()
    wide: frozenset[int] = frozenset()
    """The slots of the float32 gradients that are summed in float64."""
    block: tuple[int, ...] = ()
    """Its sizes, if the code serves no other. A loop that strides by them needs no division."""
    storage_is_known: bool = False
    table: Table | None = None
    meetings: frozenset[int] = frozenset()
    """The places of those in the footprint that the launch has proved."""
    sums_fuse: bool = False
    """Whether the conditions of the footprint's `Fusion` hold."""
    positive: frozenset[int] = frozenset()
    """Among the code's `divisors`."""
    narrow: frozenset[int] = frozenset()
    """Those of its `halves` that it gets in their own type."""


def _layout(table: Table) -> str:
    rows = ", ".join(f"{{{', '.join(map(str, x))}}}" for x in table.layouts)
    return (
        f"constexpr size_t HANDING_THREADS = {table.threads};\n"
        "constexpr __device__ size_t layout_of(int number, int field) {\n"
        f"  constexpr size_t all[][{HANDED_DEPTH + 2}] = {{{rows}}};\n"
        "  return all[number][field];\n}\n"
    )


def _membership(name: str, numbers: frozenset[int]) -> str:
    tests = "".join(f"number == {number} || " for number in sorted(numbers))
    return f"constexpr __device__ bool {name}(int number) {{ return {tests}false; }}\n"


def fitted(code: Code, fit: Fit) -> str:
    choices = "".join(f"slot == {slot} ? {form.name} : " for slot, form in sorted(fit.forms))
    sets = {"is_wide": fit.wide, "warps_meet": fit.meetings, "is_positive": fit.positive}
    sets["is_narrow"] = fit.narrow
    sizes = ", ".join(map(str, fit.block))
    return (
        f"enum Form {{ {', '.join(form.name for form in Form)} }};\n"
        f"constexpr __device__ Form form_of(int slot) {{ return {choices}ATOMIC; }}\n"
        f"{''.join(map(_membership, sets, sets.values()))}"
        f"#define BLOCK {f'uint3{{{sizes}}}' if sizes else 'blockDim'}\n"
        f"{_layout(fit.table) if fit.table else ''}"
        f"constexpr bool SUMS_FUSE = {fit.sums_fuse:d};\n"
        f"constexpr int THREADS = {fit.threads}, MAY_RUN_OUT = {not fit.storage_is_known:d};\n\n"
        f"{(fit.wide and code.wide_source) or code.source}"
    )
