"""Triton's IR, parsed from its text. Its Python bindings give types, but too few attributes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_STRING = r'"(?:\\.|[^"\\])*"'
_LOCATION = re.compile(rf' loc\(((?:[^()"]|{_STRING}|\((?:[^()]|\([^()]*\))*\))*)\)')
_NAME = r"%[\w.$-]+(?:#\d+)?"
_OPERATION = re.compile(rf'(?:({_NAME})(?::(\d+))?((?:, {_NAME})*) = )?"?([\w.]+)"?(.*)')


class Type(NamedTuple):
    shape: tuple[int, ...]
    element: str
    """Such as "f32", "i1" or "!tt.ptr<f16>"."""

    @classmethod
    def of(cls, text: str) -> Type:
        found = re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", text)
        return cls(tuple(map(int, found[1].split("x")[:-1])), found[2]) if found else cls((), text)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class BasicBlock:
    label: str = ""
    arguments: list[str] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)


@dataclass(eq=False)
class Operation:
    name: str
    text: str
    """The rest of its first line."""
    results: list[str]
    operands: list[str]
    definitions: list[Operation | None]
    """Of the operands; `None` for a block's argument."""
    regions: list[list[BasicBlock]] = field(default_factory=list)
    types: list[Type] = field(default_factory=list)
    place: tuple[str, int] | None = None
    """The file and line of the user's Python."""
    is_used: bool = False

    def attribute(self, name: str, default: str = "") -> str:
        found = re.search(rf'\b{name} = (?:"([^"]*)"|array<\w+: ([^>]*)>|([\w-]+))', self.text)
        return next(filter(None, found.groups()), "") if found else default

    @property
    def keyword(self) -> str:
        """The first word, such as a comparison's predicate."""
        return re.findall(r"\w+", self.text)[0]

    def walk(self) -> Iterator[Operation]:
        """Those inside it, and then itself."""
        for block in (block for region in self.regions for block in region):
            for x in block.operations:
                yield from x.walk()
        yield self


def names_in(text: str) -> list[str]:
    return re.findall(_NAME, re.sub(_STRING, "", text))


def parse(text: str, types: Iterable[str], library: str) -> dict[str, Operation]:
    """The functions by name. `types` are those of all results, in the order of `Operation.walk`.
    Lines in the folder `library` are not the user's."""
    aliases = dict(re.findall(r"^(#loc\d*) = (.*)", text, re.M))
    opened, known = [Operation("", "", [], [], [], [[BasicBlock()]])], dict[str, Operation]()
    for whole in map(str.strip, text.splitlines()):
        line, outer = _LOCATION.sub("", whole), opened[-1]
        if not line or line.startswith("#"):
            continue
        if line.startswith("^"):
            block = BasicBlock(re.findall(r"\^\w+", line)[0], names_in(line))
            outer.regions[-1] = [*(b for b in outer.regions[-1] if b.operations), block]
            known = {name: x for name, x in known.items() if name not in block.arguments}
            continue
        if line.startswith("}"):
            x = opened.pop()
        else:
            outer.regions[-1][-1].operations.append(x := _operation(line, known))
        if line.endswith("{"):
            opened.append(x)
            x.regions.append([BasicBlock(arguments=_arguments(x) if not x.regions else [])])
            known = {name: y for name, y in known.items() if name not in _arguments(x)}
        else:
            known |= dict.fromkeys(x.results, x)
            locations = _LOCATION.findall(whole)[-1:]
            x.place = next((p for at in locations for p in _places(at, aliases, library)), None)
    supply, (module,) = iter(types), opened[0].regions[0][0].operations
    for x in module.walk():
        x.types = [Type.of(next(supply)) for _ in x.results]
    functions = sorted(module.regions[0][0].operations, key=lambda x: x.keyword != "public")
    return {symbol(x): x for x in functions}


def symbol(x: Operation) -> str:
    """The name of the function that it defines or calls."""
    name: str = re.findall(rf"@({_STRING}|[^(]+)", x.text)[0]
    return name


def _operation(line: str, known: Mapping[str, Operation]) -> Operation:
    found = _OPERATION.fullmatch(line)
    assert found, line
    first, count, others, name, text = found.groups("")
    results = [f"{first}#{i}" for i in range(int(count))] if count else names_in(first + others)
    x = Operation(name, text, results, [], [])
    x.operands = [name for name in names_in(text) if name not in _arguments(x)]
    x.definitions = [*map(known.get, x.operands)]
    for definition in filter(None, x.definitions):
        definition.is_used = True
    return x


def _arguments(x: Operation) -> list[str]:
    """Those of its first region, which stand in its own line."""
    return names_in(x.text) if x.name == "tt.func" else re.findall(rf"({_NAME}) = ", x.text)


def _places(location: str, aliases: Mapping[str, str], library: str) -> Iterator[tuple[str, int]]:
    """The innermost call first."""
    for file, line, alias in re.findall(rf"({_STRING}):(\d+)|{_STRING}|(#loc\d*)", location):
        if alias:
            yield from _places(aliases[alias], aliases, library)
        elif file and not file[1:].startswith(library):
            yield Path(file[1:-1]).name, int(line)
