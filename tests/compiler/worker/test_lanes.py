"""Kernels in the host's vector lanes, against plain Python and NumPy."""

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import adbridge
from adbridge import Spec, tape
from cuda_ops import loaded_codes
from cuda_sources import MATH, THREAD
from forcing import lanes_at_any_cost
from frameworks import assert_close
from random_kernels import N, RandomKernel


def in_lanes(op):
    """For each derivative that has run, whether it did so in lanes."""
    return {steps: code.lanes > 1 for steps, code in loaded_codes(op)}


@pytest.fixture(scope="class")
def always_lanes():
    with lanes_at_any_cost():
        yield


def check_random_kernel(seed):
    kernel, rng = RandomKernel(seed), np.random.default_rng(seed)
    block = int(rng.choice([9, 16, 32]))
    op = adbridge.cuda_kernel(
        kernel.source,
        "k",
        out=lambda x, _: (x, x),
        values={"n": N},
        grid=-(-N // block),
        block=block,
    )
    (x, v), g, index = rng.random((2, N)), rng.random((2, N)), rng.integers(0, N, N, np.int32)
    jacobian = np.stack([kernel.run(x + 1e-30j * e, index).imag * 1e30 for e in np.eye(N)], -1)
    values, tangents = tape.jvp(lambda x: op(x, index), (x,), (v,))
    assert_close(np.stack(values), kernel.run(x + 0j, index).real, tol=1e-9)
    assert_close(np.stack(tangents), jacobian @ v, tol=1e-9)
    assert_close(op.vjp_op(x, index, *g), np.tensordot(g, jacobian), tol=1e-9)
    return in_lanes(op)


@pytest.mark.usefixtures("always_lanes")
class TestForced:
    @hypothesis.settings(max_examples=8, phases=[hypothesis.Phase.generate])
    @hypothesis.given(st.integers(0, 10**6))
    @pytest.mark.slow
    def test_random_control_flow(self, seed):
        assert check_random_kernel(seed)[()]

    @pytest.mark.parametrize("seed", [17, 39])
    @pytest.mark.slow
    def test_random_control_flow_whose_derivatives_are_in_lanes_too(self, seed):
        assert check_random_kernel(seed) == {(): True, ("jvp",): True, ("vjp",): True}

    @pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
    @pytest.mark.slow
    def test_lanes_that_collide_lose_no_term(self, dtype):
        op = adbridge.cuda_kernel(
            f"""template <class T> __global__ void k(const T* x, const int* at, T* y) {{
              {THREAD} atomicAdd(y + at[i], x[at[63 - i]] * x[0]);
            }}""",
            "k",
            out=lambda x, at: x,
            grid=2,
            block=32,
        )
        x = np.array([2, 1, 3, 0.5, *[1] * 28], dtype)
        at = np.array([*range(32), *[1] * 16, *[2, 3] * 8], np.int32)  # a row, one place, a mix
        assert_close(op(x, at), np.bincount(at, x[at[::-1]] * 2).astype(dtype))
        grad = 2.0 * np.bincount(at)
        grad[0] += x[at].sum()
        assert_close(op.vjp_op(x, at, np.ones_like(x)), grad.astype(dtype))
        assert in_lanes(op) == {(): True, ("vjp",): True}

    @pytest.mark.parametrize("dtype, tol", [("float16", 1e-2), ("float32", 1e-5)])
    def test_mathematics(self, dtype, tol):
        calls = {c: f for c, f in MATH.items() if dtype == "float32" or c.endswith("(x)")}
        op = adbridge.cuda_kernel(
            f"""template <class T> __global__ void k(const T* in, T* y) {{
              {THREAD} T x = in[i];
              {"".join(f"y[{n} * 40 + i] = {call};" for n, call in enumerate(calls))}
            }}""",
            "k",
            out=lambda x: Spec((len(calls), 40), x.dtype),
            grid=1,
            block=40,
        )
        x = np.linspace(0.11, 0.9, 40).astype(dtype)
        x[3] = np.nan
        expected = np.stack([f(torch.tensor(x, dtype=torch.float64)) for f in calls.values()])
        if dtype == "float32":  # fmin and fmax drop a NaN; PyTorch's clamp keeps it
            expected[[*calls].index("max(x * x, 0.3) + fmin(x, 0.5)"), 3] = 0.8
        assert_close(op(x), expected, tol)
        assert in_lanes(op) == {(): True}

    @pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
    @pytest.mark.slow
    def test_integers_and_booleans(self, dtype):
        op = adbridge.cuda_kernel(
            f"""template <class T>
            __global__ void k(const T* x, const bool* on, const float* f,
                              T* y, bool* odd, int* most) {{
              {THREAD} T v = x[39 - i];
              switch (i % 5) {{
                case 0: v = max(v, x[i]) / 3; break;
                case 1: v = abs(v) + __popc(i) + __clz(i); break;
                case 3: v = (v >> 1) % x[i];
              }}
              y[i] = on[i] ? v : (T)(f[i] > 0 ? lroundf(f[i]) : 0);
              odd[i] = isnan(f[i]) || isinf(f[i]);
              atomicMax(most + i % 3, (int)x[i]);
            }}""",
            "k",
            out=lambda x, on, f: (x, on, Spec(3, "int32")),
            grid=2,
            block=20,
        )
        i = np.arange(40)
        x, on, f = (i * 37 % 101 + 1).astype(dtype), i % 7 > 0, np.float32(i / 3)
        f[1], f[2] = np.nan, -np.inf
        v, bits = x[::-1].astype(int), [n.bit_count() + 32 - n.bit_length() for n in range(40)]
        v = np.choose(i % 5, [np.maximum(v, x) // 3, v + bits, v, v // 2 % x, v])
        y = np.where(on, v, np.round(i / 3)).astype(int).astype(dtype)
        assert_close(op(x, on, f), (y, ~np.isfinite(f), [x[r::3].max() for r in range(3)]))
        assert in_lanes(op) == {(): True}

    def test_idle_lanes_neither_fault_nor_leak(self):
        """Lane 0's unsigned index wraps; idle lanes would divide by zero, or hold a NaN."""
        op = adbridge.cuda_kernel(
            """__global__ void k(const float* x, const int* d, const float* w, float* y) {
              unsigned i = threadIdx.x;
              if (i > 0 && d[i] != 0 && x[i - 1] > 0)
                y[i - 1] = w[0] * sqrtf(x[i - 1]) * (60 / d[i]);
            }""",
            "k",
            out=lambda x, *_: x,
            grid=1,
            block=21,
        )
        x = np.array([4, np.nan, -1, 9] * 5, np.float32)
        d, w = np.arange(21, dtype=np.int32) % 3, np.ones(1, np.float32)
        factor = np.where((d[1:] != 0) & (x > 0), 60 // np.maximum(d[1:], 1), 0).astype(np.float32)
        root = np.sqrt(np.where(x > 0, x, 1))
        assert_close(op(x, d, w), root * factor)
        expected = factor / (2 * root), (root * factor).sum(keepdims=True)
        assert_close(op.vjp_op(x, d, w, np.ones_like(x)), expected)
        assert in_lanes(op) == {(): True, ("vjp",): True}

    def test_an_index_that_wraps_in_a_narrow_type_is_no_row(self):
        op = adbridge.cuda_kernel(
            f"""__global__ void k(const float* x, float* y) {{
              {THREAD} y[i] = x[(uint8_t)(i + 5)];
            }}""",
            "k",
            out=lambda x: x,
            grid=10,
            block=32,
        )
        x = np.arange(320, dtype=np.float32)
        assert_close(op(x), (x + 5) % 256)
        assert in_lanes(op) == {(): True}

    @pytest.mark.parametrize("target, lanes", [("i", True), ("i / 4", False), ("0", False)])
    @pytest.mark.not_mirrored("some of these race")
    def test_a_plain_sum_runs_in_lanes_only_on_a_threads_own_element(self, target, lanes):
        op = adbridge.cuda_kernel(
            f"__global__ void k(const float* x, float* y) {{ {THREAD} y[{target}] += x[i]; }}",
            "k",
            out=lambda x: x,
            grid=1,
            block=32,
            checked=None if lanes else False,  # the others race
        )
        x, i = np.arange(32, dtype=np.float32), np.arange(32)
        at = {"i": i, "i / 4": i // 4, "0": 0 * i}[target]
        assert_close(op(x), np.bincount(at, x, 32).astype(np.float32))
        assert in_lanes(op) == {(): lanes}


@pytest.mark.parametrize(("first", "step", "block"), [("0", "1", 1), ("threadIdx.x", "32", 32)])
def test_a_conditional_load_stays_before_the_store_that_follows_it(first, step, block):
    """As LLVM vectorises one thread's loop, and in lanes."""
    take = adbridge.kernel(
        f"""__global__ void k(float* __restrict__ a, const int* is_due, float* y, int n) {{
          for (int j = {first}; j < n; j += {step}) {{
            float taken = 7;
            if (is_due[j]) taken = a[j], a[j] = 0;
            y[j] = taken;
          }}
        }}""",
        "k",
    )
    a, is_due = np.arange(256, dtype="f"), np.arange(256, dtype="i") % 3
    expected, y = np.where(is_due, a, 7), np.zeros_like(a)
    with lanes_at_any_cost():
        take(a, is_due, y, 256, grid=1, block=block)
    assert_close(y, expected)


def test_an_optional_output_that_a_derivative_never_writes_is_still_there():
    op = adbridge.cuda_kernel(
        """__global__ void k(const float* x, const float* bias, float* y) {
          if (y) y[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x] + (bias ? bias[0] : 0);
        }""",
        "k",
        out=lambda x, _: x,
        grid=1,
        block=32,
    )
    x = np.arange(32, dtype=np.float32)
    assert_close(tape.grad(lambda x: op(x, None).sum())(x), 2 * x)
    assert_close(tape.grad(lambda b: op(x, b).sum())(x[:1]), np.float32([32]))
    assert in_lanes(op) == {(): True, ("vjp",): True}


def test_a_bare_launch_on_overlapping_arrays():
    add = adbridge.kernel(
        f"""__global__ void k(float* a, int* n, float* b) {{
          {THREAD} atomicAdd(a + i % 8, 1), n[i] = atomicAdd(b + i % 8, 1) >= 0;
        }}""",
        "k",
    )
    x = np.zeros(9, np.float32)
    add(x[:-1], np.empty(2**20, np.int32), x[1:], grid=2**12, block=2**8)
    assert list(x / 2**17) == [1, *[2] * 7, 1]


def test_an_array_beyond_32_bit_offsets():
    op = adbridge.cuda_kernel(
        """__global__ void k(const uint8_t* x, uint8_t* y, long start) {
          y[threadIdx.x] = x[start + threadIdx.x];
        }""",
        "k",
        out=lambda x: Spec(32, x.dtype),
        grid=1,
        block=32,
    )
    x = np.zeros(2**31 + 64, np.uint8)  # pages that are never touched take no memory
    x[-32:] = np.arange(32)
    assert list(op(x, start=len(x) - 32)) == list(op(x[-32:], start=0)) == list(range(32))
