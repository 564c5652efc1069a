"""A kernel's integer arithmetic, worked out for all of a launch's threads at once.

With the launch's sizes put in, most indices are *affine*: a constant, plus multiples of variables
such as `threadIdx.x` and a loop's counter. Whatever is not becomes a new variable with a range. A
form equals its node modulo 2^bits, so overflow matters only where a sign is read.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from .._abi.indices import OPPOSITES, Comparison, Loop, Node, Path
from .launch import Launch

Range: TypeAlias = tuple[int, int]
"""The least and the greatest."""
ENDLESS = 2**62


@dataclass(frozen=True)
class Variable:
    kind: str
    """ "id", "counter", "quotient", "remainder" or "other"."""
    key: Hashable
    range: Range = field(compare=False)
    in_loop: bool = field(compare=False, default=False)


Terms: TypeAlias = frozenset[tuple[Variable, int]]


class Affine(NamedTuple):
    terms: Terms = frozenset()
    constant: int = 0

    def plus(self, other: Affine, times: int = 1) -> Affine:
        total = dict(self.terms)
        for variable, factor in other.terms:
            total[variable] = total.get(variable, 0) + times * factor
        terms = frozenset(term for term in total.items() if term[1])
        return Affine(terms, self.constant + times * other.constant)


class Digit(NamedTuple):
    """A part of a form: `stride` times one variable, or times a sum whose range is known."""

    stride: int
    terms: Terms
    range: Range


def variables_in(form: Affine) -> Iterator[Variable]:
    """With those of its dividends, at any depth."""
    for variable, _ in form.terms:
        yield variable
        if variable.kind in ("quotient", "remainder") and isinstance(variable.key, tuple):
            yield from variables_in(variable.key[0])


def _number(constant: int) -> Affine:
    return Affine(constant=constant)


def _alone(variable: Variable) -> Affine:
    return Affine(frozenset([(variable, 1)]))


def _scaled(within: Range, factor: int) -> Range:
    low, high = sorted(factor * end for end in within)
    return low, high


def _is_of_data(terms: Terms) -> bool:
    return any(variable.kind == "other" for variable, _ in terms)


def _common(a: Range, b: Range) -> Range:
    return max(a[0], b[0]), min(a[1], b[1])


class Scope:
    """What is known at one place in the kernel. `numbers` has the bits of each argument, or
    a range of them below the sign bit."""

    def __init__(
        self, nodes: Sequence[Node], launch: Launch, numbers: Sequence[int | range]
    ) -> None:
        self.nodes, self._launch, self._numbers = nodes, launch, numbers
        self.facts: dict[Terms, Range] = {}
        self.counters: dict[int, Variable] = {}
        """Of the loops around this place, outermost first."""
        self.is_reached = True
        self._forms: dict[int, Affine] = {}
        self._wrapping: ChainMap[Variable, tuple[Affine, int]] = ChainMap()
        """The form that each of these is, modulo a size."""
        self._within: dict[Comparison | Loop, Scope] = {}

    def at(self, path: Path) -> Scope:
        scope = self
        for step in path:
            if step not in scope._within and scope.is_reached:
                inner = scope._in(step) if isinstance(step, Loop) else scope._given(step)
                scope._within[step] = inner
            scope = scope._within.get(step, scope)
        return scope

    def with_narrow_data(self, bits: int) -> Scope:
        """The kernel's start, if each wider number from an array had only so many bits."""
        nodes = [*self.nodes]
        for position, node in enumerate(self.nodes):
            if node.operation == "unknown" and node.bits > bits:
                nodes[position] = node._replace(operation="zext", operands=(len(nodes),))
                nodes.append(node._replace(bits=bits))
        return Scope(nodes, self._launch, self._numbers)

    def _copy(self) -> Scope:
        copied = Scope(self.nodes, self._launch, self._numbers)
        copied.facts, copied.counters = dict(self.facts), dict(self.counters)
        copied._wrapping = self._wrapping.new_child()
        return copied

    # Ranges

    def digits(self, terms: Terms, largest: int) -> Iterator[Digit]:
        """Sums of up to `largest` variables stay together where a fact is about them."""
        left = dict(terms)
        for group in sorted(self.facts, key=len, reverse=True):
            variable, factor = next(iter(group))
            stride = left.get(variable, 0) // factor
            if 1 < len(group) <= largest and all(left.get(v) == stride * c for v, c in group):
                yield Digit(stride, group, self.facts[group])
                for variable, _ in group:
                    del left[variable]
        for variable, stride in left.items():
            own = _alone(variable).terms
            yield Digit(stride, own, _common(variable.range, self.facts.get(own, variable.range)))

    def range(self, form: Affine) -> Range:
        def total(largest: int) -> Range:
            parts = [_scaled(x.range, x.stride) for x in self.digits(form.terms, largest)]
            low, high = (form.constant + sum(part[end] for part in parts) for end in (0, 1))
            return low, high

        return _common(total(1), total(len(form.terms)))

    def _learn(self, form: Affine, within: Range) -> None:
        low, high = _common(self.range(form), within)
        self.is_reached &= low <= high
        if not form.terms or low > high:
            return
        _, leading = max(form.terms, key=lambda term: (abs(term[1]), term[0].kind, term[1]))
        unit = math.gcd(*(factor for _, factor in form.terms))
        sign = 1 if leading > 0 else -1
        low, high = _scaled((low - form.constant, high - form.constant), sign)
        terms = frozenset((variable, sign * factor // unit) for variable, factor in form.terms)
        self.facts[terms] = -(-low // unit), high // unit
        if len(terms) == 1 and (whole := self._wrapping.get(variable := next(iter(terms))[0])):
            self._unwrap(*whole, self.range(_alone(variable)))
        for term in terms if len(terms) == 2 else ():  # as `i < n` limits `i` by the range of `n`
            (variable, factor), others = term, self.range(Affine(terms - {term}))
            if abs(factor) == 1 and variable.kind != "other" and _is_of_data(terms - {term}):
                own = self.facts[terms][0] - others[1], self.facts[terms][1] - others[0]
                self._learn(_alone(variable), _scaled(own, factor))

    def _unwrap(self, form: Affine, size: int, within: Range) -> None:
        """The form is within this range modulo `size`. That may leave it only one place to be."""
        low, high = self.range(form)
        first, last = -((within[1] - low) // size), (high - within[0]) // size
        if first == last:
            self._learn(form, (within[0] + first * size, within[1] + first * size))

    # Nodes

    def _other(self, position: int, within: Range, reading: str = "") -> Affine:
        return _alone(Variable("other", (position, reading), within, self.nodes[position].in_loop))

    def read(self, position: int, signed: bool) -> Affine:
        """The node's value as a signed or as an unsigned number."""
        form, size = self._form(position), 1 << self.nodes[position].bits
        least = -size // 2 if signed else 0
        first, last = ((end - least) // size for end in self.range(form))
        if first == last:
            return form.plus(_number(size), -first)
        read = self._other(position, (least, least + size - 1), "signed" if signed else "unsigned")
        self._wrapping[next(iter(read.terms))[0]] = form, size
        return read

    def _form(self, position: int) -> Affine:
        if position not in self._forms:
            found, node = self._worked_out(position), self.nodes[position]
            if found is None:
                found = -(1 << node.bits - 1), (1 << node.bits - 1) - 1
            if not isinstance(found, Affine):
                found = _number(found[0]) if found[0] == found[1] else self._other(position, found)
            self._forms[position] = found
        return self._forms[position]

    def _worked_out(self, position: int) -> Affine | Range | None:
        name, bits, operands, number, _ = self.nodes[position]
        if name in ("constant", "scalar"):
            given = self._numbers[number] if name == "scalar" else number
            if isinstance(given, range):  # all loads of it are one variable
                within = given[0], given[-1]
                return _alone(Variable("other", ("scalar", number), within)) if bits >= 32 else None
            return self._wrapped(given, bits)
        if name == "id":
            sizes = self._launch.block + self._launch.grid
            if number >= len(sizes) or sizes[number] == 1:
                return _number(sizes[number - len(sizes)] if number >= len(sizes) else 0)
            return _alone(Variable("id", number, (0, sizes[number] - 1)))
        if name == "counter":
            return _alone(self.counters[position]) if position in self.counters else (0, ENDLESS)
        if name in OPPOSITES:
            low, high = self.range(self.gap(Comparison(name, *operands)))
            if name in ("eq", "ne"):
                holds = (low == high == 0, low <= 0 <= high)
                return holds if name == "eq" else (not holds[1], not holds[0])
            return low >= 0, high >= 0
        if name == "select":
            low, high = self.range(self.read(operands[0], False))
            if low == high:
                return self._form(operands[2 - low])
            name, operands = "phi", operands[1:]
        if name in ("zext", "sext"):
            return self.read(operands[0], name == "sext")
        if name == "sub" and (excess := self._excess(*operands)):
            return excess
        if name in ("add", "sub", "mul", "shl", "trunc", "xor"):
            return self._modular(name, bits, *map(self._form, operands))
        if name in ("udiv", "sdiv", "urem", "srem", "lshr", "ashr", "and"):
            return self._divided(position)
        is_signed = name in ("phi", "shrinking", "smin", "smax")
        forms = [self.read(operand, is_signed) for operand in operands]
        return self._bounded(name, bits, forms, [*map(self.range, forms)]) if forms else None

    def _excess(self, left: int, right: int) -> Range | None:
        """Of `a - min(a, b)`, where either may be less. That is in the count of a loop whose end
        depends on the block, as in causal attention."""
        name, _, operands, *_ = self.nodes[right]
        if name not in ("smin", "umin"):
            return None
        a, *sides = (self.read(x, name == "smin") for x in (left, *operands))
        if a not in sides:
            return None
        low, high = self.range(a.plus(sides[sides[0] == a], -1))
        return (0, high) if low < 0 < high else None

    @staticmethod
    def _wrapped(number: int, bits: int) -> Affine:
        half = 1 << bits - 1
        return _number((number + half) % (2 * half) - half)

    def _modular(
        self, name: str, bits: int, a: Affine, b: Affine | None = None
    ) -> Affine | Range | None:
        if b is None:
            return a
        if name in ("add", "sub"):
            return a.plus(b, 1 if name == "add" else -1)
        if name == "xor":
            if not (a.terms or b.terms):
                return _number(a.constant ^ b.constant)
            return _number(-1).plus(a, -1) if b == _number(-1) else None
        if name == "shl":
            low, high = self.range(b)
            if low < 0 or high >= bits:
                return None
            if b.terms:
                return self._product(self.range(a), (1 << low, 1 << high))
            b = _number(1 << low)
        if a.terms and b.terms:
            return self._product(self.range(a), self.range(b))
        a, b = (b, a) if b.terms else (a, b)
        return Affine().plus(a, self._wrapped(b.constant, bits).constant)

    @staticmethod
    def _product(a: Range, b: Range) -> Range:
        corners = [x * y for x in a for y in b]
        return min(corners), max(corners)

    def _divided(self, position: int) -> Affine | Range | None:
        name, bits, operands, _, in_loop = self.nodes[position]
        is_signed = name in ("sdiv", "srem", "ashr")
        a, b = (self.read(operand, is_signed) for operand in operands)
        # The optimiser writes `i - n / 2` as `i + n / -2`.
        is_negated = name in ("sdiv", "srem") and not b.terms and b.constant < 0
        b = _number(-b.constant) if is_negated else b
        found = self._divided_by(name, bits, a, b, in_loop)
        if not (is_negated and name == "sdiv") or found is None:
            return found
        return Affine().plus(found, -1) if isinstance(found, Affine) else _scaled(found, -1)

    def _divided_by(
        self, name: str, bits: int, a: Affine, b: Affine, in_loop: bool
    ) -> Affine | Range | None:
        (low, high), (least, most), by = self.range(a), self.range(b), b.constant
        if name == "and" and not (a.terms or b.terms):
            return _number(low & by)
        if name == "and":  # with a mask of low bits, or of high ones
            if by & by + 1 and 0 <= low <= high < 1 << by.bit_length():  # it has no higher bits
                by |= 2**bits - (1 << by.bit_length())
            by, name = (by + 1, "urem") if by & by + 1 == 0 else (2**bits - by, "round")
            if b.terms or by & by - 1:
                return 0, min(high, most)
        elif b.terms or least < (name[1:] != "shr") or (low < 0 and name != "ashr"):
            if low < 0 or least < (name[1:] != "shr"):
                return None
            if name[1:] == "shr":
                return 0, high >> min(least, bits)
            return (0, min(high, most - 1)) if name[1:] == "rem" else (low // most, high // least)
        elif name[1:] == "shr":
            by = 1 << min(by, bits)
        whole = Affine(frozenset((v, c // by) for v, c in a.terms if c % by == 0), a.constant // by)
        rest = a.plus(whole, -by)
        first, last = (end // by for end in self.range(rest))
        if first == last:
            quotient, remainder = whole.plus(_number(first)), rest.plus(_number(by), -first)
        else:
            quotient = whole.plus(_alone(Variable("quotient", (rest, by), (first, last), in_loop)))
            remainder = _alone(Variable("remainder", (rest, by), (0, by - 1), in_loop))
        self._learn(quotient, (low // by, high // by))
        if name == "round":
            return Affine().plus(quotient, by)
        return remainder if name[1:] == "rem" else quotient

    def _bounded(
        self, name: str, bits: int, forms: Sequence[Affine], ranges: Sequence[Range]
    ) -> Affine | Range | None:
        lows, highs = zip(*ranges, strict=True)
        if name == "phi":
            return forms[0] if len(set(forms)) == 1 else (min(lows), max(highs))
        if name == "shrinking":
            return (0, highs[0]) if lows[0] >= 0 else None
        if name == "ctlz":
            return bits - highs[0].bit_length(), bits - lows[0].bit_length()
        if name == "or":
            if lows == highs:
                return _number(lows[0] | lows[1])
            return max(lows), (1 << max(highs).bit_length()) - 1
        if name == "uadd.sat":
            return max(lows), min(sum(highs), 2**bits - 1)
        least, most = self.range(difference := forms[0].plus(forms[1], -1))
        if name == "usub.sat":
            return difference if least >= 0 else (0, max(most, 0))
        choose = min if name.endswith("min") else max
        if least >= 0 or most <= 0:
            return forms[(least >= 0) == (choose is min)]
        return choose(lows), choose(highs)

    # Branches and loops

    def gap(self, test: Comparison) -> Affine:
        """A form that is at least 0 if an inequality holds, and that `eq` and `ne` compare to 0."""
        predicate, left, right = test
        if predicate[1:] in ("gt", "ge"):
            left, right = right, left
        a, b = (self.read(side, predicate[0] != "u") for side in (left, right))
        return b.plus(a, -1).plus(_number(predicate[1:] in ("lt", "gt")), -1)

    def _given(self, test: Comparison) -> Scope:
        scope, (predicate, left, right) = self._copy(), test
        if predicate[0] == "u":  # `unsigned(i) < n` tests a signed `i` at both ends
            small, large = (right, left) if predicate[1] == "g" else (left, right)
            if self.range(self.read(large, True))[0] >= 0:
                scope._learn(self.read(small, True), (0, 2 * ENDLESS))
                test = test._replace(predicate=f"s{predicate[1:]}")
        low, high = self.range(gap := self.gap(test))
        if predicate == "ne":
            scope._learn(gap, (low + (low == 0), high - (high == 0)))
        else:
            scope._learn(gap, (0, 0 if predicate == "eq" else high))
        return scope

    def _counting(self, loop: Loop, last: int) -> Scope:
        scope = self._copy()
        scope.counters[loop.counter] = Variable("counter", loop.counter, (0, last))
        return scope

    def _in(self, loop: Loop) -> Scope:
        limits = [found for test in loop.tests if (found := self._limit(loop, test))]
        last = min([ENDLESS, *(last for last, _ in limits)])
        if loop.geometric is not None:  # it stops changing once all its bits have been shifted out
            low, high = self.range(self.read(loop.geometric, True))
            last = min(last, high.bit_length() + 1 + (low < 0))
        scope = self._counting(loop, last)
        for _, holding in limits:
            for form in (holding, *scope._at_least(holding)) if holding else ():
                scope._learn(form, (0, 2 * ENDLESS))
        return scope

    def _at_least(self, form: Affine) -> Iterator[Affine]:
        """Forms that are at least 0 if this one is. From `k <= n / 32` follows `32 * k <= n`, and
        from `k <= min(a, b)` follows `k <= a`."""
        for variable, factor in form.terms:
            if factor != 1 or not isinstance(key := variable.key, tuple):
                continue
            rest = form.plus(_alone(variable), -1)
            if variable.kind == "quotient":
                yield key[0].plus(rest, key[1])
            elif variable.kind == "other" and key[1] == "":
                name, _, operands, *_ = self.nodes[key[0]]
                sides = operands if name in ("smin", "umin") else ()
                yield from (rest.plus(self.read(side, name == "smin")) for side in sides)

    def _limit(self, loop: Loop, test: Comparison) -> tuple[int, Affine | None] | None:
        """The counter's last value; and a form that is at least 0 in every iteration, if one
        follows."""
        first = self._counting(loop, 0)
        gap, counter = first.gap(test), first.counters[loop.counter]
        step = -dict(gap.terms).get(counter, 0)
        sign = -1 if test.predicate == "ne" and step < 0 else 1
        if test.predicate == "eq" or sign * step <= 0:
            return None
        start = Affine().plus(gap.plus(_alone(counter), step), sign)
        step, is_steady = sign * step, not any(variable.in_loop for variable, _ in start.terms)
        if test.predicate == "ne":  # the same as `>`, if the gap cannot miss 0
            divides = all(n % step == 0 for n in (start.constant, *dict(start.terms).values()))
            if not (is_steady and divides and first.range(start)[0] >= 0):
                return None
            start = start.plus(_number(step), -1)
        last = max(first.range(start)[1] // step + 1, 0)
        # That counted on no overflow, and on the first iteration's ranges. Both must hold to the
        # end.
        whole = self._counting(loop, last)
        if (again := whole.gap(test)) != gap:
            return None
        if whole.range(again.plus(_alone(counter), sign * step)) != first.range(gap):
            return None
        before = start.plus(_number(step))  # the gap in the iteration before, where the test held
        holds = is_steady and first.range(before)[0] >= 0
        return last, before.plus(_alone(whole.counters[loop.counter]), -step) if holds else None
