"""What a gather cannot compute again, or only at great cost, a first launch hands over to it."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import adbridge
import interpreted_gpu
from cuda_ops import op_from, plan_of
from forcing import as_if_large
from frameworks import HAS_GPU, assert_close
from referee import random as normal

pytestmark = [pytest.mark.slow, pytest.mark.not_mirrored("they are a GPU's launches already")]

ROWS, COLUMNS, DEPTH = 3, 5, 7
DOT = "double s = 0; for (int k = 0; k < n; k++) s += a[row * n + k] * b[column * n + k];"
EACH = "int row = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;"
BY_LANES = """int row = blockIdx.y, column = (blockIdx.x * blockDim.x + threadIdx.x) / WIDTH;
  int lane = threadIdx.x % WIDTH; double s = 0;
  for (int k = lane; k < n && column < m; k += WIDTH) s += a[row * n + k] * b[column * n + k];
  for (int by = WIDTH / 2; by; by /= 2) s += __shfl_xor_sync(~0u, s, by);"""


def _two_layers(a, b):
    return ((a @ b.T).sin()[..., None] * a[:, None] + b).square().sum(2)


CASES = {
    "an activation": (
        f"{EACH} if (column >= m) return; {DOT} y[row * m + column] = tanh(s);",
        ((2, ROWS), 4),
        lambda a, b: (a @ b.T).tanh(),
    ),
    "a branch on the sum": (
        f"{EACH} if (column >= m) return; {DOT} if (s > 0) y[row * m + column] = s * s;",
        ((2, ROWS), 4),
        lambda a, b: (a @ b.T).relu().square(),
    ),
    "strides by the grid": (
        f"""for (int row = blockIdx.x; row < {ROWS}; row += gridDim.x)
        for (int column = threadIdx.x; column < m; column += blockDim.x) {{
          {DOT} y[row * m + column] = sin(s); }}""",
        (2, 2),
        lambda a, b: (a @ b.T).sin(),
    ),
    "one stride over all elements": (
        f"""for (int i = blockIdx.x * 2 + threadIdx.x; i < {ROWS} * m; i += gridDim.x * 2) {{
          int row = i / m, column = i % m; {DOT} y[i] = sin(s); }}""",
        (2, 2),
        lambda a, b: (a @ b.T).sin(),
    ),
    "a sum that a second loop uses": (
        f"""{EACH} if (column >= m) return; {DOT} double t = 0;
        for (int k = 0; k < n; k++) t += pow(sin(s) * a[row * n + k] + b[column * n + k], 2);
        y[row * m + column] = t;""",
        ((2, ROWS), 4),
        _two_layers,
    ),
    "a warp's sum, used by one lane": (
        f"{BY_LANES} if (lane == 0 && column < m) y[row * m + column] = sin(s);",
        ((3, ROWS), 64),
        lambda a, b: (a @ b.T).sin(),
    ),
    "a neighbour's sum": (
        f"""{EACH} double s = 0;
        for (int k = 0; k < n && column < m; k++) s += a[row * n + k] * b[column * n + k];
        s *= __shfl_down_sync(~0u, s, 1) + 1; if (column < m) y[row * m + column] = s;""",
        ((1, ROWS), 32),
        lambda a, b: (a @ b.T) * (F.pad((a @ b.T)[:, 1:], (0, 1)) + 1),
    ),
    "sums that pass through shared memory": (
        f"""__shared__ double all[{COLUMNS}]; {EACH} {DOT} all[column] = s; __syncthreads();
        y[row * m + column] = all[m - 1 - column] * 2 + s;""",
        ((1, ROWS), COLUMNS),
        lambda a, b: (a @ b.T).flip(1) * 2 + a @ b.T,
    ),
}


def product(body, grid, block, width=32, sizes=(ROWS, COLUMNS, DEPTH)):
    rows, columns, depth = sizes
    head = "__global__ void k(const double* a, const double* b, double* y, int m, int n)"
    source, spec = f"#define WIDTH {width}\n{head} {{ {body} }}", (rows, columns)
    out, values = lambda a, b: adbridge.Spec(spec, np.float64), {"m": columns, "n": depth}
    return op_from(source, out=out, values=values, grid=grid, block=block)


def check(op, reference, xp):
    """Gives the plan, which has no atomics on global memory."""
    a, b, g = normal(ROWS, DEPTH), normal(COLUMNS, DEPTH, seed=1), normal(ROWS, COLUMNS, seed=2)
    with as_if_large():
        found = op.vjp_op(*(xp.array(x.numpy()) for x in (a, b, g)))
        assert_close(tuple(x.get() for x in found), torch.func.vjp(reference, a, b)[1](g))
        assert HAS_GPU or not any(x.log.atomics["global"] for x in interpreted_gpu.launches)
        return plan_of(op, a.numpy(), b.numpy())


@pytest.mark.parametrize("name", CASES)
def test_the_gradients_of_a_product_are_gathered(name, cupy):
    body, launch, reference = CASES[name]
    assert check(product(body, *launch), reference, cupy).fit.table


@pytest.mark.parametrize(("width", "lane"), [(32, 0), (32, 31), (8, 3)])
def test_a_lanes_cotangent_is_read_in_its_place(width, lane, cupy):
    body = f"{BY_LANES} if (lane == {lane} && column < m) y[row * m + column] = 3 * s;"
    found = check(product(body, (3, ROWS), 64, width), lambda a, b: 3 * a @ b.T, cupy)
    assert not found.first


def test_a_bias_comes_along(cupy):
    source = f"""__global__ void k(const double* a, const double* b, const double* bias, double* y,
      int m, int n) {{ {EACH} {DOT} y[row * m + column] = tanh(s + bias[column]); }}"""
    sizes = {"values": {"m": 64, "n": 1024}, "grid": (1, 1024), "block": 64}
    op = op_from(source, out=lambda *_: adbridge.Spec((1024, 64), np.float64), **sizes)
    found = plan_of(op, np.zeros((1024, 1024)), np.zeros((64, 1024)), np.zeros(64))
    assert not any(b"atom" in x.image(True).ptx for x in (found, found.first))
    assert found.fit.table.bytes <= 2 * 8 * 1024 * 64


def test_a_warp_shares_one_entry():
    body, *_ = CASES["a warp's sum, used by one lane"]
    op = product(body, (32, 512), 512, sizes=(512, 512, 256))
    assert plan_of(op, *np.zeros((2, 512, 256))).fit.table.bytes == 8 * 512 * 512


def test_a_table_that_would_dwarf_the_arrays_is_not_made():
    """It would have a number for each pair of rows."""
    body = f"""int row = blockIdx.x * blockDim.x + threadIdx.x; double t = 0;
      for (int column = 0; column < m; column++) {{ {DOT} t += sin(s); }} y[row] = t;"""
    head = "__global__ void k(const double* a, const double* b, double* y, int m, int n)"

    def gathers(count, depth):
        sizes = {"values": {"m": count, "n": depth}, "grid": count // 64, "block": 64}
        op = op_from(f"{head} {{ {body} }}", out=lambda *_: adbridge.Spec(count, float), **sizes)
        return plan_of(op, *np.zeros((2, count, depth))).gathers

    assert (gathers(128, 256), gathers(4096, 8)) == (True, False)


def random_nest(seed):
    """Sums within sums, whose totals pass through branches, shuffles and shared memory."""
    choose = random.Random(seed)
    threads, blocks = choose.choice([3, 4, 32]), choose.randint(1, 2)

    def read(counters):
        parts = [f"{choose.randint(1, 3)} * {x}" for x in counters if choose.random() < 0.7]
        return f"{choose.choice('ab')}[{' + '.join([*parts, str(choose.randint(0, 2))])}]"

    def total(name, counters, outer):
        """The statements that leave a sum in the variable `name`."""
        own, inner = f"{name}_", f"{name}s"
        bound = choose.choice(["n", "m", "2 + i % 2", "n + 1"])
        term = f"{read([*counters, own])} * {choose.choice([read([*counters, own]), *outer, '2'])}"
        if len(counters) < 3 and choose.random() < 0.5:
            before = total(inner, [*counters, own], outer)
            term = choose.choice([f"sin({inner})", f"{inner} * {term}", f"{inner} + {term}"])
        else:
            before = ""
        test = choose.choice(["1", "1", f"{own} != 1", *(f"{x} > 0" for x in outer)])
        step = choose.choice([f"{name} += {term};"] * 3 + [f"{name} = {name} / 2 + {term};"])
        start, by = choose.choice([("0", "1"), ("0", "1"), ("t % 2", "2")])
        head = f"for (int {own} = {start}; {own} < {bound}; {own} += {by})"
        return f"double {name} = 0; {head} {{ {before} if ({test}) {step} }}"

    uses = ["sin(p)", "p > 0 ? p * p : cos(p)", "p", "(all[t] = p, __syncthreads(), all[0] * p)"]
    uses += ["p * __shfl_xor_sync(~0u, p, 5)", "sin(warp(p))", "warp(p)"] * (threads == 32)
    stores = choose.choice(["1", "t % 8 == 1", "i > 1", "q > 0"])
    source = f"""__device__ double warp(double x) {{
      for (int by = 4; by; by /= 2) x += __shfl_xor_sync(~0u, x, by); return x; }}
    __global__ void k(const double* a, const double* b, double* y, int m, int n) {{
      __shared__ double all[32]; int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
      {total("p", ["i"], [])}
      double q = ({choose.choice(uses)});
      {choose.choice([total("r", ["i"], ["q"]), "double r = q;"])}
      if ({stores}) y[i] = {choose.choice(["r", "tanh(r)", "r * q"])}; }}"""
    spec = adbridge.Spec(threads * blocks, np.float64)
    sizes = {"values": {"m": 2, "n": 3}, "grid": blocks, "block": threads}
    return op_from(source, out=lambda *_: spec, **sizes), spec.size


def check_random_nest(seed, xp):
    """Against central differences on the CPU. Gives whether anything was handed over."""
    op, size = random_nest(seed)
    a, b, by_a, by_b = np.random.default_rng(seed).normal(0, 0.5, (4, 3 * size + 30))
    g = np.random.default_rng(seed + 1).normal(size=size)
    ahead, behind = (op(a + h * by_a, b + h * by_b) for h in (1e-6, -1e-6))
    with as_if_large():
        d_a, d_b = (x.get() for x in op.vjp_op(*map(xp.array, (a, b, g))))
        assert d_a @ by_a + d_b @ by_b == pytest.approx(g @ (ahead - behind) / 2e-6, 1e-5, 1e-6)
        return bool(plan_of(op, a, b).fit.table)


def test_random_nests(cupy):
    assert sum(check_random_nest(seed, cupy) for seed in range(6)) >= 2
