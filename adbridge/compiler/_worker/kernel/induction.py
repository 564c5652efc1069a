"""Induction variables, whose value follows from a loop's index; and exact trip counts."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..intrinsics.threads import THREAD_ID
from ..ir.nodes import BINARY, Instruction, Value
from ..ir.types import integer_of, is_integer, is_scalar
from .constants import constant_of, folded, is_on_integers
from .nodes import Builder, Kernel, Loop, Region, defined_in, phi

_NEGATED = {"eq": "ne", "lt": "ge", "le": "gt"}
_NEGATED |= {b: a for a, b in _NEGATED.items()}
_LONGEST_RUN = 66
_VAST = 2**61
_FIRST_SIZE = 6
"""Among a thread's ids."""
_SWAPPED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}


class Induction(NamedTuple):
    start: Value
    update: Instruction | None
    """It takes the variable, and the `step`. With none, the step itself is every later value."""
    step: Value

    def at(self, build: Builder, index: str, start: str, step: str) -> str:
        """Its value in an iteration. `start` and `step` are those values' names there."""
        x, kind = self.update, self.step.type
        if not x:
            is_first = build.value(f"icmp eq i64 {index}, 0")
            return build.value(f"select i1 {is_first}, {kind} {start}, {kind} {step}")
        if x.opcode in ("shl", "lshr"):
            gone = build.value(f"mul i64 {index}, {step}")
            is_left = build.value(f"icmp ult i64 {gone}, {kind[1:]}")
            shifted = build.value(f"{x.opcode} {kind} {start}, {_narrowed(build, gone, kind)}")
            return build.value(f"select i1 {is_left}, {kind} {shifted}, {kind} 0")
        if x.opcode == "getelementptr":
            wide = step if kind == "i64" else build.value(f"sext {kind} {step} to i64")
            gone = build.value(f"mul i64 {index}, {wide}")
            return build.value(f"getelementptr {x.element}, ptr {start}, i64 {gone}")
        gone = build.value(f"mul {kind} {_narrowed(build, index, kind)}, {step}")
        return build.value(f"{x.opcode} {kind} {start}, {gone}")


def _narrowed(build: Builder, name: str, kind: str) -> str:
    return name if kind == "i64" else build.value(f"trunc i64 {name} to {kind}")


def _is_word(kind: str) -> bool:
    return is_integer(kind) and is_scalar(kind) and 8 <= int(kind[1:]) <= 64


def _top_level(loop: Loop) -> dict[str, Instruction]:
    return {x.name: x for x in loop.body if isinstance(x, Instruction)}


def inductions(loop: Loop) -> dict[str, Induction]:
    known, inside, found = _top_level(loop), defined_in([loop]), {}
    for variable in loop.carried:
        start, later = variable.operands
        if later.name not in inside:  # as the optimiser writes a loop of two iterations
            found[variable.name] = Induction(start, None, later)
        if not (x := known.get(later.name)) or len(x.operands) != 2:
            continue
        swaps = x.opcode == "add" and x.operands[1].name == variable.name
        own, step = x.operands[:: -1 if swaps else 1]
        is_shift = x.opcode in ("shl", "lshr") and (integer_of(step.name) or 0) > 0
        is_regular = is_shift or x.opcode in ("add", "sub", "getelementptr")
        is_steady = step.name not in inside and _is_word(step.type)
        if is_regular and is_steady and own.name == variable.name:
            found[variable.name] = Induction(start, x, step)
    return found


def count_iterations(kernel: Kernel) -> None:
    """Gives a `count` to each loop whose exit test allows it. That is computed as far out as its
    operands are visible, so that one tape can serve a whole nest of loops."""

    def visit(region: Region, outer: list[tuple[Region, set[str]]]) -> None:
        nodes, region[:] = [*region], []
        levels = [*outer, (region, visible := set[str]())]
        for node in nodes:
            if isinstance(node, Loop) and not node.count:
                code: Region = []
                node.count = _trip_count(node, Builder(kernel, code), sizes)
                used = {name for x in code for name in x.uses}
                homes = [level for level in levels if used & level[1]] or levels[:1]
                homes[-1][0].extend(code if node.count else ())
            if isinstance(node, Instruction):
                visible.add(node.name)
            else:
                first = set[str]()
                if isinstance(node, Loop):
                    first = {node.index, *(x.name for x in node.carried)}
                for inner in node.regions:
                    visit(inner, [*levels, (inner, first)])
                visible.update(x.name for x in node.results)
            region.append(node)

    sizes = launch_sizes(kernel)
    visit(kernel.body, [])


