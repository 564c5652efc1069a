"""Writes the loops that find every thread and iteration whose index is a given number.

An index such as `(y + dy) * width + x` is an equation. Its largest digits that form a mixed radix
are *solved*, by division, and the loops try each value of the others. A digit that is a sum gives a
further equation; and so do a quotient and a remainder, about their dividend.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .affine import Affine, Digit, Range, Scope, Variable
from .cases import Case

_LARGEST = 2**30
"""So that all arithmetic fits in an int."""
_WIDEST_EDGE = 64


class NotInvertible(Exception):
    pass


class Search(NamedTuple):
    """CUDA C++ that opens so many braces as its lines end in."""

    lines: tuple[str, ...]
    values: tuple[str, ...]
    """Of the variables that were asked for."""
    tries: int
    """How often at most its loops come to their innermost test."""
    idle_tries: int
    """How often they come to the first test, for an index that no thread has."""
    reach: int
    """At most so many indices pass that."""


def search(case: Case, given: str, wanted: Iterable[Variable]) -> Search:
    """It comes once to each setting of the `wanted` that is in the `case`, and has the `given`
    index. It comes to no other case's, but may to some that are outside all."""
    scope, index, gaps = case
    inverter = _Inverter(scope)
    reach = inverter.solve(index, given)
    idle_tries = inverter.tries_at_first_test
    # At an edge, the index has lost a variable. How far past the edge it went gives that back.
    for gap in sorted(gaps, key=lambda x: scope.range(x)[1]):
        if scope.range(gap)[1] <= _WIDEST_EDGE and not all(inverter.knows(x) for x, _ in gap.terms):
            inverter.solve(gap, inverter.each(scope.range(gap)))
    for dividend, divisor in _divisions([index, *gaps]):
        parts = _parts(scope, dividend, divisor)
        if any(map(inverter.knows, parts)):
            quotient, remainder = map(inverter.value_of, parts)
            inverter.solve(dividend, f"{quotient} * {divisor} + {remainder}")
    values = tuple(map(inverter.value_of, wanted))
    if gaps:
        inverter.lines.append(f"if ({' && '.join(f'{inverter.text(x)} >= 0' for x in gaps)}) {{")
    return Search(tuple(inverter.lines), values, inverter.tries, idle_tries, reach)


def _divisions(forms: Iterable[Affine]) -> list[tuple[Affine, int]]:
    """At any depth. Each comes before those in its dividend."""

    def inner_first(form: Affine) -> Iterator[tuple[Affine, int]]:
        for variable, _ in _in_order(form.terms):
            if variable.kind == "other":
                raise NotInvertible
            if variable.kind in ("quotient", "remainder") and isinstance(variable.key, tuple):
                yield from inner_first(variable.key[0])
                yield variable.key

    return [*dict.fromkeys(x for form in forms for x in inner_first(form))][::-1]


