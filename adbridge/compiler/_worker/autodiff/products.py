"""Recovers a running product in the reverse sweep by dividing, so that it needs no tape.

The transmittance along a ray is one. Plain division would fail at a factor of 0, and after an
underflow. So the forward sweep keeps a second product that has neither fault, and that is undone.
Each quotient is then about as precise as the product itself, if two rules hold:

- A factor has the same bits in both sweeps. `1 - alpha` is all rounding where alpha is near 1, so
  nothing in it may be left for the compiler to fuse.
- A quotient is only multiplied. It may differ in its last bits, and so must decide nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ..intrinsics.products import DIVIDED, MULTIPLIED, STATES, VALUE
from ..intrinsics.table import call, mathematical, primitive_of
from ..ir.cfg import closure
from ..ir.nodes import Instruction, Value
from ..ir.types import float_in
from ..kernel.continuation import Continuation
from ..kernel.nodes import Builder, If, Kernel, Loop, Region, instructions, phi, replace, walk


class Product(NamedTuple):
    factor: str
    """One iteration's."""
    last: str
    """The state after the loop."""


def _operation(x: Instruction) -> str:
    name = primitive_of(x) or mathematical(x.callee) or x.opcode
    return {"fmul": "mul", "mul_rn": "mul", "add_rn": "fadd", "fmuladd": "fma"}.get(name, name)


def only_scales(x: Instruction, quotients: Collection[str]) -> bool:
    """Whether its result keeps the relative precision of those among its operands."""
    name = _operation(x)
    is_dividend = name == "div" and x.operands[1].name not in quotients
    return is_dividend or name in ("mul", "product", "fneg", "fpext", "fptrunc", "select", "phi")


def add_states(
    kernel: Kernel, loops: Collection[Loop], wanted: Collection[str]
) -> dict[str, Product]:
    """For the products among the `wanted` values that these loops carry."""
    found = {}
    for region in [kernel.body, *(r for x in walk(kernel.body) for r in getattr(x, "regions", ()))]:
        for loop in [x for x in region if isinstance(x, Loop) and x in loops]:
            for x in [x for x in loop.carried if x.name in wanted and x.type in STATES]:
                if factor := _Factor(kernel, loop, x).add():
                    found[x.name] = Product(factor, _add_state(kernel, region, loop, x, factor))
    _fix_rounding(kernel, found)
    return found


def _add_state(kernel: Kernel, region: Region, loop: Loop, x: Instruction, factor: str) -> str:
    kind, state, own, before = x.type, STATES[x.type], kernel.fresh(), Builder(kernel, [])
    one = f"{state} {{ {kind} 1.0, {kind} 0.0, i64 0, i64 0 }}"
    first = before.value(f"call {state} @{MULTIPLIED[kind]}({one}, {x.operands[0]})")
    region[(at := region.index(loop)) : at] = before.region
    step = f"call {state} @{MULTIPLIED[kind]}({state} {own}, {kind} {factor})"
    later = Builder(kernel, loop.body).value(step)
    loop.carried.append(phi(own, state, first, later))
    loop.results.append(phi(last := kernel.fresh(), state, later))
    return last


def divided_back(reverse: Loop, kind: str, product: Product, build: Builder) -> str:
    """The product before this iteration of the `reverse` loop, whose body is being built."""
    state, own = STATES[kind], build.fresh()
    earlier = build.value(f"call {state} @{DIVIDED[kind]}({state} {own}, {kind} {product.factor})")
    reverse.carried.append(phi(own, state, product.last, earlier))
    return build.value(f"call {kind} @{VALUE[kind]}({state} {earlier})")


class _Factor:
    """If a carried value's next one is a multiple of it, the factor is what that would be for 1."""

    def __init__(self, kernel: Kernel, loop: Loop, variable: Instruction) -> None:
        self._kernel, self._loop, self._variable = kernel, loop, variable
        self._going_on = Continuation(loop)
        self._known = {x.name: x for x in instructions(loop.body)}
        nodes = [x for x in walk(loop.body) if not isinstance(x, Instruction)]
        self._branches = {x.name: n for n in nodes if isinstance(n, If) for x in n.results}
        self._dependent = {variable.name}
        while len(self._dependent) < len(more := self._dependent | {*self._users()}):
            self._dependent = more
        self._products = {variable.name: 0}
        """For each multiple, the most multiplications on the way to it."""

    def _users(self) -> Iterator[str]:
        floats = (x for x in self._known.values() if float_in(x.type))
        return (x.name for x in floats if not self._dependent.isdisjoint(x.uses))

    def _terms(self, x: Instruction) -> list[tuple[str, int]] | None:
        """The operands that must be multiples, each with whether it is multiplied."""
        name, given = _operation(x), [v.name for v in x.operands]
        if x.name in self._branches or name == "select":
            # Where no iteration follows, any factor will do.
            arms, chosen = given[-2:], self._going_on.chosen
            is_known = chosen(x.name) != x.name
            return [(v, 0) for v in arms if not is_known or chosen(v) == chosen(x.name)]
        if name in ("fadd", "fsub", "fneg"):
            return [(v, 0) for v in given]
        scaled = [v for v in given[:2] if v in self._dependent]
        if name in ("mul", "fma") and len(scaled) == 1:
            return [(scaled[0], 1), *((v, 0) for v in given[2:])]
        return None

    def _is_multiple(self, name: str) -> bool:
        """By one multiplication, as the product of two factors alone might overflow."""
        if name not in self._products:
            terms = self._terms(self._known[name]) if name in self._known else None
            if not terms or not all(self._is_multiple(v) for v, _ in terms):
                return False
            self._products[name] = max(self._products[v] + more for v, more in terms)
        return self._products[name] <= 1

    def add(self) -> str | None:
        """Each multiple gets a twin, which is its value for 1."""
        if not self._is_multiple(later := self._variable.operands[1].name):
            return None
        twins = {name: self._kernel.fresh() for name in self._products}
        twins[self._variable.name] = "1.0"
        code: dict[Instruction, Region] = {}
        for x in (self._known[name] for name in twins if name in self._known):
            twin = x.renamed(twins).but(name=twins[x.name])
            if x.name in self._branches:
                sides = (twins.get(v.name, "1.0") for v in x.operands)
                self._branches[x.name].results.append(phi(twin.name, x.type, *sides))
            else:
                code[x] = [x, twin]
        replace(self._loop.body, code)
        return twins[later]


def _fix_rounding(kernel: Kernel, factors: Mapping[str, Product]) -> None:
    """Of all the arithmetic that the `factors` follow from."""
    known = {x.name: x for x in kernel if float_in(x.type)}
    varying = {y.name for x in walk(kernel.body) if isinstance(x, Loop) for y in instructions([x])}

    def before(name: str) -> list[str]:
        return known[name].uses if name in known and name in varying else []

    code: dict[Instruction, Region] = {}
    for name in sorted(
        closure([x.factor for x in factors.values()], before) & known.keys() & varying
    ):
        x, build = known[name], Builder(kernel, [])
        operation, given = _operation(x), [*x.operands]
        build.metadata = x.metadata
        if x.type not in STATES or operation not in ("mul", "fadd", "fsub"):
            continue
        if operation == "fsub":
            given[1] = Value(x.type, build.value(f"fneg {given[1]}"))
        build.effect(f"{name} = {call('mul_rn' if operation == 'mul' else 'add_rn', given)}")
        code[x] = build.region
    replace(kernel.body, code)
