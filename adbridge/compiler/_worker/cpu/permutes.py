"""A warp's shuffle in the host's instructions. Left to itself, LLVM would go word by word."""

from __future__ import annotations

from collections.abc import Iterator

from ..._abi.jobs import WARP, Host


def permute_function(host: Host) -> str:
    """`adbridge_permute` of include/vectors.h."""
    size = 16 if "+avx512f" in host.features else 8 if "+avx2" in host.features else 1
    kind, numbers = f"<{size} x i32>", range(WARP // size)
    lines: list[str] = []
    for n in numbers:
        lines += (f"%{x}{n}.at = getelementptr {kind}, ptr %{x}, i32 {n}" for x in _ARRAYS)
        lines += (f"%{x}{n} = load {kind}, ptr %{x}{n}.at, align 4" for x in _ARRAYS[1:])
        lines.append(f"%lanes{n} = and {kind} %named{n}, splat (i32 {WARP - 1})")
    for n in numbers:
        lines += _register(size, f"%found{n}", f"%lanes{n}")
    lines += (f"store {kind} %found{n}, ptr %found{n}.at, align 4" for n in numbers)
    head = f"define void @adbridge_permute({', '.join(f'ptr %{x}' for x in _ARRAYS)}) alwaysinline"
    return "\n".join([f"{head} {{", *lines, "ret void\n}"])


_ARRAYS = "found", "given", "named"


def _register(size: int, name: str, lanes: str) -> Iterator[str]:
    kind = f"<{size} x i32>"
    if size == 16:
        given = f"{kind} %given0, {kind} {lanes}, {kind} %given1"
        yield f"{name} = call {kind} @llvm.x86.avx512.vpermi2var.d.512({given})"
    elif size == 8:
        chosen = "poison"
        for n in range(WARP // size):
            t = f"{name}.{n}"
            yield f"{t}.own = call {kind} @llvm.x86.avx2.permd({kind} %given{n}, {kind} {lanes})"
            yield f"{t}.is_here = icmp uge {kind} {lanes}, splat (i32 {size * n})"
            yield f"{t} = select <{size} x i1> {t}.is_here, {kind} {t}.own, {kind} {chosen}"
            chosen = t
        yield f"{name} = freeze {kind} {chosen}"
    else:
        yield f"{name}.lane = bitcast {kind} {lanes} to i32"
        yield f"{name}.from = getelementptr i32, ptr %given, i32 {name}.lane"
        yield f"{name} = load {kind}, ptr {name}.from, align 4"
