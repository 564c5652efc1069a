"""C++ as the compilers see it: our headers, line directives and mangled names."""

from __future__ import annotations

import ctypes
import re
import sys
from pathlib import Path

INCLUDE = Path(__file__).parent.parent / "include"
_CXX_RUNTIME = "libc++abi.dylib" if sys.platform == "darwin" else "libstdc++.so.6"


def header(name: str) -> str:
    text = (INCLUDE / name).read_text(encoding="utf-8")
    return f'#line 1 "<adbridge>/{name}"\n{text}\n'


def macros(**values: int | str) -> str:
    """Definitions of `ADBRIDGE_<name>`, which configure our headers."""
    return "".join(f"#define ADBRIDGE_{name} {value}\n" for name, value in values.items())


def identifiers(code: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", code, re.ASCII))


def string_literal(text: str) -> str:
    """Whatever is in it stays text."""
    plain = (
        chr(b) if chr(b) not in '"\\?' and 32 <= b < 127 else f"\\{b:03o}" for b in text.encode()
    )
    return f'"{"".join(plain)}"'


def function_name(symbol: str) -> str:
    """The qualified name in a mangled one, without template arguments."""
    demangle = ctypes.CDLL(_CXX_RUNTIME).__cxa_demangle
    demangle.restype = ctypes.c_char_p
    name = (demangle(symbol.encode(), None, None, None) or symbol.encode()).decode()
    while name != (name := re.sub(r"<[^<>]*>|\(anonymous namespace\)::", "", name)):
        pass
    return re.sub(r"^(?!operator).* ", "", re.split(r"(?<!operator)\(", name)[0])


def variable_name(symbol: str) -> str:
    """A variable's own name, which ends its mangled one."""
    for found in re.finditer(r"(?<!\d)\d+", symbol) if symbol.startswith("_Z") else ():
        end = found.end() + int(found[0])
        if end <= len(symbol) and re.fullmatch(r"E?(_\d|__\d+_)?", symbol[end:]):
            return symbol[found.end() : end]
    return symbol
