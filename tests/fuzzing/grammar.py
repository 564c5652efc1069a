"""Random kernels. They have no races, stay in bounds, and end. No integer is ever negative."""

import random

from .text import Text
from .warps import WarpSteps

SOURCE = """using T = {type};
struct P {{ T u; int tag; T v; }};
struct Q {{ T u, v; }};
__constant__ T table[4] = {{1.5, -0.25, 0.75, 0.5}};
__device__ P mix(P p, T by) {{
  if (p.tag & 1) return {{p.v, p.tag + 1, p.u * by}};
  p.u += by; return p;
}}
__device__ Q turn(Q q) {{ return {{q.v, T(0.5) * q.u}}; }}
__device__ T sigmoid(T v) {{ return 1 / (1 + exp(-v)); }}
__device__ T first(const T* row, int count, T limit) {{
  for (int j = 0; j < count; j++) if (row[j] > limit) return row[j];
  return limit;
}}
__global__ void k(const T* x, const T* z, const T* fixed, const int* index,
                  T* io, T* y, T* sums, int n, T pad) {{
  const int t = threadIdx.x, lane = t % 32, B = blockDim.x, i = blockIdx.x * B + t;
  {start}
  T a = x[i % n], b = 0.5, c = pad, w[4] = {{0, 0.25, b, a}}, v[4] = {{c, a, 0, b}};
  T *front = w, *back = v;
  int k = i, m = n % 7, j0 = 0, j1 = 0, j2 = 0, j3 = 0, fuel = 3;
  P ps[2] = {{{{a, i, b}}, {{c, 1, a}}}};
  Q qs[2] = {{{{a, b}}, {{c, a}}}};
  const T* p = x;
  {body}
}}"""
START = """pad = T(0.75); table = [1.5, -0.25, 0.75, 0.5]
a, b, c, lane = x[i % n], T(0.5), pad, t % 32
w, v = [0, 0.25, b, a], [c, a, 0, b]
front, back, p = Pointer(w), Pointer(v), Pointer(x)
k, m, j0, j1, j2, j3, fuel = i, n % 7, 0, 0, 0, 0, 3
ps, qs = [[a, i, b], [c, 1, a]], [[a, b], [c, a]]"""
FAMILIES = "local", "pointer", "struct", "inout", "atomic", "goto", "partial", "barrier", "warp"
SIMPLE = "inout", "atomic", "goto", "partial"


