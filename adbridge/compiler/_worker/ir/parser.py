"""Reads what LLVM prints, and what passes write."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from ..._abi.dtypes import FLOATS
from .nodes import (
    BINARY,
    CASTS,
    COMPARISONS,
    FIELDS,
    INLINE_ASSEMBLY,
    Global,
    Instruction,
    Parameter,
    Value,
)
from .syntax import NAME, names_in, plain_name, sequence_parts, split

Blocks = dict[str, list[Instruction]]
_LINE = re.compile(rf"(?:({NAME}) = )?(?:(?:tail|notail|musttail) )?(\w+) ?(.*)")
_LABEL = re.compile(r'([-\w.$]+|"[^"]*"):(?: |$)')
_ATTACHED = re.compile(r", ![\w.]+ !")
_TYPE_START = re.compile(
    rf"(void|ptr|i\d+|{'|'.join(FLOATS)}|bfloat|x86_fp80|fp128|token|metadata|label)$|[%<\[{{]"
)
_VALUE_START = re.compile(
    r'[-%@<\[{!\d]|c"|(true|false|null|none|undef|poison|zeroinitializer|getelementptr|splat'
    r"|add|sub|xor|trunc|bitcast|addrspacecast|\w+to\w+)$"
)
_ORDERING = re.compile(
    r'( syncscope\("[^"]*"\))?( (unordered|monotonic|acquire|release|acq_rel|seq_cst))+$'
)
_CALLEE = re.compile(rf'({NAME}|"[^"]*")\(')
_CALLED = re.compile(r'(@(?:[-\w.$]+|"[^"]*"))\(')
_CONTINUATIONS = "to label ", "cleanup", "catch ", "filter "
_OPTION = re.compile(r"align \d|addrspace\(|\d+$")
_TOP_LEVEL = re.compile(r"^(define .*)\{\n((?:.*\n)*?)\}$|^([^;\n].*)", re.M)
_FIELD = re.compile(r'(\w+): ("[^"]*"|[^,)]+)')
_HEADER_TRAILER = ("section", "partition", "comdat", "align", "gc", "prefix", "personality")
_LISTING_OPERANDS = frozenset(
    "select fneg freeze extractelement insertelement shufflevector extractvalue insertvalue store "
    "atomicrmw cmpxchg".split()
)


def _type_and_rest(words: list[str]) -> tuple[tuple[str, ...], str, list[str]]:
    """The words before the first type, that type, and the words after it."""
    at = next(i for i, word in enumerate(words) if _TYPE_START.match(word))
    end = at + 1 + (len(words) > at + 1 and words[at + 1].startswith("addrspace("))
    return tuple(words[:at]), " ".join(words[at:end]), words[end:]


@lru_cache(1 << 16)
def _flagged(text: str) -> tuple[tuple[str, ...], Value]:
    flags, kind, rest = _type_and_rest(split(text, " "))
    return flags, Value(kind, " ".join(rest))


def _value(text: str) -> Value:
    return _flagged(text)[1]


@lru_cache(1 << 16)
def _parameter(text: str) -> Parameter:
    """A function's parameter or a call's argument, whose attributes follow the type."""
    if text == "...":
        return Parameter(text)
    _, kind, rest = _type_and_rest(split(text, " "))
    starts = (i for i, word in enumerate(rest) if _VALUE_START.match(word))
    at = next((i for i in starts if not i or rest[i - 1] != "align"), len(rest))
    return Parameter(kind, " ".join(rest[at:]), " ".join(rest[:at]))


class _Field:
    """Parses its instruction's line when it is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, x: Any, owner: type) -> Any:
        known = vars(x)
        opcode, text, metadata = known["opcode"], known["_rest"], {}
        if _ATTACHED.search(text):
            parts = split(text)
            own = [part.split(" ", 1) for part in parts if part[0] == "!"]
            text, metadata = ", ".join(parts[: -len(own) or None]), {k[1:]: n for k, n in own}
        known.update(_DEFAULTS, **_fields(opcode, text), metadata=metadata)
        return known[self._name]


_DEFAULTS = {name: getattr(Instruction, name) for name in FIELDS if hasattr(Instruction, name)}
_LazyInstruction: Any = type(
    "Instruction", (Instruction,), {name: _Field(name) for name in FIELDS[2:]}
)
"""Most passes skip most instructions by their opcode alone, and parsing them all would slow every
compilation."""


def instruction(line: str, metadata: Mapping[str, str] | None = None) -> Instruction:
    """`metadata` replaces any in the line."""
    found = _LINE.fullmatch(line.strip())
    if found is None:
        raise ValueError(f"not an instruction: {line!r}")
    name, opcode, rest = found.groups("")
    x: Instruction = object.__new__(_LazyInstruction)
    printed = f"{name} = {opcode} {rest}" if name else f"{opcode} {rest}"
    vars(x).update(name=name, opcode=opcode, _rest=rest, _text=printed)
    if opcode != "call":
        vars(x)["callee"] = ""
    return x.but(metadata=metadata) if metadata else x


