"""A function, as blocks of instructions that passes rewrite."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from . import parser
from .nodes import Instruction, Parameter
from .syntax import symbol

Line = str | Instruction
"""An instruction, parsed or as text; or a label, as in "%name:"."""
Rewrite = Callable[[Instruction], Iterable[Line] | None]
"""Gives the lines that replace an instruction, or `None` to keep it."""
_FRESH = "ssa."


def is_fresh(name: str) -> bool:
    """Whether `Function.fresh` gave this name."""
    return name.removeprefix(f"%{_FRESH}").isdigit()


def _snapshot(blocks: parser.Blocks) -> list[tuple[str, tuple[Instruction, ...]]]:
    return [(label, tuple(code)) for label, code in blocks.items()]


class Function:
    """A definition, or with no `body` a declaration. The body is parsed on first use."""

    def __init__(self, header: parser.Header, body: str | None = None) -> None:
        self.name, self.result, self.trailer = header.name, header.result, header.trailer
        self.qualifiers, self.attributes = list(header.qualifiers), list(header.attributes)
        self.parameters, self.metadata = list(header.parameters), dict(header.metadata)
        self.is_declaration = body is None
        self._body = body or ""
        self._blocks: parser.Blocks | None = None
        self._printed: list[tuple[str, tuple[Instruction, ...]]] = []
        """The blocks of which `_body` is the text."""
        self._numbers: Iterator[int] | None = None

    @property
    def blocks(self) -> parser.Blocks:
        if self._blocks is None:
            self._blocks = parser.blocks(self._body)
            self._printed = _snapshot(self._blocks)
        return self._blocks

    @blocks.setter
    def blocks(self, blocks: parser.Blocks) -> None:
        self._blocks = blocks

    def _header_text(self) -> str:
        listed = ", ".join(map(str, self.parameters))
        words = [*self.qualifiers, self.result, f"{symbol(self.name)}({listed})"]
        words += [*self.attributes, *self.trailer]
        attached = [f"!{kind} {node}" for kind, node in self.metadata.items()]
        if self.is_declaration:
            return " ".join(["declare", *attached, *words])
        return " ".join(["define", *words, *attached])

    def _body_text(self) -> str:
        if self._blocks is not None and self._printed != (now := _snapshot(self._blocks)):
            self._printed = now
            self._body = "".join(["\n  ".join([f"{b[1:]}:", *map(str, x)]) + "\n" for b, x in now])
        return self._body

    def __str__(self) -> str:
        head = self._header_text()
        return head if self.is_declaration else f"{head} {{\n{self._body_text()}}}"

    def __iter__(self) -> Iterator[Instruction]:
        return itertools.chain.from_iterable(self.blocks.values())

    def copy(self, name: str) -> Function:
        copied = Function(parser.header(self._header_text()), self._body_text())
        copied.name = name
        return copied

    @property
    def parameter_names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]

    def reset_attributes(self, own: Sequence[str], of_parameters: Sequence[str] = ()) -> None:
        """Drop all that the header promises, but for these attributes."""
        marked = itertools.chain(of_parameters, itertools.repeat(""))
        self.parameters = [Parameter(p.type, p.name, next(marked)) for p in self.parameters]
        self.qualifiers, self.attributes = [], list(own)

    def fresh(self) -> str:
        """A new name. So is any that starts with it and a dot."""
        if self._numbers is None:
            self._numbers = itertools.count(parser.highest_number(self._body, _FRESH) + 1)
        return f"%{_FRESH}{next(self._numbers)}"

    @property
    def entry(self) -> list[Instruction]:
        return next(iter(self.blocks.values()))

    def callees(self) -> frozenset[str]:
        return parser.callees(self._body_text())

    def definitions(self) -> dict[str, Instruction]:
        return {x.name: x for x in self if x.name}

    def users(self) -> dict[str, list[Instruction]]:
        found: dict[str, list[Instruction]] = {x.name: [] for x in self}
        for x in self:
            for name in x.uses:
                found.setdefault(name, []).append(x)
        return found

    def rewrite(self, change: Rewrite) -> None:
        """Lines given as text get the source position of the instruction that they replace."""
        blocks: parser.Blocks = {}
        last_part = {}
        for original, code in self.blocks.items():
            block = blocks[original] = []
            for x in code:
                if (lines := change(x)) is None:
                    block.append(x)
                    continue
                position = {"dbg": x.metadata["dbg"]} if "dbg" in x.metadata else None
                for line in lines:
                    if isinstance(line, Instruction):
                        block.append(line)
                    elif line.endswith(":"):
                        last_part[original] = line[:-1]
                        block = blocks[line[:-1]] = []
                    else:
                        block.append(parser.instruction(line, position))
        # A phi names the block that jumps to it, which after a split is the last part.
        for code in blocks.values() if last_part else ():
            code[:] = [x.renamed(last_part) if x.opcode == "phi" else x for x in code]
        self.blocks = blocks

    def substitute(self, values: Mapping[str, str]) -> None:
        """Replace each use of these names, and remove their definitions. One may stand for another
        of them, as blocks need not be in the order in which they run."""

        def final(name: str) -> str:
            return final(values[name]) if name in values else name

        finals = {name: final(name) for name in values}
        self.rewrite(lambda x: [] if x.name in finals else [x.renamed(finals)])
