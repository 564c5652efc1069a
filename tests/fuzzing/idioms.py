"""Random spellings of what the compiler rewrites before it differentiates: softmaxes, reductions of
a block, copies of an input, results used as scratch, running products and small local arrays. About
half miss the idiom in one way.

The reference is the central difference of the kernel itself, which is never rewritten.
"""

import random

import numpy as np
import pytest

import adbridge
import interpreted_gpu
import strict_cupy
from forcing import as_if_large

HELPERS = """
#define SYNC __syncthreads()
#define EACH for (int i = t; i < n; i += width)
struct Add { __device__ double operator()(double a, double b) const { return a + b; } };
struct Max { __device__ double operator()(double a, double b) const { return fmax(a, b); } };
struct More { __device__ double operator()(double a, double b) const { return a < b ? b : a; } };
template <class F> __device__ double by_xor(double v, F f, double) {
  for (int by = 16; by; by /= 2) v = f(v, __shfl_xor_sync(~0u, v, by));
  return v;
}
template <class F> __device__ double down(double v, F f) {
  for (int by = 16; by; by /= 2) v = f(v, __shfl_down_sync(~0u, v, by));
  return v;
}
template <class F> __device__ double by_down(double v, F f, double) {
  return __shfl_sync(~0u, down(v, f), 0);
}
template <class F> __device__ double by_tree(double v, F f, double) {
  __shared__ double s[128];
  SYNC; s[threadIdx.x] = v; SYNC;
  for (int by = 64; by; by /= 2) {
    if (threadIdx.x < by && threadIdx.x + by < blockDim.x)
      s[threadIdx.x] = f(s[threadIdx.x], s[threadIdx.x + by]);
    SYNC;
  }
  return s[0];
}
template <class F> __device__ double by_all_warps(double v, F f, double padding) {
  __shared__ double s[32];
  v = down(v, f); SYNC;
  if (threadIdx.x % 32 == 0) s[threadIdx.x / 32] = v;
  SYNC;
  return by_xor(threadIdx.x % 32 < blockDim.x / 32 ? s[threadIdx.x % 32] : padding, f, 0);
}
template <class F> __device__ double by_first_warp(double v, F f, double padding) {
  __shared__ double s[4], total;
  v = by_xor(v, f, 0); SYNC;
  if (threadIdx.x % 32 == 31) s[threadIdx.x >> 5] = v;
  SYNC;
  if (threadIdx.x < 32) v = down(threadIdx.x < blockDim.x / 32 ? s[threadIdx.x] : padding, f);
  if (threadIdx.x == 0) total = 2 * v;
  SYNC;
  return total / 2;
}
template <class F> __device__ double by_one_thread(double v, F f, double) {
  extern __shared__ double room[];
  v = down(v, f); SYNC;
  if (threadIdx.x % 32 == 0) room[threadIdx.x / 32] = v;
  SYNC;
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < blockDim.x / 32; warp++) v = f(v, room[warp]);
    room[0] = v;
  }
  SYNC;
  return room[0];
}
__device__ double by_atomics(double v, Add, double) {
  __shared__ double total;
  SYNC; if (threadIdx.x == 0) total = 0; SYNC;
  atomicAdd(&total, v); SYNC;
  return total;
}
template <class F> __device__ double by_nothing(double v, F, double) { return v; }
"""
IN_WARPS = ["by_xor", "by_down"]
IN_BLOCKS = ["by_tree", "by_all_warps", "by_first_warp", "by_one_thread"]
INPUTS, OUTPUTS = 1024, 512


