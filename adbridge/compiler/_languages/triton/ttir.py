"""Triton's IR, parsed from its text. Its Python bindings give types, but too few attributes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ..._abi.ttir import NAME, STRING, BasicBlock, Operation, Type, names_in

_LOCATION = re.compile(rf' loc\(((?:[^()"]|{STRING}|\((?:[^()]|\([^()]*\))*\))*)\)')
_OPERATION = re.compile(rf'(?:({NAME})(?::(\d+))?((?:, {NAME})*) = )?"?([\w.]+)"?(.*)')


def parse(text: str, types: Iterable[str], library: str) -> tuple[Operation, ...]:
    """The functions, the kernel first. `types` are those of all results, in the order of
    `Operation.walk`. Lines in the folder `library` are not the user's."""
    aliases = dict(re.findall(r"^(#loc\d*) = (.*)", text, re.M))
    opened, makers = [Operation("", "", [], [], [], [[BasicBlock()]])], dict[str, str]()
    for whole in map(str.strip, text.splitlines()):
        line, outer = _LOCATION.sub("", whole), opened[-1]
        if not line or line.startswith("#"):
            continue
        if line.startswith("^"):
            block = BasicBlock(re.findall(r"\^\w+", line)[0], names_in(line))
            outer.regions[-1] = [*(b for b in outer.regions[-1] if b.operations), block]
            makers |= dict.fromkeys(block.arguments, "")
            continue
        if line.startswith("}"):
            x = opened.pop()
        else:
            outer.regions[-1][-1].operations.append(x := _operation(line, makers))
        if line.endswith("{"):
            opened.append(x)
            x.regions.append([BasicBlock(arguments=_arguments(x) if not x.regions else [])])
            makers |= dict.fromkeys(_arguments(x), "")
        else:
            makers |= dict.fromkeys(x.results, x.name)
            locations = _LOCATION.findall(whole)[-1:]
            x.place = next((p for at in locations for p in _places(at, aliases, library)), None)
    supply, (module,) = iter(types), opened[0].regions[0][0].operations
    for x in module.walk():
        x.types = [_type(next(supply)) for _ in x.results]
    return tuple(sorted(module.regions[0][0].operations, key=lambda x: x.keyword != "public"))


def _type(text: str) -> Type:
    found = re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", text)
    return Type(tuple(map(int, found[1].split("x")[:-1])), found[2]) if found else Type((), text)


def _operation(line: str, makers: Mapping[str, str]) -> Operation:
    found = _OPERATION.fullmatch(line)
    assert found, line
    first, count, others, name, text = found.groups("")
    results = [f"{first}#{i}" for i in range(int(count))] if count else names_in(first + others)
    x = Operation(name, text, results, [], [])
    x.operands = [name for name in names_in(text) if name not in _arguments(x)]
    x.makers = [makers.get(name, "") for name in x.operands]
    return x


def _arguments(x: Operation) -> list[str]:
    """Those of its first region, which stand in its own line."""
    return names_in(x.text) if x.name == "tt.func" else re.findall(rf"({NAME}) = ", x.text)


def _places(location: str, aliases: Mapping[str, str], library: str) -> Iterator[tuple[str, int]]:
    """The innermost call first."""
    for file, line, alias in re.findall(rf"({STRING}):(\d+)|{STRING}|(#loc\d*)", location):
        if alias:
            yield from _places(aliases[alias], aliases, library)
        elif file and not file[1:].startswith(library):
            yield Path(file[1:-1]).name, int(line)