class Kernel(WarpSteps):
    """Each uses a few of the `FAMILIES`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.dtype = self.pick("float64", "float64", "float32")
        families = self.pick(FAMILIES, FAMILIES, FAMILIES, SIMPLE)
        self.uses = set(self.random.sample(families, self.pick(1, 2, 2, 3, 4)))
        self.c, self.program, self.labels = [], [START], 0
        self.has_barriers = "barrier" in self.uses
        self.has_warps = "warp" in self.uses
        self.returns_early = not self.has_barriers and not (self.has_warps and self.pick(0, 1))
        start = self.shared_memory() if self.has_barriers else ""
        if self.returns_early:
            start = "if (i >= n) return;"
            self.jump("end", "i >= n")
        meets = self.has_barriers or self.has_warps
        for _ in range(self.pick(1, 2) if meets else 1):
            self.region(self.pick(1, 2) if meets else self.pick(2, 3, 4))
            for _ in range(self.pick(1, 2) * self.has_warps):
                self.warp_step()
            if self.has_barriers:
                self.cooperation()
        total = ["a * b + c * T(0.5)"]
        total += ["w[k % 4] * v[m % 4] + front[1] - back[2]"] * bool(
            self.uses & {"local", "pointer"}
        )
        total += ["{}"] * ("struct" in self.uses)
        fields = Text(
            "ps[k % 2].u * qs[m % 2].v + ps[1].v", "ps[k % 2][0] * qs[m % 2][1] + ps[1][2]"
        )
        self.add(self.fill("y[2 * i] = " + " + ".join(total), fields))
        self.program.append(("label", "end"))
        kind = "double" if self.dtype == "float64" else "float"
        self.source = SOURCE.format(type=kind, start=start, body="\n  ".join(self.c))

    def pick(self, *options):
        return self.random.choice(options)

    def fill(self, form, *parts):
        form = form if isinstance(form, Text) else Text(form)
        return Text(
            form.c.format(*(part.c for part in parts)),
            form.python.format(*(part.python for part in parts)),
        )

    def add(self, text):
        self.c.append(text.c + ";")
        self.program.append(text.python)

    def label(self):
        self.labels += 1
        return f"L{self.labels}"

    def jump(self, label, condition="True"):
        self.program.append(("jump", label, condition))

    def integer(self, counters):
        usual = ["i", "n", "k", "m", "(i + m)", "(2 * i + 1)", "(k * m)", "index[i % n]"]
        return Text(self.pick(*usual, *counters * 3))

    def element(self, counters, size="n"):
        return self.fill(f"{{}} % {size}", self.integer(counters))

    def atom(self, counters):
        forms = ["a", "b", "c", "a", "b", "x[{0} % n]", "x[{0} % n]", "x[i % n]", "pad"]
        forms += ["w[{0} % 4]", "v[{0} % 4]", "table[{0} % 4]"] * ("local" in self.uses)
        forms += ["p[{0} % 2]", "front[{0} % 4]", "fixed[{0} % n]"] * ("pointer" in self.uses)
        forms += ["io[2 * i + {0} % 2]", "y[2 * i + 1]"] * ("inout" in self.uses)
        if "struct" in self.uses:
            forms += [
                Text("ps[{0} % 2].v", "ps[{0} % 2][2]"),
                Text("qs[{0} % 2].u", "qs[{0} % 2][0]"),
            ]
        return self.fill(self.pick(*forms), self.integer(counters))

    def number(self, counters, depth=2):
        if not depth or self.random.random() < 0.15:
            return self.atom(counters)
        kind = self.pick(
            "smooth", "smooth", "smooth", "choice", *["partial"] * 2 * ("partial" in self.uses)
        )
        parts = [self.number(counters, self.pick(0, depth - 1)) for _ in range(3)]
        if kind == "choice":
            form = self.pick(
                Text("({3} ? {0} : {1})", "({0} if {3} else {1})"),
                "fmax({0}, {1})",
                "fmin({0}, T(0))",
                "fabs({0})",
            )
            return self.fill(form, *parts, self.condition(counters))
        if kind == "partial":
            return self.partial(counters, parts[0])
        form = self.pick(
            "sin({0} * {1})",
            "({0} * {1} * T(0.5))",
            "(T(0.5) * {0} + T(0.25) * {1})",
            "({0} - {1})",
            "({0} / (2 + cos({1})))",
            "tanh(fma({0}, {1}, {2}))",
            self.pick("erf({0})", "atan2({0}, 2 + sin({1}))", "pow(2 + sin({0}), cos({1}))"),
            self.pick(
                "hypot({0}, T(1))", "rsqrt(1 + exp(sin({0})))", "({0} * floor(x[i % n] * 3))"
            ),
        )
        return self.fill(form, *parts)

    def partial(self, counters, other):
        """`z` has exact zeros, ones, negative numbers, and numbers whose `exp` overflows."""
        form = self.pick(
            Text(
                "({0} > 0 ? sin({0} * log({0}) / 512) : 0)",
                "(sin({0} * log({0}) / 512) if order({0}, 0) > 0 else 0)",
            ),
            Text(
                "({0} > 0 ? {1} * rsqrt({0}) : {1})",
                "({1} * rsqrt({0}) if order({0}, 0) > 0 else {1})",
            ),
            Text("({0} != 0 ? {1} / {0} : 0)", "(T({1}) / {0} if order({0}, 0) else 0)"),
            Text("({0} == 1 ? {0} * {1} : {1})", "({1} if order({0}, 1) else {0} * {1})"),
            Text(
                "[](T u, T by) {{ T r = by * sqrt(u); return u > 0 ? r / 8 : by; }}({0}, {1})",
                "({1} * sqrt({0}) / 8 if order({0}, 0) > 0 else {1})",
            ),
            "sigmoid({0} + {1})",
            "({1} * sigmoid(-{0}))",
            "tanh(fmax({0}, T(0)) * (2 + sin({1})))",
        )
        return self.fill(form, self.fill("z[{}]", self.element(counters)), other)

    def condition(self, counters, depth=1):
        if depth and self.random.random() < 0.2:
            form = self.pick(Text("({} && {})", "({} and {})"), Text("({} || {})", "({} or {})"))
            return self.fill(form, self.condition(counters, 0), self.condition(counters, 0))
        form = self.pick(
            f"{{0}} % {self.pick(2, 3, 5)} == {self.pick(0, 1)}",
            f"{{0}} < {self.pick(2, 3, 9, 'n')}",
            Text("{1} > T(0.37)", "order({1}, 0.37) > 0"),
        )
        return self.fill(form, self.integer(counters), self.atom(counters))

    def region(self, count):
        """Statements among which a goto may lead anywhere, into loops too."""
        self.wanted, self.placed = [], []
        for _ in range(count):
            self.statement([], [], 0)
        for label in list(self.wanted):
            self.place(label)

    def place(self, label):
        self.c.append(f"{label}:;")
        self.program.append(("label", label))
        self.placed.append(label)
        self.wanted = [other for other in self.wanted if other != label]

    def statement(self, counters, loops, depth):
        if "goto" in self.uses and self.random.random() < 0.3:
            self.place(self.wanted[0] if self.wanted else self.label())
        kinds = ["assign", "assign", "count"] + ["leave"] * bool(depth)
        kinds += ["branch", "loop", "loop", "loop"][: 4 * (depth < 3)] * (1 + (not depth))
        kinds += ["switch"] * (depth < 2)
        kinds += [*sorted(self.uses - {"partial", "barrier", "warp"})] * 2
        getattr(self, self.pick(*kinds))(counters, loops, depth)

    def block(self, counters, loops, depth):
        for _ in range(self.pick(1, 1, 2, 3 - min(depth, 2))):
            self.statement(counters, loops, depth + 1)

    def assign(self, counters, *_):
        form = self.pick(
            *["{0} = {1}", "{0} = T(0.5) * {0} + sin({1})", "{0} = {0} + {1} / 8"] * 2,
            # Recurrences that invite a short cut in reverse mode.
            "{0} = {0} / (2 + sin({1}))",
            "{0} = {0} * {2}",
            Text("{0} = {2} > {0} ? {2} : {0}", "{0} = {2} if order({2}, {0}) > 0 else {0}"),
        )
        target, element = Text(self.pick("a", "b", "c")), self.fill("x[{}]", self.element(counters))
        self.add(self.fill(form, target, self.number(counters), element))

    def count(self, counters, *_):
        more = self.pick(Text("1"), Text("m"), Text("n / (k + 1)", "n // (k + 1)"))
        self.add(
            self.fill(f"{self.pick('k', 'm')} = ({{}} + {{}}) % 50", self.integer(counters), more)
        )

    def leave(self, counters, loops, _):
        condition = self.condition(counters)
        ways = [("return", "end"), *[way for loop in loops[-1:] for way in loop] * 3]
        word, label = self.pick(*ways)
        note = "y[2 * i + 1] = a * c" if word == "return" else "m = m + 1"
        self.c.append(f"if ({condition.c}) {{ {note}; {word}; }}")
        self.jump(skip := self.label(), f"not ({condition.python})")
        self.program += [note, ("jump", label, "True"), ("label", skip)]

    def goto(self, counters, *_):
        condition = self.condition(counters)
        if self.placed and self.pick(True, False):
            label = self.pick(*self.placed)
        else:
            self.wanted.append(label := self.label())
        self.c.append(f"if ({condition.c} && fuel > 0) {{ fuel--; goto {label}; }}")
        self.jump(skip := self.label(), f"not (({condition.python}) and fuel > 0)")
        self.program += ["fuel -= 1", ("jump", label, "True"), ("label", skip)]

    def branch(self, counters, loops, depth):
        condition, otherwise, end = self.condition(counters), self.label(), self.label()
        self.c.append(f"if ({condition.c}) {{")
        self.jump(otherwise, f"not ({condition.python})")
        self.block(counters, loops, depth)
        self.program += [("jump", end, "True"), ("label", otherwise)]
        if self.pick(True, False):
            self.c.append("} else {")
            self.block(counters, loops, depth)
        self.c.append("}")
        self.program.append(("label", end))

    def switch(self, counters, loops, depth):
        chosen, cases, end = (
            self.element(counters, 4),
            [self.label() for _ in range(3)],
            self.label(),
        )
        self.c.append(f"switch ({chosen.c}) {{")
        for number, case in enumerate(cases):
            self.jump(case, f"{chosen.python} == {number}")
        self.jump(end)
        for number, case in enumerate(cases):
            self.c.append(f"case {number}:;")
            self.program.append(("label", case))
            self.assign(counters)
            if self.pick(True, False):
                self.c.append("break;")
                self.jump(end)
        self.c.append("}")
        self.program.append(("label", end))

    def loop(self, counters, loops, depth):
        j, (top, again, end) = f"j{len(counters)}", (self.label() for _ in range(3))
        short = Text("3"), Text("n % 4"), *[self.element(counters, 5)] * 2
        bound = self.pick(*short, *(map(Text, counters) if counters else [Text("(n >> 2)")] * 2))
        test = self.fill(f"{j} < {{}}", bound)
        if self.random.random() < 0.2:
            test = self.fill(Text("{} && b < T(1.3)", "{} and order(b, 1.3) < 0"), test)
        first_test = self.pick(True, True, False)
        self.c.append(f"for ({j} = 0; {test.c}; {j}++) {{" if first_test else f"{j} = 0; do {{")
        self.program += [f"{j} = 0", ("label", top)]
        if first_test:
            self.jump(end, f"not ({test.python})")
        self.block([*counters, j], [*loops, [("break", end), ("continue", again)]], depth)
        self.c.append("}" if first_test else f"}} while ({j}++, {test.c});")
        self.program += [("label", again), f"{j} += 1"]
        self.jump(top, "True" if first_test else test.python)
        self.program.append(("label", end))

    def simple(self, counters, *forms):
        parts = self.number(counters), self.integer(counters), self.integer(counters)
        self.add(self.fill(self.pick(*forms), *parts, self.condition(counters)))

    def sweeps(self, *arrays):
        """Updates in place, up or down, that read ahead or behind."""
        for name in arrays:
            to, read = self.pick(("j", "j + 1"), ("j + 1", "j"))
            step = f"{name}[{to}] = sin({name}[{read}] * {self.pick('a', f'{name}[{to}]')})"
            yield self.pick(
                Text(
                    f"for (int j = 0; j < {{1}} % 4; j++) {step}",
                    f"for j in range({{1}} % 4): {step}",
                ),
                Text(
                    f"for (int j = {{1}} % 3; j >= 0; j--) {step}",
                    f"for j in range({{1}} % 3, -1, -1): {step}",
                ),
            )

    def local(self, counters, *_):
        self.simple(
            counters,
            "w[{1} % 4] = {0}",
            *self.sweeps("w", "v"),
            "v[{1} % 4] = v[{1} % 4] + {0} / 4",
            Text(
                "for (int j = 0; j < 3; j++) w[j] = w[j + 1]; w[3] = {0}",
                "w[:3] = w[1:]; w[3] = {0}",
            ),
            Text(
                "for (int j = {1} % 4; j > 0; j--) v[j] = v[j - 1]",
                "e = {1} % 4; v[1 : e + 1] = v[:e]",
            ),
            Text(
                "memmove(w + {1} % 2, w + {2} % 2, (1 + m % 3) * sizeof(T))",
                "w[{1} % 2 : {1} % 2 + 1 + m % 3] = w[{2} % 2 : {2} % 2 + 1 + m % 3]",
            ),
            Text(
                "memcpy(v, x + {1} % (n - 3), sizeof v)", "e = {1} % (n - 3); v[:] = x[e : e + 4]"
            ),
            Text("memset(w, 0, {1} % 4 * sizeof(T))", "e = {1} % 4; w[:e] = [0] * e"),
            Text(
                "std::swap(w[{1} % 4], v[{2} % 4])",
                "w[{1} % 4], v[{2} % 4] = v[{2} % 4], w[{1} % 4]",
            ),
            Text("std::swap(a, w[{1} % 4])", "a, w[{1} % 4] = w[{1} % 4], a"),
            Text(
                "c = first(w, {1} % 5, T(0.3))",
                "c = next((u for u in w[: {1} % 5] if order(u, 0.3) > 0), T(0.3))",
            ),
        )

    def pointer(self, counters, *_):
        places = [
            Text("x + {1} % (n - 1)", "Pointer(x, {1} % (n - 1))"),
            Text("fixed + {2} % (n - 1)", "Pointer(fixed, {2} % (n - 1))"),
            *(Text(name, f"Pointer({name})") for name in ("w", "table", "x")),
            Text("io + 2 * i", "Pointer(io, 2 * i)"),
        ]
        one, other = self.pick(*places), self.pick(*places)
        self.simple(
            counters,
            *[
                Text(
                    f"p = {{3}} ? {one.c} : {other.c}",
                    f"p = {one.python} if {{3}} else {other.python}",
                )
            ]
            * 3,
            Text("std::swap(front, back)", "front, back = back, front"),
            "back[{1} % 4] = {0}",
            Text(
                "for (T* e = back; e < back + {1} % 5; e++) *e = sin(*e * w[{2} % 4])",
                "for e in range({1} % 5): back[e] = sin(back[e] * w[{2} % 4])",
            ),
            Text("{{ T e = {0}; ({3} ? a : b) = e; }}", "e = {0}\nif {3}: a = e\nelse: b = e"),
            Text(
                "{{ const T& e = {3} ? x[{1} % n] : pad; c = c * e; }}",
                "c = c * (x[{1} % n] if {3} else pad)",
            ),
            Text(
                "{{ T e = {0}; *({3} ? w + 1 : io + 2 * i) = e; }}",
                "e = {0}\n(Pointer(w, 1) if {3} else Pointer(io, 2 * i))[0] = e",
            ),
            Text(
                "{{ const T* rows[3] = {{x, table, w}}; b = b + rows[{1} % 3][{2} % 4]; }}",
                "b = b + [x, table, w][{1} % 3][{2} % 4]",
            ),
        )

    def struct(self, counters, *_):
        self.simple(
            counters,
            Text("ps[{1} % 2] = ps[{2} % 2]", "ps[{1} % 2] = [*ps[{2} % 2]]"),
            Text("std::swap(ps[0], ps[{1} % 2])", "e = {1} % 2; ps[0], ps[e] = ps[e], ps[0]"),
            Text(
                "ps[{1} % 2] = mix(ps[{2} % 2], sin({0}))",
                "u, g, e = ps[{2} % 2]; f = sin({0})\n"
                "ps[{1} % 2] = [e, g + 1, u * f] if g & 1 else [u + f, g, e]",
            ),
            Text(
                "qs[{1} % 2] = turn(qs[{2} % 2])",
                "u, e = qs[{2} % 2]; qs[{1} % 2] = [e, T(0.5) * u]",
            ),
            Text(
                "qs[{1} % 2] = ((const Q*)x)[{2} % 4]",
                "e = {2} % 4 * 2; qs[{1} % 2] = x[e : e + 2]",
            ),
            Text(
                "*(Q*)(io + 2 * i) = {3} ? qs[0] : qs[1]",
                "io[2 * i : 2 * i + 2] = qs[0] if {3} else qs[1]",
            ),
            Text("qs[{1} % 2].v = {0}", "qs[{1} % 2][1] = {0}"),
            Text("k = ps[{1} % 2].tag % 50", "k = ps[{1} % 2][1] % 50"),
        )

    def inout(self, counters, *_):
        self.simple(
            counters,
            "io[2 * i + {1} % 2] = {0}",
            Text(
                "for (int j = 0; j < {1} % 3; j++) io[2 * i + j] = sin(io[2 * i + 1] * x[j])",
                "for e in range({1} % 3): io[2 * i + e] = sin(io[2 * i + 1] * x[e])",
            ),
            "io[2 * i] = io[2 * i] * cos({0})",
            "y[2 * i + 1] = y[2 * i + 1] + {0} / 4",
            Text(
                "std::swap(io[2 * i], io[2 * i + 1])",
                "io[2 * i], io[2 * i + 1] = io[2 * i + 1], io[2 * i]",
            ),
        )

    def atomic(self, counters, *_):
        self.simple(counters, Text("atomicAdd(&sums[{1} % n], {0})", "sums[{1} % n] += {0}"))

    def shared_memory(self):
        """Static variables, or floats and integers in one dynamic block."""
        for line in "s[t] = x[i % n]", "tile[t] = T(0)", "tags[t] = i":
            self.add(Text(line))
        self.barrier()
        return self.pick(
            "__shared__ T s[40], tile[40]; __shared__ int tags[40];",
            "extern __shared__ T s[]; T* tile = s + B; int* tags = (int*)(tile + B);",
        )

    def barrier(self):
        self.c.append("__syncthreads();")
        self.program.append("barrier")

    def cooperation(self):
        """Steps with barriers, perhaps in a loop that all of a block's threads take alike."""
        top, end, rounds = (
            self.label(),
            self.label(),
            self.pick(None, "2", "n % 4", "(n >> 3) + 1", "1 + (i - t) % 3"),
        )
        if rounds:
            self.c.append(f"for (j3 = 0; j3 < {rounds}; j3++) {{")
            self.program += ["j3 = 0", ("label", top), ("jump", end, f"j3 >= {rounds}")]
            if self.pick(True, False):
                self.region(1)
        getattr(self, self.pick("exchange", "exchange", "reduction", "histogram", "sort"))()
        if rounds:
            self.c.append("}")
            self.program += ["j3 += 1", ("jump", top, "True"), ("label", end)]

    def exchange(self):
        self.simple(
            [], "s[t] = {0}", Text("if ({3}) s[t] = {0}", "if {3}: s[t] = {0}"), "tags[t] = {1}"
        )
        self.barrier()
        self.simple(
            [],
            "a = sin(a * s[{1} % B])",
            "b = b + s[tags[(t + 1) % B] % B] * s[t]",
            Text(
                "tile[t] = {0} * (t ? s[t - 1] : pad)", "tile[t] = {0} * (s[t - 1] if t else pad)"
            ),
        )
        self.barrier()
        self.add(Text("c = c + tile[B - 1 - t] / 4"))
        self.barrier()

    def reduction(self):
        self.simple([], "s[t] = {0}")
        self.barrier()
        step = self.pick("s[t] + s[t + h]", "fmax(s[t], s[t + h])", "sin(s[t] * s[t + h])")
        self.c.append(
            f"for (int h = 32; h; h >>= 1) "
            f"{{ if (t < h && t + h < B) s[t] = {step}; __syncthreads(); }}"
        )
        for h in 32, 16, 8, 4, 2, 1:
            self.program += [f"h = {h}\nif t < h and t + h < B: s[t] = {step}", "barrier"]
        self.add(Text("a = a * cos(s[0] / 4)"))
        self.barrier()

    def histogram(self):
        self.simple([], Text("atomicAdd(&tile[{1} % B], {0} / 4)", "tile[{1} % B] += {0} / 4"))
        self.barrier()
        self.simple([], "b = b * sin(tile[{1} % B])")
        self.barrier()

    def sort(self):
        self.add(
            Text(
                "if (t % 2 == 0 && t + 1 < B && s[t] > s[t + 1]) "
                "std::swap(s[t], s[t + 1]), std::swap(tags[t], tags[t + 1])",
                "if t % 2 == 0 and t + 1 < B and order(s[t], s[t + 1]) > 0:"
                " s[t], s[t + 1], tags[t], tags[t + 1] = s[t + 1], s[t], tags[t + 1], tags[t]",
            )
        )
        self.barrier()
        self.add(Text("a = a + s[t] * x[tags[t] % n]"))
        self.barrier()
