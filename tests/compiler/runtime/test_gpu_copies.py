"""On a GPU a pullback reads an input and not its copy, and spares shared memory its atomics."""

import re

import numpy as np
import pytest
import torch

import adbridge
import interpreted_gpu
from adbridge._ops.op import definition_of
from adbridge.compiler._ops.modes import PULLBACK
from cuda_ops import op_from
from forcing import as_if_large
from frameworks import HAS_GPU, assert_close
from referee import random

pytestmark = [pytest.mark.slow, pytest.mark.not_mirrored("they are a GPU's launches already")]
T = torch.arange(64)
START = "const int t = threadIdx.y * blockDim.x + threadIdx.x, i = blockIdx.x * 32 + t;"
TILES = """__shared__ double2 s[32]; double sum = 0;
for (int start = 0; start < n; start += 32) {
  if (TEST) s[31 - t] = {x[start + t], x[start + t + 64]};
  __syncthreads();
  for (int j = 0; j < 32; j++) sum += s[j].y * cos(s[j].x - i);
  __syncthreads();
}
y[i] = sum;"""


def of_tiles(x, read):
    return (x[read + 64] * (x[read] - T[:, None]).cos()).sum(1)


WITHOUT_ATOMICS = {
    """__shared__ double s[68]; s[t + 2] = x[i + 2];
    if (t < 2) s[t] = x[i], s[t + 66] = x[i + 66];
    __syncthreads(); y[i] = s[t] * s[t + 2] - sin(s[t + 4]);""": lambda x: (
        x[T] * x[T + 2] - x[T + 4].sin()
    ),
    """__shared__ double s[10][7];
    for (int j = t; j < 60; j += 32) s[j % 10][j / 10] = x[j / 10 * 20 + blockIdx.x * 8 + j % 10];
    __syncthreads(); double sum = 0;
    for (int r = 0; r < 3; r++) sum += sin(s[threadIdx.x + r][threadIdx.y + 2 - r]);
    y[i] = sum;""": lambda x: sum(
        x[(T % 32 // 8 + 2 - r) * 20 + T // 32 * 8 + T % 8 + r].sin() for r in range(3)
    ),
    TILES.replace("TEST", "true"): lambda x: of_tiles(x, T),
    """if (blockIdx.x) return; double before, here = x[t];
    for (int at = t; at < n; at += 32)
      before = here, here = x[at + 32], y[at] = before * here * x[at + 1];""": lambda x: (
        x[T] * x[T + 32] * x[T + 1]
    ),
}
WITHOUT_SHARED_ATOMICS = {
    """__shared__ double s[32]; s[t] = sin(x[i]);
    for (int by = 1; by < 32; by *= 2) {
      __syncthreads(); const double earlier = t >= by ? s[t - by] : 1;
      __syncthreads(); s[t] *= earlier;
    }
    y[i] = s[t];""": lambda x: x[T].sin().view(2, 32).cumprod(1).flatten(),
}
WITH_ATOMICS = {
    TILES.replace("TEST", "start + t < n - 8"): lambda x: of_tiles(
        x, torch.where(T < 56, T, T - 32)
    ),
    """__shared__ double s[32]; s[t] = sin(x[i]); __syncthreads(); y[i] = s[t / 2] * t;""": (
        lambda x: x[T // 32 * 32 + T % 32 // 2].sin() * (T % 32)
    ),
}
CASES = WITHOUT_ATOMICS | WITHOUT_SHARED_ATOMICS | WITH_ATOMICS


@pytest.mark.parametrize("code", CASES, ids=range(len(CASES)))
def test_the_gradient_and_its_atomics(code, cupy):
    source = f"__global__ void k(const double* x, double* y, int n) {{ {START} {code} }}"
    options = {"values": {"n": 64}, "grid": 2, "block": (8, 4)}
    options |= (
        {"grid": 1, "block": 64} if "s[68]" in code else {}
    )  # one warp would run in lock step
    op = op_from(source, out=lambda x: adbridge.Spec(64, np.float64), **options)
    x, g = random(130), random(64, seed=1)
    with as_if_large():
        found = op.vjp_op(cupy.array(x.numpy()), cupy.array(g.numpy())).get()
    assert_close(found, torch.func.vjp(CASES[code], x)[1](g)[0].numpy())
    if not HAS_GPU:
        logs = [launch.log.atomics for launch in interpreted_gpu.launches]
        assert any(log["shared"] for log in logs) == (code in WITH_ATOMICS)
        assert code not in WITHOUT_ATOMICS or not any(log["global"] for log in logs)


def test_a_grid_stride_loop_runs_its_inner_sum_again():
    op = op_from(
        """__global__ void k(const double* x, double* y, int rows, int n) {
      for (int row = threadIdx.x; row < rows; row += blockDim.x) {
        double sum = 0;
        for (int j = -n; j <= n; j++) sum += x[row * 5 + j + n];
        y[row] = sin(sum);
      } }""",
        out=lambda x: adbridge.Spec(20, np.float64),
        values={"rows": 20, "n": 2},
    )
    x, g = random(20, 5).numpy(), random(20, seed=1).numpy()
    assert_close(op.vjp_op(x, g), (np.cos(x.sum(1)) * g)[:, None] + 0 * x)
    assert "it saves: nothing" in adbridge.explain(op, x)
    assert "scratch" not in adbridge.compiler.pullback_source(op, x)


def test_attention_with_its_sums_in_a_local_array_needs_no_tape(cupy):
    op = op_from(
        """__global__ void k(const double* x, double* y, int n) {
      double query[3], sums[3] = {}, top = -INFINITY, total = 0;
      for (int d = 0; d < 3; d++) query[d] = x[threadIdx.x * 3 + d];
      for (int j = 0; j < n; j++) {
        double score = 0;
        for (int d = 0; d < 3; d++) score += query[d] * x[j * 3 + d];
        const double next = fmax(top, score), shrink = exp(top - next), weight = exp(score - next);
        for (int d = 0; d < 3; d++) sums[d] = sums[d] * shrink + weight * x[j * 3 + d];
        total = total * shrink + weight, top = next;
      }
      for (int d = 0; d < 3; d++) y[threadIdx.x * 3 + d] = sums[d] / total; }""",
        values={"n": 8},
    )
    x, g = random(8, 3), random(8, 3, seed=1)
    found = op.vjp_op(cupy.array(x.numpy()), cupy.array(g.numpy())).get()
    assert_close(found, torch.func.vjp(lambda x: (x @ x.T).softmax(1) @ x, x)[1](g)[0].numpy())
    assert "scratch" not in adbridge.compiler.pullback_source(op, x.numpy())


def test_a_forward_sweep_that_only_waits_is_left_out(cupy):
    """The kernel is linear, so its pullback needs none of its values."""
    op = op_from(
        """__global__ void k(const double* x, double* y, int n) {
      __shared__ double s[64]; const int t = threadIdx.x;
      s[t] = 2 * x[t];
      for (int pass = 0; pass < n; pass++) {
        __syncthreads(); const double next = s[(t + 1) % 64];
        __syncthreads(); s[t] += next;
      }
      y[t] = s[t]; }""",
        values={"n": 2},
        block=64,
    )
    x, g = random(64).numpy(), random(64, seed=1).numpy()
    expected = 2 * (g + 2 * np.roll(g, 1) + np.roll(g, 2))
    assert_close(op.vjp_op(x, g), expected)
    assert_close(op.vjp_op(cupy.array(x), cupy.array(g)).get(), expected)
    planned = definition_of(op).implementation.invocation([x], {}).gpu_plan(PULLBACK, 90)
    assert len(re.findall(r"\b(?:for \(|do \{)", planned.plan.code.source.split("Slots {")[1])) == 1
