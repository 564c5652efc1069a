"""Where in the user's files an instruction comes from."""

from __future__ import annotations

from .module import Module
from .nodes import Instruction
from .parser import node_fields

_OWN_FILES = "<adbridge>", "/"
"""Our headers, and libcu++'s. The user's files go by their names alone."""


def position_of(module: Module, x: Instruction) -> str:
    """As `file:line`; empty where the optimiser has merged several."""

    def field(node: str, name: str) -> str:
        return node_fields(module.metadata.get(node, "")).get(name, "")

    node = x.metadata.get("dbg", "")
    while node:
        file, line = field(field(field(node, "scope"), "file"), "filename"), field(node, "line")
        if line not in ("", "0") and not file.startswith(_OWN_FILES):
            return f"{file}:{line}"
        node = field(node, "inlinedAt")
    return ""


def message_prefix(module: Module, *candidates: Instruction) -> str:
    """The position of the first that has one, as the start of a message."""
    position = next(filter(None, (position_of(module, x) for x in candidates)), "")
    return position and f"{position}: "


def strip_positions(module: Module) -> None:
    def stripped(x: Instruction) -> list[Instruction] | None:
        kept = {k: node for k, node in x.metadata.items() if k not in ("dbg", "llvm.loop")}
        return None if len(kept) == len(x.metadata) else [x.but(metadata=kept)]

    for function in module.functions.values():
        function.metadata.pop("dbg", None)
        function.rewrite(stripped)
    for name in "!llvm.dbg.cu", "!llvm.module.flags":
        module.metadata.pop(name, None)
