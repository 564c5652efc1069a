"""Forward mode. Beside each active float stands its tangent, and beside each pointer its shadow.

The new code that computes tangents is *linear*: it adds and moves them, and multiplies them by
primal values. So transposition needs rules for those few operations alone.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

from ..._abi.refusals import NoDerivative
from ..analysis.objects import Objects, is_block_move
from ..intrinsics.formulas import Formula, Term
from ..intrinsics.table import INTRINSICS, call, primitive_of
from ..intrinsics.threads import FLOAT_SHUFFLES, REDUCTIONS, reduction
from ..intrinsics.tiles import Kind, TileOperation, tile_operation
from ..ir import parser
from ..ir.cfg import closure
from ..ir.nodes import Instruction, Value
from ..ir.syntax import symbol
from ..ir.types import float_in
from ..kernel.nodes import Builder, If, Kernel, Loop, Region, phi, zero
from . import scan_rules, tile_rules
from .combiners import Part

_MOVES = frozenset(
    "fneg fpext fptrunc select freeze extractelement insertelement shufflevector".split()
)
"""These are linear in their floats as they stand."""


def linearise(
    kernel: Kernel,
    active: Collection[str],
    rules: Mapping[str, Sequence[str]],
    size_of: Callable[[str], int],
    clears_storage: bool = True,
    is_reverse: bool = False,
    is_last: bool = False,
    combiners: Mapping[int, Sequence[Part]] | None = None,
) -> set[Instruction]:
    """Gives the linear instructions. The parameters double: first all that there were, and then
    their shadows, of which only those of the `active` ones and of shared memory are used.

    `rules` has the parts of the user's rule for each function that has one. `size_of` gives a
    type's bytes. `clears_storage` zeroes the shadow of what is allocated, which the tangents of a
    tape do not need. `is_reverse` says that the result is to be transposed, and `is_last`
    that no other step follows.
    """
    lineariser = _Lineariser(kernel, active, rules, size_of, clears_storage, is_reverse, is_last)
    lineariser.combiners = combiners or {}
    kernel.body = lineariser.region(kernel.body)
    for name, label in [*kernel.labels.items()]:
        if derivative := lineariser.derivatives.get(name):
            kernel.labels.setdefault(derivative, f"d_{label}")
    kernel.parameter_names = [*kernel.parameter_names, *lineariser.shadow_parameters]
    return lineariser.linear


class _Lineariser:
    def __init__(
        self,
        kernel: Kernel,
        active: Collection[str],
        rules: Mapping[str, Sequence[str]],
        size_of: Callable[[str], int],
        clears_storage: bool,
        is_reverse: bool,
        is_last: bool,
    ) -> None:
        self._kernel, self._rules, self._size_of = kernel, rules, size_of
        self._clears_storage, self._is_reverse, self._is_last = clears_storage, is_reverse, is_last
        self._objects = objects = Objects(kernel, rules)
        self._active = objects.active(active)
        with_floats = {*active} | self._active & objects.private()
        self._shadowed = closure(with_floats, objects.holders)
        """The objects that have a shadow. In it, a pointer's place has that pointer's shadow."""
        self._with_floats = with_floats
        self.shadow_parameters = [kernel.fresh() for _ in kernel.parameter_names]
        pairs = zip(kernel.parameter_names, self.shadow_parameters, strict=True)
        self.derivatives = {name: shadow for name, shadow in pairs if name in self._shadowed}
        """Tangents and shadows. A float that is not here has the tangent 0."""
        self.linear: set[Instruction] = set()
        self.combiners: Mapping[int, Sequence[Part]] = {}

    def _derivative(self, x: Value) -> str:
        """A pointer with no shadow stands for itself."""
        return self.derivatives.get(x.name) or (zero(x.type) if float_in(x.type) else x.name)

    def _has_derivative(self, x: Instruction) -> bool:
        if x.type == "ptr" or x.opcode == "alloca":
            return not self._objects(x.name).isdisjoint(self._shadowed)
        return bool(float_in(x.type)) and x.name in self._active

    def _twin(self, x: Instruction, name: str = "") -> Instruction:
        """The same operation on the derivatives."""
        operands = tuple(Value(v.type, self._derivative(v)) for v in x.operands)
        twin = x.but(name=name or (x.name and self._kernel.fresh()), operands=operands)
        if x.name:
            self.derivatives[x.name] = twin.name
        if float_in(x.type) and x.opcode != "alloca":
            self.linear.add(twin)
        return twin

    def _linear(self, build: Builder, text: str) -> str:
        self.linear.add(x := build.add(text))
        return x.name

    def region(self, region: Region) -> Region:
        build = Builder(self._kernel, [])
        for node in region:
            if isinstance(node, Instruction):
                self._instruction(node, build)
                continue
            if isinstance(node, Loop):
                carried = {x: self._kernel.fresh() for x in node.carried if self._has_derivative(x)}
                self.derivatives |= {x.name: name for x, name in carried.items()}
                node.body = self.region(node.body)
                node.carried += [self._twin(x, name) for x, name in carried.items()]
            else:
                node.then, node.otherwise = map(self.region, node.regions)
            node.results += [self._twin(x) for x in node.results if self._has_derivative(x)]
            build.region.append(node)
        return build.region

    def _instruction(self, x: Instruction, build: Builder) -> None:
        if x.callee in self._rules and self._objects.in_rules & self._with_floats:
            return self._user_rule(x, build)
        is_carried = primitive_of(x) == "carry" and self._is_last
        build.region.append(x.with_operand(1, x.operands[0].name) if is_carried else x)
        if x.address and (float_in(x.type) or x.type == "ptr"):
            self._access(x, build)
        elif is_block_move(x):
            self._block_move(x, build)
        elif not (x.name and self._has_derivative(x)):
            return None
        elif x.opcode == "alloca" or x.callee == "malloc":
            self._allocation(x, build)
        elif x.type == "ptr" or x.opcode in _MOVES or x.callee in FLOAT_SHUFFLES:
            # A shuffle of zeros too: the lane that reads them may be at another call.
            build.region.append(self._twin(x))
        elif x.opcode in ("fadd", "fsub"):
            left, right = (self.derivatives.get(v.name) for v in x.operands)
            if left and right:
                build.region.append(self._twin(x))
            elif right and x.opcode == "fsub":
                self.derivatives[x.name] = self._linear(build, f"fneg {x.type} {right}")
            elif one := left or right:
                self.derivatives[x.name] = one
        elif x.callee in REDUCTIONS:
            self._reduction(x, build)
        elif operation := tile_operation(x):
            self._on_tiles(x, operation, build)
        elif (name := primitive_of(x)) in ("site", "watch"):
            if term := self.derivatives.get(x.operands[0].name):
                watch = call("watch", [Value(x.type, term), x.operands[1]])
                self.derivatives[x.name] = self._linear(build, watch)
        elif name:
            self._primitive(x, name, build)
        elif not self.derivatives.keys().isdisjoint(x.uses):
            raise NoDerivative(f"{x.intrinsic or x.callee or x.opcode} has no derivative here")
        return None

    def _on_tiles(self, x: Instruction, operation: TileOperation, build: Builder) -> None:
        def through(code: Sequence[Instruction], given: Mapping[str, str], is_linear: bool) -> str:
            start = len(build.region)
            self.derivatives |= given
            inlined = Kernel([], [*code], build.fresh)
            self._active |= Objects(inlined).active(given)
            for y in code:
                self._instruction(y, build)
            self.linear.difference_update(() if is_linear else build.region[start:])
            return self.derivatives.get(code[-1].name, "")

        linear, tangents = partial(self._linear, build), self.derivatives
        if operation.kind not in (Kind.SCAN, Kind.REDUCE):
            found = tile_rules.tangent(x, operation, tangents, build, linear)
        else:
            parts = self.combiners[operation.numbers[-2]]
            found = scan_rules.tangent(operation, parts, tangents, build, linear, through)
        if found:
            self.derivatives[x.name] = found

    def _primitive(self, x: Instruction, name: str, build: Builder) -> None:
        formula, partials, total = Formula(x.type, build.value), INTRINSICS[name].partials, ""
        assert partials
        names = x.name, *(operand.name for operand in x.operands)
        slopes = partials(formula, *(Term(name, formula) for name in names))
        for operand, slope in zip(x.operands, slopes, strict=True):
            factors: tuple[Any, ...] = slope if isinstance(slope, tuple) else (slope,)
            if not (term := self.derivatives.get(operand.name)) or 0 in factors:
                continue
            for factor in (f for f in factors if f != 1):
                given = Value(x.type, term), Value(x.type, formula.operand(factor))
                term = self._linear(build, call("product", given))
            total = (
                self._linear(build, f"fadd contract {x.type} {total}, {term}") if total else term
            )
        if total:
            self.derivatives[x.name] = total

    def _reduction(self, x: Instruction, build: Builder) -> None:
        """The lanes that tie for a maximum or a minimum share its slope evenly."""
        (value, width), f = x.operands, Formula(x.type, build.value)
        if not (term := self.derivatives.get(value.name)):
            return
        if REDUCTIONS[x.callee] != "fadd":
            compare = f.larger if REDUCTIONS[x.callee] == "maxnum" else f.smaller
            ties = compare(Term(value.name, f), Term(x.name, f))
            total = f.emit(reduction("fadd", Value(x.type, ties.name), width.name))
            share = Value(x.type, f.product(ties, 1 / total).name)
            term = self._linear(build, call("product", [Value(x.type, term), share]))
        self.derivatives[x.name] = self._linear(
            build, reduction("fadd", Value(x.type, term), width.name)
        )

    def _allocation(self, x: Instruction, build: Builder) -> None:
        build.region.append(shadow := self._twin(x))
        if x.callee:
            size = x.operands[0].name if self._clears_storage else "0"
        else:
            size = str(self._size_of(x.type) * x.array_size)
        if size != "0":
            pointer = f"ptr align {x.alignment or 16} {shadow.name}"
            build.region.append(_clearing(pointer, Value("i64", size)))

    def _where_shadowed(self, pointer: str, twin: Instruction, build: Builder) -> str:
        """A pointer may be chosen at run time between memory with a shadow and memory without.
        Gives the name of the result."""
        if self._objects(pointer) <= self._shadowed:
            build.region.append(twin)
            return twin.name
        has_shadow = build.value(f"icmp ne ptr {self.derivatives[pointer]}, {pointer}")
        build.region.append(branch := If(has_shadow, [twin], []))
        if not twin.name:
            return ""
        branch.results.append(result := phi(build.fresh(), twin.type, twin.name, zero(twin.type)))
        self.linear.add(result)
        return result.name

    def _access(self, x: Instruction, build: Builder) -> None:
        assert x.address
        if x.address not in self.derivatives:
            return
        if x.type == "ptr":
            if x.stored or self._has_derivative(x):
                build.region.append(self._twin(x))
        elif x.operation in ("fmax", "fmin") and x.operands[1].name not in self.derivatives:
            return  # the winner stores its float again later
        elif x.opcode == "atomicrmw" and x.operation not in ("fadd", "fsub", "xchg"):
            raise NoDerivative(f"the atomic operation '{x.operation}' has no derivative")
        elif found := self._where_shadowed(x.address, self._twin(x), build):
            self.derivatives[x.name] = found

    def _block_move(self, x: Instruction, build: Builder) -> None:
        """What is left of these moves a tape, pointers, or the arguments of a rule."""
        into, source, size, _ = x.operands
        if into.name not in self.derivatives:
            return
        sources = self._objects(source.name) if source.type == "ptr" else set()
        if sources & self._shadowed or self._objects.holds_pointers(sources):
            twin = self._twin(x)
        else:
            twin = _clearing(f"ptr {self._derivative(into)}", size)
            if self._is_reverse:  # it is its own transpose
                self.linear.add(again := twin.but())
                self._where_shadowed(into.name, again, build)
        self._where_shadowed(into.name, twin, build)

    def _user_rule(self, x: Instruction, build: Builder) -> None:
        """include/rules.h has the convention. In reverse mode the tangent's place is held by the
        call of its transpose, which is all that is known of it."""
        first, *reverse = map(symbol, self._rules[x.callee])
        given = f"{x.operands[0]}, ptr {self._derivative(x.operands[0])}"
        if reverse:
            tape = build.value(f"call ptr {first}({given})")
            self.linear.add(build.effect(f"call void {reverse[0]}({given}, ptr {tape})"))
        else:
            build.effect(f"call void {first}({given})")


def _clearing(pointer: str, size: Value) -> Instruction:
    return parser.instruction(
        f"call void @llvm.memset.p0.{size.type}({pointer}, i8 0, {size}, i1 false)"
    )
