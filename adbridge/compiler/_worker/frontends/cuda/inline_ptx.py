"""Inline PTX that is one plain instruction, as the C++ that does the same.

Any other `asm` stays, and include/cuda/inline_ptx.h makes it an error to reach.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

_START = re.compile(r'"(?:\\.|[^"\\\n])*"|\b(_*asm_*)(?:\s|\\\n)*(?:_*volatile_*(?:\s|\\\n)*)?\(')
_TOKEN = re.compile(r'"(?:\\.|[^"\\\n])*"|[():,]')
_INSTRUCTION = re.compile(r"\{?\s*([\w.:]+)\s+([^;]*?)\s*;?\s*\}?")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+")

_REGISTERS = {"h": "unsigned short", "r": "unsigned", "l": "unsigned long", "n": "long"}
_REGISTERS |= {"f": "float", "d": "double"}
_FLOATS = {"f16": "__half", "bf16": "__nv_bfloat16", "f32": "float", "f64": "double"}
_TYPES = dict(_FLOATS)
for _bits, _name in (8, "char"), (16, "short"), (32, "int"), (64, "long"):
    _TYPES |= {f"s{_bits}": f"signed {_name}", **{f"{k}{_bits}": f"unsigned {_name}" for k in "ub"}}
_SPECIAL = {"laneid": "unsigned(adbridge::lane())", "lanemask_eq": "(1u << adbridge::lane())"}
_SPECIAL |= {
    "lanemask_lt": "((1u << adbridge::lane()) - 1)",
    "lanemask_le": "((2u << adbridge::lane()) - 1)",
    "lanemask_gt": "(~1u << adbridge::lane())",
    "lanemask_ge": "(~0u << adbridge::lane())",
}
_INDICES = {"tid": "threadIdx", "ntid": "blockDim", "ctaid": "blockIdx", "nctaid": "gridDim"}
_SPECIAL |= {f"{name}.{a}": f"{own}.{a}" for name, own in _INDICES.items() for a in "xyz"}

_DIRECTIONS = {"rm": "rd", "rp": "ru", "rz": "rz"}
_WHOLE = {"rni": "::rint", "rzi": "::trunc", "rmi": "::floor", "rpi": "::ceil"}
_OF_FLOATS = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}"},
    **dict.fromkeys(["fma", "mad"], "::fma({0}, {1}, {2})"),
    **{"neg": "-{0}", "abs": "::fabs({0})", "rcp": "1 / {0}", "copysign": "::copysign({1}, {0})"},
    **{"min": "::fmin({0}, {1})", "max": "::fmax({0}, {1})", "ex2": "::exp2({0})"},
    **{name: f"::{name}({{0}})" for name in ("sqrt", "rsqrt", "sin", "cos", "tanh")},
    "lg2": "::log2({0})",
}
_UNFUSED = {"add": "adbridge::add_rn({0}, {1})", "sub": "adbridge::add_rn({0}, -{1})"}
_UNFUSED |= {"mul": "adbridge::mul_rn({0}, {1})"}
_OF_INTEGERS = {  # by way of `0ul`, a signed sum wraps
    **{"add": "0ul + {0} + {1}", "sub": "0ul + {0} - {1}", "neg": "0ul - {0}"},
    **{"add.sat": "saturated<int>(0l + {0} + {1})", "sub.sat": "saturated<int>(0l + {0} - {1})"},
    **{"mul.lo": "1ul * {0} * {1}", "mad.lo": "1ul * {0} * {1} + {2}"},
    **{"mul.wide": "1ul * {0} * {1}", "mad.wide": "1ul * {0} * {1} + {2}"},
    **{"mul.hi": "high_half({0}, {1})", "mad.hi": "0ul + high_half({0}, {1}) + {2}"},
    **{"div": "{0} / {1}", "rem": "{0} % {1}", "min": "::min({0}, {1})", "max": "::max({0}, {1})"},
    "abs": "{0} < 0 ? 0ul - {0} : {0}",
    "sad": "({0} < {1} ? 0ul + {1} - {0} : 0ul + {0} - {1}) + {2}",
    **{"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}", "cnot": "!{0}"},
    **{"shl": "{0} << {1}", "shr": "{0} >> {1}", "popc": "__popcll({0})"},
    "clz": "__clzll({0}) - (64 - 8 * sizeof({0}))",
    "brev": "__brevll({0}) >> (64 - 8 * sizeof({0}))",
    "bfind": "63 - __clzll({0} < 0 ? ~{0} : {0})",
    **{"bfe": "field({0}, {1}, {2})", "bfi": "with_field({0}, {1}, {2}, {3})"},
    **{"lop3": "by_table({0}, {1}, {2}, {3})", "prmt": "permuted({0}, {1}, {2})"},
    **{f"shf.{side}.wrap": f"__funnelshift_{side}({{0}}, {{1}}, {{2}})" for side in "lr"},
    **{f"shf.{side}.clamp": f"__funnelshift_{side}c({{0}}, {{1}}, {{2}})" for side in "lr"},
}
_FIRST_COUNT = {"shl": 1, "shr": 1, "bfe": 1, "bfi": 2}
"""From this operand on, they count bits, and have 32 whatever the instruction's type."""
_HINTS = re.compile(r"global|nc|c[agsv]|lu|w[bt]|weak|L[12]::(?!cache_hint)\w+")


