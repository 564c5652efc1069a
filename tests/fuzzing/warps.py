"""The grammar's shuffles, votes and groups. None uses a value that CUDA leaves undefined.

In the oracle, a step ("meet", mask, value) gives `met`: each lane that took part, with its value.
"""

from .text import Text

FULL = "0xffffffff"
SOURCES = {  # the lane that each shuffle reads from, by the table in CUDA's programming guide
    "__shfl_sync": "lane // {width} * {width} + {by} % {width}",
    "__shfl_up_sync": "lane - {by} if lane % {width} >= {by} else lane",
    "__shfl_down_sync": "lane + {by} if lane % {width} + {by} < {width} else lane",
    "__shfl_xor_sync": "lane ^ {by} if (lane ^ {by}) // {width} <= lane // {width} else lane",
}
C_SOURCES = {
    "__shfl_sync": "lane / {width} * {width} + {by} % {width}",
    "__shfl_up_sync": "lane % {width} >= {by} ? lane - {by} : lane",
    "__shfl_down_sync": "lane % {width} + {by} < {width} ? lane + {by} : lane",
    "__shfl_xor_sync": "(lane ^ {by}) / {width} <= lane / {width} ? lane ^ {by} : lane",
}


class WarpSteps:
    def synchronise(self, mask, value):
        self.program.append(("meet", mask, value))

    def warp_step(self):
        """Under the mask of the lanes that take a branch; perhaps in a loop, which they may leave
        at different times."""
        top, again, end = (self.label() for _ in range(3))
        rounds = self.pick("1", "1", "n % 4", "1 + k % 3")
        test = self.pick(Text("true", "True"), self.condition([]), self.condition([]))
        self.c.append(
            f"for (int left = {rounds}; __any_sync({FULL}, left > 0); left--) {{\n"
            f"const bool takes = left > 0 && {test.c};\n"
            f"const unsigned mask = __ballot_sync({FULL}, takes);\nif (takes) {{"
        )
        self.program += [f"left = {rounds}", ("label", top)]
        self.synchronise(FULL, "left > 0")
        self.jump(end, "not any(met.values())")
        self.program.append(f"takes = left > 0 and bool({test.python})")
        self.synchronise(FULL, "takes")
        self.program.append("mask = sum(vote << at for at, vote in met.items())")
        self.jump(again, "not takes")
        getattr(self, self.pick(*["shuffle"] * 4, "vote", "tiles", "partition"))()
        self.c.append("}}")
        self.program += [("label", again), "left -= 1", ("jump", top, "True"), ("label", end)]

    def shuffle(self):
        name = self.pick(*SOURCES)
        sizes = {"width": self.pick(32, 32, 16, 4), "by": self.pick("1", "2", "5", "(k % 32)")}
        value, is_integer = self.number([]), self.random.random() < 0.2
        value = self.integer([]) if is_integer else self.fill("T({})", value)
        use = (
            "k = e % 50"
            if is_integer
            else self.pick("a = sin(a * e)", "b = b + e / 4", "c = fmax(c, e)")
        )
        self.c.append(
            f"auto e = {name}(mask, {value.c}, {sizes['by']}, {sizes['width']});\n"
            f"if (mask >> ({C_SOURCES[name].format(**sizes)}) & 1) {use};"
        )
        self.synchronise("mask", value.python)
        self.program.append(
            f"e = met.get({SOURCES[name].format(**sizes)})\nif e is not None: {use}"
        )

    def vote(self):
        self.c.append("m = __popc(__match_any_sync(mask, k % 3)) + __all_sync(mask, k % 2);")
        self.synchronise("mask", "k")
        self.program.append(
            "m = [e % 3 for e in met.values()].count(k % 3) + all(e % 2 for e in met.values())"
        )

    def collective(self, group, members):
        """On a cooperative group, whose lanes are `members` among those that met."""
        value = self.fill("T({})", self.number([]))
        call, python = self.pick(
            ("cg::reduce({g}, {v}, cg::plus<T>())", "sum(own)"),
            ("cg::inclusive_scan({g}, {v})", "sum(own[: rank + 1])"),
            ("cg::exclusive_scan({g}, {v})", "sum(own[:rank])"),
            ("{g}.shfl(Q{{c, {v}}}, {g}.size() - 1).v", "own[-1]"),
            ("{g}.shfl_up(P{{{v}, k, c}}, 1).u", "own[max(rank - 1, 0)]"),
        )
        self.c.append(f"namespace cg = cooperative_groups; auto g = {group};")
        self.c.append(f"a = a * cos({call.format(g='g', v=value.c)} / 4);")
        self.synchronise(members, value.python)
        self.program.append(
            f"own, rank = [*met.values()], [*met].index(lane)\na = a * cos(T({python}) / 4)"
        )

    def tiles(self):
        size, skip = self.pick(2, 4, 8), self.label()
        whole = f"{2**size - 1} << (lane & -{size})"
        self.c.append(f"if (!(~mask & {whole.replace(' <<', 'u <<')})) {{")
        self.jump(skip, f"~mask & {whole}")
        self.collective(f"cg::tiled_partition<{size}>(cg::this_thread_block())", whole)
        self.c.append("}")
        self.program.append(("label", skip))

    def partition(self):
        """A tile of 4 parts by a vote."""
        skip, tile = self.label(), "15 << (lane & -4)"
        self.c.append("if (!(~mask & 15u << (lane & -4))) {")
        self.jump(skip, f"~mask & {tile}")
        self.synchronise(tile, "k % 2")
        self.program.append("side = sum((e == k % 2) << at for at, e in met.items())")
        parent = "cg::tiled_partition<4>(cg::this_thread_block())"
        self.collective(f"cg::binary_partition({parent}, k % 2)", "side")
        self.c.append("}")
        self.program.append(("label", skip))
