"""Makes a nest of long loops into one loop, so that a segment can end in any inner iteration."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import cfg, parser
from ..ir.function import Function


def join_nest(function: Function, heads: Sequence[str]) -> str:
    """`heads` are the loops' headers, the outermost first. Every jump to one of them goes to a new
    header instead, and a variable remembers where it was going. The function must have no phis."""
    t, blocks = function.fresh(), function.blocks
    outermost = next(x for x in cfg.cycles(function, blocks) if heads[0] in x)

    def add(label: str, *lines: str) -> None:
        blocks[label] = [*map(parser.instruction, lines)]

    function.entry.insert(0, parser.instruction(f"{t} = alloca i32"))
    # An inner loop's first iteration stays in the iteration of the loop around it.
    loops = {cfg.entries(function, x)[0]: x for x in cfg.loops(function)}
    edges = [
        (b, to)
        for b, to in cfg.edges(function)
        if to == heads[0] or (to in heads and b in loops[to])
    ]
    for n, (block, target) in enumerate(edges):
        onward = f"{t}.latch" if block in outermost else f"{t}.0"
        add(f"{t}.edge{n}", f"store i32 {heads.index(target)}, ptr {t}", f"br label {onward}")
        blocks[block][-1] = blocks[block][-1].renamed({target: f"{t}.edge{n}"})
    add(f"{t}.latch", f"br label {t}.0")
    for n, head in enumerate(heads[:-1]):
        otherwise = f"{t}.{n + 1}" if heads[n + 2 :] else heads[-1]
        test = f"{t}.goal{n} = load i32, ptr {t}", f"{t}.is{n} = icmp eq i32 {t}.goal{n}, {n}"
        add(f"{t}.{n}", *test, f"br i1 {t}.is{n}, label {head}, label {otherwise}")
    return f"{t}.0"