class _Unsupported(Exception):
    pass


class _Operand(NamedTuple):
    """One of the statement's."""

    constraint: str
    expression: str


def as_cpp(source: str) -> str:
    """Lines keep their numbers, and those of a macro their backslashes."""
    parts, done = [], 0
    for start in _START.finditer(source):
        if start[1] and start.start() >= done:
            with suppress(_Unsupported, LookupError, ValueError):
                (template, *sections), end = _sections(source, start.end())
                statement = _Statement(template, sections[:2]).translated()
                breaks = "".join(re.findall(r"\\?\r?\n", source[start.start() : end]))
                parts += [source[done : start.start()], statement, breaks]
                done = end
    return "".join([*parts, source[done:]])


def _sections(source: str, start: int) -> tuple[list[list[str]], int]:
    """The items between the colons, and the end of the closing bracket."""
    sections, depth = [list[str]()], 0
    for token in _TOKEN.finditer(source, start):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth < 0 or (not depth and token[0] in ",:"):
            item = re.sub(r"\\?\r?\n", " ", source[start : token.start()]).strip()
            sections[-1] += [item] * bool(item)
            sections += [[] for _ in range(token[0] == ":")]
            start = token.end()
        if depth < 0:
            return sections, start
    raise _Unsupported


def _match(pattern: str | re.Pattern[str], text: str) -> re.Match[str]:
    if not (found := re.fullmatch(pattern, text)):
        raise _Unsupported
    return found


