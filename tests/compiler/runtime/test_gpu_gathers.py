"""On a GPU, a thread for each element of a gradient collects its terms, with no atomics."""

import itertools
import random

import numpy as np
import pytest
import torch

import adbridge
import interpreted_gpu
from adbridge.compiler._runtime import program
from cuda_ops import op_from, plan_of
from forcing import as_if_large
from frameworks import HAS_GPU, assert_close
from referee import random as normal

pytestmark = [pytest.mark.slow, pytest.mark.not_mirrored("they are a GPU's launches already")]


def gathers(op, *args, **static):
    return plan_of(op, *args, **static).gathers


def gradients(op, xp, *arrays):
    found = op.vjp_op(*(xp.array(np.asarray(x)) for x in arrays))
    return tuple(x.get() for x in (found if isinstance(found, tuple) else [found]))


def atomics():
    return 0 if HAS_GPU else sum(x.log.atomics["global"] for x in interpreted_gpu.launches)


EDGES = {
    "min(max(v, 0), n - 1)": lambda v, n: min(max(v, 0), n - 1),
    "v < 0 ? 0 : v >= n ? n - 1 : v": lambda v, n: min(max(v, 0), n - 1),
    "v < 0 ? v + n : v >= n ? v - n : v": lambda v, n: v % n,
    "(v + n) % n": lambda v, n: v % n,
    "n - 1 - abs(n - 1 - abs(v))": lambda v, n: n - 1 - abs(n - 1 - abs(v)),
    "v == n ? 1 : v == 2 ? 0 : max(v, 0)": lambda v, n: 1 if v == n else 0 if v == 2 else max(v, 0),
}
"""What stencils do with an index that may be past an end, in C and in Python."""


