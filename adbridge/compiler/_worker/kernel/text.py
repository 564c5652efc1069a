"""The kernel IR as text, for dumps and tests.

kernel %x, %y {
  loop %i count %n {
    carry %sum = float 0.0, %next
    %next = fadd float %sum, 1.0
  } while %more
  result %total = float %next
  if %is_first {
    store float %total, ptr %y
  } else {
  }
}
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from ..ir import parser
from ..ir.nodes import Instruction
from ..ir.syntax import NAME, split
from .nodes import If, Kernel, Loop, Region, phi

_LOOP = re.compile(rf"loop ({NAME})(?: count ({NAME}|\d+))?( reversed)? {{")
_PHI = re.compile(rf"\w+ ({NAME}) = (.*)")


def printed(kernel: Kernel) -> str:
    head = f"kernel {', '.join(kernel.parameter_names)} {{"
    return "\n".join([head, *_lines(kernel.body, "  "), "}\n"])


def _phi_text(word: str, x: Instruction) -> str:
    return f"{word} {x.name} = {x.type} {', '.join(operand.name for operand in x.operands)}"


def _lines(region: Region, indent: str) -> Iterator[str]:
    inner = indent + "  "
    for node in region:
        if isinstance(node, Instruction):
            yield f"{indent}{node}"
            continue
        if isinstance(node, If):
            yield from (f"{indent}if {node.condition} {{", *_lines(node.then, inner))
            yield from (f"{indent}}} else {{", *_lines(node.otherwise, inner), f"{indent}}}")
        else:
            count = node.count and f" count {node.count}"
            yield f"{indent}loop {node.index}{count}{' reversed' * node.is_reversed} {{"
            yield from (inner + _phi_text("carry", x) for x in node.carried)
            yield from _lines(node.body, inner)
            yield f"{indent}}}{node.again and f' while {node.again}'}"
        yield from (indent + _phi_text("result", x) for x in node.results)


def parsed(text: str) -> Kernel:
    lines = filter(None, map(str.strip, text.splitlines()))
    names = split(next(lines).removeprefix("kernel").removesuffix("{"))
    numbers = itertools.count(parser.highest_number(text, "v") + 1)
    return Kernel(names, _region(lines, [])[0], lambda: f"%v{next(numbers)}")


def _phi(line: str) -> Instruction:
    found = _PHI.fullmatch(line)
    assert found, line
    first, *others = split(found[2])
    kind, value = split(first, " ")
    return phi(found[1], kind, value, *others)


def _region(lines: Iterator[str], carried: list[Instruction]) -> tuple[Region, str]:
    """Up to its closing line, which is given too."""
    region: Region = []
    while not (line := next(lines)).startswith("}"):
        if line.startswith("if "):
            region.append(If(line[3:-2], _region(lines, [])[0], _region(lines, [])[0]))
        elif found := _LOOP.fullmatch(line):
            loop = Loop(found[1], [], count=found[2] or "", is_reversed=bool(found[3]))
            loop.body, end = _region(lines, loop.carried)
            loop.again = end.partition(" while ")[2]
            region.append(loop)
        elif line.startswith("carry "):
            carried.append(_phi(line))
        elif line.startswith("result "):
            assert not isinstance(region[-1], Instruction), line
            region[-1].results.append(_phi(line))
        else:
            region.append(parser.instruction(line))
    return region, line
