"""A preprocessed source as the host's compiler is to see it. Every line keeps its number.

Device code loses its bodies: the kernel compiler reads those from the source itself, with headers
that could not stand beside PyTorch's real ones.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from .._host.batches import FACTORIES

HOST, DEVICE = "adbridge_host", "adbridge_device"
"""What `__host__` and `__device__` have become."""
MARKER = re.compile(r'^# \d+ "((?:\\.|[^"\\])*)"(.*)', re.M)
_TOKEN = re.compile(
    r'^#.*|\w*R"([^ ()\\]*)\((?s:.*?)\)\1"|"(?:\\.|[^"\\\n])*"'
    r"|\d[\w\'.]*|\w+|\'(?:\\.|[^\'\\\n])*\'|::|->|\S",
    re.M,
)
_HINT = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+(unroll|nounroll|nv_|omp|clang loop).*", re.M)
_OPENING, _CLOSING = frozenset("([{"), frozenset(")]}")
_NO_PARAMETERS = frozenset("__attribute__ alignas decltype noexcept sizeof requires".split())
_STUB = "{ __builtin_trap(); }"
_ENDS_THE_PROCESS = "exit", "_Exit", "quick_exit", "abort"
PARKED_CPU, PARKED_CUDA = "PrivateUse2", "PrivateUse3"
"""The dispatch keys at which an extension's kernels wait for operators.py."""
_KEYS = {"CPU": PARKED_CPU, "CUDA": PARKED_CUDA, "AutogradCUDA": "Autograd"}


def string_literal(text: str) -> str:
    """Whatever is in it stays text."""
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode(errors="surrogateescape")) + '"'


def host_text(preprocessed: str, path: str) -> str:
    """`path` is the source's."""
    tokens = _Tokens(_HINT.sub("", preprocessed))
    tokens.strip_device_code(path)
    tokens.redirect()
    return tokens.text()


class _Function(NamedTuple):
    """Positions among the tokens."""

    start: int
    name: int
    initialisers: int | None
    body: int
    end: int


