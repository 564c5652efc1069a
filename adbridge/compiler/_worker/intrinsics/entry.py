"""What the table says of one intrinsic."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..._abi.dtypes import FLOATS
from ..ir.nodes import Instruction

PURE = "nounwind willreturn nosync nofree speculatable memory(none)"

Form: TypeAlias = Callable[[Instruction, str], Sequence[str] | None]
"""From a call and a fresh name, to the lines that replace the call."""
Partials: TypeAlias = Callable[..., Any]


class Simd(enum.Enum):
    """How SIMD lanes on the CPU compute a pure intrinsic."""

    INSTRUCTION = enum.auto()
    """LLVM's intrinsic of that name takes vectors."""
    LIBRARY = enum.auto()
    """By glibc's libmvec if it has the function, or else lane by lane."""


@dataclass(frozen=True)
class Intrinsic:
    arity: int = 1
    code: Form | None = None
    """A primitive's value on every target, in LLVM's operations and C's functions."""
    partials: Partials | None = None
    """`partials(f, y, *operands)` gives the slope in each operand, where `y` is the value. A tuple
    is applied factor by factor, if their product could underflow. None: the slopes are all 0."""
    in_libm: bool = False
    """C has it, under the same name."""
    takes_order: bool = False
    """C's function has an integer first."""
    simd: Simd | None = None
    cpu: Form | None = None
    """For what differs between targets. It uses names that the back end's entry defines."""
    cuda: str | tuple[str, str] = ""
    """Its CUDA C++, or that for floats and that for doubles. {0} is the first operand, {all} lists
    them, {T} is their type, and {F} its suffix in C. For floats the default is C's function."""
    declaration: str = ""
    """For one that has a single type."""


def lines_form(*lines: str) -> Form:
    """In the lines, {y} is the result, {a}, {b} and {c} are the operands, and {t} is a fresh name.
    {T} is the result's type, {S} its suffix in LLVM's intrinsics, and {F} that in C's functions."""

    def form(x: Instruction, fresh: str) -> list[str]:
        words = dict(zip("abc", (operand.name for operand in x.operands), strict=False))
        if scalar := FLOATS.get(x.type):
            words |= {"T": x.type, "S": scalar.suffix, "F": scalar.libm_suffix or ""}
        return [line.format(y=x.name, t=fresh, **words) for line in lines]

    return form
