"""Random kernels with nested control flow, each written in both CUDA C++ and Python."""

import cmath
import random

import numpy as np

N = 45
INTEGERS = ["i", "n", "k", "m", "(i + m)", "(n - 1 - i)", "(2 * i + 1)", "(k * m)", "index[i]"]
"""None is negative, so both languages divide them alike. `m` starts equal in all threads."""


class RandomKernel:
    def __init__(self, seed):
        self.random, self.c, self.python = random.Random(seed), [], []
        for _ in range(5):
            self.statement(0, [])
        self.source = f"""__global__ void k(const double* x, const int* index,
                                            double* y, double* sums, int n) {{
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i >= n) return;
          double a = x[i], b = 0.5; int k = i, m = n % 7;
          {" ".join(self.c)}
          y[i] = a * b + k + m;
        }}"""
        lines = ["def thread(x, index, y, sums, n, i):", " a, b, k, m = x[i], 0.5, i, n % 7"]
        scope = {"sin": cmath.sin}
        exec("\n".join([*lines, *self.python, " y[i] = a * b + k + m"]), scope)
        self.thread = scope["thread"]

    def run(self, x, index):
        """On complex numbers, whose tiny imaginary parts then carry exact derivatives."""
        y, sums = np.zeros((2, N), complex)
        for i in range(N):
            self.thread(x, index.tolist(), y, sums, N, i)
        return np.stack([y, sums])

    def integer(self, counters):
        return self.random.choice(INTEGERS + counters * 3)

    def element(self, counters):
        near = ["i", "n - 1 - i", *counters]
        return self.random.choice([*near, f"{self.integer(counters)} % n"])

    def condition(self, counters):
        pick = self.random.choice
        if self.random.random() < 0.25:
            (c1, p1), (c2, p2) = self.condition(counters), self.condition(counters)
            c, python = pick([("&&", "and"), ("||", "or")])
            return f"({c1} {c} {c2})", f"({p1} {python} {p2})"
        test = pick(
            [
                f"{self.integer(counters)} % {pick([2, 3, 5])} == {pick([0, 1])}",
                f"{self.integer(counters)} < {pick([3, 9, 20, 'n'])}",
                f"{pick(['m', 'n', *counters])} > {pick([1, 2, 4])}",
                f"{pick('ab')}.real > 0.37",
            ]
        )
        return test.replace(".real", ""), test

    def statement(self, depth, counters):
        pick = self.random.choice

        def add(c, python=None):
            self.c.append(c if python else f"{c};")
            self.python.append(" " * (depth + 1) + (python or c))

        def body(inner):
            for _ in range(pick([1, 2, 3])):
                self.statement(depth + 1, inner)
            self.c.append("}")

        kind = pick(["float"] * 3 + ["integer", "sum"] + ["if", "if", "for", "leave"] * (depth < 3))
        if kind == "float":
            term = f"{pick('ab')} * x[{self.element(counters)}]"
            add(
                pick(
                    [f"a = sin({term}) + 0.3 * b", f"b = 0.5 * b + sin({term})", f"b += {term} / 9"]
                )
            )
        elif kind == "integer":
            target, first = pick("km"), self.integer(counters)
            c = f"{target} = ({first} + {pick(['1', 'm', 'n / (k + 1)'])}) % 50"
            add(f"{c};", c.replace("/", "//"))
        elif kind == "sum":
            at, value = self.element(counters), f"{pick('ab')} * a"
            add(f"atomicAdd(&sums[{at}], {value});", f"sums[{at}] += {value}")
        elif kind == "for":
            j, end = f"j{depth}", f"{pick(['n', 'm', self.integer(counters)])} % 4 + {pick([0, 2])}"
            add(f"for (int {j} = 0, end = {end}; {j} < end; {j}++) {{", f"for {j} in range({end}):")
            body([*counters, j])
        elif kind == "leave":
            (c, python), word = (
                self.condition(counters),
                pick(["return", *["break", "continue"] * len(counters)]),
            )
            add(f"if ({c}) {word};", f"if {python}: {word}")
        else:
            c, python = self.condition(counters)
            add(f"if ({c}) {{", f"if {python}:")
            body(counters)
            if pick([True, False]):
                add("else {", "else:")
                body(counters)
