"""The source's files, and one text made of chosen parts of them, with its headers written in."""

from __future__ import annotations

import hashlib
import json
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from clang.cindex import CursorKind

from ...._abi.jobs import Include
from ...toolchain import preludes
from . import libclang
from .wrapper import FOR_TORCH

_TOKEN = re.compile(
    rb'(?P<comment>//(?:\\\r?\n|[^\n])*|/\*.*?\*/|\A\xef\xbb\xbf)|R"([^ ()\\]*)\(.*?\)\2"'
    rb"|\"(?:\\.|[^\"\\\n])*\"|(?<![0-9a-fA-F])'(?:\\.|[^'\\\n])*'",
    re.S,
)
_DIRECTIVE = re.compile(rb"^[ \t]*(#[ \t]*(\w*)(?:.*\\\r?\n)*.*)", re.M)
_LINE = re.compile(rb'^#line (\d+) "(.*)"', re.M)
_DEFINITION = re.compile(rb"#\s*define\s+(\w+)(.*)", re.S)
_LASTING_PRAGMA = re.compile(rb"#\s*pragma\s+(pack|push_macro|pop_macro)\b")
_HAS_INCLUDE = re.compile(rb'__has_include\s*\(\s*("[^"]*"|<[^>]*>|\w+)\s*\)')
_TORCH = re.compile(r"(ATen|c10|torch|THC?)/")
_FOREIGN = re.compile(
    r"(pybind11|thrust|cub|cuda|cooperative_groups)/|(device|vector|math|driver)_|\w+$"
    r"|(cu\w+|cooperative_groups|mma|Python|assert|float|limits|math|std\w+|string|time|omp)\.h$"
)


class Place(NamedTuple):
    file: str
    offset: int


class Edit(NamedTuple):
    """Other text in place of a file's from `start` to `end`."""

    start: int
    end: int
    text: str = ""


@dataclass
class File:
    text: bytes
    """With comments blanked."""

    @cached_property
    def directives(self) -> list[re.Match[bytes]]:
        return [*_DIRECTIVE.finditer(self.text)]

    def branches_on(self, macro: bytes) -> Iterator[tuple[int, int]]:
        """The lines of each branch of an `#if` that tests this macro."""
        opened: list[tuple[int, bool]] = []
        for directive in self.directives:
            is_tested = macro in directive[1]
            if directive[2] in (b"elif", b"else", b"endif") and opened:
                start, was_tested = opened.pop()
                yield from [(start, directive.start() - 1)] * was_tested
                is_tested |= was_tested
            if directive[2].startswith((b"if", b"el")):
                opened.append((directive.end() + 1, is_tested))


@dataclass
class FlatText:
    """It knows where each of its bytes came from."""

    content: bytearray = field(default_factory=bytearray)
    includes: list[Include] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """The place and name of each quoted header that was not found, and is not a library's."""
    skipped: list[str] = field(default_factory=list)
    """The names of such headers in angle brackets."""
    _starts: list[int] = field(default_factory=list)
    _origins: list[Place | None] = field(default_factory=list)

    def add(self, text: bytes, origin: Place | None = None) -> None:
        self._starts.append(len(self.content))
        self._origins.append(origin)
        self.content += text

    def origin(self, offset: int) -> Place | None:
        at = bisect_right(self._starts, offset) - 1
        if not 0 <= offset < len(self.content) or not (found := self._origins[at]):
            return None
        return Place(found.file, found.offset + offset - self._starts[at])


