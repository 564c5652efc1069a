"""The float formats and their roundings. A register holds bits, as an unsigned integer."""

import ctypes
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

_LIBM = ctypes.CDLL("libm.so.6")
_BYTES = memoryview(bytearray(8))
_U32, _F32, _U64, _F64 = map(_BYTES.cast, "IfQd")


def from_libm(name, arity=1):
    """Python's own functions raise where C's give NaN or infinity."""
    return ctypes.CFUNCTYPE(*[ctypes.c_double] * (arity + 1))((name, _LIBM))


def divide(a, b):
    return a / b if b else a * math.copysign(math.inf, b)


def _read_f32(bits):
    _U32[0] = bits & 0xFFFF_FFFF
    return _F32[0]


def _write_f32(x):
    _F32[0] = x
    return _U32[0]


def _read_f64(bits):
    _U64[0] = bits
    return _F64[0]


def _write_f64(x):
    _F64[0] = x
    return _U64[0]


def _read_f16(bits):
    return float(np.uint16(bits & 0xFFFF).view(np.float16))


def _write_f16(x):
    return int(np.float16(x * math.inf if abs(x) >= 65520 else x).view(np.uint16))


def _write_bf16(x):
    bits = _write_f32(x)
    return 0x7FFF if x != x else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


class Format(NamedTuple):
    bits: int
    read: object
    write: object
    """It rounds to the nearest."""

    def directed(self, nearest, exact, mode):
        """From the nearest number's bits, to those of the one that `mode` rounds to."""
        sign = 1 << self.bits - 1
        is_negative = exact < 0
        away = mode == ("rm" if is_negative else "rp")
        size, target = abs(self.read(nearest)), abs(exact)
        step = (size < target) if away else -(size > target)
        return (nearest & ~sign) + step | sign * is_negative if exact else nearest

    def rounded(self, function, exactly, mode):
        """A function of floats that gives bits. `exactly` is the same function, of Fractions."""

        def nearest(*x):
            return self.write(function(*x))

        def directed(*x):
            if not all(map(math.isfinite, x)) or math.isnan(function(*x)):
                return nearest(*x)
            exact = exactly(*map(Fraction, x))
            if isinstance(exact, float):  # a division by zero
                return nearest(*x)
            return self.directed(nearest(*x), exact, mode)

        return nearest if mode == "rn" else directed


FORMATS = {
    "f32": Format(32, _read_f32, _write_f32),
    "f64": Format(64, _read_f64, _write_f64),
    "f16": Format(16, _read_f16, _write_f16),
    "bf16": Format(16, lambda bits: _read_f32(bits << 16), _write_bf16),
}


def flushed(bits):
    """A float32, with `.ftz`."""
    return bits if bits & 0x7F80_0000 else bits & 0x8000_0000


def width(kind):
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(kind.lstrip("subf"))


def reader(kind):
    """From a register's bits to the number that they are in this type."""
    if kind in FORMATS:
        return FORMATS[kind].read
    mask, sign = (1 << width(kind)) - 1, 1 << width(kind) - 1
    return (lambda x: ((x & mask) ^ sign) - sign) if kind[0] == "s" else (lambda x: x & mask)
