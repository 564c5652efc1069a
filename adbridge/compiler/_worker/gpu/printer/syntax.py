"""C++ expressions, with only the brackets and casts that they need.

LLVM's integers have no sign, and C++'s do. An expression for an integer of N bits may have any
integer type, as long as its value is right modulo 2ᴺ. `exact` is for where more is needed.
"""

from __future__ import annotations

from typing import NamedTuple

INTEGERS = {
    "bool": (1, False),
    **{"signed char": (8, True), "unsigned char": (8, False)},
    **{"short": (16, True), "unsigned short": (16, False)},
    **{"int": (32, True), "unsigned": (32, False)},
    **{"long long": (64, True), "size_t": (64, False)},
    **{"__int128": (128, True), "unsigned __int128": (128, False)},
}
"""Each type's bits, and whether it is signed."""
_LEVELS = "* / %", "+ -", "<< >>", "< <= > >=", "== !=", "&", "^", "|", "&&", "||", "?"
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS, 2) for sign in signs.split()}
_UNARY = 1
_UNFAMILIAR = "<<", ">>", "&", "^", "|", "||"
"""Few readers know how these bind, so their operands get brackets."""
_SUFFIXES = {"unsigned": "u", "long long": "ll"}
_OPPOSITE = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}


class Expression(NamedTuple):
    text: str
    type: str
    precedence: int = 0
    """The larger, the more loosely it binds."""
    parts: tuple[Expression, str, Expression] | None = None
    """The operands and the operator, if it is binary."""
    operand: Expression | None = None
    """If it is a cast or a negative."""

    def __str__(self) -> str:
        return self.text

    def within(self, precedence: int) -> str:
        return f"({self.text})" if self.precedence > precedence else self.text


def binary(left: Expression, operator: str, right: Expression, kind: str = "") -> Expression:
    level = _PRECEDENCE[operator]
    is_chain = left.parts and left.parts[1] == operator
    limits = (_UNARY, _UNARY) if operator in _UNFAMILIAR else (level, level - 1)
    text = f"{left.within(level if is_chain else limits[0])} {operator} {right.within(limits[1])}"
    return Expression(text, kind or left.type, level, (left, operator, right))


def unary(operator: str, x: Expression, kind: str = "") -> Expression:
    operand = x.within(-1 if x.text[0] == operator == "-" else _UNARY)
    return Expression(operator + operand, kind or x.type, _UNARY, operand=x)


def cast(x: Expression, kind: str) -> Expression:
    if x.type == kind:
        return x
    if kind in INTEGERS and x.operand and x.text.startswith(f"({x.type})"):
        is_inner_needless = x.type in INTEGERS and x.operand.type in INTEGERS
        if is_inner_needless and 1 < INTEGERS[kind][0] <= INTEGERS[x.type][0]:
            return cast(x.operand, kind)
    if (
        (suffix := _SUFFIXES.get(kind))
        and (value := value_of(x)) is not None
        and 0 <= value < 2**32
    ):
        return Expression(f"{value}{suffix}", kind)
    return unary(f"({kind})", x, kind)


def call(function: str, kind: str, *arguments: object) -> Expression:
    return Expression(f"{function}({', '.join(map(str, arguments))})", kind)


def choice(condition: Expression, one: Expression, other: Expression, kind: str) -> Expression:
    level = _PRECEDENCE["?"]
    text = f"{condition.within(level - 1)} ? {one.within(level - 1)} : {other}"
    return Expression(text, kind, level)


def negation(x: Expression) -> Expression:
    if x.parts and x.parts[1] in _OPPOSITE:
        left, operator, right = x.parts
        if operator in ("==", "!=") or left.type in INTEGERS:  # a NaN is neither less nor more
            return binary(left, _OPPOSITE[operator], right, "bool")
    return unary("!", x, "bool")


def integer_type(bits: int, is_signed: bool) -> str:
    """The narrowest that has so many bits."""
    return next(k for k, (n, sign) in INTEGERS.items() if n >= max(bits, 8) and sign == is_signed)


def number(value: int) -> Expression:
    if not -(2**63) < value < 2**64:
        high, low = (
            cast(number(part % 2**64), "unsigned __int128") for part in divmod(value, 2**64)
        )
        return cast(binary(binary(high, "<<", number(64)), "|", low), integer_type(128, value < 0))
    if -(2**31) < value < 2**32:
        suffix, kind = ("", "int") if value < 2**31 else ("u", "unsigned")
    else:
        suffix, kind = ("ll", "long long") if value < 2**63 else ("ull", "size_t")
    return Expression(f"{value}{suffix}", kind, int(value < 0))


def value_of(x: Expression) -> int | None:
    """If it is an integer literal."""
    digits = x.text.rstrip("ul")
    return int(digits) if digits.removeprefix("-").isdigit() else None


def exact(x: Expression, bits: int, is_signed: bool) -> Expression:
    """Its value is that of the integer's bits, with or without a sign."""
    if (value := value_of(x)) is not None:
        least = -(2 ** (bits - 1)) * is_signed
        return number((value - least) % 2**bits + least)
    own, has_sign = INTEGERS[x.type]
    if (own, has_sign) == (bits, is_signed) or (own < bits and is_signed >= has_sign):
        return x
    if bits == 1:
        return unary("-", x, "int") if is_signed else x
    kind = integer_type(bits, is_signed)
    if INTEGERS[kind][0] == bits:
        return cast(x, kind)
    return call(f"low_bits<{kind}, {bits}>", kind, x)


def promoted(left: Expression, right: Expression, kind: str) -> tuple[Expression, Expression]:
    """So that C++'s usual conversions make both this type."""

    def gives_way(x: Expression) -> bool:
        (bits, has_sign), (wanted, is_signed) = INTEGERS[x.type], INTEGERS[kind]
        return bits < wanted or (bits == wanted and has_sign >= is_signed)

    left, right = (x if gives_way(x) else cast(x, kind) for x in (left, right))
    if kind in ("int", left.type, right.type):
        return left, right
    if value_of(right) is not None and (suffix := _SUFFIXES.get(kind)):
        return left, right._replace(text=right.text.rstrip("ul") + suffix, type=kind)
    return cast(left, kind), right