class Files:
    """The user's that a parse of `path` read."""

    def __init__(
        self, unit: Any, path: str, given: Mapping[str, bytes], folders: Sequence[str]
    ) -> None:
        self.path, self._given = path, given
        self._folders = [Path(folder) for folder in folders]
        self._files: dict[str, File] = {}
        entered = [i for i in unit.get_includes() if i.source and libclang.is_users(i.include.name)]
        self.names = [*dict.fromkeys([path, *(i.include.name for i in entered)])]
        self._entered = Counter((i.source.name, i.location.line) for i in entered)
        directives = libclang.children(unit.cursor, CursorKind.INCLUSION_DIRECTIVE)
        self._inclusions = {place: c for c in directives if (place := self.place(c.location))}

    def place(self, location: Any) -> Place | None:
        """`None` outside the user's files."""
        file = location.file
        return Place(file.name, location.offset) if file and libclang.is_users(file.name) else None

    def original(self, name: str) -> bytes:
        """A lone carriage return ends a line too. The offsets stay the same."""
        content = self._given[name] if name in self._given else Path(name).read_bytes()
        return re.sub(rb"\r(?!\n)", b"\n", content)

    def __getitem__(self, name: str) -> File:
        if name not in self._files:
            self._files[name] = File(_TOKEN.sub(_without_comment, self.original(name)))
        return self._files[name]

    @cached_property
    def macros(self) -> dict[bytes, bytes]:
        """Each macro's definitions, in any branch, as one text."""
        found: dict[bytes, bytes] = {}
        for directive in (d for name in self.names for d in self[name].directives):
            if definition := _DEFINITION.match(directive[1]):
                found[definition[1]] = found.get(definition[1], b"") + b" " + definition[2]
        return found

    def position(self, place: Place) -> tuple[str, str]:
        """As `file:line:column`, and the text of that line."""
        text = self[place.file].text
        start, line = text.rfind(b"\n", 0, place.offset) + 1, text.count(b"\n", 0, place.offset) + 1
        quoted = text[start:].partition(b"\n")[0].strip().decode(errors="replace")
        name, renumbered = _short(place.file), [*_LINE.finditer(text, 0, start)]
        for found in renumbered[-1:]:
            name = found[2].decode(errors="replace")
            line = int(found[1]) + text.count(b"\n", found.end(), start) - 1
        return f"{name}:{line}:{place.offset - start + 1}", quoted

    def flatten(
        self, kept: Mapping[str, Sequence[tuple[int, int]]], edits: Mapping[str, Sequence[Edit]]
    ) -> FlatText:
        """The `kept` ranges of each file, edited, and the directives that they may depend on."""
        flat = FlatText()
        _Writer(self, flat, kept, edits).write(self.path, -1, whole=False)
        return flat