class _Statement:
    def __init__(self, template: Sequence[str], sections: Sequence[Sequence[str]]) -> None:
        (literals,) = template
        _match(r'("[^"]*"\s*)+', literals)
        text = re.sub(r"\\[nt]", " ", "".join(re.findall(r'"([^"]*)"', literals)))
        opcode, listed = _match(_INSTRUCTION, text.strip()).groups()
        self.name: str = opcode.partition(".")[0]
        self.words: list[str] = opcode.split(".")[1:]
        self.operands: list[str] = _OPERAND.findall(listed)
        items = (_match(r'"[=+]?(\w)"\s*(\(.*\))', item) for side in sections for item in side)
        self.given = [_Operand(*item.groups()) for item in items]
        self.inputs: dict[int, str] = {}
        """Each is evaluated once, into a variable."""

    def translated(self) -> str:
        """As one expression."""
        makers = {"ld": self._load, "st": self._store, "mov": self._move, "cvt": self._convert}
        steps = [*makers.get(self.name, self._compute)()]
        declared = (f"const auto adbridge_{n} = {value}" for n, value in self.inputs.items())
        return f"[&] {{ using namespace adbridge::ptx; {'; '.join([*declared, *steps])}; }}()"

    def _read(self, operand: str, kind: str) -> str:
        if found := re.fullmatch(r"%(\d+)", operand):
            constraint, expression = self.given[number := int(found[1])]
            is_float = constraint in "fd"
            self.inputs[number] = f"{_REGISTERS[constraint] * is_float}{expression}"
            return f"as<{kind}>(adbridge_{number})"
        if operand[0] == "%":
            return f"as<{kind}>({_SPECIAL[operand.lstrip('%')]})"
        if found := re.fullmatch(r"0([fFdD])([\da-fA-F]+)", operand):
            return f"as<{kind}>(0x{found[2]}{'u' if found[1] in 'fF' else 'ul'})"
        return f"({kind})({_match(r'-?(0[xX])?[0-9a-fA-F.]+U?', operand)[0]})"

    def _write(self, operand: str, kind: str, value: str) -> str:
        target = self.given[int(_match(r"%(\d+)", operand)[1])]
        return f"set({target.expression}, ({kind})({value}))"

    def _moved_type(self, operand: str) -> str:
        """Bits that come from a float or go to one stay a float, and so keep their derivative."""
        kind, found = self.words[-1], re.fullmatch(r"%(\d+)", operand)
        own = self.given[int(found[1])].constraint if found else ""
        return _REGISTERS[own] if (own, kind[1:]) in (("f", "32"), ("d", "64")) else _TYPES[kind]

    def _elements(self, registers: str, address: str) -> Iterator[tuple[str, str, str]]:
        """Each register with its type and its place in memory."""
        words = [w for w in self.words[:-1] if not _HINTS.fullmatch(w) and w not in ("v2", "v4")]
        if words not in ([], ["volatile"]):
            raise _Unsupported
        base, offset = _match(r"\[\s*(%\d+)\s*(\+\s*-?\w+)?\s*\]", address).groups("")
        start = f"({self._read(base, 'const char*')}{offset})"
        for i, register in enumerate(re.findall(r"[^{},\s]+", registers)):
            kind = self._moved_type(register)
            yield register, kind, f"(({' '.join([*words, kind])}*){start})[{i}]"

    def _load(self) -> Iterator[str]:
        for register, kind, place in self._elements(*self.operands):
            yield self._write(register, kind, place)

    def _store(self) -> Iterator[str]:
        for register, kind, place in self._elements(*self.operands[::-1]):
            yield f"{place} = {self._read(register, kind)}"

    def _move(self) -> Iterator[str]:
        (target, source), (word,) = self.operands, self.words
        if "{" not in target + source:
            kind = self._moved_type(target)
            yield self._write(target, kind, self._read(source, kind))
            return
        parts = re.findall(r"[^{},\s]+", target if "{" in target else source)
        whole, bits = _TYPES[word], int(word[1:]) // len(parts)
        kind = _TYPES[f"b{bits}"]
        if "{" in source:
            terms = (f"({whole}){self._read(x, kind)} << {bits * i}" for i, x in enumerate(parts))
            yield self._write(target, whole, " | ".join(terms))
            return
        for i, x in enumerate(parts):
            if x != "_":
                yield self._write(x, kind, f"{self._read(source, whole)} >> {bits * i}")

    def _convert(self) -> Iterator[str]:
        *options, to, source = self.words
        target, *given = self.operands
        values = [self._read(x, _TYPES[source]) for x in given]
        if to.endswith("x2"):
            high, low = (self._converted(x, options, to[:-2], source) for x in values)
            pair = f"{_TYPES[to[:-2]]}2"
            yield self._write(target, pair, f"{pair}({low}, {high})")
        else:
            (value,) = values
            yield self._write(target, _TYPES[to], self._converted(value, options, to, source))

    def _converted(self, value: str, options: Sequence[str], to: str, source: str) -> str:
        if not {*options} <= {*_WHOLE, *_DIRECTIONS, "rn", "ftz", "sat", "relu"}:
            raise _Unsupported
        kind = _TYPES[to]
        value = f"float({value})" if source in ("f16", "bf16") else value
        value = f"flushed({value})" if "ftz" in options and source == "f32" else value
        for word in _WHOLE.keys() & options:
            value = f"{_WHOLE[word]}({value})"
        if to not in _FLOATS:
            is_clamped = source in _FLOATS or "sat" in options
            return f"saturated<{kind}>({value})" if is_clamped else value
        for way in (_DIRECTIONS[word] for word in options if word in _DIRECTIONS):
            wide = kind if to == "f64" else "float"
            value = f"adbridge::rounded<{wide}>(adbridge::exact_value({value}), adbridge::{way})"
            value = value if wide == kind else f"__float2{kind.rpartition('_')[2]}_{way}({value})"
        return self._finished(f"({kind})({value})", options, to)

    @staticmethod
    def _finished(value: str, options: Sequence[str], word: str) -> str:
        kind = "double" if word == "f64" else "float"
        value = f"flushed(float({value}))" if "ftz" in options and word == "f32" else value
        value = f"clamped({kind}({value}))" if "sat" in options else value
        if "relu" in options:
            value = f"[](float x) {{ return x <= 0 ? 0 : x; }}({value})"
        return value

    def _compute(self) -> Iterator[str]:
        *options, word = self.words
        target, *given = self.operands
        if word.removesuffix("x2") in _FLOATS:
            kind = _TYPES[one := word.removesuffix("x2")] + "2" * word.endswith("x2")
            values = [self._read(x, kind) for x in given]
            fields = [".x", ".y"] if one != word else [""]
            found = (self._of_floats([x + f for x in values], options, one) for f in fields)
            yield self._write(target, kind, f"{kind}({', '.join(found)})")
            return
        kind = result = _TYPES[word]
        if "wide" in options:
            result = _TYPES[f"{word[0]}{2 * int(word[1:])}"]
        elif self.name in ("popc", "clz", "bfind"):
            result = "unsigned"
        kinds = [kind, kind, result if "wide" in options else kind, kind]
        kinds[_FIRST_COUNT.get(self.name, 4) :] = ["unsigned"] * 3
        formula = _OF_INTEGERS[".".join([self.name, *options])]
        yield self._write(target, result, formula.format(*map(self._read, given, kinds)))

    def _of_floats(self, values: Sequence[str], options: Sequence[str], word: str) -> str:
        if not {*options} <= {*_DIRECTIONS, "rn", "approx", "full", "ftz", "sat", "relu", "NaN"}:
            raise _Unsupported
        formula = _OF_FLOATS[self.name]
        if f"{{{len(values) - 1}}}" not in formula:
            raise _Unsupported
        if "rn" in options:
            formula = _UNFUSED.get(self.name, formula)
        for way in (_DIRECTIONS[x] for x in options if x in _DIRECTIONS):
            prefix, fma = {"f32": ("f", "fmaf"), "f64": ("d", "fma")}[word]
            name = fma if self.name in ("fma", "mad") else prefix + self.name
            formula = f"__{name}_{way}({', '.join(f'{{{i}}}' for i in range(len(values)))})"
        if "NaN" in options:
            formula = f"{{0}} != {{0}} || {{1}} != {{1}} ? {{0}} + {{1}} : {formula}"
        values = [x if word == "f64" else f"float({x})" for x in values]
        values = [f"flushed({x})" if "ftz" in options and word == "f32" else x for x in values]
        return self._finished(f"({formula.format(*values)})", options, word)
