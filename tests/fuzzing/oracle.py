"""Runs a kernel's flat program in Python, on numbers that carry derivatives up to the third."""

import math
from collections import defaultdict


class IllConditioned(Exception):
    """On these inputs, rounding could change a branch, or swamp the result."""


def times(*factors):
    """A zero wins over an infinity."""
    return 0.0 if 0 in factors else math.prod(factors)


class Dual:
    """A value, and its derivatives: each is named by the directions that it is taken along."""

    __slots__ = ("u", "uv", "uvv", "v", "value", "vv")
    margin = 0.0

    def __init__(self, value, u=0.0, v=0.0, uv=0.0, vv=0.0, uvv=0.0):
        self.value, self.u, self.v, self.uv, self.vv, self.uvv = value, u, v, uv, vv, uvv

    def through(self, value, first, second, third):
        """A function's value and derivatives at this one's value."""
        u, v = self.u, self.v
        uv = times(first, self.uv) + times(second, u, v)
        vv = times(first, self.vv) + times(second, v, v)
        uvv = times(first, self.uvv) + times(second, u * self.vv + 2 * v * self.uv)
        return Dual(value, times(first, u), times(first, v), uv, vv, uvv + times(third, u, v, v))

    def __add__(self, other):
        a, b = self, dual(other)
        return Dual(
            a.value + b.value, a.u + b.u, a.v + b.v, a.uv + b.uv, a.vv + b.vv, a.uvv + b.uvv
        )

    def __mul__(self, other):
        a, b = self, dual(other)
        u, v = a.u * b.value + a.value * b.u, a.v * b.value + a.value * b.v
        uv = a.uv * b.value + a.u * b.v + a.v * b.u + a.value * b.uv
        vv = a.vv * b.value + 2 * a.v * b.v + a.value * b.vv
        uvv = a.uvv * b.value + a.vv * b.u + 2 * (a.uv * b.v + a.v * b.uv)
        uvv += a.u * b.vv + a.value * b.uvv
        if abs(uv) > 1e4 or abs(a.value * b.value) > 1e4 or abs(uvv) > 1e5:
            raise IllConditioned
        return Dual(a.value * b.value, u, v, uv, vv, uvv)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self):
        return self * -1

    def __sub__(self, other):
        return self + -dual(other)

    def __rsub__(self, other):
        return -self + other

    def __truediv__(self, other):
        return self * power(other, -1)

    def __rtruediv__(self, other):
        return power(self, -1) * other

    def order(self, other):
        gap = self.value - dual(other).value
        if 0 < abs(gap) < Dual.margin:
            raise IllConditioned
        return (gap > 0) - (gap < 0)


def dual(x):
    return x if isinstance(x, Dual) else Dual(float(x))


def power(x, n):
    t = dual(x).value
    return dual(x).through(*(math.prod(n - i for i in range(k)) * t ** (n - k) for k in range(4)))


def smooth(*derivatives):
    """From the function itself to its third."""
    return lambda x: dual(x).through(*(g(dual(x).value) for g in derivatives))


def sigmoid(x):
    s = 0.5 + 0.5 * math.tanh(dual(x).value / 2)
    slope = s * (1 - s)
    return dual(x).through(s, slope, slope * (1 - 2 * s), slope * (1 - 6 * slope))


def fmax(a, b):
    order = dual(a).order(b)
    return dual(a) * (0.5 + order / 2) + dual(b) * (0.5 - order / 2)


def floor(x):
    dual(x).order(round(dual(x).value))
    return math.floor(dual(x).value)


def gaussian(t):
    return 2 / math.sqrt(math.pi) * math.exp(-t * t)


exp = smooth(*[math.exp] * 4)
log = smooth(math.log, lambda t: 1 / t, lambda t: -1 / t**2, lambda t: 2 / t**3)
atan = smooth(
    math.atan,
    lambda t: 1 / (1 + t * t),
    lambda t: -2 * t / (1 + t * t) ** 2,
    lambda t: (6 * t * t - 2) / (1 + t * t) ** 3,
)
WAVES = math.sin, math.cos, lambda t: -math.sin(t), lambda t: -math.cos(t), math.sin
FUNCTIONS = {
    "sin": smooth(*WAVES[:4]),
    "cos": smooth(*WAVES[1:]),
    "erf": smooth(
        math.erf, gaussian, lambda t: -2 * t * gaussian(t), lambda t: (4 * t * t - 2) * gaussian(t)
    ),
    "tanh": lambda x: 2 * sigmoid(2 * dual(x)) - 1,
    "exp": exp,
    "log": log,
    "atan": atan,
    "sqrt": lambda x: power(x, 0.5),
    "rsqrt": lambda x: power(x, -0.5),
    "pow": lambda a, b: exp(log(a) * b),
    "hypot": lambda a, b: power(dual(a) * a + dual(b) * b, 0.5),
    "atan2": lambda a, b: atan(dual(a) / b),  # for b > 0
    "fma": lambda a, b, c: dual(a) * b + c,
    "fabs": lambda x: dual(x) * dual(x).order(0),
    "fmax": fmax,
    "fmin": lambda a, b: -fmax(-dual(a), -dual(b)),
    "floor": floor,
    "sigmoid": sigmoid,
    "order": lambda a, b: dual(a).order(b),
    "T": dual,
}


class Pointer:
    def __init__(self, array, offset=0):
        self.array, self.offset = array, offset

    def __getitem__(self, index):
        return self.array[self.offset + index]

    def __setitem__(self, index, value):
        self.array[self.offset + index] = value


def run(program, arrays, n, grid, block):
    """`program` has Python statements, ("label", name), ("jump", name, condition), "barrier",
    and ("meet", mask, value)."""
    labels = {step[1]: at for at, step in enumerate(program) if step[0] == "label"}
    compiled = [
        compile(step, "", "exec")
        if isinstance(step, str) and step != "barrier"
        else compile(step[2], "", "eval")
        if step[0] == "jump"
        else None
        for step in program
    ]

    def thread(scope):
        at = 0
        while at < len(program):
            step, code, at = program[at], compiled[at], at + 1
            if step == "barrier":
                yield "barrier"
            elif isinstance(step, str):
                exec(code, scope)
            elif step[0] == "meet":
                scope["met"] = yield eval(step[1], scope), eval(step[2], scope)
            elif step[0] == "jump" and eval(code, scope):
                at = labels[step[1]]

    for number in range(grid):
        shared = {name: defaultdict(lambda: None) for name in ("s", "tile", "tags")}
        common = FUNCTIONS | arrays | shared | {"n": n, "B": block, "Pointer": Pointer}
        threads = {t: thread(common | {"t": t, "i": number * block + t}) for t in range(block)}
        while threads:
            for first in range(0, block, 32):
                run_warp(threads, first)


def run_warp(threads, first):
    """Until each lane has ended, and is removed, or is at a barrier."""
    due, waiting = dict.fromkeys(t - first for t in threads if first <= t < first + 32), {}
    while due:
        for lane, met in due.items():
            try:
                if (request := threads[first + lane].send(met)) != "barrier":
                    waiting[lane] = request
            except StopIteration:
                del threads[first + lane]
        due = {}
        for mask, _ in waiting.values():
            if all(own == mask for lane, (own, _) in waiting.items() if mask >> lane & 1):
                met = {lane: waiting.pop(lane)[1] for lane in sorted(waiting) if mask >> lane & 1}
                due = dict.fromkeys(met, met)
                break
    assert not waiting
