"""The scalar types that a kernel's arguments can have, in each language's spelling."""

from __future__ import annotations

import builtins
import struct
from dataclasses import dataclass


@dataclass(frozen=True)
class Scalar:
    name: str
    """NumPy's."""
    cuda: str
    """How CUDA source spells it."""
    builtins: tuple[str, ...]
    """The C++ types that it is, once typedefs are resolved."""
    llvm: str
    bytes: int


@dataclass(frozen=True)
class Float(Scalar):
    """A type that has derivatives."""

    suffix: str
    """In the names of LLVM's intrinsics, and of ours."""
    struct_code: str
    """For Python's `struct`. If that type is wider, this one has its leading bytes."""
    libm_suffix: str | None = None
    """In the names of C's mathematical functions, if there are any for it."""
    literal_prefix: str | None = None
    """LLVM writes a constant as this and its bits; or else as the bits of the equal double."""
    summed_as: str | None = None
    """For a narrow type, the NumPy name of the wider one that a derivative holds it in."""
    torch: str | None = None
    """PyTorch's own C++ class for it."""

    def pack(self, number: float) -> builtins.bytes:
        """The nearest number's bytes, the most significant first."""
        packed = struct.pack(f">{self.struct_code}", number)
        if not (spare := 8 * (len(packed) - self.bytes)):
            return packed
        bits = int.from_bytes(packed)
        return ((bits + (1 << spare - 1) - 1 + (bits >> spare & 1)) >> spare).to_bytes(self.bytes)

    def unpack(self, packed: builtins.bytes) -> float:
        code = f">{self.struct_code}"
        return float(struct.unpack(code, packed.ljust(struct.calcsize(code), b"\0"))[0])


def _integers(bits: int, *names: str) -> tuple[Scalar, Scalar]:
    unsigned = tuple(f"unsigned {name}" for name in names if not name.startswith("signed"))
    return (
        Scalar(f"int{bits}", f"int{bits}_t", names, f"i{bits}", bits // 8),
        Scalar(f"uint{bits}", f"uint{bits}_t", unsigned, f"i{bits}", bits // 8),
    )


_ALL = (
    Scalar("bool", "bool", ("bool",), "i8", 1),
    *_integers(8, "char", "signed char"),
    *_integers(16, "short"),
    *_integers(32, "int"),
    *_integers(64, "long", "long long"),
    Float(
        *("float16", "__half", ("_Float16", "c10::Half"), "half", 2, "f16", "e"),
        literal_prefix="0xH",
        summed_as="float32",
        torch="at::Half",
    ),
    Float(
        *("bfloat16", "__nv_bfloat16", ("__bf16", "c10::BFloat16"), "bfloat", 2, "bf16", "f"),
        literal_prefix="0xR",
        summed_as="float32",
        torch="at::BFloat16",
    ),
    Float("float32", "float", ("float",), "float", 4, "f32", "f", libm_suffix="f"),
    Float("float64", "double", ("double",), "double", 8, "f64", "d", libm_suffix=""),
)
DTYPES = {scalar.name: scalar for scalar in _ALL}
BY_BUILTIN = {name: scalar for scalar in _ALL for name in scalar.builtins}
FLOAT_DTYPES = {scalar.name: scalar for scalar in _ALL if isinstance(scalar, Float)}
FLOATS = {scalar.llvm: scalar for scalar in FLOAT_DTYPES.values()}
"""By LLVM's name."""
WIDER = {x.llvm: DTYPES[x.summed_as].llvm for x in FLOATS.values() if x.summed_as}
"""From each narrow float to the type that it is summed in, by LLVM's names."""
FLOAT_CODES = {name: code for code, name in enumerate(FLOAT_DTYPES)}
"""How a launch descriptor names a float dtype."""
INDEX_CODES = {"int32": -2, "uint32": -3}
"""And how it names the integers that it can widen."""
WIDER_INDEX = {"int32": "int64", "uint32": "uint64"}
"""A launch makes the second from the first, as JAX has no 64-bit integers by default."""
