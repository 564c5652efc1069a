"""The instructions that only compute. Each becomes a function from its operands' bits to bits."""

import math
import operator
from fractions import Fraction

from .numbers import FORMATS, divide, flushed, from_libm, reader, width
from .parse import JUNK

_ROUNDINGS = "rn", "rz", "rm", "rp"
_TO_INTEGER = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}
_SQRT = from_libm("sqrt")


def _root(x):
    """So near that no float lies between it and the root, unless that is one itself."""
    below = math.isqrt(scaled := int(x * 4**1200))
    return Fraction(2 * below + (below * below != scaled), 2**1201)


_EXACT = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "fma": lambda a, b, c: a * b + c,
    "div": divide,
    "rcp": lambda x: divide(1, x),
    "sqrt": _root,
}
_OF_FLOATS = _EXACT | {
    "fma": from_libm("fma", 3),
    "sqrt": _SQRT,
    "rsqrt": lambda x: divide(1, _SQRT(x)),
    "ex2": from_libm("exp2"),
    "lg2": from_libm("log2"),
    **{name: from_libm(name) for name in ("sin", "cos", "tanh")},
    "neg": operator.neg,
    "abs": abs,
    "copysign": lambda a, b: math.copysign(b, a),
    "min": from_libm("fmin", 2),
    "max": from_libm("fmax", 2),
}
_NEGATED = {"add": (1, 1), "sub": (1, 1), "fma": (1, 0, 1)}
"""The operands whose negation negates the result."""
_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else JUNK


_OF_INTEGERS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "neg", "xor")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert},
    **{"abs": abs, "min": min, "max": max, "popc": int.bit_count, "div": _quotient},
    "rem": lambda a, b: a - b * _quotient(a, b),
}


def _applied(function, read, mask):
    def apply(a, b=None, c=None):
        if b is None:
            return function(read(a)) & mask
        if c is None:
            return function(read(a), read(b)) & mask
        return function(read(a), read(b), read(c)) & mask

    return apply


def _with_options(function, words, kind, reads_f32):
    """`.sat` and `.ftz`."""
    if "sat" in words:
        read, write, plain = *FORMATS[kind][1:], function

        def function(*x):
            return write(min(y, 1.0) if (y := read(plain(*x))) > 0 else 0.0)

    if "ftz" not in words:
        return function
    before, after = (flushed if on else int for on in (reads_f32, kind == "f32"))
    return lambda *x: after(function(*map(before, x)))


def _float_operation(name, words, kind):
    if kind.endswith("x2"):
        one = _float_operation(name, words, kind[:-2])
        return lambda *x: one(*x) | one(*(bits >> 16 for bits in x)) << 16
    form, mode = FORMATS[kind], next((w for w in words if w in _ROUNDINGS), "rn")
    function = _OF_FLOATS[name]
    if "NaN" in words:
        function = lambda a, b: a + b if a != a or b != b else _OF_FLOATS[name](a, b)  # noqa: E731
    if mode == "rm" and name in _NEGATED:  # which gives an exact zero its sign
        up = _float_operation(name, ["rp" if w == "rm" else w for w in words], kind)
        sign = 1 << form.bits - 1
        return lambda *x: (
            up(*(a ^ sign * on for a, on in zip(x, _NEGATED[name], strict=True))) ^ sign
        )
    function = form.rounded(function, mode != "rn" and _EXACT[name], mode)
    return _with_options(_applied(function, form.read, -1), words, kind, kind == "f32")


def _comparison(test, kind):
    if kind not in FORMATS:
        return _applied(_ORDERS[test], reader(kind), 1)
    order = _ORDERS.get(test.removesuffix("u"), lambda *_: test == "num")
    if_nan = test == "nan" or test.endswith("u")
    return _applied(lambda a, b: if_nan if a != a or b != b else order(a, b), reader(kind), 1)


def _conversion(words):
    *options, to, source = words
    if to.endswith("x2"):
        one = _conversion([*options, to[:-2], source])
        return lambda high, low: one(high) << 16 | one(low)
    read, whole = reader(source), next((_TO_INTEGER[w] for w in options if w in _TO_INTEGER), None)
    if to in FORMATS:
        mode = next((w for w in options if w in _ROUNDINGS), "rn")

        def value(x):
            return math.copysign(whole(x), x) if whole and math.isfinite(x) else float(x)

        function = _applied(FORMATS[to].rounded(value, lambda x: x, mode), read, -1)
        return _with_options(function, options, to, source == "f32")
    bits, in_range = width(to), reader(to)
    if source not in FORMATS and "sat" not in options:
        return lambda x: in_range(read(x) % 2**bits) % 2**64
    least = -(to[0] == "s") << bits - 1
    most, if_nan = least + 2**bits - 1, 1 << bits - 1 if 64 in (bits, width(source)) else 0

    def saturated(x):
        return if_nan if x != x else (whole or int)(min(max(x, least), most))

    return _applied(saturated, read, 2**64 - 1)


def _product(name, part, kind):
    bits, read = width(kind), reader(kind)
    shift, mask = bits * (part == "hi"), (1 << bits * (1 + (part == "wide"))) - 1
    if name == "mul":
        return lambda a, b: read(a) * read(b) >> shift & mask
    return lambda a, b, c: (read(a) * read(b) >> shift) + c & mask


