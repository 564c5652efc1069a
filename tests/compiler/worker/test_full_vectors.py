"""A large launch's code for coherent vectors, against PyTorch's own ops."""

import numpy as np
import pytest
import torch

import adbridge
from adbridge import Spec
from cuda_ops import loaded_codes, op_from
from cuda_sources import THREAD
from forcing import as_if_large, lanes_at_any_cost
from frameworks import assert_close
from referee import agrees, random, rows_kernel

pytestmark = [pytest.mark.slow, pytest.mark.not_mirrored("only the CPU's code differs")]
T = torch.arange(96)


@pytest.fixture(autouse=True)
def forced():
    with as_if_large(), lanes_at_any_cost():
        yield


def rows_agree(table, x, only=("value", "pullback")):
    op = rows_kernel([*table], dtype=x.dtype, block=len(x))
    agrees(op, lambda x: torch.stack([f(x) + 0 * x for f in table.values()]), x, only=only)
    assert not {code.why_not_lanes for _, code in loaded_codes(op) if code.lanes == 1}


def test_tests_and_divisions_at_the_edge_of_a_vector():
    """Some have one result in all lanes. Each stands beside one that nearly does."""
    tests = ["t < 32", "t <= 32", "t <= 31", "t > 31", "t > 32", "t < n - 32", "t < n - 33"]
    tests += ["t + 1 < 64", "n - t > 32", "n - t >= 32", "n - 1 - t >= 32", "t == 32", "2 * t < 32"]
    indices = ["t / 32", "(t + 1) / 32", "t % 32", "(t + 16) % 32", "t % 48", "t & ~31", "t & 63"]
    indices += ["t >> 5", "t >> 3", "n - 1 - t", "(t + 32) % n", "(t + 31) % n"]
    table = {
        f"if ({test}) r = v * v": lambda x, test=test: x * x * eval(test, {"t": T, "n": 96})
        for test in tests
    }
    table |= {
        f"r = v * x[{at}]": lambda x, at=at: x * x[eval(at.replace("/", "//"), {"t": T, "n": 96})]
        for at in indices
    }
    table |= {  # C rounds towards 0
        "r = v * x[(t - 64) / 32 + 2]": lambda x: (
            x * x[(T - 64).div(32, rounding_mode="trunc") + 2]
        ),
        "r = v * x[(t - 64) % 32 + 32]": lambda x: x * x[(T - 64).fmod(32) + 32],
        "r = v * x[min(t, 32)]": lambda x: x * x[T.clamp(max=32)],
        "r = v * x[max(t, 33)]": lambda x: x * x[T.clamp(min=33)],
    }
    rows_agree(table, random(96, dtype=torch.float32))


def test_loops_that_lanes_leave_at_different_times():
    def product(x, start, step, end=96):
        rows = [x[i:end:step].cos().prod() for i in start.tolist()]
        return torch.stack(rows)

    table = {
        "r = 1; for (int j = lane; j < n; j += 32) r *= cos(x[j])": lambda x: product(
            x, T % 32, 32
        ),
        "r = 1; for (int j = lane; j < n - 9; j += 32) r *= cos(x[j])": (
            lambda x: product(x, T % 32, 32, 87)
        ),
        "r = 1; for (int j = t; j < n; j += 7) r *= cos(x[j])": lambda x: product(x, T, 7),
    }
    rows_agree(table, random(96), ["value", "pullback", "Hessian"])


def test_one_op_serves_sizes_that_are_multiples_and_sizes_that_are_not():
    op = op_from(
        f"""__global__ void k(const float* x, float* y, int n, int width) {{
          {THREAD} if (i < n) y[i] = x[i] * x[i / width * width];
        }}""",
        values=lambda x: {"n": x.size, "width": x.shape[1]},
        grid=4,
        block=64,
    )
    for shape in (3, 64), (3, 63), (2, 48), (4, 32):
        agrees(op, lambda x: x * x[:, :1], random(*shape, dtype=torch.float32), only=["pullback"])


@pytest.mark.parametrize("count", [2, 3, 4])
def test_fields_that_lie_side_by_side(count):
    """Up to an end within a vector, and with one field that is neither read nor written."""
    op = op_from(
        f"""__global__ void k(const float* x, float* y, int n) {{
          {THREAD}
          if (i >= n) return;
          const float* p = x + {count + 1} * i;
          for (int j = 0; j < {count}; ++j) y[{count + 1} * i + j] = p[j] * p[(j + 1) % {count}];
        }}""",
        values=lambda x: {"n": x.shape[0]},
        grid=3,
        block=32,
    )

    def reference(x):
        return torch.cat([x[:, :count] * x[:, :count].roll(-1, 1), 0 * x[:, count:]], 1)

    for n in 96, 75:
        x = random(n, count + 1, dtype=torch.float32)
        agrees(op, reference, x, only=["value", "pullback"])