class _Tokens:
    """Those of the user's own files."""

    def __init__(self, text: str) -> None:
        self._text, self._spans = text, list[tuple[int, int]]()
        markers = [*MARKER.finditer(text)]
        for marker, end in zip(
            markers, [*(x.start() for x in markers[1:]), len(text)], strict=True
        ):
            if "3" not in marker[2]:  # which marks a system header
                found = _TOKEN.finditer(text, marker.end(), end)
                self._spans += [x.span() for x in found if x[0][0] != "#"]
        self._words = [text[start:end] for start, end in self._spans]
        self._new = [*self._words]
        self._closer: dict[int, int] = {}
        opened = []
        for at, word in enumerate(self._words):
            if word in _OPENING:
                opened.append(at)
            elif word in _CLOSING and opened:
                self._closer[opened.pop()] = at
        self._opener = {closer: opener for opener, closer in self._closer.items()}

    def __getitem__(self, at: int) -> str:
        return self._words[at] if 0 <= at < len(self._words) else ""

    def text(self) -> str:
        parts, done = [], 0
        for (start, end), old, new in zip(self._spans, self._words, self._new, strict=True):
            if new is not old:
                parts += [self._text[done:start], new.ljust(len(old)), "\n" * old.count("\n")]
                done = end
        return "".join([*parts, self._text[done:]])

    def _put(self, start: int, end: int, text: str = "") -> None:
        """In place of these tokens, the last included."""
        self._new[start : end + 1] = [text, *[""] * (end - start)]

    def _outermost(self, at: int) -> Iterator[int]:
        """From there on, but for what is in brackets."""
        while at < len(self._words):
            yield at
            at = self._closer.get(at, at) + 1

    # Device code

    def _start_of(self, at: int) -> int:
        while (word := self[at - 1]) and word not in (";", "{", "}", "(", ","):
            if word == ":" and self[at - 2] in ("public", "private", "protected"):
                break
            at = self._opener.get(at - 1, at - 1)
        if self[at - 1] == "," and self[at - 2]:  # within `template <a, b>`
            return self._start_of(at - 1)
        return at

    def _function_at(self, marked: int) -> _Function | int:
        """Or, if the declaration has no function's body, the position of its end."""
        name, initialisers = None, None
        for at in self._outermost(marked):
            word, before = self[at], self[at - 1]
            if word == ";" or word in _CLOSING:
                return at
            if word == "operator" and name is None:
                name = at
            elif word == "=" and name is None:
                return next((i for i in self._outermost(at) if self[i] == ";"), at)
            elif word == "(" and name is None and before not in _NO_PARAMETERS:
                name = at - 1
            elif word == ":" and name is not None:
                initialisers = initialisers or at
            elif word == "{" and name is not None and at in self._closer:
                if initialisers and before not in (")", "}", "."):  # a member's own braces
                    continue
                return _Function(self._start_of(marked), name, initialisers, at, self._closer[at])
        return len(self._words) - 1

    def strip_device_code(self, path: str) -> None:
        functions, done = [], -1
        for at, word in enumerate(self._words):
            is_kernel = word == "global" and self._words[at - 3 : at] == ["__attribute__", "(", "("]
            if at <= done or not (is_kernel or word == DEVICE):
                continue
            found = self._function_at(at + 3 * is_kernel)
            if not isinstance(found, _Function):
                self._register_variables(at, found, path) if word == DEVICE else None
                continue
            head = self._words[found.start : found.body]
            is_lambda = self[at - 1] == "]" and self[self._opener.get(at - 1, at) + 1] != "["
            if is_kernel or is_lambda:
                self._put(found.body, done := found.end, "{}" if is_kernel else _STUB)
            elif HOST not in head and "constexpr" not in head:
                functions.append(found)
                done = found.end
        self._remove(functions)

    def _remove(self, functions: list[_Function]) -> None:
        """Their signatures may have types that only device code knows. One that the rest names
        stays, with an empty body."""
        for x in functions:
            self._put(x.start, x.end)
        named = {*self._new}
        for x in (x for x in functions if self[x.name] in named and self[x.name] != "operator"):
            is_member = self[x.name - 1] == "::"
            if x.initialisers and is_member:
                continue
            end = x.initialisers or x.body
            self._new[x.start : end] = self._words[x.start : end]
            self._new[end] = ";" if x.initialisers else _STUB

    def _register_variables(self, marked: int, end: int, path: str) -> None:
        head = [self[at] for at in self._outermost(self._start_of(marked)) if at <= end]
        is_fixed = "constexpr" in head or ("const" in head and "=" in head and "*" not in head)
        if (
            self[end] != ";"
            or is_fixed
            or {"template", "extern", "typedef"} & {*head}
            or self._is_call(marked, end)
        ):
            return
        names, in_initialiser, depth = [], False, 0
        for before, word in pairwise(head):
            depth += (word == "<") - (word == ">") if not in_initialiser else 0
            if (
                word in ("[", "=", ",", ";", "{")
                and before.isidentifier()
                and not (in_initialiser or depth)
            ):
                names.append(before)
            in_initialiser = word == "=" or (in_initialiser and word != ",")
        if "static" not in head:  # as nvcc has it, so two sources may use one name
            self._new[marked] = "static"
        self._new[end] += "".join(
            f"static const adbridge::Symbol adbridge_symbol_{name}({string_literal(path)}, "
            f'"{name}", &{name}, sizeof {name}, std::is_array_v<decltype({name})>);'
            for name in names
        )

    def _is_call(self, start: int, end: int) -> bool:
        """Whether the declaration is a function's."""
        for at in self._outermost(start):
            if at >= end or self[at] == "=":
                break
            if self[at] == "operator" or (self[at] == "(" and self[at - 1] not in _NO_PARAMETERS):
                return True
        return False

    # What "cuda" means, and what must not end the process

    def _path_start(self, at: int) -> int:
        """Of the qualified name that ends here."""
        while self[at - 1] == "::":
            at -= 1 + (
                self[at - 2].isidentifier()
                and self[at - 2] not in ("public", "return", "case", "const")
            )
        return at

    def _is_in_registration(self, at: int) -> bool:
        while self[at] not in (";", "{", "}", ""):
            if self[at + 1] == "(" and self[at] in ("impl", "dispatch"):
                return True
            at -= 1
        return False

    def redirect(self) -> None:
        has_operators = "TorchLibraryInit" in self._words
        for at, word in enumerate(self._words):
            scope, following = self[at - 2] * (self[at - 1] == "::"), self[at + 1]
            if not self._new[at]:
                continue
            if word in ("kCUDA", "kCPU") or (scope == "DeviceType" and word in ("CUDA", "CPU")):
                if has_operators and self._is_in_registration(at):
                    self._put(
                        self._path_start(at), at, f"c10::DispatchKey::{_KEYS[word.lstrip('k')]}"
                    )
                elif (
                    "CUDA" in word
                    and (scope or following != "=")
                    and self[self._path_start(at) - 1] != "using"
                ):
                    self._put(self._path_start(at), at, "c10::adbridge_cuda()")
            elif scope == "DispatchKey" and word in _KEYS and has_operators:
                self._new[at] = _KEYS[word]
            elif (
                word == "cuda" and self[at - 1] in (".", "->") and following + self[at + 2] == "()"
            ):
                self._put(at, at + 2, "to(adbridge::device())")
            elif re.fullmatch(r'"cuda(:\d+)?"', word) and {self[at - 2], self[at - 3]} & {
                "Device",
                "device",
                "to",
            }:
                self._new[at] = "adbridge::device_name()"
            elif word == "from_blob" and following == "(" and scope == "torch":
                self._new[at - 2] = "at"  # `torch`'s own would detach the result
            elif word in FACTORIES and scope in ("torch", "at") and at + 1 in self._closer:
                self._new[self._path_start(at)] = (
                    f"adbridge::made({self._new[self._path_start(at)]}"
                )
                self._new[self._closer[at + 1]] += ")"
            elif word == "TorchLibraryInit":
                self._put(self._path_start(at), at, "adbridge::Library")
            elif word == "Function" and following == "<" and self._is_base_of_its_argument(at):
                self._put(self._path_start(at), at, "adbridge::Function")
            elif word == "__assert_fail":
                self._new[at] = "adbridge::assertion_failed"
            elif word in _ENDS_THE_PROCESS and following == "(" and scope in ("", "std"):
                is_declared = self[at - 1].isidentifier() and self[at - 1] not in ("else", "return")
                if not is_declared and self[at - 1] not in (".", "->"):
                    self._new[at] = "adbridge_exit"

    def _is_base_of_its_argument(self, at: int) -> bool:
        """As in `class F : public torch::autograd::Function<F>`."""
        start = self._path_start(at)
        before = [
            word
            for word in self._words[max(start - 4, 0) : start]
            if word not in ("public", "final")
        ]
        return before[-2:] == [self[at + 2], ":"] and self[at - 2] in (
            "autograd",
            *self._words[start - 2 : start - 1],
        )