def _field(a, start, length, kind):
    start, length = start & 255, min(length & 255, width(kind))
    found = reader(kind)(a) >> start & (1 << length) - 1
    return found - (found >> length - 1 << length) if kind[0] == "s" and length else found


def _permuted(a, b, selector):
    def byte(choice):
        found = (b << 32 | a & 0xFFFF_FFFF) >> 8 * (choice & 7) & 255
        return 255 * (found >> 7) if choice & 8 else found

    return sum(byte(selector >> 4 * i & 15) << 8 * i for i in range(4))


def _nth_set_bit(mask, base, offset):
    offset = reader("s32")(offset)
    places = range(base, 32) if offset > 0 else range(base, -1, -1) if offset else [base]
    return [*(i for i in places if mask >> i & 1), *[-1] * 33][min(max(abs(offset) - 1, 0), 32)]


def _packed(name, words):
    """The instructions on the bytes or the halves of a word."""
    kinds = [word for word in words if word in ("s32", "u32")][-2:]

    def parts(word, count, kind):
        return [reader(f"{kind[0]}{32 // count}")(word >> 32 // count * i) for i in range(count)]

    def dot(a, b, c):
        left, right = parts(a, int(name[2]), kinds[0]), parts(b, 4, kinds[1])[2 * ("hi" in words) :]
        return sum(map(operator.mul, left, right)) + c & 0xFFFF_FFFF

    def distances(a, b, c):
        count = int(name[-1])
        found = [*map(abs, map(operator.sub, parts(a, count, kinds[0]), parts(b, count, kinds[1])))]
        packed = sum(x << 32 // count * i for i, x in enumerate(found))
        return (sum(found) + c if "add" in words else packed) & 0xFFFF_FFFF

    return dot if name.startswith("dp") else distances


def _bit_operation(name, words, kind):
    bits, read = width(kind), reader(kind)

    def funnel(low, high, by):
        by = by & 31 if "wrap" in words else min(by, 32)
        return (read(high) << 32 | read(low)) >> (32 - by if "l" in words else by)

    def inserted(a, b, start, length):
        place = (1 << (length & 255)) - 1 << (start & 255)
        return b & ~place | a << (start & 255) & place

    def highest(a):
        position = (~read(a) if read(a) < 0 else read(a)).bit_length() - 1
        return bits - 1 - position if "shiftamt" in words and position >= 0 else position

    function = {
        "shl": lambda a, by: a << min(by & 0xFFFF_FFFF, bits),
        "shr": lambda a, by: read(a) >> min(by & 0xFFFF_FFFF, bits),
        "clz": lambda a: bits - read(a).bit_length(),
        "brev": lambda a: int(f"{read(a):0{bits}b}"[::-1], 2),
        "bfe": lambda *x: _field(*x, kind),
        "bfi": inserted,
        "shf": funnel,
        "prmt": _permuted,
        "lop3": lambda a, b, c, table: sum(
            (table >> (a >> i & 1) * 4 + (b >> i & 1) * 2 + (c >> i & 1) & 1) << i
            for i in range(32)
        ),
        "sad": lambda a, b, c: abs(read(a) - read(b)) + c,
        "bfind": highest,
        "fns": _nth_set_bit,
    }[name]
    return lambda *x: function(*x) & (1 << bits) - 1


def operation(words):
    """A `KeyError` means that the interpreter lacks the instruction."""
    name, *options, kind = words
    if name == "cvt":
        return _conversion(words[1:])
    if name in ("dp2a", "dp4a", "vabsdiff2", "vabsdiff4"):
        return _packed(name, words[1:])
    if name in ("mov", "selp"):
        mask = (1 << width(kind)) - 1
        return mask.__and__ if name == "mov" else lambda a, b, c: (a if c else b) & mask
    if name == "testp":
        test = {"finite": math.isfinite, "infinite": math.isinf, "notanumber": math.isnan}
        return _applied(test[options[0]], reader(kind), 1)
    if name == "setp":
        (test,) = set(options) - {"ftz"}
        return _with_options(_comparison(test, kind), options, "pred", kind == "f32")
    if kind.removesuffix("x2") in FORMATS:
        return _float_operation(name, options, kind)
    if kind.endswith("x2"):
        one = operation([name, *options, kind[:-2]])
        return lambda *x: one(*x) | one(*(bits >> 16 for bits in x)) << 16
    if name in ("mul", "mad"):
        (part,) = options
        return _product(name, part, kind)
    if name in _OF_INTEGERS and not options:
        return _applied(_OF_INTEGERS[name], reader(kind), (1 << width(kind)) - 1)
    return _bit_operation(name, options, kind)


def with_carry(words):
    """For `add.cc`, `addc` and their kin: a function of the carry and the operands, which gives the
    result and the next carry."""
    name, *options, kind = words
    bits, read, takes_carry = width(kind), reader(f"u{width(kind)}"), name.endswith("c")
    product = _product("mul", options[0], kind) if name.startswith("mad") else None

    def function(carry, a, b, c=0):
        a, b = (product(a, b), read(c)) if product else (read(a), read(b))
        b += carry * takes_carry
        total = a - b if name.startswith("sub") else a + b
        return total % 2**bits, total >> bits & 1 if "cc" in options else carry

    return function
