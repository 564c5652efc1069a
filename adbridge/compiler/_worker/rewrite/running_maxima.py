"""Differentiates an online softmax as if its running maximum had had its last value throughout.

The sums are the same either way, as the maximum cancels. The reverse sweep then needs only that
last value, and no tape: this is how FlashAttention's backward works. The loop itself gives the
values, and a copy the derivatives. Nothing reads the copy's values, so only its reverse runs.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ..autodiff.searches import has_no_effect
from ..intrinsics.table import call
from ..ir.nodes import Instruction, Value
from ..kernel.dependence import Dependence
from ..kernel.nodes import (
    Builder,
    Kernel,
    Loop,
    Region,
    copied,
    defined_in,
    phi,
    remove,
    substitute,
    walk,
)
from .invariance import is_times_zero
from .responses import Kind, Response, Role


def use_last_maxima(
    kernel: Kernel,
    stabilisers: Collection[str],
    active: Collection[str],
    responses: Mapping[str, Response],
) -> bool:
    """Gives whether any loop changed. `responses` are those to the `stabilisers`."""

    def has_last_one_alone(loop: Loop, maximum: str) -> bool:
        """Whether its results ignore the maximum's earlier values."""
        found = [responses.get(x.operands[0].name) for x in loop.results]
        causes = {x.name for y in found if y for x in y.atoms if x.role is Role.CAUSE}
        scales = any(y and y.kind is Kind.SCALE for y in found)
        return scales and causes & defined_in([loop]) == {maximum}

    def visit(region: Region) -> bool:
        nodes, region[:], found = [*region], [], False
        for node in nodes:
            region.append(node)
            if isinstance(node, Instruction):
                continue
            found |= any([*map(visit, node.regions)])
            if not (isinstance(node, Loop) and (maximum := _running(node, stabilisers))):
                continue
            if has_no_effect(node) and has_last_one_alone(node, maximum.name):
                found |= _split(node, maximum, active, Builder(kernel, region))
        return found

    return visit(kernel.body)


def _running(loop: Loop, stabilisers: Collection[str]) -> Instruction | None:
    """One that takes its own value of the iteration before. So the last is the greatest."""
    known = {x.name: x for x in loop.body if isinstance(x, Instruction) and x.name in stabilisers}
    steps = ((x.name, known.get(x.operands[1].name)) for x in loop.carried)
    return next((step for name, step in steps if step and name in step.uses), None)


def _split(loop: Loop, maximum: Instruction, active: Collection[str], after: Builder) -> bool:
    """It declines if a branch, an index or a rounded value follows from the maximum."""
    kernel, last, names = after.kernel, after.fresh(), dict[str, str]()
    code = copied(kernel, [loop], names)
    copy = Kernel([], code, kernel.fresh)
    known = {x.name: x for x in (*kernel, *copy)}
    values = {x.name: "0.0" for x in copy if is_times_zero(x, known)} | {names[maximum.name]: last}
    remove(code, {x for x in copy if x.name in values})
    substitute(code, values)
    used = {name for x in walk(code) for name in x.uses}
    allowed = {last, *(names[name] for name in names.keys() & active)}
    if not Dependence(copy, [last]).values & used <= allowed:
        return False
    after.region += code
    for at, x in enumerate(loop.results):
        if x.name in active and x.operands[0].name != maximum.name:
            loop.results[at] = x.but(name=after.fresh())
            both = [Value(x.type, name) for name in (loop.results[at].name, names[x.name])]
            after.effect(f"{x.name} = {call('carry', both)}")
    loop.results.append(phi(last, maximum.type, maximum.name))
    return True
