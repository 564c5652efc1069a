"""Copies an inner loop for the usual case that all its fixed bounds tests pass.

The copy has no branches, so it shares its loads and needs one test for NaN. LLVM's own unswitching
makes a copy for each combination of conditions, and gives up on a pullback's.
"""

from __future__ import annotations

from ..ir import cfg, optimiser, parser
from ..ir.function import Function
from ..ir.nodes import Value
from ..thread import Thread

_MOST_INSTRUCTIONS = 400


def unswitch_bounds_tests(thread: Thread) -> None:
    closed = optimiser.optimised(thread.module, "loop_simplify", "lcssa")
    function = closed.functions[thread.entry]
    loops = [*cfg.loops(function)]
    innermost = [a for a in loops if not any(set(b) < set(a) for b in loops)]
    if any([_copy(function, loop) for loop in innermost]):
        thread.module = optimiser.optimised(closed, "simplify")


def _copy(function: Function, loop: list[str]) -> bool:
    blocks = function.blocks
    code = [x for block in loop for x in blocks[block]]
    inside = {x.name for x in code if x.name}
    usual: dict[str, str] = {}
    for branch in (blocks[block][-1] for block in loop):
        if branch.opcode == "br" and branch.operands and branch.operands[0].name not in inside:
            for value, guarded, join in zip(
                ("true", "false"), branch.labels, branch.labels[::-1], strict=True
            ):
                if guarded in loop and blocks[guarded][-1].labels == (join,):
                    usual[branch.operands[0].name] = value
    heads = cfg.entries(function, loop)
    before = [b for b, target in cfg.edges(function) if target in heads and b not in loop]
    if len(usual) < 2 or len(code) > _MOST_INSTRUCTIONS or len(before) != 1:
        return False
    if len(blocks[before[0]][-1].labels) != 1:
        return False
    names = {name: function.fresh() for name in [*loop, *sorted(inside)]}
    for after in {target for _, target in cfg.exits(function, loop)}:
        for i, x in enumerate(blocks[after]):
            if x.opcode == "phi":
                more = [(names.get(v, v), names[b]) for v, b in x.incoming if b in loop]
                operands = (*x.operands, *(Value(x.type, value) for value, _ in more))
                blocks[after][i] = x.but(
                    operands=operands, labels=(*x.labels, *(b for _, b in more))
                )
    for block in loop:
        copies = (
            x.renamed(names | usual) if x.opcode == "br" else x.renamed(names)
            for x in blocks[block]
        )
        blocks[names[block]] = [x.but(name=names.get(x.name, ""), metadata={}) for x in copies]
    lines, holds = [], "true"
    for condition, value in usual.items():
        t = function.fresh()
        lines += [
            f"{t}.known = freeze i1 {condition}",
            f"{t}.usual = icmp eq i1 {t}.known, {value}",
        ]
        lines.append(f"{t} = and i1 {holds}, {t}.usual")
        holds = t
    lines.append(f"br i1 {holds}, label {names[heads[0]]}, label {heads[0]}")
    blocks[before[0]][-1:] = map(parser.instruction, lines)
    return True
