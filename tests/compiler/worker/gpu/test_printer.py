"""Random integer arithmetic, printed as C++ and run, against Python's own integers."""

import operator
from random import Random

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import adbridge
from adbridge.compiler._worker.gpu.printer.statements import Printer, unit
from adbridge.compiler._worker.kernel.structurise import structurise
from ir_threads import thread_after
from nvidia import run_as_nvidias

WIDTHS, INPUTS, ROWS = (1, 8, 16, 24, 32, 32, 32, 33, 64, 64), 8, 150
EDGES = [0, 1, -1, 2, 127, 128, 255, -32768, 2**31 - 1, -(2**31), 2**32 - 1, 2**63 - 1, -(2**63)]


def signed(number, bits):
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


WRAPPING = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
WRAPPING |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
BY_SIGN = {"div": quotient, "rem": lambda a, b: a - b * quotient(a, b), "min": min, "max": max}
BY_SIGN |= {"add.sat": operator.add, "sub.sat": operator.sub}


class Arithmetic:
    """Each method writes a tree of instructions, and gives its name and its unsigned value."""

    def __init__(self, rng, inputs):
        self.rng, self.inputs, self.lines = rng, inputs, []

    def emit(self, text, number, bits):
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}", int(number) % 2**bits

    def tree(self, bits, depth):
        if depth:
            makers = [self.cast, self.wrapping, self.select]
            makers += (
                [self.comparison, self.comparison, self.of_floats]
                if bits == 1
                else [self.shift, self.by_sign, self.on_bits]
            )
            return self.rng.choice(makers)(bits, depth - 1)
        at = self.rng.randrange(INPUTS)
        pointer, _ = self.emit(f"getelementptr i64, ptr %x, i64 {at}", 0, 64)
        name, number = self.emit(f"load i64, ptr {pointer}", self.inputs[at], 64)
        return (
            (name, number)
            if bits == 64
            else self.emit(f"trunc i64 {name} to i{bits}", number, bits)
        )

    def operand(self, bits, depth):
        if bits == 1 or self.rng.random() < 0.75:
            return self.tree(bits, self.rng.randint(0, depth))
        number = signed(self.rng.choice(EDGES), bits)
        return str(number), number % 2**bits

    def cast(self, bits, depth):
        own = self.rng.choice([n for n in WIDTHS if n != bits])
        name, number = self.tree(own, depth)
        how = "trunc" if own > bits else self.rng.choice(["sext", "zext"])
        number = signed(number, own) if how == "sext" else number
        return self.emit(f"{how} i{own} {name} to i{bits}", number, bits)

    def wrapping(self, bits, depth):
        (left, a), (right, b) = self.tree(bits, depth), self.operand(bits, depth)
        number = WRAPPING[name := self.rng.choice([*WRAPPING])](signed(a, bits), signed(b, bits))
        is_exact = name in ("add", "sub", "mul") and number == signed(number, bits)
        flag = "nsw" * (is_exact and self.rng.random() < 0.7)
        return self.emit(f"{name} {flag} i{bits} {left}, {right}", number, bits)

    def select(self, bits, depth):
        (test, holds), one, other = (self.operand(n, depth) for n in (1, bits, bits))
        text = f"select i1 {test}, i{bits} {one[0]}, i{bits} {other[0]}"
        return self.emit(text, (one if holds else other)[1], bits)

    def comparison(self, _, depth):
        bits, name = (
            self.rng.choice(WIDTHS),
            self.rng.choice("eq ne slt sge sgt ult ule ugt".split()),
        )
        (left, a), (right, b) = self.tree(bits, depth), self.operand(bits, depth)
        a, b = (signed(n, bits) if name[0] == "s" else n for n in (a, b))
        return self.emit(
            f"icmp {name} i{bits} {left}, {right}", getattr(operator, name[-2:])(a, b), 1
        )

    def shift(self, bits, depth):
        (name, a), by = self.tree(bits, depth), self.rng.randrange(bits)
        results = {"shl": a << by, "lshr": a >> by, "ashr": signed(a, bits) >> by}
        how = self.rng.choice([*results])
        return self.emit(f"{how} i{bits} {name}, {by}", results[how], bits)

    def on_bits(self, bits, depth):
        (x, a), (y, b), (z, c) = (self.tree(bits, self.rng.randint(0, depth)) for _ in range(3))
        digits, pair, kind = f"{a:0{bits}b}", a << bits | b, f"i{bits}"
        three = f", {kind} {y}, {kind} {z}"
        calls = [
            ("ctpop", "", digits.count("1")),
            ("ctlz", ", i1 false", bits - len(digits.lstrip("0"))),
            ("cttz", ", i1 false", bits - len(digits.rstrip("0"))),
            ("abs", ", i1 false", abs(signed(a, bits))),
            ("bitreverse", "", int(digits[::-1], 2)),
            ("fshl", three, pair << c % bits >> bits),
            ("fshr", three, pair >> c % bits),
            (f"ucmp.{kind}", f", {kind} {y}", (a > b) - (a < b)),
        ]
        if not bits % 16:
            calls.append(("bswap", "", int.from_bytes(a.to_bytes(bits // 8), "little")))
        name, rest, number = self.rng.choice(calls)
        return self.emit(f"call {kind} @llvm.{name}.{kind}({kind} {x}{rest})", number, bits)

    def of_floats(self, _, depth):
        """Compares two integers' bits as floats. Some of the `EDGES` are NaNs."""
        (left, a), (right, b) = (self.tree(32, depth) for _ in "ab")
        left, right = (self.emit(f"bitcast i32 {x} to float", 0, 1)[0] for x in (left, right))
        a, b = np.uint32([a, b]).view(np.float32).tolist()
        start, name = self.rng.choice("ou"), self.rng.choice("eq ne lt le gt ge".split())
        holds = start == "u" if a != a or b != b else getattr(operator, name)(a, b)
        return self.emit(f"fcmp {start}{name} float {left}, {right}", holds, 1)

    def by_sign(self, bits, depth):
        (left, a), (right, b) = self.tree(bits, depth), self.operand(bits, depth)
        sign, name = self.rng.choice("su"), self.rng.choice([*BY_SIGN])
        a, b = (signed(n, bits) if sign == "s" else n for n in (a, b))
        if name in ("div", "rem") and b not in (0, -1):
            return self.emit(f"{sign}{name} i{bits} {left}, {right}", BY_SIGN[name](a, b), bits)
        name, least = "min" if name in ("div", "rem") else name, -(2 ** (bits - 1)) * (sign == "s")
        number = min(max(BY_SIGN[name](a, b), least), least + 2**bits - 1)
        text = f"call i{bits} @llvm.{sign}{name}.i{bits}(i{bits} {left}, i{bits} {right})"
        return self.emit(text, number, bits)


@settings(max_examples=3, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_integers_keep_their_values(seed):
    rng = Random(seed)
    inputs = [
        rng.choice([*EDGES, rng.getrandbits(64), rng.randint(-999, 999)]) for _ in range(INPUTS)
    ]
    code, expected = Arithmetic(rng, inputs), []
    for row in range(ROWS):
        name, number = code.cast(64, 4)
        code.lines += [
            f"%y{row} = getelementptr i64, ptr %y, i64 {row}",
            f"store i64 {name}, ptr %y{row}",
        ]
        expected.append(signed(number, 64))
    thread = thread_after("\n".join(code.lines))
    printer = Printer(thread, structurise(thread.function))
    declared = (printer.parameter(f"%{name}", name, "long long*") for name in "xy")
    text = unit(
        printer, [f'extern "C" __global__ void k({", ".join(declared)}) {{', *printer.body(), "}"]
    )
    x, ours, nvidias = np.array([signed(n, 64) for n in inputs]), *np.zeros((2, ROWS), int)
    adbridge.kernel(text, "k", checked=False)(x, ours, grid=1, block=1)
    run_as_nvidias(text, x, nvidias, threads=1)
    assert ours.tolist() == nvidias.tolist() == expected