class Idiom:
    def __init__(self, seed):
        self.random, self.n, self.grid, self.block = random.Random(seed), 0, 2, 32
        self.misses = self.random.random() < 0.5
        kinds = self.softmax, self.softmax, self.copy, self.scratch, self.product, self.registers
        body = kinds[seed % len(kinds)]()
        self.source = f"""{HELPERS}
__global__ void k(const double* x, double* y, int n, double heat) {{
  const int t = threadIdx.y * blockDim.x + threadIdx.x, width = blockDim.x * blockDim.y;
  {body}
}}"""

    def pick(self, *choices):
        return self.random.choice(choices)

    def spoilt(self, parts, **flaws):
        """If it is to miss, one of the `parts` gives way to one of its `flaws`."""
        if self.misses:
            name = self.pick(*flaws)
            parts[name] = self.pick(*flaws[name])
        return parts

    def softmax(self):
        self.block, self.n = self.pick(32, 32, 64, 96), self.random.randint(20, 130)
        ways = IN_BLOCKS + IN_WARPS * 3 * (self.block == 32)
        forms = "exp({} - {})", "exp(({} - {}) * heat)", "exp({} / heat - {} / heat)"
        weight = self.pick(*forms, "exp2(({} - {}) * 1.4426950408889634)")
        heat = {forms[1]: "* heat", forms[2]: "/ heat"}.get(weight, "")
        parts = {"top": self.pick(*ways), "sum": self.pick(*ways, "by_atomics"), "start": 0}
        parts |= {"again": "top", "more": "", "padding": 0, "shrink": weight.format("top", "next")}
        parts = self.spoilt(
            parts,
            top=["by_nothing", "by_xor"],
            sum=["by_xor", "by_nothing"],
            start=[0.25],
            again=["top * 0.5", "top * heat", "fmax(top, x[i])", "-top"],
            more=["+ 0.125", "* top", "* sum", "+ exp(-top)"],
            padding=[0.5],
            shrink=["1", "exp(next - top)", "exp(top - next) * 0.5 + 0.5"],
        )
        larger, least = self.pick("Max()", "More()"), self.pick("-INFINITY", "-1e30", "-8")
        value = self.pick("x[i]", "x[i]", "fmax(x[i], -0.5)", "x[i] * x[i + 1]")
        own, total = weight.format("V", parts["again"]), f"(sum {parts['more']})"
        running = f"""EACH {{ const double next = {larger}(top, V);
          sum = sum * ({parts["shrink"]}) + {weight.format("V", "next")}, top = next; }}"""
        add_up = f"sum = {parts['sum']}(sum, Add(), {parts['padding']});"
        passes = f"""EACH top = {larger}(top, V); top = {parts["top"]}(top, {larger}, {least});
          EACH sum += KEEP {weight.format("V", "top")}; {add_up}"""
        rescaled = f"""{running} {{ const double next = {parts["top"]}(top, {larger}, {least});
          sum *= {weight.format("top", "next")}, top = next; }} {add_up}"""
        in_pairs = f"""{running} for (int by = 16; by; by /= 2) {{
          const double other = __shfl_xor_sync(~0u, top, by), next = {larger}(top, other);
          sum = sum * {weight.format("top", "next")}
              + __shfl_xor_sync(~0u, sum, by) * {weight.format("other", "next")}, top = next; }}"""
        first = self.pick(passes, passes, rescaled, in_pairs)
        if first != passes or parts["top"] == "by_nothing":
            least = "-8"  # a thread may have no element
        last = self.pick(
            f"EACH y[i] = {own} / {total};",
            f"EACH y[i] = (V - {parts['again']}) {heat} - log({total} * {total}) / 2;",
            f"if (t == 3) y[0] = log(fabs({total}) + 0) + top {heat};",
            f"if (t == 3) y[0] = log({total} * {total}) + 2 * top {heat};",
            *[f"EACH y[i] /= {total};", f"EACH (y - n)[n + i] /= {total};"] * (first == passes),
        )
        text = f"""x += blockIdx.x * n, y += blockIdx.x * n;
          double top = {least}, sum = {parts["start"]}; {first} {last}"""
        return text.replace("V", value).replace("KEEP", "y[i] =" * ("/=" in last))

    def copy(self):
        return self.pick(self.halo, self.window, self.tiles, self.cache, self.delay)()

    def halo(self):
        self.block, self.n, reach = 64, self.random.randint(80, 128), self.random.randint(1, 3)
        parts = {"own": "x[g + R]", "right": "x[g + R + 64]", "after": ""}
        parts["own"] = self.pick(parts["own"], "2 * x[g + R] * x[g]", "g < n ? x[g + R] : 1")
        parts = self.spoilt(
            parts,
            own=["sin(x[g + R])"],
            right=["x[2 * t]", "s[t + R]"],
            after=["SYNC; if (t % 3 == 0) s[t] = x[t]; SYNC;", "SYNC; s[t] *= x[t]; SYNC;"],
        )
        guard = self.pick("", "", "if (g < n + R)")
        return f"""const int R = {reach}, g = blockIdx.x * 64 + t; __shared__ double s[64 + 2 * R];
          {guard} s[t + R] = {parts["own"]};
          if (t < R) s[t] = x[g], s[t + R + 64] = {parts["right"]};
          SYNC; {parts["after"]} double sum = 0;
          if (g < n) {{ for (int j = -R; j <= R; j++) sum += (j + 5) * s[t + R + j] * s[t + R];
            y[g] = sum; }}"""

    def window(self):
        self.block, self.n = self.pick((8, 4), (16, 2), (8, 8)), self.random.randint(10, 16)
        rows, columns = self.block[1] + 2, self.block[0] + 2
        at = self.pick("[r][c]", "[c][r]", f"[{rows - 1} - r][c]")
        size = max(rows, columns) + self.pick(0, 1)
        fill = self.pick(
            f"for (int i = t; i < {rows * columns}; i += width) {{ int r = i / {columns}, "
            f"c = i % {columns};",
            f"for (int r = threadIdx.y; r < {rows}; r += blockDim.y) "
            f"for (int c = threadIdx.x; c < {columns}; c += blockDim.x) {{",
        )
        parts = self.spoilt({"from": "r * n + left + c"}, **{"from": ["r * c", "t", "(r ^ c) + 9"]})
        return f"""__shared__ double s[{size}][{size}]; const int left = blockIdx.x * blockDim.x;
          {fill} s{at} = left + c < n ? x[{parts["from"]}] : 0; }} SYNC; double sum = 0;
          for (int r = threadIdx.y; r < threadIdx.y + 3; r++)
            for (int j = 0; j < 3; j++) {{ int c = threadIdx.x + j; sum += sin(s{at} + j); }}
          y[blockIdx.x * width + t] = sum;"""

    def tiles(self):
        self.n = self.pick(64, 96) - 7 * self.misses
        place = self.pick("t", "31 - t", "t / 4 + t % 4 * 8", "t ^ 5")
        parts = self.spoilt(
            {"test": ""}, test=["if (start + t < n)", "if (!start || t > 9)", "if (x[start] < 9)"]
        )
        return f"""__shared__ double2 s[32]; double sum = 0;
          const double own = x[blockIdx.x * 32 + t];
          for (int start = 0; start < n; start += 32) {{
            {parts["test"]} s[{place}] = {{x[start + t], x[{self.pick(1, 2)} * (start + t) + 99]}};
            SYNC; for (int j = 0; j < 32; j++) sum += s[j].y * cos(s[j].x * (j % 3) - own); SYNC; }}
          y[blockIdx.x * 32 + t] = sum;"""

    def cache(self):
        self.n = self.random.randint(70, 200)
        parts = self.spoilt(
            {"test": "", "between": "", "rounds": 1},
            test=["if (!round || j != n % 9)", "if (!round || j != 2)"],
            between=["own[n % 9] = sum;", "for (int j = 1; j < 9; j++) own[j] += own[j - 1];"],
        )
        return f"""double own[9], sum = 0; x += blockIdx.x * n, y += blockIdx.x * n;
          for (int round = 0; round < {self.pick("1", "n / 64 + 1")}; round++) {{
            for (int j = 0; j < 9; j++) {parts["test"]}
              own[{self.pick("j", "8 - j")}] = t + 32 * j < n ? x[t + 32 * j + round] : 0.5;
            for (int j = 0; j < 9; j++) sum += sin(own[j] + j);
            {parts["between"]}
            y[t] = sum = sum * own[(t + n) % 9] / 4; }}"""

    def delay(self):
        self.n = self.random.randint(1, 7)
        parts = self.spoilt(
            {"step": "a = b, b = c, c = x[at + 128]", "leave": ""},
            step=["a = b, b = c, c = a / 2 + x[at + 128]", "a = b, b = c, c = a"],
            leave=["if (z == t % 5) break;", "if (z % 2) c = x[at];"],
        )
        return f"""int at = blockIdx.x * 32 + t;
          double a = 0, b = {self.pick(1, "x[at]")}, c = x[at + 64];
          for (int z = 0; z < n; z++, at += 64) {{
            {parts["step"]}; y[at] = a * x[at + 1] + b * c - x[at + 65]; {parts["leave"]} }}
          {self.pick("", "y[448 + blockIdx.x * 32 + t] = a * c;")}"""

    def scratch(self):
        self.block, self.n = self.pick(32, 64), self.random.randint(10, 100)
        array, at = self.pick("y", "y", "s"), self.pick("i", "2 * i", "n - 1 - i")
        parts = self.spoilt(
            {"loop": "EACH", "at": at, "between": "", "stores": f"{array}[{at}] ="},
            loop=["for (int i = width - 1 - t; i < n; i += width)", "EACH if (i % 3)"],
            at=[at.replace("i", "(n - 1 - i)")],
            between=[f"if (t == 1) {array}[0] = sum; SYNC;", f"EACH {array}[{at}] *= x[t]; SYNC;"],
            stores=[f"{array}[{at}] = 1; if (x[i] > 0) {array}[{at}] ="],
        )
        if self.misses and self.random.random() < 0.3:  # a stride of 0, known only at the launch
            array, at = "y", "t + i * (n / 500)"
            parts = {"loop": "EACH", "at": at, "between": "", "stores": f"y[{at}] ="}
        own = f"{array}[{parts['at']}]"
        return f"""__shared__ double s[200]; x += blockIdx.x * n, y += blockIdx.x * 200;
          double sum = 0; const double factor = x[n - 1 - t % n];
          EACH {{ const double v = x[i] > 1 ? x[i + 1] : sin(x[i]) * factor;
            {parts["stores"]} v; sum += v * v; }}
          sum = {self.pick(*IN_BLOCKS, "by_atomics")}(sum, Add(), 0); SYNC; {parts["between"]}
          {parts["loop"]} {own} = {own} * {own} / sqrt(sum + 1); SYNC;
          {self.pick("", f"EACH y[{at}] += sum;") if array == "y" else f"EACH y[i] = s[{at}];"}"""

    def product(self):
        self.n, self.grid = self.random.randint(1, 12), 1
        steps = "p *= 1 - a", "p -= p * a", "p = p * exp(-a) + p", "p *= c > 0 ? a : 1", "p *= -c"
        parts = {"step": self.pick(*steps, "p *= fmax(c, 0.)"), "use": "p * a * c", "end": "p"}
        parts = self.spoilt(
            parts,
            step=["p = p * a + c / 8", "p *= p * a", "p *= a * sin(sum)", "if (p > 0.3) p *= a"],
            use=["sin(p) * c", "p > 0.4 ? c : a", "c / (1 + p * p)", "fmin(p, a)", "p * p * c"],
            end=["sum", "q"],
        )
        leave = self.pick("break;", "{ done = true; continue; }", "goto out;", "continue;")
        lines = [f"{parts['step']};", f"sum += {parts['use']};"]
        extras = "if (c < -1) continue;", "q *= a; sum += q * c;", "if (a > 0.9) break;", "at++;"
        lines += self.random.sample(extras, self.pick(0, 1, 2))
        test = f"if (fabs({parts['end']}) {self.pick('< 0.13', '> 0.83')}) {leave}"
        lines += [self.pick("", test, test, f"if (c > 0) {{ {test} }}")]
        self.random.shuffle(lines)
        outer = self.pick("", "", "for (int r = 0; r < n % 3 + 1; r++)")
        return f"""double p = {self.pick(1, "x[t]")}, q = 1, sum = 0; bool done = false;
          const double* at = x + 14 * t;
          {outer} for (int j = 0; j < n && !done; j++) {{
            const double a = 1 / (1 + exp(at[j])), c = x[512 + 32 * j + t]; {" ".join(lines)} }}
          {self.pick("", "sum += p * c_;", "y[32 + t] = p;").replace("c_", "x[t + 1]")}
          out: y[t] = sum;"""

    def registers(self):
        self.n, self.grid, size = self.random.randint(1, 9), 1, self.random.randint(2, 6)
        parts = self.spoilt(
            {"each": "for (int d = 0; d < D; d++)", "d": "d"},
            each=["for (int d = n % 2; d < D; d++)", "for (int d = 0; d < D && x[d] < 1; d++)"],
            d=["(d + j) % D", "(d + t) % D"],
        )
        each, d = parts["each"], parts["d"]
        step = self.pick(
            f"""const double next = fmax(top, dot), by = exp(top - next), w = exp(dot - next);
            {each} sums[{d}] = sums[{d}] * by + w * x[700 + j * D + d];
            total = total * by + w, top = next;""",
            f"{each} sums[{d}] = sums[{d}] * cos(dot) + own[d]; total = 1;",
            f"for (int d = D - 1; d; d--) sums[{d}] = sums[d - 1]; sums[0] += dot; total += 2;",
            f"{each} for (int e = 0; e < D; e++) sums[{d}] += own[e] * dot; total += 1;",
        )
        return f"""constexpr int D = {size}; double own[D], sums[D] = {{}}, top = -9, total = 0;
          for (int d = 0; d < D; d++) own[d] = {self.pick("", "sin")}(x[t * D + d]);
          for (int j = 0; j < n; j++) {{
            double dot = 0; for (int d = 0; d < D; d++) dot += own[d] * x[500 + j * D + d];
            {step} }}
          for (int d = 0; d < D; d++) y[t * D + d] = sums[d] / total;"""

    def op(self):
        return adbridge.cuda_kernel(
            self.source,
            "k",
            out=lambda x: adbridge.Spec(OUTPUTS, x.dtype),
            values={"n": self.n, "heat": 0.75},
            grid=self.grid,
            block=self.block,
            shared=32,
        )


