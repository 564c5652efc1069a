"""What is known in an iteration that another follows. Only there does a carried value matter.

After `if (done) break; p++;` the optimiser leaves `p += done ? 0 : 1`. That is no induction
variable, so `p` and all that is read through it would be taped.
"""

from __future__ import annotations

from ..ir.cfg import closure
from ..ir.nodes import Instruction
from .nodes import Builder, If, Kernel, Loop, instructions, is_index_arithmetic, walk


class Continuation:
    def __init__(self, loop: Loop) -> None:
        self._known = {x.name: x for x in instructions(loop.body) if x.name}
        branches = (node for node in walk(loop.body) if isinstance(node, If))
        self._branches = {x.name: branch for branch in branches for x in branch.results}
        self._facts = dict(closure([(loop.again, True)], self._implied))

    def _choice(self, x: Instruction) -> tuple[str, str, str] | None:
        """A condition, and the values if it holds and if it does not."""
        names = [v.name for v in x.operands]
        if x.name in self._branches:
            return self._branches[x.name].condition, names[0], names[1]
        return (names[0], names[1], names[2]) if x.opcode == "select" else None

    def _implied(self, fact: tuple[str, bool]) -> list[tuple[str, bool]]:
        name, holds = fact
        if not (x := self._known.get(name)):
            return []
        if x.opcode == ("and" if holds else "or"):
            return [(v.name, holds) for v in x.operands]
        if x.opcode == "xor" and x.operands[1].name == "true":
            return [(x.operands[0].name, not holds)]
        if (choice := self._choice(x)) and (other := "false" if holds else "true") in choice[1:]:
            is_first = choice[2] == other
            return [(choice[0], is_first), (choice[2 - is_first], holds)]
        return []

    def chosen(self, name: str) -> str:
        """What it then is, past each choice whose condition is known. That may lie in a branch."""
        choice = self._choice(x) if (x := self._known.get(name)) else None
        if choice and choice[0] in self._facts:
            return self.chosen(choice[2 - self._facts[choice[0]]])
        return name

    def update(self, variable: str, later: str) -> Instruction | None:
        """What gives it its `later` value, if that needs nothing else from inside the loop."""
        if not ((x := self._known.get(self.chosen(later))) and is_index_arithmetic(x)):
            return None
        found = x.renamed({name: self.chosen(name) for name in x.uses})
        is_simpler = x.name != later or found.uses != x.uses
        is_free = variable in found.uses and self._known.keys().isdisjoint(found.uses)
        return found if is_simpler and is_free else None


def simplify_carried_values(kernel: Kernel) -> None:
    for loop in [x for x in walk(kernel.body) if isinstance(x, Loop) and x.again]:
        _restore_inductions(kernel, loop)
        _share_results(loop)


def _restore_inductions(kernel: Kernel, loop: Loop) -> None:
    going_on, build = Continuation(loop), Builder(kernel, loop.body)
    for at, x in enumerate(loop.carried):
        if update := going_on.update(x.name, x.operands[1].name):
            loop.carried[at] = x.with_operand(1, build.copy(update))


def _share_results(loop: Loop) -> None:
    """A sum leaves the branch of a `break` twice: for the next iteration, and as the loop's
    result. The second serves both, and then there is one cotangent."""
    going_on, leaving = Continuation(loop), [x.operands[0].name for x in loop.results]
    same = {going_on.chosen(name): name for name in leaving}
    same = {value: name for value, name in same.items() if value[0] == "%"}
    for at, x in enumerate(loop.carried):
        later = x.operands[1].name
        if later not in leaving and (value := going_on.chosen(later)) != later and value in same:
            loop.carried[at] = x.with_operand(1, same[value])
