"""However a loop spells its counter, it has a trip count, and a launch can bound its accesses."""

import itertools
import re
from random import Random

import pytest
import torch

from adbridge import OutOfBoundsError, Spec
from cuda_ops import op_from, plan_of
from frameworks import assert_close
from referee import random

LOOPS = {
    "a scaled counter": "for (int k = 0; t + 8 * k < n; k++) { const int j = t + 8 * k;",
    "scaled by the block": "for (int k = 0; k * blockDim.x + t < n; k++) { int j = k * 8 + t;",
    "a break": "for (long k = 1;; k++) { const long j = t + 8 * (k - 1); if (j >= n) break;",
    "a falling one": "for (int k = 0; t - 8 * k < n; k--) { const int j = t - 8 * k;",
    "a wider bound": "for (int j = t; j < (long)n * gridDim.y; j += blockDim.x) {",
    "a wider unsigned bound": "for (unsigned j = t; (size_t)n > j; j += 8) {",
    "a chunk": "for (int c = (n + 7) / 8, j = t * c; j < min(n, (t + 1) * c); j++) {",
    "tiles": "for (int b = t; b < n; b += 16) for (int j = b; j < min(n, b + 16); j += 8) {",
    "a quotient": "for (int k = 0; k != (n - t + 7) / 8; k++) { const int j = t + 8 * k;",
    "down to zero": "for (int j = n - 1 - t; j >= 0; j -= 8) {",
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_over_a_row(name):
    source = f"""__global__ void k(const double* x, double* y, int n) {{
      const int t = threadIdx.x;
      {LOOPS[name]} y[j] = x[j] * x[j] * j; }}
    }}"""
    op = op_from(source, values=lambda x: {"n": x.size})
    for size in 1, 8, 9, 30:
        x = random(size)
        assert_close(op.vjp_op(x, x), 2 * x * x * torch.arange(size))
    planned = plan_of(op, x.numpy())
    assert (planned.most_stored, planned.plan.code.guards.bounds) == (None, ())


@pytest.mark.parametrize("name", ["a chunk", "tiles", "a quotient", "down to zero"])
def test_one_element_too_many_is_still_caught(name):
    source = f"""__global__ void k(const double* x, double* y, int n) {{
      const int t = threadIdx.x;
      {LOOPS[name]} y[j] = x[j]; }}
    }}"""
    with pytest.raises(OutOfBoundsError):
        op_from(source, values={"n": 31})(random(30))


@pytest.mark.parametrize(("bound", "count"), [(-(2**40), 0), (-1, 0), (2, 2), (2**32 + 2, 8)])
def test_a_bound_beyond_the_counters_range(bound, count):
    source = """__global__ void k(const double* x, double* y, long n) {
      for (int j = 0; j < n && j < 8; j += blockDim.x) y[j] = x[j] * x[j];
    }"""
    x = random(8)
    found = op_from(source, block=1, values={"n": bound}).vjp_op(x, x)
    assert_close(found, 2 * x * x * (torch.arange(8) < count))


def check_random_loop(seed):
    """Against the same loop in Python. An array that is one element shorter must be refused."""
    choose = Random(seed)
    first, step = choose.randint(-2, 3), choose.choice([1, 1, 2, 3, -1])
    scale = choose.choice(["2", "3", "8", "blockDim.x", "m"])
    index = choose.choice([f"t + {scale} * k", f"(k + 1) * {scale} - t", f"9 + {scale} * k"])
    index = f"(int)(30 + {index.replace(' k', ' -k').replace('(k', '(-k') if step < 0 else index})"
    bound = choose.choice(["n", "(long)n", "min(n, 50 + t)", "n / 4 * 4"])
    test = choose.choice([f"{index} < {bound}", f"{bound} > {index}", f"{index} <= {bound}"])
    head = f"for ({choose.choice(['int', 'long'])} k = {first}; {test}; k += {step})"
    source = f"""__global__ void k(const double* x, double* y, int n, int m) {{
      const int t = threadIdx.x;
      double sum = 0;
      {head} sum += x[{index}] * x[{index}] * k;
      y[t] = sum * sum;
    }}"""
    numbers = {"n": choose.randint(20, 70), "m": choose.randint(1, 7)}

    def value(text, **names):
        plain = re.sub(r"\((int|long)\)", "", text).replace("blockDim.x", "4").replace("/", "//")
        return eval(plain, numbers | names)

    def counts(t):
        return itertools.takewhile(lambda k: value(test, t=t, k=k), itertools.count(first, step))

    reads = [[(value(index, t=t, k=k), k) for k in counts(t)] for t in range(4)]
    size = max((at + 1 for own in reads for at, _ in own), default=1)

    def reference(x):
        return torch.stack([sum((x[at] ** 2 * k for at, k in own), 0 * x[0]) for own in reads]) ** 2

    op = op_from(source, out=lambda x: Spec(4, x.dtype), block=4, values=numbers)
    x, g = random(size), random(4, seed=1)
    assert_close(op.vjp_op(x, g), torch.func.vjp(reference, x)[1](g)[0], 1e-8)
    if any(at == size - 1 and k for own in reads for at, k in own):
        with pytest.raises(OutOfBoundsError):
            op(x[:-1])


@pytest.mark.parametrize("seed", range(4))
def test_random_loops(seed):
    check_random_loop(seed)
