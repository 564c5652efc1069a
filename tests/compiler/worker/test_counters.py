"""However a loop spells its counter, it has a trip count, and a launch can bound its accesses."""

import pytest
import torch

from adbridge import OutOfBoundsError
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
