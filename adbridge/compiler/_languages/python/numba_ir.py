"""Numba's LLVM IR as one module, whose text is the same in every process, for the cache's sake.

Numba writes one instruction to a line, and quotes every name.
"""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path

from ..._abi.jobs import NUMBA_ENTRY, SHARED_BYTES

_GLOBAL = re.compile(r'@"([^"]*)"')
_DEFINITION = re.compile(r'^define [^@\n]*@"([^"]*)".*?^\}$', re.M | re.S)
_DEBUG, _METADATA = re.compile(r" !dbg (!\d+)"), re.compile(r",? !\w+ !\d+")
_START = """!llvm.dbg.cu = !{!0}
!llvm.module.flags = !{!2}
!0 = distinct !DICompileUnit(language: DW_LANG_Python, file: !1, emissionKind: LineTablesOnly)
!1 = !DIFile(filename: "<adbridge>", directory: "")
!2 = !{i32 2, !"Debug Info Version", i32 3}
!3 = !DISubroutineType(types: !{})"""


class _Part:
    """One of Numba's modules."""

    def __init__(self, text: str) -> None:
        self.definitions = {x[1]: x[0] for x in _DEFINITION.finditer(text)}
        others = re.finditer(r'^(?:declare [^@\n]*)?@"([^"]*)".*', text, re.M)
        self.others = {x[1]: x[0] for x in others}
        """Its variables and declarations."""
        found = re.findall(r"^(!\d+) = !DILocation\(.*\bline: (\d+)", text, re.M)
        self.lines = {node: int(line) for node, line in found}
        file = re.search(r'!DIFile\(directory: "([^"]*)", filename: "([^"]*)"', text)
        self.file = Path(*map(_unescaped, file.groups())) if file else None


def _unescaped(text: str) -> str:
    code = re.sub(rb"\\([0-9a-fA-F]{2})", lambda x: bytes.fromhex(x[1].decode()), text.encode())
    return code.decode(errors="replace")


def _escaped(text: str) -> str:
    return "".join(f"\\{byte:02x}" for byte in text.encode())


def is_numbas(file: Path) -> bool:
    starts = (import_module(name).__file__ or "" for name in ("numba", "numba.cuda"))
    return any(file.resolve().is_relative_to(Path(x).resolve().parent) for x in starts)


def as_one_module(texts: Sequence[str], entry: str) -> str:
    """With only what the `entry` reaches, and of its debug information only the lines."""
    return _Joiner([*map(_Part, texts)]).joined(entry)


class _Joiner:
    def __init__(self, parts: Sequence[_Part]) -> None:
        self._homes = {name: part for part in parts for name in part.definitions}
        self._names: dict[tuple[_Part | None, str], str] = {}
        self._due: list[str] = []
        self._text, self._nodes = list[str](), dict[str, str]()

    def joined(self, entry: str) -> str:
        self._names[None, entry], self._due = NUMBA_ENTRY, [entry]
        for name in self._due:  # which grows
            self._text += self._function(name)
        nodes = (f"{name} = {node}" for node, name in self._nodes.items())
        text = "\n".join([*self._text, _START, *nodes, ""])
        return text.replace("%dynamic_smem_size", f"%{SHARED_BYTES}")

    def _node(self, text: str) -> str:
        return self._nodes.setdefault(text, f"!{len(self._nodes) + 4}")

    def _function(self, name: str) -> Iterator[str]:
        part, scope = self._homes[name], ""
        if part.file:  # a position in Numba's own Python goes by its caller's
            shown = _escaped("<adbridge>" if is_numbas(part.file) else part.file.name)
            file = self._node(f'!DIFile(filename: "{shown}", directory: "")')
            fields = f'name: "{self._names[None, name]}", file: {file}, type: !3, unit: !0'
            scope = self._node(f"distinct !DISubprogram({fields}, spFlags: DISPFlagDefinition)")
        lines = []
        for text in part.definitions[name].splitlines():
            if '@"llvm.dbg.' in text:
                continue
            found = _DEBUG.search(text)
            line = part.lines.get(found[1], 0) if found else 0
            text = _GLOBAL.sub(partial(self._renamed, part, line), _METADATA.sub("", text))
            if scope and text.startswith("define"):
                text += f" !dbg {scope}"
            elif scope and (found or " call " in text):
                text += f", !dbg {self._node(f'!DILocation(line: {line}, scope: {scope})')}"
            lines.append(text)
        return iter(lines)

    def _renamed(self, part: _Part, line: int, use: re.Match[str]) -> str:
        return f'@"{self._name(part, use[1], line)}"'

    def _name(self, part: _Part, name: str, line: int) -> str:
        """What is defined here gets a number. A shared array has its Python variable's name too."""
        is_variable = part.others.get(name, "").startswith("@")
        if (key := (part if is_variable else None, name)) in self._names:
            return self._names[key]
        own = f"numba.{len(self._names)}" if is_variable or name in self._homes else name
        if is_variable and "addrspace(3)" in part.others[name]:
            assigned = re.match(r"\s*(\w+)\s*=", linecache.getline(str(part.file), line), re.ASCII)
            variable = assigned[1] if assigned else "shared"
            own = f"_ZZ{len(own)}{own}E{len(variable)}{variable}"  # as C++ names a function's own
        self._names[key] = own
        if name in self._homes:
            self._due.append(name)
        else:
            declared = part.others[name].replace(f'@"{name}"', f'@"{own}"', 1)
            self._text.append(declared)
        return own
