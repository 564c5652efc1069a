"""Makes `product` nearly free.

A product differs from a multiplication only where that gives NaN, and a NaN spreads through all the
sums and products after it. So each stretch of such arithmetic runs with plain multiplications. Only
if one of its results is NaN does it run again, carefully. Its stores wait until that is known.

*Speculative* code takes the whole launch as one stretch, and leaves the test to the launcher.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..._abi.dtypes import FLOATS
from ..analysis.objects import UNKNOWN, Objects
from ..intrinsics.table import call, primitive_of
from ..intrinsics.threads import ANY_LANE
from ..ir import parser
from ..ir.function import Function, Line
from ..ir.nodes import Instruction, Value
from ..ir.syntax import derived_name
from ..ir.types import number_of, suffix_of
from ..thread import Thread

_LINEAR = "fadd", "fsub", "fneg", "select", "fpext", "fptrunc"
_MOST_INPUTS_ON_A_GPU = 10
_RARELY = {"prof": '!{!"branch_weights", i32 1, i32 2000}'}


def fold_constant_factors(thread: Thread) -> None:
    """Products with a constant need no care, and those with the tangent of a constant vanish."""
    function = thread.function
    values: dict[str, str] = {}

    def folded(x: Instruction) -> list[Line]:
        name = primitive_of(x := x.renamed(values))
        numbers = [number_of(v.name) for v in x.operands] if name == "product" else []
        if name in ("identity", "carry"):
            values[x.name] = x.operands[0].name
        elif 0 in numbers:
            values[x.name] = "0.0"
        elif any(n is not None and math.isfinite(n) for n in numbers):
            return [as_multiplication(x)]
        return [x]

    function.rewrite(folded)
    function.substitute(values)


def can_speculate(thread: Thread) -> bool:
    """A user's rule may swallow a NaN, as by clipping it. Atomic extrema take two launches, which
    must run the same code."""
    has_products = any(primitive_of(x) == "product" for x in thread.function)
    return has_products and not (thread.instance.source.rules or thread.extrema)


def as_multiplication(product: Instruction) -> str:
    return f"{product.name} = {call('mul', product.operands)}"


def multiply_plainly(thread: Thread) -> None:
    thread.function.rewrite(lambda x: [as_multiplication(x) if primitive_of(x) == "product" else x])


def add_fast_paths(thread: Thread) -> None:
    _add(thread.function, lanes=False)


def add_short_fast_paths(thread: Thread) -> None:
    """For a GPU. A stretch's inputs and its results are all in registers at its test."""
    _add(thread.function, lanes=False, most_inputs=_MOST_INPUTS_ON_A_GPU)


def add_fast_paths_for_lanes(thread: Thread) -> None:
    """All lanes take the slow path together, if any needs it."""
    _add(thread.function, lanes=True)


def _add(function: Function, lanes: bool, most_inputs: int | None = None) -> None:
    objects, users = Objects(function), function.users()
    stretch: dict[str, Instruction] = {}
    delayed: list[Instruction] = []

    def version(x: Instruction, which: str) -> Instruction:
        y = x.renamed({name: derived_name(name, which) for name in stretch})
        if which == "fast" and primitive_of(x) == "product":
            return parser.instruction(f"{derived_name(x.name, which)} = {call('mul', y.operands)}")
        return y.but(name=derived_name(x.name, which), metadata={})

    def inputs() -> list[Value]:
        given = {v for x in stretch.values() for v in x.operands if v.name not in stretch}
        return sorted(v for v in given if v.type in FLOATS and v.name[0] == "%")

    def slow_path(t: str) -> Iterator[Line]:
        """Its inputs pass a fence. If it shared work with the fast path, that would have to keep
        every intermediate value, and could fuse nothing."""
        fenced = {}
        for n, v in enumerate(inputs()):
            fenced[v.name] = f"{t}.input{n}"
            yield f"{t}.input{n} = call {v.type} @llvm.arithmetic.fence.{suffix_of(v.type)}({v})"
        yield from (version(x, "slow").renamed(fenced) for x in stretch.values())

    def finish() -> Iterator[Line]:
        inside = set(stretch.values())
        results = [x for x in stretch.values() if not inside.issuperset(users[x.name])]
        t, any_nan = function.fresh(), "false"
        reaches_result: set[Instruction] = set()  # a NaN there shows in a later result
        for x in reversed(stretch.values()):
            later = [y for y in users[x.name] if y in inside and y.opcode != "select"]
            if any(y in results or y in reaches_result for y in later):
                reaches_result.add(x)
        tested: dict[object, Value] = {}
        for n, x in enumerate(x for x in results if x not in reaches_result):
            own, key = Value(x.type, derived_name(x.name, "fast")), x.type if lanes else n
            if key in tested:  # in lanes, a sum costs less than a test
                yield f"{t}.sum{n} = fadd {own}, {tested[key].name}"
            tested[key] = Value(x.type, f"{t}.sum{n}") if key in tested else own
        for n, value in enumerate(tested.values()):
            yield f"{t}.nan{n} = fcmp uno {value}, 0.0"
            yield f"{t}.any_nan{n} = or i1 {t}.nan{n}, {any_nan}"
            any_nan = f"{t}.any_nan{n}"
        if results:
            test = f"call i1 @{ANY_LANE}(i1 {any_nan})" if lanes else f"or i1 {any_nan}, false"
            yield f"{t} = {test}"
            yield from (f"br label {t}.test", f"{t}.test:")
            yield parser.instruction(f"br i1 {t}, label {t}.slow, label {t}.done", _RARELY)
            yield f"{t}.slow:"
            yield from slow_path(t)
            yield from (f"br label {t}.done", f"{t}.done:")
        for x in results:
            fast, slow = (derived_name(x.name, which) for which in ("fast", "slow"))
            yield f"{x.name} = phi {x.type} [ {fast}, {t}.test ], [ {slow}, {t}.slow ]"
        yield from delayed
        stretch.clear()
        delayed.clear()

    def split(x: Instruction) -> list[Line]:
        name, follows = primitive_of(x), not stretch.keys().isdisjoint(x.uses)
        is_total = x.opcode in ("fadd", "fsub") and any(y.name in x.uses for y in delayed)
        if is_total or (follows and x.opcode == "fpext" and x.type == "double"):
            delayed.append(x)  # a running total in float64, where a test would cost double
            return []
        if any(y.name in x.uses for y in delayed):
            return [*finish(), *split(x)]
        if name == "product" and most_inputs and len(inputs()) >= most_inputs:
            return [*finish(), *split(x)]
        linear = x.type in FLOATS and (x.opcode in _LINEAR or name == "mul")
        if name == "product" or (follows and linear):
            stretch[x.name] = x
            return [version(x, "fast")]
        if follows and x.stored and not (x.name and users[x.name]):
            delayed.append(x)
            return []
        if x.address:
            here = objects(x.address)
            touched = {name for y in delayed for name in objects.touched(y)}
            may_alias = UNKNOWN in here | touched or not here.isdisjoint(touched)
            ends = bool(delayed) and may_alias
        else:
            ends = not x.name or x.callee == "malloc"  # a branch, or a call with an effect
        return [*finish(), x] if stretch and (follows or ends) else [x]

    function.rewrite(split)
