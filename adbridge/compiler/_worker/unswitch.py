"""Copies an inner loop for the usual case that all its fixed bounds tests pass.

The copy has no branches, so it shares its loads and needs one test for NaN. LLVM's own unswitching
makes a copy for each combination of conditions, and gives up on a pullback's.
"""

from __future__ import annotations

from .legalise import control
from .ssa import Function, Instruction

_MOST_INSTRUCTIONS = 400


def unswitch(function: Function) -> bool:
    """The function must be in LLVM's simplified, loop-closed form. True if it was changed."""
    loops = [*control.loops(function)]
    innermost = [a for a in loops if not any(set(b) < set(a) for b in loops)]
    return any([_copy(function, loop) for loop in innermost])


def _copy(function: Function, loop: list[str]) -> bool:
    blocks = function.blocks
    code = [x for block in loop for x in blocks[block]]
    inside = {x.name for x in code if x.name}
    usual: dict[str, str] = {}
    for branch in (blocks[block][-1] for block in loop):
        if branch.opcode == "br" and branch.operands and branch.operands[0].name not in inside:
            for value, guarded, join in zip(
                ("true", "false"), branch.targets, branch.targets[::-1], strict=True
            ):
                if guarded in loop and blocks[guarded][-1].targets == [join]:
                    usual[branch.operands[0].name] = value
    heads = control.entries(function, loop)
    before = [b for b, target in control.edges(function) if target in heads and b not in loop]
    if len(usual) < 2 or len(code) > _MOST_INSTRUCTIONS or len(before) != 1:
        return False
    if len(blocks[before[0]][-1].targets) != 1:
        return False
    names = {name: function.fresh() for name in [*loop, *sorted(inside)]}
    for after in {target for _, target in control.exits(function, loop)}:
        for i, x in enumerate(blocks[after]):
            if x.opcode == "phi":
                more = [f", [ {names.get(v, v)}, {names[b]} ]" for v, b in x.incoming if b in loop]
                blocks[after][i] = Instruction(x.name, "phi", x.text + "".join(more))
    for block in loop:
        copies = (
            x.renamed(names | usual) if x.opcode == "br" else x.renamed(names)
            for x in blocks[block]
        )
        blocks[names[block]] = [
            Instruction(names.get(x.name, ""), x.opcode, x.text) for x in copies
        ]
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
    blocks[before[0]][-1:] = map(Instruction.parse, lines)
    return True