def instructions(*lines: str) -> list[Instruction]:
    return [instruction(line) for text in lines for line in text.splitlines()]


@lru_cache(1 << 16)
def _fields(opcode: str, text: str) -> dict[str, Any]:
    if opcode == "call":
        return _call(text)
    if opcode in CASTS:
        source, _, kind = text.rpartition(" to ")
        flags, value = _flagged(source)
        return {"type": kind, "operands": (value,), "flags": flags}
    parts = split(text)
    if opcode in BINARY or opcode in COMPARISONS:
        flags, first = _flagged(parts[0])
        pair = first, Value(first.type, parts[1])
        if opcode in BINARY:
            return {"type": first.type, "operands": pair, "flags": flags}
        kind = _vector_like(first.type, "i1")
        return {"type": kind, "operands": pair, "flags": flags[:-1], "operation": flags[-1]}
    if opcode == "phi":
        *head, first_edge = split(parts[0], " ")
        flags, kind, _ = _type_and_rest(head)
        edges = [split(edge[1:-1]) for edge in (first_edge, *parts[1:])]
        values, labels = tuple(Value(kind, x) for x, _ in edges), tuple(b for _, b in edges)
        return {"type": kind, "operands": values, "flags": flags, "labels": labels}
    if opcode in ("br", "switch", "ret", "unreachable"):
        return _terminator(opcode, parts)
    if opcode in ("load", "alloca", "getelementptr") or opcode in _LISTING_OPERANDS:
        return _listing(opcode, parts)
    return _unknown(text)


def _vector_like(kind: str, element: str) -> str:
    parts = sequence_parts(kind)
    return f"<{parts[0]} x {element}>" if parts else element


def _terminator(opcode: str, parts: list[str]) -> dict[str, Any]:
    if opcode == "switch":
        *default, cases = split(parts[1], " ")
        words = split(cases[1:-1].replace(", label ", " label "), " ")
        pairs = (" ".join(words[i : i + 2]) for i in range(0, len(words), 2))
        parts = [parts[0], " ".join(default), *pairs]
    values = [_value(part) for part in parts if part != "void"]
    return {
        "type": "void",
        "operands": tuple(x for x in values if x.type != "label"),
        "labels": tuple(x.name for x in values if x.type == "label"),
    }


def _listing(opcode: str, parts: list[str]) -> dict[str, Any]:
    """An instruction that lists its operands, each with its type."""
    count = len(parts)
    while _OPTION.match(parts[count - 1]):
        count -= 1
    fields: dict[str, Any] = {"options": tuple(parts[count:])}
    parts = parts[:count]
    if ordering := _ORDERING.search(parts[-1]):
        fields["ordering"], parts[-1] = ordering[0].strip(), parts[-1][: ordering.start()]
    flags, first = _flagged(parts[0])
    operands = (first, *map(_value, parts[1:]))
    if opcode == "atomicrmw":
        flags, fields["operation"] = flags[:-1], flags[-1]
    if opcode == "getelementptr":
        kind, fields["element"], operands = "ptr", first.type, operands[1:]
    elif opcode in ("load", "alloca"):
        kind, operands = first.type, operands[1:]
    else:
        kind = _result_type(opcode, operands, fields["options"])
    return fields | {"type": kind, "operands": operands, "flags": flags}


def _result_type(opcode: str, operands: tuple[Value, ...], indices: tuple[str, ...]) -> str:
    kind = operands[opcode in ("select", "atomicrmw", "cmpxchg")].type
    if opcode in ("extractelement", "shufflevector") and (parts := sequence_parts(kind)):
        return parts[1] if opcode == "extractelement" else _vector_like(operands[2].type, parts[1])
    for index in indices if opcode == "extractvalue" else ():
        if parts := sequence_parts(kind):
            kind = parts[1]
        elif kind[0] == "{":  # a named struct stays as it is: its fields are not known here
            kind = split(kind[1:-1])[int(index)]
    return kind


def _call(text: str) -> dict[str, Any]:
    words = split(text, " ")
    called = [(i, found) for i, word in enumerate(words) if (found := _CALLEE.match(word))]
    if not called:  # of a constant, such as null
        return _unknown(text)
    at, found = called[-1]
    flags, kind, between = _type_and_rest(words[:at])
    arguments = [_parameter(part) for part in split(words[at][found.end() : -1])]
    fields = {
        "type": kind,
        "operands": tuple(Value(x.type, x.name) for x in arguments),
        "operand_attributes": tuple(x.attributes for x in arguments),
        "flags": flags,
        "callee": found[1] if found[1][0] == "%" else plain_name(found[1]),
        "element": between.pop(0) if between and between[0][0] == "(" else "",
        "attributes": tuple(words[at + 1 :]),
    }
    if between:
        fields |= {"callee": INLINE_ASSEMBLY, "verbatim": " ".join([*between, found[1]])}
    return fields


