"""The scalar types that a kernel's arguments can have, in each language's spelling."""

from __future__ import annotations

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
    """For Python's `struct`."""
    libm_suffix: str | None = None
    """In the names of C's mathematical functions, if there are any for it."""
    literal_prefix: str | None = None
    """LLVM writes a constant as this and its bits; or else as the bits of the equal double."""
    summed_as: str | None = None
    """For a narrow type, the NumPy name of the wider one that a derivative holds it in."""
    cuda_header: str | None = None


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
        *("float16", "__half", ("_Float16",), "half", 2, "f16", "e"),
        literal_prefix="0xH",
        summed_as="float32",
        cuda_header="cuda_fp16.h",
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
