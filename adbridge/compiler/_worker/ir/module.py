"""A module: functions, globals, named types and metadata."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from . import parser
from .cfg import closure
from .function import Function
from .nodes import Global, Instruction
from .syntax import words_in
from .types import is_scalar


class Module:
    def __init__(self, text: str = "") -> None:
        self.functions: dict[str, Function] = {}
        self.globals: dict[str, Global] = {}
        self.types: dict[str, str] = {}
        self.metadata: dict[str, str] = {}
        self._attribute_groups: dict[str, list[str]] = {}
        """Calls refer to these. A function has its attributes written out."""
        self._settings: list[str] = []
        self.add(text)

    def add(self, text: str) -> None:
        """What the text declares or defines replaces any namesake."""
        functions = []
        for line, body in parser.top_level(text):
            if body is not None or line.startswith("declare "):
                functions.append(Function(parser.header(line), body))
                continue
            name, _, value = line.partition(" = ")
            if name[0] == "!":
                self.metadata[name] = value
            elif name[0] == "%":
                self.types[name] = value.removeprefix("type ")
            elif name[0] == "@":
                self.globals[name] = parser.global_variable(name, value)
            elif name.startswith("attributes "):
                self._attribute_groups[name.split()[1]] = parser.attribute_group(value)
            else:
                self._settings.append(line)
        for function in functions:
            groups = (self._attribute_groups.get(word, [word]) for word in function.attributes)
            function.attributes = [word for group in groups for word in group]
            self.functions[function.name] = function

    def declare(self, line: str) -> None:
        """Add a declaration, unless the module has that function."""
        if parser.header(line).name not in self.functions:
            self.add(line)

    def __str__(self) -> str:
        groups = self._attribute_groups.items()
        return "\n".join(
            [
                *self._settings,
                *[f"{name} = type {fields}" for name, fields in self.types.items()],
                *map(str, self.globals.values()),
                *map(str, self.functions.values()),
                # LLVM refuses an empty group.
                *[f"attributes {name} = {{ {' '.join(x) or 'nounwind'} }}" for name, x in groups],
                *[f"{name} = {node}" for name, node in self.metadata.items()],
                "",
            ]
        )

    def definitions(self) -> Iterator[Function]:
        return (f for f in [*self.functions.values()] if not f.is_declaration)

    def callees(self) -> set[str]:
        return {name for function in self.definitions() for name in function.callees()}

    def externals(self) -> set[str]:
        """The functions that are called, and only declared."""
        called = (self.functions.get(name) for name in self.callees())
        return {function.name for function in called if function and function.is_declaration}

    def attributes_of(self, call: Instruction) -> set[str]:
        return {word for x in call.attributes for word in self._attribute_groups.get(x, [x])}

    def remove_attributes(self, names: Collection[str]) -> None:
        """From all functions and calls."""
        own = (function.attributes for function in self.functions.values())
        for attributes in (*own, *self._attribute_groups.values()):
            attributes[:] = [word for word in attributes if word not in names]

    def scalars_of(self, kind: str) -> set[str]:
        """The scalar types in a type, through its named structs."""
        reached = closure(words_in(kind), lambda word: words_in(self.types.get(word, "")))
        return set(filter(is_scalar, reached))
