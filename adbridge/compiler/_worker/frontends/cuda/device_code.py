"""Cuts a CUDA file down to what one kernel needs, with its headers written in.

Published files mix kernels with host code that needs PyTorch's or CUDA's headers. libclang reads on
past those errors. All that the kernel cannot reach is blanked out, so lines keep their numbers.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from clang import cindex
from clang.cindex import CursorKind

from ...._abi.jobs import Include
from ...._abi.refusals import Refusal
from ...toolchain.cpp import header

PRELUDE = "#define ADBRIDGE_PARSING\n" + header("cuda.h") + header("common.h")
FUNCTIONS = (CursorKind.FUNCTION_DECL, CursorKind.FUNCTION_TEMPLATE)
_SCOPES = (CursorKind.NAMESPACE, CursorKind.LINKAGE_SPEC)
_CLASSES = (CursorKind.CLASS_DECL, CursorKind.STRUCT_DECL, CursorKind.CLASS_TEMPLATE)
_METHODS = (CursorKind.CXX_METHOD, CursorKind.CONSTRUCTOR)
_KEEP_GOING = 0x200  # past a missing header; the Python binding has no name for it
_WORD = re.compile(rb"[A-Za-z_]\w*")
_DIRECTIVE = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*(#(?:.*\\\r?\n)*.*)", re.M)
_TO_SEMICOLON = re.compile(rb"[^;{}#]*;")
_SCOPE_HEAD = re.compile(rb'(extern\s*"[^"]*"|(inline\s+)?(namespace|::)[\w\s:]*)\s*\{')
_FOREIGN = re.compile(
    r"(ATen|c10|torch|THC?|pybind11|thrust)/|cu\w+\.h$|(device|vector|math)_|\w+$"
)
_HAS_INCLUDE = re.compile(rb'__has_include\s*\(\s*("[^"]*"|<[^>]*>|\w+)\s*\)')
_SETS_SYMBOL = re.compile(
    rb"(?:MemcpyToSymbol\w*\s*\(|GetSymbolAddress\s*\([^,]*,|ModuleGetGlobal\w*\s*\((?:[^,]*,){3})"
    rb"([^,;]*)"
)
_C_HEADERS = {f"{name}.h" for name in "assert float limits math stdint stdio stdlib string".split()}


def translate(name: str, options: list[str], files: dict[str, str]) -> Any:
    arguments = ["-xc++", "-std=c++17", "-nostdinc", "-ferror-limit=0", "-w", "-fno-access-control"]
    return cindex.Index.create().parse(
        name,
        [*arguments, "-include", "/adbridge/prelude.h", *options],
        [("/adbridge/prelude.h", PRELUDE), *files.items()],
        cindex.TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD | _KEEP_GOING,
    )


def errors_of(unit: Any) -> list[Any]:
    return [d for d in unit.diagnostics if d.severity >= cindex.Diagnostic.Error]


def is_marked(cursor: Any, *marks: str) -> bool:
    children = cursor.get_children()
    return any(c.kind == CursorKind.ANNOTATE_ATTR and c.spelling in marks for c in children)


def qualified(cursor: Any) -> str:
    parent = cursor.semantic_parent
    scope = qualified(parent) if parent.kind in _SCOPES else ""
    name = cursor.spelling if cursor.kind != CursorKind.LINKAGE_SPEC else ""
    return "::".join(filter(None, [scope, name]))


def declarations(
    parent: Any, scopes: tuple[Any, ...] = ()
) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Those at file or namespace level, each with the scopes around it."""
    for cursor in parent.get_children():
        place = cursor.extent.start.file
        if place is None or place.name.startswith("/adbridge/") or cursor.kind.is_preprocessing():
            continue
        if cursor.kind in _SCOPES:
            yield from declarations(cursor, (*scopes, cursor))
        else:
            yield cursor, scopes


@dataclass
class File:
    text: bytes
    """With comments blanked."""
    kept: list[tuple[int, int]] = field(default_factory=list)
    inserted: dict[int, bytes] = field(default_factory=dict)