def constant_count(kernel: Kernel, loop: Loop) -> int | None:
    return integer_of(loop.count or _trip_count(loop, Builder(kernel, []), ()))


def launch_sizes(kernel: Kernel) -> set[str]:
    """The numbers that are made of `blockDim` and `gridDim` alone."""
    found: set[str] = set()
    for x in kernel:
        is_size = x.callee == THREAD_ID and (integer_of(x.operands[0].name) or 0) >= _FIRST_SIZE
        is_scaled = x.opcode in ("mul", "shl", "lshr", "udiv", "zext", "sext")
        if is_size or (is_scaled and x.uses and found.issuperset(x.uses)):
            found.add(x.name)
    return found


class _Test(NamedTuple):
    """A loop goes on while `start + offset + index * step` stands in this relation to the bound."""

    induction: Induction
    offset: Instruction | None
    sign: str
    """ "s", "u", or empty for equality."""
    relation: str
    bound: str
    kind: str
    """Of the comparison. For `!=` it may be narrower than the counter, which LLVM has widened."""


def _exit_test(loop: Loop) -> _Test | None:
    known, inside, negated = _top_level(loop), defined_in([loop]), False
    test = known.get(loop.again)
    while test and test.opcode == "xor" and test.operands[1].name == "true":
        test, negated = known.get(test.operands[0].name), not negated
    if not test or test.opcode != "icmp":
        return None
    sign, relation = test.operation[:-2], test.operation[-2:]
    relation, (tested, bound) = _NEGATED[relation] if negated else relation, test.operands
    if bound.name in inside:
        relation, tested, bound = _SWAPPED[relation], bound, tested
    if relation == "ne" and (cut := known.get(tested.name)) and cut.opcode == "trunc":
        tested = cut.operands[0]
    found = _as_induction(tested.name, inductions(loop), known, inside)
    is_bounded = found and bound.name not in inside
    return _Test(*found, sign, relation, bound.name, bound.type) if found and is_bounded else None


def _as_induction(
    name: str,
    variables: Mapping[str, Induction],
    known: Mapping[str, Instruction],
    inside: Collection[str],
) -> tuple[Induction, Instruction | None] | None:
    offset = known.get(name)
    if offset:
        varying = [n for n in offset.uses if n in inside]
        if offset.opcode not in ("add", "sub") or len(varying) != 1:
            return None
        if offset.opcode == "sub" and offset.operands[0].name != varying[0]:
            return None
        name = varying[0]
    found = variables.get(name)
    is_affine = found and found.update and found.update.opcode in ("add", "sub")
    return (found, offset) if found and is_affine else None


def reverse_countdown(kernel: Kernel, loop: Loop) -> bool:
    """If it counts down by 1 to a constant, its index does so instead, and its other induction
    variables follow from that. Gives whether it did."""
    test = _exit_test(loop) if loop.count else None
    if not test or (test.relation, test.kind, test.induction.step) != ("ne", "i64", ("i64", "-1")):
        return False
    update, offset, last = test.induction.update, test.offset, integer_of(test.bound)
    if last is None or not update or update.opcode != "add" or offset not in (None, update):
        return False
    build, found, before = Builder(kernel, []), inductions(loop), loop.index
    loop.index = kernel.fresh()
    build.effect(f"{before} = sub i64 {build.value(f'add i64 {loop.count}, -1')}, {loop.index}")
    for name, x in found.items():
        if x.update is update:
            build.effect(f"{name} = add i64 {loop.index}, {last + bool(offset)}")
        else:
            value = x.at(build, before, x.start.name, x.step.name)
            build.effect(f"{name} = freeze {x.start.type} {value}")
    loop.carried = [x for x in loop.carried if x.name not in found]
    loop.body[:0], loop.again, loop.is_reversed = build.region, "", True
    return True


