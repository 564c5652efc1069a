"""Fits PTX to one launch, by choosing the form of the lines that _abi/marks.py describes.

That needs no compiler of ours, so one entry in the cache serves launches of every size.
"""

from __future__ import annotations

import enum
import re
from typing import NamedTuple

from .._abi import marks
from .._abi.jobs import Code

_SUM = r"red\.\S+\.(?P<float>f\d+) (?P<to>\[\S+\]), (?P<term>\S+);"
_EXCHANGE = r"atom\.\S+\.(?P<bits>b\d+) (?P<old>\S+), (?P<at>\[\S+\]), (?P<new>\S+);"
_MARKED = re.compile(rf"(?:{_SUM}|{_EXCHANGE}) {marks.SLOT}(?P<slot>\d+)")
_PARAMETERS = re.compile(r"\.entry \w+\([^)]*\)")


class Form(enum.Enum):
    """Of a slot's atomics. The value has what replaces a sum, and what replaces an exchange."""

    PLAIN = (
        "{{ .reg .{float} t; ld.global.{float} t, {to}; add.{float} t, t, {term}; "
        "st.global.{float} {to}, t; }}",
        "{{ .reg .{bits} t; ld.global.{bits} t, {at}; st.global.{bits} {at}, {new}; "
        "mov.{bits} {old}, t; }}",
    )
    """No two threads come to one element."""
    READ_ONLY = None, "ld.global.{bits} {old}, {at};"
    """Each element of this cotangent is taken once, so it need not be zeroed behind that."""
    ABSENT = "", "mov.{bits} {old}, 0;"
    """A gradient that nobody wants, or a cotangent of zeros."""


class Fit(NamedTuple):
    threads: int
    """The most in a block. The assembler limits the registers to suit."""
    forms: frozenset[tuple[int, Form]] = frozenset()
    is_tagged: bool = False
    storage_is_known: bool = False


def fitted(code: Code, fit: Fit) -> bytes:
    forms = dict(fit.forms)

    def chosen(line: re.Match[str]) -> str:
        if not (form := forms.get(int(line["slot"]))):
            return line[0]
        text: str = form.value[line["float"] is None]
        return text.format_map(line.groupdict())

    text = _MARKED.sub(chosen, (code.tagged_ptx if fit.is_tagged else code.binary).decode())
    if fit.storage_is_known:
        text = re.sub(f".*{marks.IF_STORAGE_MAY_RUN_OUT}", "", text)
    return _PARAMETERS.sub(rf"\g<0>\n.maxntid {fit.threads}, 1, 1", text).encode()
