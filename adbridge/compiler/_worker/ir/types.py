"""Types and constants. Both are kept as LLVM prints them."""

from __future__ import annotations

import struct
from functools import cache

from ..._abi.dtypes import FLOATS
from .syntax import sequence_parts

POINTER_BYTES = 8


def element_of(kind: str) -> str:
    """Of a vector or an array type; empty for any other."""
    parts = sequence_parts(kind)
    return parts[1] if parts else ""


def is_vector(kind: str) -> bool:
    return kind.startswith("<") and sequence_parts(kind) is not None


def _lane_of(kind: str) -> str:
    return element_of(kind) if is_vector(kind) else kind


@cache
def is_integer(kind: str) -> bool:
    """Whether it is an integer type, or a vector of one."""
    lane = _lane_of(kind)
    return lane[:1] == "i" and lane[1:].isdigit()


@cache
def float_in(kind: str) -> str | None:
    """The float type itself, or the element of a vector of floats."""
    return lane if (lane := _lane_of(kind)) in FLOATS else None


def is_scalar(kind: str) -> bool:
    return kind in FLOATS or kind == "ptr" or (is_integer(kind) and not is_vector(kind))


def size_of(kind: str) -> int:
    """The bytes that a load of a scalar, or of a vector or array of scalars, reads."""
    if parts := sequence_parts(kind):
        return parts[0] * size_of(parts[1])
    if kind in FLOATS:
        return FLOATS[kind].bytes
    return POINTER_BYTES if kind == "ptr" else (int(kind[1:]) + 7) // 8


def suffix_of(kind: str) -> str:
    """A scalar type in the name of an intrinsic."""
    return FLOATS[kind].suffix if kind in FLOATS else kind


def integer_of(constant: str) -> int | None:
    """The value of an integer constant; `None` for anything else."""
    return int(constant) if constant.removeprefix("-").isdigit() else None


def literal(kind: str, number: float) -> str:
    """The float constant that is nearest to `number`."""
    scalar = FLOATS[kind]
    if scalar.literal_prefix:
        return scalar.literal_prefix + scalar.pack(number).hex()
    return f"0x{struct.pack('>d', scalar.unpack(scalar.pack(number))).hex()}"


def narrow_number_of(constant: str) -> float | None:
    """The value of a constant of a float type that has literals of its own, such as half."""
    for scalar in FLOATS.values():
        if scalar.literal_prefix and constant.startswith(scalar.literal_prefix):
            return scalar.unpack(bytes.fromhex(constant.removeprefix(scalar.literal_prefix)))
    return None


def number_of(constant: str) -> float | None:
    """The value of a float constant; `None` for anything else."""
    if not constant.removeprefix("-")[:1].isdigit():
        return None
    if (narrow := narrow_number_of(constant)) is not None:
        return narrow
    if constant.startswith("0x"):
        return float(struct.unpack(">d", bytes.fromhex(constant[2:].zfill(16)))[0])
    return float(constant)


def signed(number: int, kind: str) -> int:
    """As an integer of that type holds it."""
    half = 1 << int(kind[1:]) - 1
    return (number + half) % (2 * half) - half