def _parts(scope: Scope, dividend: Affine, divisor: int) -> tuple[Variable, Variable]:
    low, high = scope.range(dividend)
    key = dividend, divisor
    quotient = Variable("quotient", key, (low // divisor, high // divisor))
    return quotient, Variable("remainder", key, (0, divisor - 1))


def _in_order(terms: Iterable[tuple[Variable, int]]) -> list[tuple[Variable, int]]:
    """A set's order would change the text from run to run."""
    return sorted(
        terms,
        key=lambda x: (x[1], x[0].kind, x[0].range, x[0].key if isinstance(x[0].key, int) else 0),
    )


def _span(digit: Digit) -> int:
    return digit.range[1] - digit.range[0]


def _is_mixed_radix(digits: Iterable[Digit]) -> bool:
    below = 0
    for digit in sorted(digits, key=lambda x: abs(x.stride)):
        if abs(digit.stride) <= below:
            return False
        below += abs(digit.stride) * _span(digit)
    return True


class _Inverter:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._known = scope, dict[Variable, str]()
        self.lines, self.tries, self.tries_at_first_test = list[str](), 1, 0

    def _let(self, text: str) -> str:
        self.lines.append(f"const int {(name := f'v{len(self.lines)}')} = {text};")
        return name

    def each(self, within: Range) -> str:
        (low, high), name = within, f"v{len(self.lines)}"
        if max(-low, high) > _LARGEST:
            raise NotInvertible
        if low == high:
            return f"({low})"
        self.lines.append(f"for (int {name} = {low}; {name} <= {high}; {name}++) {{")
        self.tries *= max(high - low + 1, 0)
        return name

    def value_of(self, variable: Variable) -> str:
        """One that no equation has given takes each of its values."""
        if variable not in self._known:
            self._known[variable] = self.each(self._scope.range(Affine(frozenset([(variable, 1)]))))
        return self._known[variable]

    def knows(self, variable: Variable) -> bool:
        return variable in self._known

    def text(self, form: Affine) -> str:
        """Its value, once those of the threads' indices and the loops' counters are known."""

        def value(x: Variable) -> str:
            if x in self._known or not isinstance(x.key, tuple):
                return self._known[x]
            dividend, divisor = x.key
            least = self._scope.range(dividend)[0] // divisor  # C++ rounds towards zero
            raised = self.text(dividend.plus(Affine(constant=least * divisor), -1))
            return (
                f"({raised} / {divisor} + {least})"
                if x.kind == "quotient"
                else f"({raised} % {divisor})"
            )

        terms = (f"{factor}ll * {value(x)}" for x, factor in _in_order(form.terms))
        return f"({' + '.join([*terms, f'{form.constant}ll'])})"

    def solve(self, form: Affine, given: str, largest: int | None = None) -> int:
        """No digit is a sum of more than the `largest` number of variables. Gives how many values
        the form can have."""
        known = [(x, factor) for x, factor in _in_order(form.terms) if x in self._known]
        terms = form.terms.difference(known)
        digits = [*self._scope.digits(terms, len(terms) if largest is None else largest)]
        digits.sort(key=lambda x: (-_span(x), x.stride, x.range, len(x.terms)))
        whole = [(factor, x.range) for x, factor in known] + [(x.stride, x.range) for x in digits]
        if (
            abs(form.constant) + sum(abs(by) * max(-low, high) for by, (low, high) in whole)
            > _LARGEST
        ):
            raise NotInvertible
        solved: list[Digit] = []
        for digit in digits:
            solved += [digit] * (_span(digit) > 0 and _is_mixed_radix([*solved, digit]))
        values = {x: self.each(x.range) for x in digits if x not in solved}
        taken = [(factor, self._known[x]) for x, factor in known] + [
            (x.stride, values[x]) for x in values
        ]
        least = form.constant + sum(x.stride * x.range[x.stride < 0] for x in solved)
        left = self._let(
            " - ".join([given, f"({least})", *(f"({by}) * {name}" for by, name in taken)])
        )
        tests = [f"unsigned({left}) <= {sum(abs(x.stride) * _span(x) for x in solved)}u"]
        for digit in sorted(solved, key=lambda x: -abs(x.stride)):
            stride, (low, high) = abs(digit.stride), digit.range
            steps = self._let(f"unsigned({left}) / {stride}u")
            left = self._let(f"unsigned({left}) % {stride}u")
            values[digit] = self._let(
                f"{high} - unsigned({steps})" if digit.stride < 0 else f"{low} + unsigned({steps})"
            )
            tests.append(f"{steps} <= {high - low}")
        self.tries_at_first_test = self.tries_at_first_test or self.tries
        self.lines.append(f"if ({' && '.join([*tests, f'!{left}'])}) {{")
        for digit, value in values.items():
            if len(digit.terms) > 1:
                self.solve(Affine(digit.terms), value, len(digit.terms) - 1)
            else:
                self._known[next(iter(digit.terms))[0]] = value
        return math.prod(_span(x) + 1 for x in digits)
