"""Loops that only choose among floats, of which a derivative reverses just the iterations that
matter. The references are PyTorch's own ops."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import adbridge
from cuda_ops import loaded_codes, op_from
from forcing import as_if_large, lanes_at_any_cost
from frameworks import assert_close
from referee import agrees, random

pytestmark = pytest.mark.slow
FIRST_ORDER, VJP = ("value", "pullback"), ("vjp",)


@pytest.fixture(params=["small", "large"])
def size(request):
    is_large = request.param == "large"
    with as_if_large() if is_large else nullcontext(), lanes_at_any_cost():
        yield


def search(start, step, result="best"):
    """Thread `t` goes through the squares `d` of column `t`."""
    return op_from(
        f"""__global__ void k(const double* x, double* y, int n) {{
          const int t = threadIdx.x;
          {start};
          for (int j = 0; j < n; ++j) {{ const double d = x[8 * j + t] * x[8 * j + t]; {step}; }}
          y[t] = {result};
        }}""",
        out=lambda x: adbridge.Spec((8,), x.dtype),
        values=lambda x: {"n": x.shape[0]},
    )


BY_BRANCHES = "if (d < best) { second = best; best = d; } else if (d < second) second = d"
BY_FUNCTIONS = "second = fmin(second, fmax(best, d)); best = fmin(best, d)"


def best_two(step=BY_FUNCTIONS):
    return search("double best = 1e30, second = 1e30", step, "best + 3 * second")


def two_least(x):
    least = (x * x).topk(2, 0, largest=False).values
    return least[0] + 3 * least[1]


def gradient(f, x):
    return torch.func.grad(lambda x: (f(x) * torch.arange(1, 9)).sum())(x)


def test_a_running_minimum_has_all_derivatives():
    op = search("double best = 1e30", "best = fmin(best, d)")
    agrees(op, lambda x: (x * x).amin(0), random(40, 8))
    assert "in searches: 1" in adbridge.explain(op, random(40, 8))


def test_ties_share_as_in_a_chain_of_pytorchs_maxima(size):
    op, x = search("double best = 4", "best = fmax(d, best)"), (random(60, 8) * 2).round()
    x = x.clamp(-3, 3)
    x[:, 0], x[:, 1], x[:, 2] = 1, 2, 3  # the start wins; it ties with all; all others tie

    def chain(x):
        best = torch.full((8,), 4.0, dtype=x.dtype)
        for row in x * x:
            best = torch.maximum(row, best)
        return best

    assert_close(gradient(op, x), gradient(chain, x), 1e-12)


@pytest.mark.parametrize("step", [BY_BRANCHES, BY_FUNCTIONS], ids=["branches", "functions"])
def test_the_best_two(step, size):
    agrees(op := best_two(step), two_least, x := random(50, 8), only=FIRST_ORDER)
    assert "in searches: 1" in adbridge.explain(op, x)


@pytest.mark.parametrize("n", [2, 255, 256, 257, 258, 600])
def test_more_improvements_than_can_be_noted(n, size):
    """In the first columns each iteration improves; in the others, each second one or few."""
    x = torch.linspace(9, 1, n, dtype=torch.float64)[:, None].repeat(1, 8)
    x[::2, 3:6] += 20
    x[:, 6:] = random(n, 2)
    agrees(best_two(), two_least, x, only=FIRST_ORDER)


def test_a_search_with_no_iteration_passes_its_start_on(size):
    op = op_from(
        """__global__ void k(const double* x, double* y, int n) {
          const int t = threadIdx.x;
          double best = 2 * x[t];
          for (int j = 1; j < n * (t % 2); ++j) best = fmin(best, x[8 * j + t]);
          y[t] = best;
        }""",
        out=lambda x: adbridge.Spec((8,), x.dtype),
        values=lambda x: {"n": x.shape[0]},
    )

    def reference(x):
        return torch.where(torch.arange(8) % 2 == 1, (2 * x[0]).minimum(x[1:].amin(0)), 2 * x[0])

    agrees(op, reference, random(30, 8), only=FIRST_ORDER)


def test_a_loop_that_also_sums_or_decays_is_no_search():
    def decayed(x):
        best = torch.zeros(8, dtype=x.dtype)
        for row in x * x:
            best = torch.maximum(0.9 * best, row)
        return best

    summed = search("double best = 0, sum = 0", "best = fmax(best, d); sum += d", "best * sum")
    for op, reference in [
        (summed, lambda x: (x * x).amax(0) * (x * x).sum(0)),
        (search("double best = 0", "best = fmax(0.9 * best, d)"), decayed),
    ]:
        agrees(op, reference, random(40, 8), only=FIRST_ORDER)
        assert "searches" not in adbridge.explain(op, random(40, 8))


def test_a_block_that_shares_a_search_out(size):
    """Only the winner has a cotangent to hand back. Its second derivative needs the others too."""
    op = op_from(
        """__global__ void k(const double* x, double* y, int n) {
          double best = -1;
          for (int j = threadIdx.x; j < n; j += blockDim.x) best = fmax(best, x[j] * x[j]);
          for (int reach = 16; reach; reach /= 2)
            best = fmax(best, __shfl_xor_sync(~0u, best, reach));
          if (threadIdx.x == 0) *y = best;
        }""",
        out=lambda x: adbridge.Spec((), x.dtype),
        values=lambda x: {"n": x.size},
        block=32,
    )
    agrees(op, lambda x: (x * x).amax(), random(700), only=[*FIRST_ORDER, "Hessian"])
    assert "in searches: 1" in adbridge.explain(op, random(700))


def test_a_zero_cotangent_may_have_a_tangent():
    op, x = search("double best = 1e30", "best = fmin(best, d)"), random(40, 8)

    def mixed(f):
        pullback = torch.func.vjp(f, x)[1]
        return torch.func.jvp(pullback, (0 * x[0],), (x[1],))[1][0]

    assert_close(mixed(op), mixed(lambda x: (x * x).amin(0)), 1e-12)


def test_picks_in_nested_loops_save_nothing_for_each_iteration():
    """The weight is loaded only by a winner, and the inner loop ends early."""
    op = op_from(
        """__global__ void k(const double* x, const double* w, double* y, int n) {
          const int t = threadIdx.x;
          double best = x[t], weight = 2;
          for (int r = 0; r < n; ++r)
            for (int c = 0; c < n; ++c) {
              const double d = x[(r * n + c) * 8 + t];
              if (d > 1.5) break;
              if (d < best) best = d, weight = sin(w[r * n + c]);
            }
          y[t] = best * weight;
        }""",
        out=lambda x, w: adbridge.Spec((8,), x.dtype),
        values=lambda x, w: {"n": x.shape[0]},
    )

    def reference(x, w):
        is_seen = (x > 1.5).cumsum(1) == 0
        best, at = torch.where(is_seen, x, torch.inf).flatten(0, 1).min(0)
        is_first = best >= x[0, 0]
        return torch.where(is_first, 2 * x[0, 0], best * w.flatten()[at].sin())

    x, w = random(5, 5, 8), random(5, 5, seed=1)
    x[0, 0, 0] = -9
    agrees(op, reference, x, w)
    assert "loop storage: none" in adbridge.explain(op, x, w)


@pytest.mark.parametrize("test", ["p < x + 8 * n", "p != x + 8 * n + t"])
def test_a_loop_on_pointers_has_a_count(test):
    op = op_from(
        f"""__global__ void k(const double* x, double* y, int n) {{
          const int t = threadIdx.x;
          double best = 1e30;
          for (const double* p = x + t; {test}; p += 8) best = fmin(best, *p * *p);
          y[t] = best;
        }}""",
        out=lambda x: adbridge.Spec((8,), x.dtype),
        values=lambda x: {"n": x.shape[0]},
    )
    agrees(op, lambda x: (x * x).amin(0), random(40, 8), only=FIRST_ORDER)
    assert "in searches: 1" in adbridge.explain(op, random(40, 8))


LISTS = {
    "insertion": """if (!(d < best[2])) continue;
        int k = 2;
        for (; k > 0 && best[k - 1] > d; k--) best[k] = best[k - 1];
        best[k] = d""",
    "the worst goes": """if (size < 3) {
          best[size] = d;
          if (size == 0 || d > worst) worst = d, place = size;
          size++;
        } else if (d < worst) {
          worst = best[place] = d;
          for (int k = 0; k < size; ++k) if (best[k] > worst) worst = best[k], place = k;
        }""",
    "exchanges": """double moving = d;
        for (double* p = best; p < best + 3; p++) {
          const double kept = *p;
          *p = moving < kept ? moving : kept, moving = moving < kept ? kept : moving;
        }""",
}


@pytest.mark.parametrize("way", LISTS)
def test_the_best_three_in_a_local_array(way, size):
    """The first column improves in each iteration."""
    start = "double best[3] = {1e9, 1e9, 1e9}, worst = 0; int size = 0, place = 0"
    op = search(start, LISTS[way], "sin(best[0]) + sin(best[1]) + sin(best[2])")
    x = random(300, 8)
    x[:, 0] = torch.linspace(3, 1, 300)
    agrees(
        op,
        lambda x: (x * x).topk(3, 0, False).values.sin().sum(0),
        x,
        only=[*FIRST_ORDER, "Hessian"],
    )
    assert "in searches" in adbridge.explain(op, x)
    assert not any(code.footprint.allocations for steps, code in loaded_codes(op) if steps == VJP)


def test_lists_of_keys_and_of_values_that_go_on_from_tile_to_tile(size):
    op = op_from(
        """__global__ void k(const float* x, float* y, int n) {
          const int t = threadIdx.x;
          float keys[2] = {1e9f, 1e9f}, values[2] = {};
          for (int tile = 0; tile < n; tile += 20) {
            for (int j = tile; j < min(n, tile + 20); ++j) {
              const float d = x[8 * j + t] * x[8 * j + t];
              int k = 2;
              for (; k > 0 && d < keys[k - 1]; k--)
                if (k < 2) keys[k] = keys[k - 1], values[k] = values[k - 1];
              if (k < 2) keys[k] = d, values[k] = sinf(x[8 * j + t]);
            }
            y[t] += keys[1] * values[0] + values[1];
          }
        }""",
        out=lambda x: adbridge.Spec((8,), x.dtype),
        values=lambda x: {"n": x.shape[0]},
    )

    def after(x):
        keys, where = (x * x).topk(2, 0, False)
        values = x.gather(0, where).sin()
        return keys[1] * values[0] + values[1]

    x = random(50, 8, dtype=torch.float32)
    agrees(op, lambda x: sum(after(x[:n]) for n in (20, 40, 50)), x, only=FIRST_ORDER)


def test_a_list_of_structs():
    start = "struct { double d; long at; } best[3] = {{1e9}, {1e9}, {1e9}}"
    step = """if (!(d < best[2].d)) continue;
        int k = 2;
        for (; k > 0 && best[k - 1].d > d; k--)
          best[k].d = best[k - 1].d, best[k].at = best[k - 1].at;
        best[k].d = d, best[k].at = j"""
    op = search(start, step, "best[1].d * best[2].at")

    def reference(x):
        least, where = (x * x).topk(3, 0, False)
        return least[1] * where[2]

    agrees(op, reference, x := random(40, 8), only=FIRST_ORDER)
    assert "in searches" in adbridge.explain(op, x)


def test_what_a_list_starts_with_keeps_its_derivative(size):
    op = search(
        "double best[3] = {-x[t] * x[t], 1e9, 1e9}", LISTS["insertion"], "best[0] * best[2]"
    )
    agrees(
        op,
        lambda x: -(x[0] ** 2) * (x * x).topk(2, 0, False).values[1],
        random(40, 8),
        only=FIRST_ORDER,
    )


@pytest.mark.parametrize("function", ["fmax", "fmin"])
def test_a_running_extreme_has_no_tape_and_ties_still_share(function):
    """Each tie halves the part of those before it. A NaN has none."""
    source = f"""__global__ void k(const double* x, double* y, int n) {{
      double top = x[0];
      for (int j = 1; j < n; j++) top = {function}(top, x[j]);
      y[0] = top; }}"""
    op = adbridge.cuda_kernel(source, "k", out=lambda x: x, values={"n": 6}, grid=1, block=1)
    sign, nan = 1 if function == "fmax" else -1, np.nan
    for x, slopes in [
        ([1, 1, 3, 2, 3, 3], [0, 0, 0.25, 0, 0.25, 0.5]),
        ([3, 1, 3, nan, 0, 0], [0.5, 0, 0.5, 0, 0, 0]),
        ([nan, nan, 1, 2, nan, 1], [0, 0, 0, 1, 0, 0]),
        ([nan] * 6, [0] * 6),
    ]:
        assert op.vjp_op(sign * np.array(x, float), np.eye(6)[0]).tolist() == slopes
    assert "scratch" not in adbridge.compiler.pullback_source(op, np.zeros(6))
