"""Random kernels that are full of searches and sums, whose results a forward can save."""

from .grammar import Kernel
from .text import Text

_BETTER = "order(d, best) < 0"
STEPS = [
    Text("if (d < best) best = d", f"if {_BETTER}: best = d"),
    Text("if (d <= best) best = d, where = u", "if order(d, best) <= 0: best, where = d, u"),
    Text("if (u == 0 || d < best) best = d", f"if u == 0 or {_BETTER}: best = d"),
    Text("if (d < best) best = d, other = {0}", f"if {_BETTER}: best, other = d, {{0}}"),
    Text("if ({1}) other = d", "if {1}: other = d"),
    Text(
        "if (d < best) other = best, best = d; else if (d < other) other = d",
        f"best, other = (d, best) if {_BETTER} else (best, d if order(d, other) < 0 else other)",
    ),
    Text(
        "if (d < best) best = d; d = {0}; if (d < best) best = d, where = u + 1",
        f"best = d if {_BETTER} else best; d = {{0}}; "
        f"best, where = (d, u + 1) if {_BETTER} else (best, where)",
    ),
    Text(
        "if (d < best) {{ best = d; if (d < T(-0.4)) break; }}",
        f"if {_BETTER}:\n best = d\n if order(d, -0.4) < 0: break",
    ),
    Text("best = fmin(best, d)"),
    Text(
        "if (d < w[3]) {{ int at = 3; for (; at > 0 && w[at - 1] > d; at--) w[at] = w[at - 1]; "
        "w[at] = d; }}",
        "if order(d, w[3]) < 0:\n at = 3\n while at > 0 and order(w[at - 1], d) > 0:\n"
        "  w[at] = w[at - 1]; at -= 1\n w[at] = d",
    ),
    Text(
        "if (d < w[where % 4]) best = w[where % 4], w[where % 4] = d, where++",
        "if order(d, w[where % 4]) < 0: best = w[where % 4]; w[where % 4] = d; where += 1",
    ),
    Text("other = fmax(d, other)"),
    Text(
        "if (d < best) where = u; best = fmin(best, d)",
        f"where = u if {_BETTER} else where; best = fmin(best, d)",
    ),
    Text("other = fmin(other, fmax(best, d)); best = fmin(best, d)"),
    Text("best = best + d / 8"),
    Text("best = fma(d, {0} / 8, best); other = other - d / 8"),
    Text("if ({1}) best = best + d / 8, where++", "if {1}: best, where = best + d / 8, where + 1"),
]


class Searching(Kernel):
    def statement(self, counters, loops, depth):
        if self.random.random() < 0.45:
            self.search(counters)
        else:
            super().statement(counters, loops, depth)

    def search(self, counters):
        heads, inside = [], [*counters, *self.pick("u", "u", "ru")]
        for name in inside[len(counters) :]:
            bound = self.pick(Text("n % 6 + 2"), Text("(n >> 2)"), self.element(counters, 7))
            heads.append(
                Text(
                    f"for (int {name} = 0; {name} < {bound.c}; {name}++)",
                    f"for {name} in range({bound.python}):",
                )
            )
        if self.random.random() < 0.2:
            first = "for (const T* q = x + i % 3; q < x + n % 9; q += 2) if (int u = q - x; true)"
            heads[-1] = Text(first, "for u in range(i % 3, n % 9, 2):")
        element = self.fill("x[({}) % n]", Text(" + ".join(["i", *inside])))
        candidate = self.fill(self.pick("{0}", "sin({0} + {1})"), element, self.number(inside, 1))
        step = self.fill(self.pick(*STEPS), self.number(inside, 1), self.condition(inside))
        start, other = self.pick("T(9)", "T(0.1)", "b"), self.pick("T(9)", "c")
        target = self.pick("a", "b", "c")
        end = f"{target} = sin(best + {target} + other / 2 + w[m % 4]); m = (m + where) % 50"
        self.c.append(
            f"{{ T best = {start}, other = {other}; int where = 0;\n"
            f"    {' '.join(x.c for x in heads)} {{ T d = {candidate.c}; {step.c}; }}\n"
            f"    {end}; }}"
        )
        body = [f"d = {candidate.python}", *step.python.splitlines()]
        lines = [f"best, other, where = {start}, {other}, 0"]
        lines += [" " * depth + x.python for depth, x in enumerate(heads)]
        self.program.append("\n".join([*lines, *(" " * len(heads) + x for x in body), end]))