def random_case(seed, edge=None):
    """Each index is the same expression in C and in Python, as no dividend in it is negative."""
    choose = random.Random(seed)
    width, height, passes = choose.randint(3, 9), choose.randint(1, 4), choose.randint(1, 3)

    height += 2 * bool(edge)

    def index():
        a, b, k = (choose.randint(0, 3) for _ in range(3))
        if edge:
            row, column = f"edge(r + {a - 1}, {height})", f"edge(c + j - {b % 3}, w)"
            return choose.choice([f"{row} * w + {column}", f"r * w + {column}", f"{row} * w + c"])
        return choose.choice(
            [
                f"(r + {a}) * (w + {b}) + c + {k} * j",
                f"(r + j) * w + (w - 1 - c) + {a}",
                f"(c + {a}) % w + w * ((r + j) % {b + 1})",
                f"(r * w + c) / {a + 2} + {b} * j",
                f"{a + 1} * (c * {height} + r) + j % 2",
                f"j * w + c + {a}",
                f"((r * w + c + j) % {a + 3}) * 7 + (r * w + c + j) / {a + 3} / 2",
            ]
        )

    tests = ["c >= 0", "c > 0", "c + j < w", "(r + c) % 2 == 0", "j != 1"]
    reads = [(choose.choice(tests), index()) for _ in range(choose.randint(1, 3))]
    body = " ".join(
        f"if ({test}) sum += {n + 1} * sin(x[{at}]);" for n, (test, at) in enumerate(reads)
    )
    if choose.random() < 0.5:
        ids = "int i = blockIdx.x * blockDim.x + threadIdx.x, r = i / w, c = i % w;"
        grid, block = -(-width * height // 5), 5
    else:
        ids = "int c = blockIdx.x * blockDim.x + threadIdx.x;"
        ids += "int r = blockIdx.y * blockDim.y + threadIdx.y;"
        grid, block = (-(-width // 4), -(-height // 2)), (4, 2)
    source = f"""__device__ int edge(int v, int n) {{ return {edge or 0}; }}
    __global__ void k(const double* x, double* y, int w, int h, int n) {{
      {ids}
      if (c >= w || r >= h) return;
      double sum = 0;
      for (int j = 0; j < n; j++) {{ {body} }}
      y[r * w + c] = sum; }}"""
    terms = [
        (r * width + c, eval(at.replace("/", "//"), known), n + 1)
        for r, c, j in itertools.product(range(height), range(width), range(passes))
        for known in [{"r": r, "c": c, "j": j, "w": width, "edge": EDGES.get(edge)}]
        for n, (test, at) in enumerate(reads)
        if eval(test, known)
    ]
    values = {"w": width, "h": height, "n": passes}
    spec = adbridge.Spec(width * height, np.float64)
    op = op_from(source, out=lambda x: spec, values=values, grid=grid, block=block, checked=False)
    return op, spec.size, terms


def check_random_case(seed, xp, edge=None):
    op, size, terms = random_case(seed, edge)
    x, g = normal(max(at for _, at, _ in terms) + 2).numpy(), normal(size, seed=1).numpy()
    expected = np.zeros_like(x)
    for row, at, weight in terms:
        expected[at] += weight * np.cos(x[at]) * g[row]
    with as_if_large():
        assert_close(gradients(op, xp, x, g), (expected,))
        return gathers(op, x, w=None)


def test_random_indices(cupy):
    assert sum(check_random_case(seed, cupy) for seed in range(12)) >= 8


@pytest.mark.parametrize(("seed", "edge"), [*enumerate(EDGES)])
def test_random_stencils_with_edges(seed, edge, cupy):
    assert sum(check_random_case(seed + more, cupy, edge) for more in (0, 10)) >= 1


ALL_PAIRS = """__global__ void k(const double2* p, const double* mass, double* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  double sum = 0;
  for (int j = 0; j < n; j++) sum += mass[j] * exp(p[j].x * p[i].y - p[j].y * p[i].x);
  y[i] = sum; }"""


def all_pairs(**options):
    sizes = {"values": lambda p, m: {"n": m.size}, "grid": lambda p, m: -(-m.size // 8)}
    return op_from(ALL_PAIRS, out=lambda p, m: m, **sizes | options)


def test_all_pairs_in_one_launch(cupy):
    p, mass, g = normal(13, 2), normal(13, seed=1), normal(13, seed=2)

    def reference(p, mass):
        return (p[:, 1:] * p[:, 0] - p[:, :1] * p[:, 1]).exp() @ mass

    with as_if_large():
        assert_close(
            gradients(all_pairs(), cupy, p, mass, g), torch.func.vjp(reference, p, mass)[1](g)
        )
    assert (atomics(), len(interpreted_gpu.launches)) == (0, 1 - HAS_GPU)


def test_a_gradient_that_cannot_be_gathered_keeps_its_launch(cupy):
    source = """__global__ void k(const __half* x, const __half* w, __half* y) {
      int i = threadIdx.x; y[i] = (x[i] + x[i + 1] * x[i + 2]) * w[0]; }"""
    op = op_from(source, out=lambda x, w: adbridge.Spec(8, x.dtype))
    x, w, g = np.arange(10, dtype=np.float16), np.float16([2]), np.ones(8, np.float16)
    with as_if_large():
        found = gradients(op, cupy, x, w, g)
    by_x = np.pad(g, (0, 2)) + np.pad(x[2:], (1, 1)) + np.pad(x[1:-1], (2, 0))
    assert_close(found, (2 * by_x, np.float16([(x[:-2] + x[1:-1] * x[2:]).sum()])))
    assert HAS_GPU or ["atom" in x.text for x in interpreted_gpu.launches] == [True, False]


def test_only_large_launches_gather_and_only_for_a_few_sizes(monkeypatch):
    monkeypatch.setattr(program, "_MOST_GATHERED", 2)
    op, sizes = all_pairs(), [16, 1000, 2000, 3000, 1000]
    found = [gathers(op, np.zeros((n, 2)), np.zeros(n), n=None) for n in sizes]
    assert found == [False, True, True, False, True]


@pytest.mark.parametrize(
    "body",
    [
        "y[i] = x[0] * x[1] * x[i % 2];",  # too few threads would do all the work
        "double a = 1; for (int j = 0; j < n; j++) a = a * 0.5 + x[j]; y[i] = a;",  # a recurrence
        "y[i] = x[min(i, n / 2)] * x[i];",  # one thread would do half of it
        "y[i] = x[x[i] > 0 ? i : n - 1 - i] * x[i];",  # data chooses
    ],
)
def test_atomics_stay(body):
    source = f"""__global__ void k(const double* x, double* y, int n) {{
      int i = blockIdx.x * blockDim.x + threadIdx.x; {body} }}"""
    op = op_from(source, values={"n": 2**17}, grid=2**10, block=128)
    assert not gathers(op, np.zeros(2**17), n=None)
