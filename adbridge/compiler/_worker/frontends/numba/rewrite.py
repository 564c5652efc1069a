"""Takes out of Numba's IR what only NVIDIA's compiler knows.

This edits text, as today's LLVM would not parse those intrinsics. Numba writes one instruction to
a line, quotes every name, and has typed pointers.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir.parser import c_string, node_fields
from ...thread import ASSERTION_FAILED
from ...toolchain import cpp
from . import shims

OWN_FILE = "<adbridge>/Numba/"
"""A shim stands in this folder, at the Python line that first needs it."""
_DECLARATIONS = f"""declare i32 @printf(ptr, ...)
declare void @{ASSERTION_FAILED}(ptr) nounwind
@adbridge.raises = private constant [23 x i8] c"it raises an exception\\00"
"""
_NAME = r'%"[^"]*"'
_OPERAND = rf'(\w+\**) +({_NAME}|[^,\s"]+)(?:, |$)'
_CALL = re.compile(
    rf'\s*(?:(?P<name>{_NAME}) = )?call (?P<type>[^@"]+?) '
    r'(?:@"(?P<callee>[^"]*)"|asm +(?:sideeffect )?"(?P<ptx>[^"]*)", "(?P<constraints>[^"]*)")'
    r"\((?P<operands>.*)\)"
)
_SHARED = re.compile(r'^(@"[^"]*") = (external )?addrspace\(3\)', re.M)
_FAST = re.compile(
    r"\b(f(?:add|sub|mul|div|rem|neg|cmp)|call)(?: (?:fast|n\w{2,3}|arcp|afn|contract|reassoc))+ "
)
"""With these flags, LLVM would drop the tests for NaN that a derivative has."""


class Rewritten(NamedTuple):
    module: str
    shims: str
    """CUDA C++, with the functions that it calls."""


def rewritten(module: str) -> Rewritten:
    return _Rewriter(module).result()


class _Rewriter:
    def __init__(self, module: str) -> None:
        self._shared = {name for name, _ in _SHARED.findall(module)}
        module = _SHARED.sub(lambda x: f"{x[1]} = {x[2] or ''}thread_local", module)  # as in C++
        self._module = _FAST.sub(r"\1 ", re.sub(r" addrspace\(\d\)", "", module))
        self._nodes = dict(re.findall(r"^(!\d+) = (.*)", module, re.M))
        self._known: dict[str, str] = {}
        """What each value of this function is defined as."""
        self._shuffled: dict[str, str] = {}
        self._places: set[str] = set()
        self._shims: dict[tuple[str, ...], str] = {}
        self._definitions, self._declarations, self._position = list[str](), [_DECLARATIONS], ""
        self._count = 0

    def result(self) -> Rewritten:
        lines = []
        for line in self._module.splitlines():
            text, comma, position = line.partition(", !dbg ")
            self._position = position
            if text.startswith("declare") and '@"llvm.nvvm.' in text:
                continue
            if text.startswith("define"):
                self._known, self._shuffled, self._places = {}, {}, set()
            found = self._replaced(text) if text.startswith("  ") else None
            lines += [line] if found is None else [f"  {x}{comma}{position}" for x in found]
            name, _, value = text.strip().partition(" = ")
            self._known[name] = value.strip()
        return Rewritten("\n".join([*lines, *self._declarations]), "\n".join(self._definitions))

    def _fresh(self) -> str:
        self._count += 1
        return f'%"adbridge.{self._count}"'

    def _operand(self, name: str, pattern: str) -> re.Match[str] | None:
        return re.match(pattern, self._known.get(name, ""))

    def _replaced(self, text: str) -> list[str] | None:
        name, _, value = text.strip().partition(" = ")
        if call := _CALL.match(text):
            return self._call(call)
        if re.fullmatch(r"ret i32 [1-9]\d*", name):  # the status of an exception
            return [f"call void @{ASSERTION_FAILED}(ptr @adbridge.raises)", name]
        if value.startswith("addrspacecast"):
            if (array := re.search(r'@"[^"]*"', value)) and array[0] in self._shared:
                return [f"{name} = call ptr @llvm.threadlocal.address.p0(ptr {array[0]})"]
            return [text.replace("addrspacecast", "bitcast")]
        if found := re.match(r"select +(i(?!1 )\d+ [^,]+), (.*)", value):  # cuda.selp of an integer
            truth = self._fresh()
            return [f"{truth} = icmp ne {found[1]}, 0", f"{name} = select i1 {truth}, {found[2]}"]
        if not_negative := self._not_negative(name, value):
            return [f"{name} = {not_negative}"]
        if found := re.match(rf"inttoptr i64 ({_NAME}) to (.*\*)", value):
            return self._offset_pointer(name, *found.groups())
        return None

    def _not_negative(self, name: str, value: str) -> str:
        """A thread's place in the grid, in a form from which LLVM can tell its sign. It then drops
        the tests for an index that counts from the end."""
        widened = re.match(rf"sext i32 ({_NAME}) to i64", value)
        if widened and "ptx.sreg." in self._known.get(widened[1], ""):
            self._places.add(name)
            return value.replace("sext", "zext")
        found = re.match(rf"(add|mul) i64 ({_NAME}), ({_NAME})", value)
        if found and {found[2], found[3]} <= self._places:
            self._places.add(name)
            return f"{found[1]} nsw i64 {found[2]}, {found[3]}"
        return ""

    def _offset_pointer(self, name: str, address: str, kind: str) -> list[str] | None:
        """Numba adds bytes to a pointer as an integer, which would hide its array."""
        total = self._operand(address, rf"add (?:nsw )?i64 ({_NAME}), (.*)")
        if not (total and (start := self._operand(total[1], rf"ptrtoint .*\* ({_NAME}) to i64"))):
            return None
        return [f"{name} = getelementptr i8, ptr {start[1]}, i64 {total[2]}"]

    def _call(self, call: re.Match[str]) -> list[str] | None:
        if not re.fullmatch(rf"(?:{_OPERAND})*", call["operands"]):  # a struct, so no intrinsic's
            return None
        typed = re.findall(_OPERAND, call["operands"])
        name, kind, values = call["name"], call["type"], [value for _, value in typed]
        if call["callee"] == "vprintf":
            return [*self._printing(name, *values)]
        is_pair = kind == "{i32, i1}"
        result = "i32" if is_pair else kind
        if not all(map(shims.c_type, [result, *(x for x, _ in typed)])):
            return None
        if call["ptx"] is not None:
            body: str | None = shims.inline_ptx(
                call["ptx"], call["constraints"], shims.c_type(result) or ""
            )
        else:
            body = shims.intrinsic(call["callee"], values)
        if not body:
            return None
        if not is_pair:
            return [f"{name} = " * bool(name) + self._shim(result, body, typed)]
        word, truth, first = self._fresh(), self._fresh(), self._fresh()
        is_shuffle = call["callee"].startswith("llvm.nvvm.shfl")
        of_floats = [*self._float_shuffle(word, body, typed)] if is_shuffle else []
        return [
            *(of_floats or [f"{word} = {self._shim(result, body, typed)}"]),
            f"{truth} = icmp ne i32 {word}, 0",
            f"{first} = insertvalue {kind} undef, i32 {word}, 0",
            f"{name} = insertvalue {kind} {first}, i1 {truth}, 1",
        ]

    def _float_shuffle(self, word: str, body: str, typed: list[tuple[str, str]]) -> Iterator[str]:
        """Numba shuffles a float as one or two words. Here the float itself moves, so that it has
        a derivative, and the optimiser then drops the words."""
        bits, shift = typed[2][1], 0
        if found := self._operand(bits, rf"trunc i64 ({_NAME}) to i32"):
            high = self._operand(bits := found[1], rf"lshr i64 ({_NAME}), 32")
            bits, shift = (high[1], 32) if high else (bits, 0)
        if not (source := self._operand(bits, r"bitcast (float|double) (\S+) to (i\d+)")):
            return
        kind, value, integer = source.groups()
        given = [*typed[:2], (kind, value), *typed[3:]]
        if not shift:  # the low word comes first
            self._shuffled[bits] = moved = self._fresh()
            yield f"{moved} = {self._shim(kind, body, given)}"
        cast, part = self._fresh(), self._fresh()
        yield f"{cast} = bitcast {kind} {self._shuffled[bits]} to {integer}"
        yield f"{part} = lshr {integer} {cast}, {shift}"
        yield f"{word} = {'trunc' if integer == 'i64' else 'bitcast'} {integer} {part} to i32"

    def _printing(self, name: str, text: str, buffer: str) -> Iterator[str]:
        """Its arguments come in a struct."""
        struct = self._operand(buffer, rf"bitcast (\{{(.*)\}})\* ({_NAME})")
        assert struct, buffer
        given = [f"ptr {text}"]
        for i, kind in enumerate(filter(None, struct[2].split(", "))):
            place, value = self._fresh(), self._fresh()
            yield f"{place} = getelementptr {struct[1]}, ptr {struct[3]}, i32 0, i32 {i}"
            yield f"{value} = load {kind}, ptr {place}"
            given.append(f"{kind} {value}")
        yield f"{name} = call i32 (ptr, ...) @printf({', '.join(given)})"

    def _shim(self, result: str, body: str, typed: Sequence[tuple[str, str]] = ()) -> str:
        """A call of a function that gives the `body`."""
        kinds = [kind for kind, _ in typed]
        if (key := (result, body, *kinds)) not in self._shims:
            name = self._shims[key] = f"adbridge_shim{len(self._shims)}"
            parameters = ", ".join(f"{shims.c_type(kind)} p{i}" for i, kind in enumerate(kinds))
            head = f'extern "C" {(to := shims.c_type(result))} {name}({parameters})'
            self._definitions += [self._line(), f"{head} {{ return ({to})({body}); }}"]
            self._declarations.append(f"declare {result} @{name}({', '.join(kinds)})")
        return f"call {result} @{self._shims[key]}({', '.join(map(' '.join, typed))})"

    def _line(self) -> str:
        def field(node: str, name: str) -> str:
            return node_fields(self._nodes.get(node, "")).get(name, "")

        escaped = field(field(field(self._position, "scope"), "file"), "filename")
        file = c_string(f'c"{escaped}"') or ""
        line = int(field(self._position, "line") or 0) or 1
        return f"#line {line} {cpp.string_literal(OWN_FILE + file)}"
