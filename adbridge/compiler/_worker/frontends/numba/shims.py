"""Functions in CUDA C++ that stand for NVIDIA's intrinsics. Their parameters are p0, p1, ..."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...._abi.jobs import SHARED_BYTES
from ...toolchain import cpp
from ..cuda.libraries import libdevice_function

C_TYPES = {"i1": "bool", "i8": "char", "i16": "short", "i32": "int", "i64": "long long"}
C_TYPES |= {name: name for name in ("void", "float", "double")}
_REGISTERS = {"tid": "threadIdx", "ntid": "blockDim", "ctaid": "blockIdx", "nctaid": "gridDim"}
_VOTES = "__all_sync", "__any_sync", "__uni_sync", "__ballot_sync"
_SHUFFLES = "__shfl_sync", "__shfl_up_sync", "__shfl_down_sync", "__shfl_xor_sync"
_BODIES = {
    r"read\.ptx\.sreg\.(n?tid|n?ctaid)\.([xyz])": lambda x: f"{_REGISTERS[x[1]]}.{x[2]}",
    r"read\.ptx\.sreg\.laneid": lambda _: "adbridge::lane()",
    r"read\.ptx\.sreg\.warpsize": lambda _: "32",
    r"barrier0": lambda _: "__syncthreads()",
    r"barrier0\.(and|or|popc)": lambda x: f"__syncthreads_{x[1].replace('popc', 'count')}(p0)",
    r"bar\.warp\.sync": lambda _: "__syncwarp(p0)",
    r"membar\.(cta|gl|sys)": lambda x: f"__threadfence{'_block' * (x[1] == 'cta')}()",
    r"match\.any\.sync\.\w+": lambda _: "__match_any_sync(p0, p1)",
    r"match\.all\.sync\.\w+": lambda _: "({ int all; __match_all_sync(p0, p1, &all); })",
    r"atomic\.load\.add\.[\w.]+|atomic_double_add": lambda _: "atomicAdd(p0, p1)",
    r"atomic_(float|double)_sub": lambda _: "atomicAdd(p0, -p1)",
    r"atomic\.load\.(inc|dec)\.[\w.]+": lambda x: f"atomic{x[1].title()}((unsigned*)p0, p1)",
    r"atomic_u64_(inc|dec)": lambda x: f"atomic{x[1].title()}((unsigned long long*)p0, p1)",
    r"atomic_(?:float|double)_(nan)?(max|min)": lambda x: (
        f"adbridge::python::offer<{x[2] == 'max':d}, {bool(x[1]):d}>(p0, p1)"
    ),
    r"NRT_(in|de)cref": lambda _: "void()",  # no array here has an owner
    r"cudaCGGetIntrinsicHandle": lambda _: "1",
    r"cudaCGSynchronize": lambda _: "(cooperative_groups::this_grid().sync(), 0)",
    r"__nv_powif?": lambda _: "pow(p0, decltype(p0)(p1))",
    r"__nv_float2half_rn": lambda _: "__half_as_short(__float2half_rn(p0))",
    r"__nv_half2float": lambda _: "__half2float(__short_as_half(p0))",
    # Numba declares a pointer as the result of a function that has none.
    r"__nv_(\w*sincos\w*)": lambda x: f"{libdevice_function(x[1])}({{all}}), nullptr",
    r"__nv_(\w+)": lambda x: f"{libdevice_function(x[1])}({{all}})",
}
"""By a pattern for the name."""
_OF_PTX = {
    "activemask.b32 $0;": "__activemask()",
    "nanosleep.u32 $0;": "void()",
    f"mov.u32 $0, %{SHARED_BYTES};": SHARED_BYTES,
}


def intrinsic(name: str, operands: Sequence[str]) -> str | None:
    """An expression, if it is known. A vote's or a shuffle's second operand is its kind."""
    name = name.removeprefix("llvm.nvvm.").removeprefix("___numba_")
    if name == "vote.sync":
        return f"{_VOTES[int(operands[1])]}(p0, p2)"
    if name == "shfl.sync.i32":
        return f"{_SHUFFLES[int(operands[1])]}(p0, p2, p3)"
    for pattern, body in _BODIES.items():
        if found := re.fullmatch(pattern, name):
            return body(found).replace("{all}", ", ".join(f"p{i}" for i in range(len(operands))))
    return None


def inline_ptx(text: str, constraints: str, result: str) -> str:
    """As the statement that CUDA C++ has for it."""
    if text in _OF_PTX:
        return _OF_PTX[text]
    given = [x for x in constraints.split(",") if x and x[0] not in "=~"]
    inputs = ", ".join(f'"{x}"(p{i})' for i, x in enumerate(given))
    output = f'"{constraints.partition(",")[0]}"(found)' * (result != "void")
    code = cpp.string_literal(text.replace("%", "%%").replace("$", "%"))
    statement = f"asm({code} : {output} : {inputs});"
    return f"({{ {result} found; {statement} found; }})" if output else f"({{ {statement} }})"


def c_type(kind: str) -> str | None:
    plain = C_TYPES.get(kind.rstrip("*"))
    return plain and plain + "*" * kind.count("*")
