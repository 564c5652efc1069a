"""Host code may mention cuBLAS, cuDNN, Thrust and the like, which are not here.

Whatever the compiler misses of those is declared, so that the rest can run. A call of one raises,
with its name.
"""

from __future__ import annotations

import re
import zlib

_LIBRARIES = "cublas|cudnn|cusparse|cusolver|cufft|curand|cutensor|nccl|nvtx|nvrtc|cuda"
_PREFIX = rf"(?i:{_LIBRARIES})|cu[A-Z]|CU[a-z_]"
_SPACES = r"thrust|cub|(?:at|c10)::cuda(?:::\w+)?"
_MISSING = re.compile(
    rf"error: (?:(unknown type name)|use of undeclared identifier) '((?:{_PREFIX})\w*)'"
    rf"|error: no (?:member|template|type) named '(\w+)' in namespace '({_SPACES})'"
)
_MISSING_HEADER = re.compile(
    rf"error: '((?:{_PREFIX}|cu\w*\.h|(?:thrust|cub|cooperative_groups|THC|crt)\b|mma\.h"
    r"|(?:device|vector|math|driver|library|host|sm)_)[\w./]*)' file not found"
)
_ENUM = re.compile(r"Status|[Rr]esult|Type|Operation|Algo|Mode|Math|Format|Kind")


def missing_header(printed: str) -> str | None:
    """One of CUDA's."""
    found = _MISSING_HEADER.search(printed)
    return found[1] if found and ".." not in found[1] else None


def declarations(printed: str, text: str) -> list[str]:
    """For what the compiler `printed` about this source."""
    found = (
        _declaration(name or member, space, bool(is_type), text)
        for is_type, name, member, space in _MISSING.findall(printed)
    )
    return [*dict.fromkeys(found)]


def _declaration(name: str, space: str, is_type: bool, text: str) -> str:
    def function(own: str, whole: str) -> str:
        return f"template <class..., class... A> static adbridge::Absent {refusing(own, whole)}"

    def refusing(own: str, whole: str) -> str:
        return f'{own}(A&&...) {{ adbridge::refuse("{whole}"); }}'

    whole = f"{space}::{name}".removeprefix("::")
    used = rf"\b{space.rpartition('::')[2]}\s*::\s*{name}" if space else rf"\b{name}"
    if members := sorted({*re.findall(rf"{used}\s*::\s*(\w+)", text)}):
        found = f"struct {name} {{ {' '.join(function(x, f'{whole}::{x}') for x in members)} }};"
    elif re.search(rf"{used}\s*<[^;()]*>\s*[\w&*]", text):
        found = f"template <class...> struct {name} {{ template <class... A> "
        found += f"{refusing(name, whole)} }};"
    elif is_type or name.endswith("_t"):
        found = (
            f"enum {name} : long {{}};"
            if _ENUM.search(name)
            else f"using {name} = struct adbridge_{name}*;"
        )
    elif re.search(rf"{used}\s*(<[^;()]*>\s*)?\(", text):
        found = function(name, whole)
    else:
        found = f"constexpr adbridge::Absent {name}{{{zlib.crc32(name.encode()) >> 1}}};"
    return f"namespace {space} {{ {found} }}" if space else found