def test_vector_types_and_a_loop_on_pointers():
    op = op_from(
        f"""__global__ void k(const float4* x, float4* y, int n) {{
          {THREAD}
          float4* to = y + i;
          for (const float4* p = x + i; p < x + n; p += 64, to += 64)
            *to = make_float4(p->x * p->w, p->y + p->z, p->z * p->z, p->x);
        }}""",
        values=lambda x: {"n": x.shape[0]},
        grid=2,
        block=32,
    )

    def reference(x):
        a, b, c, d = x.T
        return torch.stack([a * d, b + c, c * c, a], 1)

    agrees(op, reference, random(171, 4, dtype=torch.float32), only=["value", "pullback"])
    assert not {code.why_not_lanes for _, code in loaded_codes(op) if code.lanes == 1}


def test_division_by_a_number_that_is_given_at_run_time_is_exact():
    source = f"""__global__ void k(const int* x, int* y, int d) {{
      {THREAD} y[2 * i] = x[i] / d; y[2 * i + 1] = unsigned(x[i]) % unsigned(d);
    }}"""
    op = op_from(source, out=lambda x: Spec((x.size, 2), x.dtype), grid=8, block=32)
    for d in 1, 3, -7, 2**31 - 1, 46341:
        near = np.arange(-2, 3) + np.array([[0], [d], [-d], [(2**31 - 3) // d * d]])
        x = np.random.default_rng(0).integers(1 - 2**31, 2**31, 256)
        x[:20] = near.ravel().clip(1 - 2**31, 2**31 - 1)
        expected = np.stack([(x - np.fmod(x, d)) // d, x % 2**32 % (d % 2**32)], 1)
        np.testing.assert_array_equal(op(x.astype("i"), d=d), expected.astype("i"))


def test_the_inline_exponential_is_within_two_units_in_the_last_place():
    special = [np.inf, -np.inf, np.nan, 0, -0.0, 88.72283, 88.72284, -87.4, -103.9, -104, 1e30]
    x = np.concatenate([special, np.linspace(-110, 90, 2**16 - len(special))], dtype=np.float32)
    source = f"__global__ void k(const float* x, float* y) {{ {THREAD} y[i] = expf(x[i]); }}"
    with np.errstate(over="ignore"):
        expected = np.exp(x.astype(float)).astype(np.float32)
    found = op_from(source, grid=2**10, block=64)(x)
    np.testing.assert_array_equal(found[:5], expected[:5])
    np.testing.assert_array_max_ulp(found[3:], expected[3:], 2)


@pytest.mark.parametrize("block", [4, 32], ids=["one thread at a time", "in lanes"])
@pytest.mark.parametrize("place", ["i", "i / 2"], ids=["apart", "colliding"])
def test_cores_share_a_gradient_and_leave_the_cotangent_alone(block, place):
    n = 1 << 17
    source = f"""__global__ void k(const float* x, float* y) {{
      {THREAD} y[i] = x[{place}] * x[{place}];
    }}"""
    x, g = np.random.default_rng(0).random((2, n), np.float32)
    at, given = np.arange(n) // (1 + (place != "i")), g.copy()
    found = op_from(source, grid=n // block, block=block).vjp_op(x, given)
    assert_close(found, np.bincount(at, 2 * x[at] * g, n), 1e-5)
    np.testing.assert_array_equal(given, g)


@pytest.mark.parametrize("block", [4, 32], ids=["one thread at a time", "in lanes"])
@pytest.mark.parametrize("step", ["least = fminf(least, here)", "if (here < least) least = here"])
def test_passes_with_a_zero_cotangent_are_skipped_with_no_trace(block, step):
    op = adbridge.cuda_kernel(
        f"""__global__ void k(const float3* p, const float3* q, float* y, int n) {{
          {THREAD} float least = INFINITY;
          for (int j = 0; j < n; j++) {{
            const float a = q[j].x - p[i].x, b = q[j].y - p[i].y, c = q[j].z - p[i].z;
            const float here = sqrtf(a * a + b * b + c * c);
            {step};
          }}
          y[i] = least;
        }}""",
        "k",
        out=lambda p, q: Spec(64, p.dtype),
        values={"n": 50},
        grid=64 // block,
        block=block,
    )
    p, q = random(64, 3, dtype=torch.float32), random(50, 3, dtype=torch.float32, seed=1)
    agrees(op, lambda p, q: (p[:, None] - q).norm(dim=-1).amin(1), p, q, only=["pullback"])


@pytest.mark.parametrize("counter", ["int", "unsigned", "size_t", "long"])
def test_loops_that_stride_by_the_block_or_the_grid(counter):
    """With no iteration, one, or one more in some lanes."""
    op = op_from(
        f"""__global__ void k(const double* x, double* y, int n) {{
          {THREAD} double r = 1;
          for ({counter} j = i; j < n; j += blockDim.x * gridDim.x) r *= cos(x[j]);
          for ({counter} j = threadIdx.x; j < n; j += blockDim.x) r = sin(r + x[j]);
          for ({counter} j = threadIdx.x; j < n; j += 64) r = sin(r - x[j]);
          y[i] = r;
        }}""",
        out=lambda x: Spec((96,), x.dtype),
        values=lambda x: {"n": x.size},
        grid=2,
        block=48,
    )

    def reference(x):
        def thread(i):
            r = x[i::96].cos().prod()
            for term in (*x[i % 48 :: 48], *-x[i % 48 :: 64]):
                r = (r + term).sin()
            return r

        return torch.stack([*map(thread, range(96))])

    for n in 5, 96, 97, 200:
        agrees(op, reference, random(n), only=["value", "pullback"])


def test_runs_of_lanes_beside_scattered_ones_and_low_bits():
    places = ["t / 16 * 13 + t % 16", "t / 8 * 3 + t % 8", "t / 12 * 5 + t % 12", "(t + 5) & 31"]
    places += ["(t & 8) * t % 96 + (t & 7) * (1 - (t >> 3 & 1))", "(2 * t + 1) & 15", "(n - t) & 7"]
    table = {}
    for at in places:
        index = eval(at.replace("/", "//"), {"t": T, "n": 96})
        table[f"r = v * x[{at}]"] = lambda x, index=index: x * x[index]
        table[f"if (t % 29) r = x[{at}]"] = lambda x, index=index: x[index] * (T % 29 > 0)
    rows_agree(table, random(96, dtype=torch.float32))


def test_a_count_in_which_lanes_come_to_differ():
    body = "int c = 0; for (int j = 0; j < 40; ++j) { if (x[j] > v) ++c; r += sin(x[c]); }"

    def reference(x):
        return x[(x[:40] > x[:, None]).cumsum(1)].sin().sum(1)

    rows_agree({body: reference}, random(96, dtype=torch.float32))


@pytest.mark.parametrize("start", ["t", "t / 32", "t / 24", "t * t % 50"])
def test_an_index_that_runs_on_through_an_inner_loop(start):
    """So it is taped. It has a stride in all vectors, in some, or in none."""
    op = op_from(
        f"""__global__ void k(const float* x, float* y, int outer, int inner) {{
          const int t = threadIdx.x;
          int at = {start};
          float sum = 0;
          for (int i = 0; i < outer; ++i)
            for (int j = 0; j < inner; ++j, at += 3) sum += x[at] * x[at + i];
          y[t] = sum;
        }}""",
        out=lambda x: Spec((96,), x.dtype),
        values={"outer": 4, "inner": 5},
        block=96,
    )
    steps = torch.arange(20)
    at = eval(start.replace("/", "//"), {"t": T})[:, None] + 3 * steps
    x = random(200, dtype=torch.float32)
    agrees(op, lambda x: (x[at] * x[at + steps // 5]).sum(1), x, only=["value", "pullback"])
    assert "it saves: an index" in adbridge.explain(op, x)


def test_a_search_inside_another_loop_is_no_lock():
    op = op_from(
        """__global__ void k(const float* x, float* y, int n) {
          for (int i = threadIdx.x; i < n; i += blockDim.x) {
            float best = 1e30f;
            for (int j = 0; j < n; ++j) best = fminf(best, x[i] * x[j]);
            y[i] = best;
          }
        }""",
        values=lambda x: {"n": x.size},
        block=32,
    )
    x = random(70, dtype=torch.float32)
    agrees(op, lambda x: (x[:, None] * x).amin(1), x, only=["value", "pullback"])
    assert not {code.why_not_lanes for _, code in loaded_codes(op) if code.lanes == 1}