def _unknown(text: str) -> dict[str, Any]:
    """It can be renamed and printed. The verifier refuses it in a derivative."""
    labels = tuple(re.findall(rf"label ({NAME})", text))
    used = tuple(Value("", name) for name in names_in(text) if name not in labels)
    return {"type": "void", "operands": used, "labels": labels, "verbatim": text}


def label_of(line: str) -> str | None:
    """The block that this line begins, if it is a label."""
    found = _LABEL.match(line)
    return f"%{found[1]}" if found else None


def _statements(body: str) -> list[str]:
    """Its lines; but one that goes on, as a switch does, is joined with the rest."""
    found: list[str] = []
    is_open = False
    for line in map(str.strip, body.split("\n")):
        if not line or line[0] in ";#":
            continue
        if is_open or (line.startswith(_CONTINUATIONS) and not label_of(line)):
            found[-1] += f" {line}"
        else:
            found.append(line)
        is_open = line[-1] in "([," or (is_open and line[0] != "]" and line[-1] != ")")
    return found


def blocks(body: str) -> Blocks:
    """Every value and every block must have a name."""
    found: Blocks = {}
    for line in _statements(body):
        if ":" in line and (label := label_of(line)):
            block = found[label] = []
        else:
            block.append(instruction(line))
    return found


@lru_cache(1 << 10)
def callees(body: str) -> frozenset[str]:
    """The functions that it calls. This is much quicker than parsing it."""
    return frozenset(map(plain_name, _CALLED.findall(body)))


def highest_number(body: str, prefix: str) -> int:
    """Among the names that contain `prefix` and then a number."""
    return max(map(int, re.findall(rf"{re.escape(prefix)}(\d+)", body)), default=0)


class Header(NamedTuple):
    """The first line of a function."""

    name: str
    qualifiers: tuple[str, ...]
    """Its linkage, calling convention and return attributes."""
    result: str
    parameters: tuple[Parameter, ...]
    attributes: tuple[str, ...]
    trailer: tuple[str, ...]
    """Its alignment, section and the like."""
    metadata: tuple[tuple[str, str], ...]


@lru_cache(1 << 12)
def header(line: str) -> Header:
    words, metadata = split(line, " ")[1:], []
    while at := [i for i, word in enumerate(words) if word[0] == "!"][:1]:
        metadata.append((words.pop(at[0])[1:], words.pop(at[0])))
    start, found = next(
        (i, m) for i, w in enumerate(words) if w[0] == "@" and (m := _CALLEE.match(w))
    )
    qualifiers, result, _ = _type_and_rest(words[:start])
    parameters = tuple(map(_parameter, split(words[start][found.end() : -1])))
    after = words[start + 1 :]
    end = next((i for i, w in enumerate(after) if w.partition("(")[0] in _HEADER_TRAILER), None)
    attributes, trailer = tuple(after[:end]), tuple(after[end:] if end is not None else ())
    name = plain_name(found[1])
    return Header(name, qualifiers, result, parameters, attributes, trailer, tuple(metadata))


def global_variable(name: str, text: str) -> Global:
    first, *options = split(text)
    words = split(first, " ")
    at = next(i for i, word in enumerate(words) if word in ("global", "constant", "alias"))
    _, kind, rest = _type_and_rest(words[at + 1 :])
    return Global(name, tuple(words[:at]), words[at], kind, " ".join(rest), tuple(options))


def top_level(text: str) -> Iterator[tuple[str, str | None]]:
    """Each line of a module with `None`, or each definition's first line with its body."""
    for found in _TOP_LEVEL.finditer(text):
        yield (found[3], None) if found[3] else (found[1], found[2])


def attribute_group(text: str) -> list[str]:
    return split(text.strip()[1:-1], " ")


def node_items(text: str) -> list[str]:
    """Of a metadata tuple, `!{...}`. A string comes without its marks, and a number without its
    type."""
    items = split(text[text.index("{") + 1 : -1])
    return [x[2:-1] if x.startswith('!"') else x if x[0] == "!" else x.split()[-1] for x in items]


def node_fields(text: str) -> dict[str, str]:
    """Of a debug record, such as `!DILocation(line: 3, scope: !7)`."""
    return {name: value.strip('"') for name, value in _FIELD.findall(text)}


def c_bytes(constant: str) -> bytes:
    """All the bytes of `c"text\\00"`."""
    escaped = constant[2:-1].replace("\\\\", "\\5C").replace("%", "\\25").replace("\\", "%")
    return unquote_to_bytes(escaped)


def c_string(constant: str) -> str | None:
    """The text of `c"text\\00"`."""
    if not constant.startswith('c"'):
        return None
    return c_bytes(constant).decode(errors="replace").partition("\0")[0]