class DeviceCode:
    def __init__(
        self, path: str, text: str | None, folders: list[str], defines: dict[str, str]
    ) -> None:
        self.path, self._folders = path, [Path(folder) for folder in folders]
        options = [f"-I{folder}" for folder in folders]
        options += [f"-D{name}={value}" for name, value in defines.items()]
        self.unit = translate(path, options, {} if text is None else {path: text})
        self._sources = {} if text is None else {path: text.encode()}
        self._files: dict[str, File] = {}
        self._declared = list(declarations(self.unit.cursor))
        self._errors = errors_of(self.unit)
        self.includes: list[Include] = []
        self.missing: list[str] = []
        self._variables: list[Any] = []
        """The variables that are kept."""
        self._macros: dict[bytes, bytes] = {}
        for cursor in self.unit.cursor.get_children():
            place = cursor.location.file
            if cursor.kind == CursorKind.MACRO_DEFINITION and not (
                place and place.name.startswith("/adbridge/")
            ):
                words = " ".join(token.spelling for token in cursor.get_tokens())
                self._macros[cursor.spelling.encode()] = words.encode()

    def functions(self, name: str) -> list[Any]:
        found = (c for c, _ in self._declared if c.kind in FUNCTIONS)
        return [c for c in found if name in (c.spelling, qualified(c)) and self._has_body(c)]

    def kernels(self) -> list[str]:
        return [c.spelling for c, _ in self._declared if is_marked(c, "global")]

    def _has_body(self, cursor: Any) -> bool:
        return b"{" in self._text(cursor) or cursor.is_definition()

    def _file(self, name: str) -> File:
        if name not in self._files:
            text = bytearray(self._sources.get(name) or Path(name).read_bytes())
            for token in self.unit.get_tokens(extent=self.unit.get_extent(name, (0, len(text)))):
                if token.kind == cindex.TokenKind.COMMENT:
                    start, end = token.extent.start.offset, token.extent.end.offset
                    text[start:end] = _blank(text[start:end])
            self._files[name] = File(bytes(text))
        return self._files[name]

    def _span(self, cursor: Any) -> tuple[File, int, int]:
        start, end = cursor.extent.start, cursor.extent.end
        return self._file(start.file.name), start.offset, end.offset

    def _text(self, cursor: Any) -> bytes:
        file, start, end = self._span(cursor)
        return file.text[start:end]

    def keep(self, roots: str) -> None:
        """Keep what the words of `roots` name, and so on. Names are matched as words, since a
        template's calls are not resolved until it is instantiated."""
        waiting = [(c, scopes, self._names(c)) for c, scopes in self._declared if self._usable(c)]
        seen: set[bytes] = set()
        words_due = set(_WORD.findall(roots.encode())) | {b""}
        while words_due:
            seen |= words_due
            texts = [self._macros.get(word, b"") for word in words_due]
            for cursor, scopes, names in waiting:
                if names & words_due:
                    texts.append(self._keep_one(cursor, scopes))
            words_due = set(_WORD.findall(b" ".join(texts))) - seen

    def _has_errors(self, cursor: Any) -> bool:
        start, end = cursor.extent.start, cursor.extent.end
        places = (error.location for error in self._errors if error.location.file)
        return any(
            p.file.name == start.file.name and start.offset <= p.offset <= end.offset
            for p in places
        )

    def _usable(self, cursor: Any) -> bool:
        if cursor.kind in FUNCTIONS:
            head = self._text(cursor).partition(b"(")[0]
            return is_marked(cursor, "global", "device") or b"constexpr" in head
        return self._names(cursor) != {b""} or not self._has_errors(cursor)

    def _names(self, cursor: Any) -> set[bytes]:
        """The words that refer to it. An empty word stands for what is used without being named."""
        if cursor.kind == CursorKind.ENUM_DECL:
            return {c.spelling.encode() for c in (cursor, *cursor.get_children())}
        if cursor.kind == CursorKind.USING_DIRECTIVE or cursor.spelling.startswith("operator"):
            return {b""}
        if cursor.semantic_parent and cursor.semantic_parent.kind in _CLASSES:
            return {cursor.semantic_parent.spelling.encode()}  # a member, defined outside its class
        return {cursor.spelling.encode()} - {b""}

    def _keep_one(self, cursor: Any, scopes: tuple[Any, ...]) -> bytes:
        file, start, end = self._span(cursor)
        # A macro that expands to nothing, or to an attribute, may lie just outside the extent.
        before = max(file.text.rfind(mark, 0, start) for mark in (b";", b"}", b"{", b"\n", b'"'))
        if cursor.kind == CursorKind.VAR_DECL:  # one declaration may have several variables
            end = max(
                c.extent.end.offset
                for c, _ in self._declared
                if c.extent.start == cursor.extent.start
            )
        is_function = cursor.kind in FUNCTIONS + _METHODS and self._has_body(cursor)
        if not is_function and (rest := _TO_SEMICOLON.match(file.text, end)):
            end = rest.end()
        file.kept.append((before + 1, end))
        self._variables += [cursor] * (cursor.kind == CursorKind.VAR_DECL)
        if cursor.kind in _CLASSES and (brace := file.text.find(b"{", start, end)) >= 0:
            file.inserted[brace + 1] = b"public:"  # the entry point fills a struct's fields
        for scope in scopes:
            outer, opening, closing = self._span(scope)
            if head := _SCOPE_HEAD.match(outer.text, opening):
                outer.kept += [head.span(), (closing - 1, closing)]
            else:  # extern "C" before a single declaration
                outer.kept.append((opening, closing))
        return file.text[start:end]

    def set_by_host(self) -> Iterator[Any]:
        """The kept device variables that host code may set, whatever their initialisers say."""
        ours = {
            c.spelling.encode(): c for c in self._variables if is_marked(c, "constant", "device")
        }
        if not ours:
            return
        files = {c.extent.start.file.name for c, _ in self._declared}
        calls = [m for name in files for m in _SETS_SYMBOL.findall(self._file(name).text)]
        targets = [set(_WORD.findall(target)) for target in calls]
        marked = {
            c.spelling.encode() for c, _ in self._declared if is_marked(c, "constant", "device")
        }
        words = {word for target in targets for word in target}
        if not all(target & marked for target in targets):  # it is passed to a helper or a macro
            on_host = [
                c for c, _ in self._declared if not is_marked(c, "global", "device", "constant")
            ]
            words |= {word for c in on_host for word in _WORD.findall(self._text(c))}
            words |= {w for word in words for w in _WORD.findall(self._macros.get(word, b""))}
        yield from (cursor for name, cursor in ours.items() if name in words)

    def redirect(self, function: Any, number: int) -> None:
        """Wrap the body in macros, which a build may define to send its calls to a rule."""
        file, start, end = self._span(function)
        names = [c.spelling for c in function.get_children() if c.kind == CursorKind.PARM_DECL]
        if not all(names):
            raise Refusal(f"'{function.spelling}' has a rule, so its parameters need names.")
        macro, given = f"ADBRIDGE_RULE_{number}", ", ".join(names)
        result = f"decltype({function.spelling}({given}))"
        parameters = ", ".join(f"decltype({name}) {name}" for name in names)
        types = ", ".join(["decltype(adbridge_plain)", result, *(f"decltype({n})" for n in names)])
        opening = f"{macro}(auto adbridge_plain = []({parameters}) -> {result} {{)"
        closing = f"{macro}(}}; return adbridge_rule_{number}<{types}>({given});)"
        file.inserted[file.text.index(b"{", start, end) + 1] = opening.encode()
        file.inserted[end - 1] = closing.encode()

    def flatten(self, name: str | None = None, index: int = -1) -> str:
        name = name or self.path
        file = self._file(name)
        text = bytearray(_blank(file.text))
        for start, end in file.kept:
            text[start:end] = file.text[start:end]
        edits = dict(file.inserted)
        for directive in _DIRECTIVE.finditer(file.text):
            start, end = directive.span(1)
            if re.match(rb"#\s*(include|pragma\s+once)\b", directive[1]):
                text[start:end] = _blank(directive[1])
                edits[start] = self._included(name, index, start, directive[1]).encode()
            else:
                text[start:end] = _HAS_INCLUDE.sub(partial(self._probe, name, index), directive[1])
        for offset in sorted(edits, reverse=True):
            text[offset:offset] = edits[offset]
        return _line(1, name) + text.decode(errors="replace") + "\n"

    def _probe(self, name: str, index: int, found: re.Match[bytes]) -> bytes:
        """The value of a `__has_include`, as the later stages have no folders to look in."""
        given = self._macros.get(found[1], b" " + found[1]).partition(b" ")[2].decode()
        if not re.fullmatch(r'".*"|<.*>', given):
            return found[0]
        quoted = given[0] == '"'
        spelling = given[1:-1] if quoted else given[1:-1].replace(" ", "")
        folders = [Path(name).parent] * quoted + self._folders
        path = next(filter(Path.is_file, (folder / spelling for folder in folders)), None)
        digest = hashlib.sha256(path.read_bytes()).hexdigest() if path else None
        self.includes.append(Include(index, spelling, quoted, digest))
        return (b"1" if path else b"0").ljust(len(found[0]))

    def _included(self, name: str, index: int, offset: int, directive: bytes) -> str:
        """The text that takes a directive's place."""
        for cursor in self.unit.cursor.get_children():
            at = cursor.location
            if cursor.kind == CursorKind.INCLUSION_DIRECTIVE and (
                at.file and at.file.name,
                at.offset,
            ) == (name, offset):
                break
        else:
            return ""  # `#pragma once`, or in a branch that is switched off
        quoted, spelling = b'"' in directive, cursor.spelling
        try:
            found = cursor.get_included_file().name
        except AssertionError:  # the binding's way of saying that there is none
            found = None
        digest = found and hashlib.sha256(Path(found).read_bytes()).hexdigest()
        self.includes.append(Include(index, spelling, quoted, digest))
        if found is None:
            if quoted and spelling not in _C_HEADERS and not _FOREIGN.match(spelling):
                self.missing.append(f"{name}:{at.line}: '{spelling}'")
            return ""
        entered = ((i.source.name, i.location.line) for i in self.unit.get_includes() if i.source)
        if (name, at.line) not in entered:
            return ""  # its guard held it back
        return f"\n{self.flatten(found, len(self.includes) - 1)}{_line(at.line, name)}"


def _blank(text: bytes | bytearray) -> bytes:
    return re.sub(rb"[^\r\n]", b" ", bytes(text))


def _line(number: int, path: str) -> str:
    """The name alone, so that a cache can move to another machine."""
    return f"#line {number} {json.dumps(re.sub(r'[^ -~]', '_', Path(path).name))}\n"
