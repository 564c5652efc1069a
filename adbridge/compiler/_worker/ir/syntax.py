"""The words of LLVM IR: names, brackets, and the insides of types and constants."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache

NAME = r'[%@](?:[-\w.$]+|"[^"]*")'
_NAME = re.compile(NAME)
_PLAIN = re.compile(r"[-\w.$]+")
_WORD = re.compile(rf'{NAME}|c?"[^"]*"|[-+\w.]+')
_DELIMITER = re.compile(r'"[^"]*"|[(\[<{]|[)\]>}]|[, ]')
_NESTS = re.compile(r'[(\[<{"]')
_SEQUENCE = re.compile(r"[<\[](\d+) x (.*)[>\]]")
_OVERLOADS = re.compile(r"(\.(v\d+)?(b?f|i|p)\d+)*$")


def split(text: str, separator: str = ",") -> list[str]:
    """At the separators that lie outside brackets and quotes."""
    if not _NESTS.search(text):
        return [part for part in map(str.strip, text.split(separator)) if part]
    parts, start, depth = [], 0, 0
    for token in _DELIMITER.finditer(text):
        mark = token[0]
        if mark == separator and not depth:
            parts.append(text[start : token.start()].strip())
            start = token.end()
        elif mark in "([<{":
            depth += 1
        elif mark in ")]>}":
            depth -= 1
    return [part for part in [*parts, text[start:].strip()] if part]


def names_in(text: str) -> list[str]:
    """Each `%local` and `@global`."""
    return _NAME.findall(text)


def words_in(text: str) -> list[str]:
    return _WORD.findall(text)


def map_words(text: str, change: Callable[[str], str]) -> str:
    """A type or a constant with each name, keyword and number changed."""
    return _WORD.sub(lambda word: change(word[0]), text)


def plain_name(name: str) -> str:
    """Without its `%` or `@`, and without quotes."""
    return name[1:].strip('"')


def symbol(name: str) -> str:
    """The reverse of `plain_name`, for a global."""
    return f"@{name}" if _PLAIN.fullmatch(name) else f'@"{name}"'


def derived_name(name: str, suffix: str) -> str:
    """A local name that no other local name gives with the same suffix."""
    return f'%"{plain_name(name)} {suffix}"'


@cache
def sequence_parts(kind: str) -> tuple[int, str] | None:
    """The length and the element type of a vector or an array type."""
    found = _SEQUENCE.fullmatch(kind)
    return (int(found[1]), found[2]) if found else None


@cache
def llvm_intrinsic(callee: str) -> str | None:
    """ "fptosi.sat" for "llvm.fptosi.sat.i32.f32"; `None` for a function that is not LLVM's."""
    return _OVERLOADS.sub("", callee[5:]) if callee.startswith("llvm.") else None