def _difference(f, x, direction):
    return (f(x + 1e-6 * direction) - f(x - 1e-6 * direction)) / 2e-6


def check(seed):
    """Gives what it ran as, and what the GPU's form was found to be rid of."""
    op, rng = (idiom := Idiom(seed)).op(), np.random.default_rng(seed)
    x, direction, g = (rng.standard_normal(size) for size in (INPUTS, INPUTS, OUTPUTS))
    found = {"a near miss" if idiom.misses else "an idiom"}

    def require(name, ours, theirs):
        assert np.isfinite(theirs).all(), f"{name}: the kernel itself is not finite"
        scale = 1 + np.abs(theirs).max()
        assert np.abs(ours - theirs).max() < 1e-6 * scale, f"{name}: {idiom.source[len(HELPERS) :]}"

    with as_if_large():
        tangent, gradient = _difference(op, x, direction), op.vjp_op(x, g)
        require("pullback", gradient @ direction, tangent @ g)
        if seed % 3 == 0:
            require("pushforward", op.jvp_op(x, direction), tangent)
        if seed % 3 == 1:
            curvature = _difference(lambda x: op.vjp_op(x, g), x, direction)
            require("Hessian", op.vjp_op.vjp_op(x, g, direction)[0], curvature)
        found.update(["without its maximum"] * ("maximum" in adbridge.explain(op, x)))
        with pytest.MonkeyPatch.context() as patch:
            cupy = strict_cupy.install(patch)
            require("GPU", op.vjp_op(cupy.array(x), cupy.array(g)).get(), gradient)
            atomics = sum(one.log.atomics["shared"] for one in interpreted_gpu.launches)
    return found | {"without shared atomics" if not atomics else "with shared atomics"}