def index_type(kernel: Kernel, loop: Loop) -> str:
    """One that can hold its index. SIMD lanes hold 32 bits in half the registers."""
    known = {x.name: x for x in kernel}

    def ends(name: str, depth: int = 12) -> tuple[float, float]:
        """Of a signed 64-bit number. The optimiser widens counters, and their bounds with them."""
        if (number := integer_of(name)) is not None:
            return number, number
        if not (depth and (x := known.get(name))):
            return -math.inf, math.inf
        operation = x.intrinsic or x.opcode
        if operation in ("zext", "sext") or (operation, x.operands[1:]) == (
            "ashr",
            (Value("i64", "32"),),
        ):
            half = 2**31
            return (
                (0, half * (2 - ("nneg" in x.flags)) - 1)
                if operation == "zext"
                else (-half, half - 1)
            )
        if operation not in ("add", "sub", "smin", "smax", "mul", "udiv"):
            return -math.inf, math.inf
        (a, b), (c, d) = (ends(v.name, depth - 1) for v in x.operands)
        found = {"add": (a + c, b + d), "sub": (a - d, b - c), "udiv": (min(a, 0), b / max(c, 1))}
        found["mul"] = (a * c, b * c) if c == d > 0 else (-math.inf, math.inf)
        return found.get(operation, (min(a, c), max(b, d)))

    return "i32" if loop.count and ends(loop.count)[1] <= 2**32 else "i64"


def note_last(loop: Loop, condition: str, is_set: bool, after: Builder, otherwise: int) -> str:
    """The index of the last iteration in which the `condition` `is_set`; `otherwise` is 0 or -1."""
    kind, inside, own = (
        index_type(after.kernel, loop),
        Builder(after.kernel, loop.body),
        after.fresh(),
    )
    number = inside.value(f"add {kind} {_narrowed(inside, loop.index, kind)}, {-otherwise}")
    sides = [f"{kind} {number}", f"{kind} {own}"][:: 1 if is_set else -1]
    later = inside.value(f"select i1 {condition}, {', '.join(sides)}")
    loop.carried.append(phi(own, kind, "0", later))
    loop.results.append(result := phi(after.fresh(), kind, later))
    numbers = _Numbers(after, kind)
    return _Numbers(after, "i64").of("add", numbers.extended("u", result.name), str(otherwise))


def _count_by_running(loop: Loop) -> int | None:
    """For a short loop on constants, like `for (int step = 16; step; step /= 2)`."""
    values = {x.name: constant_of(x.operands[0].name) for x in loop.carried}
    code = [x for x in _top_level(loop).values() if is_on_integers(x) and not x.address]

    def value(name: str) -> int | None:
        return values.get(name, constant_of(name))

    for count in range(1, _LONGEST_RUN):
        for x in code:
            values[x.name] = folded(x, [value(v.name) for v in x.operands])
        if (again := value(loop.again)) != 1:
            return count if again == 0 else None
        values = {x.name: value(x.operands[1].name) for x in loop.carried}
    return None


def _trip_count(loop: Loop, build: Builder, sizes: Collection[str]) -> str:
    """Empty unless it is exact. A counter that may wrap around has to take steps of a power of 2:
    if it wrapped, it would repeat its values for ever. Or else its step is among the `sizes`."""
    if count := _count_by_running(loop):
        return str(count)
    if not (test := _exit_test(loop)) or test.relation == "eq":
        return ""
    (start, update, step), offset, kind = test.induction, test.offset, test.induction.step.type
    assert update
    number, rises = integer_of(step.name), update.opcode == "add"
    if number is not None and number < 0:
        number, rises = -number, not rises
    promises = [{"nsw", "nuw"} & {*x.flags} for x in (update, offset) if x]
    if number is not None and step.name.startswith("-"):  # as an unsigned step, it is a huge one
        promises[0].discard("nuw")
    cannot_wrap = all(f"n{test.sign}w" in p if test.sign else p for p in promises)
    is_power = bool(number) and (number or 0).bit_count() == 1 and (kind != "i64" or number == 1)
    is_strided = step.name in sizes and rises and test.relation == "lt"
    if number == 0 or not (is_power or cannot_wrap or is_strided):
        return ""
    if number is None if test.relation == "ne" else rises != (test.relation[0] == "l"):
        return ""
    numbers = _Numbers(build, kind)
    first = start.name
    if offset:
        (added,) = (v.name for v in offset.operands if v.name not in {x.name for x in loop.carried})
        first = numbers.of(offset.opcode, first, added)
    if test.kind != kind:
        if number != 1:
            return ""
        numbers, first = (
            _Numbers(build, test.kind),
            build.value(f"trunc {kind} {first} to {test.kind}"),
        )
    low, high = (first, test.bound) if rises else (test.bound, first)
    wide = _Numbers(build, "i64")
    if is_strided or (kind == "i32" and test.relation in ("lt", "gt")):
        by = f"{number}" if number else numbers.of(f"{test.sign}max", step.name, "1")
        passed = numbers.steps_below(test.sign, low, high, by)
        if not (is_power or cannot_wrap):
            passed = _endless_if_it_wraps(build, test, first, passed)
        return wide.of("add", numbers.extended("u", passed), "1")
    if test.relation == "ne":
        passed = wide.of("udiv", numbers.extended("u", numbers.of("sub", high, low)), f"{number}")
    else:
        low, high = (numbers.extended(test.sign, name) for name in (low, high))
        by = f"{number}" if number else numbers.extended(test.sign, step.name)
        by = wide.of(f"{test.sign}max", by, "1")
        if (kind, test.sign) == ("i64", "s"):  # so that the difference cannot overflow
            high, low = wide.of("smax", high, f"{-_VAST}"), wide.of("smin", low, f"{_VAST}")
        end = wide.of("add", high, by if test.relation[1] == "e" else wide.of("sub", by, "1"))
        if test.sign == "s":
            distance = wide.of("smax", wide.of("sub", end, low), "0")
        else:
            distance = wide.of("usub.sat", end, low)
        passed = wide.of("udiv", distance, by)
    return wide.of("add", passed, "1")


