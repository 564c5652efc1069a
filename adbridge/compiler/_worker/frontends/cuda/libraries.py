"""The headers that stand before the user's source, in place of those that it includes.

clang gets our own forms of CUDA's libraries, since NVIDIA's come out as inline PTX. NVRTC gets
NVIDIA's. A source often counts on one header to include another, so a library is chosen by the
names that the source mentions.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ...toolchain.cpp import header
from ...toolchain.nvidia import has_standard_library, link_standard_library


class _Library(NamedTuple):
    name: str
    mentions: str
    """A pattern that is found in every source that uses it."""
    ours: str
    nvidias: tuple[str, ...] = ()
    """NVRTC takes these headers instead of ours, unless that is in `shared/`."""
    needs: tuple[str, ...] = ()


_GROUPS = ("", "/reduce", "/scan", "/memcpy_async")
_CUB = (f"{scope}/{scope}_{name}" for scope in ("warp", "block") for name in
        ("reduce", "scan", "load", "store"))  # fmt: skip
_LIBRARIES = (
    _Library("halves", r"half|bfloat|_FP16\b|_BF16\b|\b__h[a-z]|\bh2?(exp|log|r?sqrt|rcp|sin|cos)",
             "cuda/halves.h", ("cuda_fp16.h", "cuda_bf16.h")),
    _Library("special", r"\b([jy][01n]|r?norm|i?logb|frexp|scalbln|erfcx"
             r"|remainder|remquo|nextafter|cyl_bessel_i[01])f?\b", "cuda/special.h"),
    _Library("directed", r"_r[duz]\b|\badbridge::rounded\b", "cuda/directed.h"),
    _Library("packed", r"\b__(v[a-z]+[24]|dp[24]a)", "cuda/packed.h"),
    _Library("instructions", r"\badbridge::ptx\b", "cuda/instructions.h"),
    _Library("standard", r"\bstd\b|\bcuda\s*::|::standard\b", "shared/standard.h",
             needs=("special",)),
    _Library("groups", r"\bcooperative_groups\b", "cuda/groups.h",
             tuple(f"cooperative_groups{part}.h" for part in _GROUPS)),
    _Library("cub", r"\bcub\b|\bCUB_", "cuda/cub.h", tuple(f"cub/{part}.cuh" for part in _CUB)),
    _Library("strings", r"\badbridge::strings\b", "shared/strings.h"),
    _Library("python", r"\badbridge::python\b", "shared/python.h"),
    _Library("tensor cores", r"\bnvcuda\b", "cuda/tensor_cores.h", ("mma.h",), ("halves",)),
    _Library(
        "torch",
        r"\b(at|c10|torch)\s*::|\bnamespace\s+(at|c10|torch)\b|\b(C10_|CUDA_KERNEL_|TORCH_VERSION)"
        r"|\b(gpuAtomic|WARP_(SHFL|BALLOT|SYNC)|ACTIVE_MASK)",
        "shared/torch.h",
        needs=("halves", "special", "standard"),
    ),
)  # fmt: skip
_STANDARD = (
    *(f"cuda/std/{name}" for name in "__algorithm_ array bit cstddef cstdint functional".split()),
    *(f"cuda/std/{name}" for name in "initializer_list limits numeric optional span".split()),
    *(f"cuda/std/{name}" for name in "tuple type_traits utility".split()),
    *(f"cuda/__functional/{name}.h" for name in ("maximum", "minimum")),
)
_IN_CUDA = {"finitef": "isfinite", "isfinited": "isfinite", "saturatef": "__saturatef"}
_IN_CUDA |= {f"{name}{kind}": name for name in ("isnan", "isinf", "signbit") for kind in "fd"}
_UNDERSCORED = re.compile(
    r"fast_(\w+)|(\w+_r[nzud]|\w+_as_\w+|(?:clz|popc|ffs|brev)(?:ll)?|u?mul\w+"
    r"|byte_perm|double2(?:hi|lo)int|hiloint2double|u?r?hadd|u?sad)"
)
_LANGUAGE = ("language", "mathematics", "memory", "warp")
_OLD_CUB = "#if CUB_VERSION >= 300000\nnamespace cub { ADBRIDGE_CUB_FUNCTORS }\n#endif\n"


def libdevice_function(name: str) -> str:
    """What CUDA C++ calls the function that libdevice has as `__nv_` and this name."""
    intrinsic = _UNDERSCORED.fullmatch(name)
    return _IN_CUDA.get(name, f"__{intrinsic[1] or intrinsic[2]}" if intrinsic else name)


def _needed(source: str | None) -> list[_Library]:
    if source is None:
        absent = set() if has_standard_library() else {"standard"}
        return [x for x in _LIBRARIES if absent.isdisjoint([x.name, *x.needs])]
    words = " ".join(source.split())  # what was pruned has left long runs of blanks
    found = [x for x in _LIBRARIES if re.search(x.mentions, words)]
    names = {name for x in found for name in (x.name, *x.needs)}
    return [x for x in _LIBRARIES if x.name in names]


def _has_standard(needed: Sequence[_Library]) -> bool:
    return any(x.name == "standard" for x in needed)


def _included(names: Sequence[str]) -> str:
    """Under NVRTC, libcu++ makes these types `long long`. Under nvcc they are `long`, so its own
    get other names."""
    types = ("int64_t", "uint64_t", "intptr_t", "uintptr_t") if names else ()
    lines = [f"#define {name} adbridge_{name}" for name in types]
    lines += [f"#include <{name}>" for name in names]
    return "".join(f"{line}\n" for line in [*lines, *(f"#undef {name}" for name in types)])


def for_clang(source: str | None) -> str:
    """All that this source may need. `None` stands for a source that is not yet known."""
    parts = [header(f"cuda/{name}.h") for name in _LANGUAGE]
    needed = _needed(source)
    if _has_standard(needed):
        link_standard_library()
        parts += [header("cuda/as_nvrtc.h"), _included(_STANDARD)]
    names = ["shared/common.h", *(x.ours for x in needed)]
    return "".join([*parts, *map(header, [*names, "cuda/inline_ptx.h", "shared/environment.h"])])


def for_nvrtc(source: str) -> str:
    needed = _needed(source)
    names = [name for x in needed for name in x.nvidias]
    names += [*_STANDARD, "cuda/std/cmath"] if _has_standard(needed) else []
    parts = [_included(names), header("nvrtc.h"), header("shared/common.h"), _OLD_CUB]
    parts += [header(x.ours) for x in needed if x.ours.startswith("shared/")]
    return "".join([*parts, header("shared/environment.h")])
