"""One use of a macro may define a kernel and its host launcher. To keep only the first, that use
is replaced by its expansion, which the preprocessor gives as a string."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Sequence

from clang.cindex import CursorKind

from . import libclang, libraries
from .device_code import Declaration, DeviceCode, Fault
from .files import Edit

_USE = re.compile(rb"(\w+)\s*(\(.*\))?\s*;?", re.S)
_KEYWORD = re.compile(r"^#define (\w+)\b(?! \d)", re.M)
"""Our macros, but for the numbers that an `#if` may test. They are not to be expanded."""
_QUOTE = """#define ADBRIDGE_TEXT(...) #__VA_ARGS__
#define ADBRIDGE_QUOTE(...) ADBRIDGE_TEXT(__VA_ARGS__)
"""
_NAME = "adbridge_expansion"


def broken_uses(code: DeviceCode, faults: Sequence[Fault]) -> list[Declaration]:
    """Those that make device code, among other things."""
    found = []
    for declaration in code.declarations:
        use = _USE.fullmatch(code.text_of(declaration))
        if use and use[1] in code.files.macros and any(declaration.has(x.place) for x in faults):
            found += [declaration] * bool({"__device__", "__global__"} & code.words(use[0]))
    return found


def expanded(code: DeviceCode, uses: Sequence[Declaration], defines: str) -> dict[str, bytes]:
    """The files that have these uses, with each on the line where it started."""
    kept: dict[str, list[tuple[int, int]]] = defaultdict(list)
    edits: dict[str, list[Edit]] = defaultdict(list)
    for i, use in enumerate(uses):
        kept[use.file].append((use.start, use.end))
        opening = f"const char* {_NAME}{i} = ADBRIDGE_QUOTE("
        edits[use.file] += [Edit(use.start, use.start, opening), Edit(use.end, use.end, ");")]
    prelude = libraries.for_clang("")
    head = "".join(f"#undef {name}\n" for name in _KEYWORD.findall(prelude)) + _QUOTE + defines
    text = head.encode() + code.files.flatten(kept, edits).content
    unit = libclang.read("/adbridge/macros.cpp", {"/adbridge/macros.cpp": text}, prelude)
    variables = {c.spelling: c for c in libclang.children(unit.cursor, CursorKind.VAR_DECL)}
    files = {use.file: bytearray(code.files.original(use.file)) for use in uses}
    for i, use in reversed([*enumerate(uses)]):
        if (variable := variables.get(f"{_NAME}{i}")) is not None:
            for literal in libclang.descendants(variable, CursorKind.STRING_LITERAL):
                breaks = b"\n" * code.text_of(use).count(b"\n")
                files[use.file][use.start : use.end] = (
                    ast.literal_eval(f"b{literal.spelling}") + breaks
                )
    return {name: bytes(content) for name, content in files.items()}