def _endless_if_it_wraps(build: Builder, test: _Test, first: str, passed: str) -> str:
    """For `i += blockDim.x`, which C++ adds as unsigned numbers. A counter that wrapped around
    would start again at the least number, far outside any array."""
    (kind, step), sign, bound = test.induction.step, test.sign, test.bound
    own, greatest = _Numbers(build, kind), 2 ** (int(kind[1:]) - 1) - 1 if sign == "s" else -1
    # A launch can see that this fails, and so bound the storage.
    is_near = build.value(f"icmp {sign}gt {kind} {bound}, {own.of('sub', str(greatest), step)}")
    last = own.of("add", first, own.of("mul", passed, step))
    wraps = build.value(f"and i1 {is_near}, {build.value(f'icmp {sign}lt {kind} {last}, {bound}')}")
    return build.value(
        f"select i1 {wraps}, {kind} {-1 if kind == 'i32' else _VAST}, {kind} {passed}"
    )


class _Numbers:
    """Integer arithmetic that folds constants."""

    def __init__(self, build: Builder, kind: str) -> None:
        self._build, self._kind, self._modulus = build, kind, 1 << int(kind[1:])

    def _signed(self, number: int) -> int:
        return (number + self._modulus // 2) % self._modulus - self._modulus // 2

    def of(self, operation: str, left: str, right: str) -> str:
        a, b, kind = integer_of(left), integer_of(right), self._kind
        if (operation, b) in (("add", 0), ("sub", 0), ("udiv", 1)):
            return left
        if a is not None and b is not None:
            u, v = a % self._modulus, b % self._modulus
            results = {"add": a + b, "sub": a - b, "smax": max(a, b), "umax": max(u, v)}
            results |= {"smin": min(a, b), "umin": min(u, v), "usub.sat": max(u - v, 0)}
            return str(self._signed(u // v if operation == "udiv" else results[operation]))
        if operation not in BINARY:
            given = f"{kind} {left}, {kind} {right}"
            return self._build.value(f"call {kind} @llvm.{operation}.{kind}({given})")
        return self._build.value(f"{operation} {kind} {left}, {right}")

    def steps_below(self, sign: str, low: str, high: str, by: str) -> str:
        """How many of `low`, `low + by`, ... are below `high`. Nothing in it overflows."""
        last, kind = self.of("sub", high, "1"), self._kind
        gap = self.of("sub", last, self.of(f"{sign}min", low, last))
        steps = self.of("add", self.of("udiv", gap, by), "1")
        if (a := integer_of(low)) is not None and (b := integer_of(high)) is not None:
            return (
                steps if (a < b if sign == "s" else a % self._modulus < b % self._modulus) else "0"
            )
        is_below = self._build.value(f"icmp {sign}lt {kind} {low}, {high}")
        return self._build.value(f"select i1 {is_below}, {kind} {steps}, {kind} 0")

    def extended(self, sign: str, name: str) -> str:
        """To 64 bits."""
        if self._kind == "i64":
            return name
        if (number := integer_of(name)) is not None:
            return str(number if sign == "s" else number % self._modulus)
        return self._build.value(f"{'sext' if sign == 's' else 'zext'} {self._kind} {name} to i64")
