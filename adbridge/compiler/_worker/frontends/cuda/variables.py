"""A `__constant__` or `__device__` variable that only the host gives a value is a parameter."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from clang.cindex import CursorKind, TypeKind

from ...._abi.refusals import Refusal
from . import libclang
from .device_code import Declaration, DeviceCode
from .files import Edit
from .libclang import is_marked

_SETS_SYMBOL = re.compile(
    rb"(?:MemcpyToSymbol\w*\s*\(|GetSymbolAddress\s*\([^,]*,|ModuleGetGlobal\w*\s*\((?:[^,]*,){3})"
    rb"([^,;]*)"
)
_DONOR = "adbridge_declared"


def _variables(declaration: Declaration) -> list[Any]:
    found = (c for c in declaration.cursors if c.kind == CursorKind.VAR_DECL)
    return [c for c in found if is_marked(c, "constant", "device") and not is_marked(c, "shared")]


def from_host(code: DeviceCode) -> list[Any]:
    """Those that the kept code uses, and that have no initialiser or that host code may set."""
    kept = [d for d in code.kept if not d.is_dropped]
    used = {r.get_usr() for d in kept for r in d.references if r.kind == CursorKind.VAR_DECL}
    found = [c for d in code.declarations if d in kept for c in _variables(d)]
    found = [c for c in found if c.get_usr() in used]
    if not found:
        return []
    initialised = {c.get_usr() for c in found if libclang.has_initialiser(c)}
    changed = set_by_host(code)
    first = {c.get_usr(): c for c in reversed(found)}
    return [
        c
        for c in found
        if first[c.get_usr()] == c
        if c.get_usr() not in initialised or (c.spelling in changed and not _is_constant(c))
    ]


def _is_constant(variable: Any) -> bool:
    return bool(variable.type.get_canonical().is_const_qualified())


def set_by_host(code: DeviceCode) -> set[str]:
    """By their names in the text, since host code does not parse without its headers."""
    texts = (code.files[name].text for name in code.files.names)
    targets = [code.words(target) for text in texts for target in _SETS_SYMBOL.findall(text)]
    marked = {c.spelling for d in code.declarations for c in _variables(d)}
    words = {word for target in targets for word in target}
    if not all(target & marked for target in targets):  # it is passed to a helper or a macro
        for declaration in code.declarations:
            if not any(is_marked(c, "global", "device", "constant") for c in declaration.cursors):
                words |= code.words(code.text_of(declaration))
    return words & marked


def redeclare(code: DeviceCode, variables: Sequence[Any]) -> None:
    """Declare these as variables that the entry point sets, and undo that for any others. The
    original declaration moves to a namespace of its own, where it only lends its type."""
    chosen = {c.get_usr() for c in variables}
    undeclared = set(chosen)
    for number, declaration in enumerate(d for d in code.declarations if d in code.kept):
        declaration.edits = [edit for edit in declaration.edits if _DONOR not in edit.text]
        if declaration.is_dropped or not any(
            c.get_usr() in chosen for c in _variables(declaration)
        ):
            continue
        donor, lines = f"{_DONOR}{number}", [";}"]
        for cursor in declaration.cursors:
            usr, name = cursor.get_usr(), cursor.spelling
            if usr not in chosen and name.isidentifier():
                lines.append(f"using {donor}::{name};")
            elif usr in undeclared:
                kind = f"adbridge::Variable<decltype({donor}::{name})>::type"
                lines.append(f"ADBRIDGE_VARIABLE {kind} {name};")
                undeclared.remove(usr)
        start, end = declaration.start, declaration.end
        declaration.edits += [
            Edit(start, start, f"namespace {donor} {{"),
            Edit(end, end, f"{' '.join(lines)} namespace {donor} {{}}"),
        ]


def refuse_sizes(code: DeviceCode, variables: Sequence[Any]) -> None:
    """An array becomes a pointer, which would change its `sizeof`."""
    arrays = {
        c.get_usr() for c in variables if c.type.get_canonical().kind == TypeKind.CONSTANTARRAY
    }
    for operand in _measured(code) if arrays else ():
        if operand.referenced is not None and operand.referenced.get_usr() in arrays:
            place = code.files.place(operand.location)
            raise Refusal(
                f"{code.files.position(place)[0] if place else ''}: '{operand.spelling}' becomes a "
                "parameter, so sizeof cannot measure it. Use the constant that gives its length."
            )


def _measured(code: DeviceCode) -> Iterator[Any]:
    for cursor in (c for d in code.kept if not d.is_dropped for c in d.cursors):
        for operand in libclang.descendants(cursor, CursorKind.CXX_UNARY_EXPR):
            while inner := libclang.children(operand, CursorKind.PAREN_EXPR):
                operand = inner[0]
            yield from libclang.children(operand, CursorKind.DECL_REF_EXPR)
