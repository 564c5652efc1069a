"""What a pullback's loops store on a GPU: one buffer, in waves, which grows if it must."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import adbridge
import interpreted_gpu
import strict_cupy
from adbridge.compiler._runtime import storage
from frameworks import assert_close

BUDGET = storage.BUDGET_VARIABLE
STEP = "a = a * 0.99 + 0.01 * a * a;"
"""At 1 it stays at 1, with a slope of 1.01."""


def op_with(body, grid=1, block=32, **options):
    source = f"""__global__ void k(const double* x, const int* steps, double* y, int n, int m) {{
      const int t = threadIdx.y * blockDim.x + threadIdx.x;
      const int i = ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * blockDim.x * blockDim.y + t;
      double a = x[i];
      {body}
      y[i] = a;
    }}"""  # noqa: E501
    return adbridge.cuda_kernel(source, "k", out=lambda x, _: x, grid=grid, block=block, **options)


def slopes(op, xp, steps, n=0, m=0):
    ones = xp.ones(len(steps))
    return op.vjp_op(ones, xp.array(np.int32(steps)), ones, n=n, m=m)


KNOWN = {
    "counted": ("for (int j = 0; j < n; j++)", lambda n, m, t: n),
    "downwards": ("for (int j = n; j >= m; j--)", lambda n, m, t: len(range(m, n + 1))),
    "by threads": ("for (int j = t; j < n; j += blockDim.x)", lambda n, m, t: len(range(t, n, 4))),
    "64 bits": ("for (size_t j = m; j < n; j++)", lambda n, m, t: len(range(m, n))),
    "halving": ("for (int j = n; j > 0; j >>= 1)", lambda n, m, t: n.bit_length()),
    "dividing": ("for (int j = n; j; j /= 2)", lambda n, m, t: n.bit_length()),
    "doubling": ("for (int j = 1; j <= n; j *= 2)", lambda n, m, t: n.bit_length()),
    "triangle": (
        "for (int j = 0; j < n; j++) for (int k = j; k < m; k++)",
        lambda n, m, t: sum(max(m - j, 0) for j in range(n)),
    ),
    "with a break": ("for (int j = 0; j < n && j < steps[i]; j++)", lambda n, m, t: min(n, t)),
    "with a limit": ("for (int j = 0; j < n && a < 2; j++)", lambda n, m, t: n),
}  # fmt: skip


@pytest.mark.parametrize("name", KNOWN)
def test_known_storage_is_enough_and_nothing_waits(name, stand_in):
    loop, passes = KNOWN[name]
    op = op_with(f"{loop} {STEP}", block=4)

    @settings(max_examples=15, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 33), st.integers(0, 9))
    def check(n, m):
        strict_cupy.host_reads.clear()
        found = slopes(op, stand_in, range(4), n, m)
        assert not strict_cupy.host_reads
        assert_close(found, 1.01 ** np.array([passes(n, m, t) for t in range(4)]))

    check()


def test_a_warps_stores_coalesce(stand_in):
    op = op_with(f"for (int j = 0; j < n; j++) {STEP}", grid=2, block=64)
    assert_close(slopes(op, stand_in, [0] * 128, n=3), np.full(128, 1.01**3))
    lines = defaultdict(lambda: defaultdict(list))
    for position, thread, address in interpreted_gpu.launches[-1].log.stores:
        lines[position, thread.warp][thread].append(address // 128)
    together = [[*zip(*by_thread.values(), strict=True)] for by_thread in lines.values()]
    touched = [len(set(step)) for steps in together for step in steps]
    assert touched.count(1) == 4 * 3 * 2  # warps, passes, and the words of a double
    assert max(touched) <= 3  # the gradient's doubles


@pytest.mark.parametrize(("grid", "block"), [(7, 40), ((3, 2, 2), (4, 3)), ((1, 9), 32)])
def test_blocks_run_in_waves_within_the_budget(grid, block, cupy, monkeypatch):
    monkeypatch.setenv(BUDGET, "1")
    op = op_with(f"for (int j = 0; j < n && j < steps[i]; j++) {STEP}", grid, block)
    steps = np.arange(np.prod(grid) * np.prod(block)) % 5
    assert_close(slopes(op, cupy, steps, n=200), 1.01**steps)
    if cupy.ndarray is strict_cupy.ndarray:
        sizes = [np.prod(launch.grid) for launch in interpreted_gpu.launches]
        assert len(sizes) > 1
        assert sum(sizes) == np.prod(grid)


@given(st.tuples(*[st.integers(1, 6)] * 3), st.integers(1, 300))
def test_waves_cover_the_grid_once(grid, most):
    seen = np.zeros(grid, int)
    for first, sizes in storage.waves(grid, most):
        seen[tuple(slice(at, at + size) for at, size in zip(first, sizes, strict=True))] += 1
        assert np.prod(sizes) <= most
    assert (seen == 1).all()


UNKNOWN = f"for (int j = 0; j < steps[i]; j++) {STEP}"


def test_storage_grows_and_no_gradient_is_counted_twice(cupy):
    op, steps = op_with(UNKNOWN, grid=2), np.where(np.arange(64) == 40, 700, 3)
    assert_close(slopes(op, cupy, steps), 1.01**steps, 1e-9)
    if cupy.ndarray is strict_cupy.ndarray:
        assert len(interpreted_gpu.launches) > 1
        interpreted_gpu.launches.clear()
        slopes(op, cupy, steps)
        assert len(interpreted_gpu.launches) == 1  # it has remembered


@pytest.mark.not_mirrored("it is too large")
def test_the_same_on_the_cpus_cores():
    op, steps = op_with(f"a *= x[0]; {UNKNOWN}", grid=128), np.full(4096, 2)
    steps[[100, 4000]] = 9000, 60_000
    x = torch.ones(4096, dtype=torch.float64, requires_grad=True)
    op(x, torch.tensor(steps, dtype=torch.int32), n=0, m=0).backward(torch.tensor(1.01**-steps))
    assert_close(x.grad, np.where(np.arange(4096), 1, 4097), 1e-6)


MEETINGS = {
    "barrier": "__shared__ int s[64]; s[t] = i + 1; __syncthreads(); a *= x[s[t ^ 33] - 1];",
    "shuffle": "a *= x[__shfl_xor_sync(~0u, i, 1)];",
}


@pytest.mark.parametrize("meeting", MEETINGS)
def test_threads_stop_with_the_one_whose_storage_ran_out(meeting, cupy):
    """Otherwise they would read at an index that it never gave them."""
    op, steps = op_with(UNKNOWN + MEETINGS[meeting], block=64), np.where(np.arange(64) == 5, 200, 1)
    assert_close(slopes(op, cupy, steps), 1.01**steps + 1)


def test_too_much_is_a_memory_error_and_the_op_then_works(cupy, monkeypatch):
    monkeypatch.setenv(BUDGET, "1")
    # A loop of known length takes checkpoints, so it must be far longer not to fit.
    for body, n in (UNKNOWN, 10**6), (f"for (int j = 0; j < n; j++) {STEP}", 10**8):
        op = op_with(body)
        with pytest.raises(MemoryError, match=f"does not fit in 1 MB.*raise {BUDGET}"):
            slopes(op, cupy, [n] * 32, n=n)
        assert_close(slopes(op, cupy, [2] * 32, n=2), np.full(32, 1.01**2))


@pytest.mark.parametrize("value", ["lots", "0", "-5", "1.5"])
def test_a_bad_budget_is_named(value, cupy, monkeypatch):
    monkeypatch.setenv(BUDGET, value)
    with pytest.raises(adbridge.ArgumentError, match=f"k: {BUDGET} is '{value}'. Set it to"):
        slopes(op_with(UNKNOWN), cupy, [1] * 32)


def test_only_known_storage_can_be_captured_in_a_graph(stand_in):
    stream = stand_in.cuda.get_current_stream()
    stream.capturing = True
    found = slopes(op_with(f"for (int j = 0; j < n; j++) {STEP}"), stand_in, [0] * 32, n=2)
    with pytest.raises(adbridge.ArgumentError, match="cannot be captured in a CUDA graph"):
        slopes(op_with(UNKNOWN), stand_in, [1] * 32)
    stream.capturing = False
    assert_close(found, np.full(32, 1.01**2))


def test_a_local_array_of_variable_length(cupy):
    body = """double own[n]; short order[n]; double other[3] = {a, a, a};
    for (int j = 0; j < n; j++) own[j] = a * (j + 1), order[j] = n - 1 - j;
    const double* chosen = steps[i] ? own : other;
    a = chosen[order[n - 2]] * own[order[0]];"""
    op, steps = op_with(body, block=4), [1, 0, 1, 0]
    for xp in cupy, np:
        assert_close(op(xp.ones(4), xp.array(np.int32(steps)), n=5, m=0), np.array([10, 5, 10, 5]))
        assert_close(slopes(op, xp, steps, n=5), np.array([20, 10, 20, 10]))