class _Writer:
    def __init__(
        self,
        files: Files,
        flat: FlatText,
        kept: Mapping[str, Sequence[tuple[int, int]]],
        edits: Mapping[str, Sequence[Edit]],
    ) -> None:
        self.files, self.flat, self.kept, self.edits = files, flat, kept, edits
        self.entries = files._entered.copy()
        """How many more times each `#include` is to be followed."""

    def write(self, name: str, index: int, whole: bool) -> None:
        """`index` is that of the file's `Include`. One that is included inside a declaration is
        kept `whole`."""
        text = self.files[name].text
        self.flat.add(_line_directive(1, name))
        for start, end, is_kept, event in self._stretches(name, whole):
            if isinstance(event, Edit):
                self.flat.add(event.text.encode(), Place(name, start))
            elif event is not None:
                self._directive(name, index, event, is_kept)
            elif is_kept:
                self.flat.add(text[start:end], Place(name, start))
            else:
                *lines, indent = text[start:end].split(b"\n")
                self.flat.add(b"\n" * len(lines) + b" " * len(indent))
        self.flat.add(b"\n")

    def _stretches(self, name: str, whole: bool) -> Iterator[tuple[int, int, bool, Any]]:
        """The file in order: its directives, the edits' texts, and the code between them."""
        file, edits = self.files[name], self.edits.get(name, ())
        changes: Counter[int] = Counter({0: whole, len(file.text): 0})
        for start, end in self.kept.get(name, ()):
            changes.update({start: 1})
            changes.update({end: -1})
        for edit in edits:  # far more than there are kept ranges around any place
            changes.update({edit.start: -len(file.text)})
            changes.update({edit.end: len(file.text)})
        directives = {d.start(1): d for d in file.directives}
        changes.update(dict.fromkeys([*directives, *(d.end(1) for d in file.directives)], 0))
        texts: dict[int, list[Edit]] = {}
        for edit in edits:
            texts.setdefault(edit.start, []).append(edit)
        offsets, depth = sorted(changes), 0
        for start, end in zip(offsets, [*offsets[1:], offsets[-1]], strict=True):
            depth += changes[start]
            yield from ((start, start, True, edit) for edit in texts.get(start, ()))
            yield start, end, depth > 0, directives.get(start)

    def _directive(self, name: str, index: int, directive: re.Match[bytes], is_kept: bool) -> None:
        text, place = directive[1], Place(name, directive.start(1))
        if directive[2] in (b"include", b"include_next"):
            self._include(place, index, text, is_kept)
        elif directive[2] != b"pragma" or is_kept or _LASTING_PRAGMA.match(text):
            self.flat.add(_HAS_INCLUDE.sub(partial(self._has_include, name, index), text), place)
            return
        self.flat.add(b"\n" * text.count(b"\n"))

    def _has_include(self, name: str, index: int, found: re.Match[bytes]) -> bytes:
        """Its value, as the later stages have no folders to look in."""
        given = self.files.macros.get(found[1], found[1]).strip().decode(errors="replace")
        if not re.fullmatch(r'".*"|<.*>', given):
            return found[0]
        quoted, spelling = given[0] == '"', given[1:-1]
        folders = [Path(name).parent] * quoted + self.files._folders
        path = next(filter(Path.is_file, (folder / spelling for folder in folders)), None)
        digest = hashlib.sha256(path.read_bytes()).hexdigest() if path else None
        self.flat.includes.append(Include(index, spelling, quoted, digest))
        exists = path or (preludes.folder() / spelling).is_file()
        return (b"1" if exists else b"0").ljust(len(found[0]))

    def _include(self, place: Place, index: int, text: bytes, whole: bool) -> None:
        flat, cursor = self.flat, self.files._inclusions.get(place)
        if cursor is None:
            return  # it is in a branch that is switched off
        quoted, spelling, line = b'"' in text, cursor.spelling, cursor.location.line
        try:
            found = cursor.get_included_file().name
        except AssertionError:  # the binding's way of saying that there is none
            found = None
        found = found if found and libclang.is_users(found) else None
        digest = found and hashlib.sha256(Path(found).read_bytes()).hexdigest()
        flat.includes.append(Include(index, spelling, quoted, digest))
        if found is None and _TORCH.match(spelling):
            flat.add(f"#define {FOR_TORCH}".encode())
        elif found is None and not _FOREIGN.match(spelling):
            flat.missing += [f"{place.file}:{line}: '{spelling}'"] * quoted
            flat.skipped += [spelling] * (not quoted)
        elif found and self.entries[place.file, line] > 0:  # else it has a guard, and was read
            self.entries[place.file, line] -= 1
            self.write(found, len(flat.includes) - 1, whole)
            flat.add(_line_directive(line, place.file))


def _without_comment(token: re.Match[bytes]) -> bytes:
    """A line break in a comment does not end a directive, so it is escaped."""
    if not (text := token["comment"]):
        return token[0]
    start = token.string.rfind(b"\n", 0, token.start()) + 1
    in_directive = token.string[start : token.start()].lstrip().startswith(b"#")
    in_directive |= token.string[:start].endswith((b"\\\n", b"\\\r\n")) if b"\n" in text else False
    *lines, last = (b" " * len(line) for line in text.split(b"\n"))
    return b"\n".join([*(x[:-1] + b"\\" if x and in_directive else x for x in lines), last])


def _short(path: str) -> str:
    """The name alone, so that a cache can move to another machine."""
    return re.sub(r"[^ -~]", "_", Path(path).name)


def _line_directive(number: int, path: str) -> bytes:
    return f"#line {number} {json.dumps(_short(path))}\n".encode()
