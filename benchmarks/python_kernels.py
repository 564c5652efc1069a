"""Kernels written in Python, beside the same in CUDA C++: the value and all gradients."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from cupyx import jit
from numba import cuda, float32

import adbridge
import simulation
from harness import Contest, Peer, Run, random

TILE, WIDTH = 16, 256
SOURCE = """
__global__ void product(const float* a, const float* b, float* c, int n) {
  __shared__ float left[16][16], right[16][16];
  const int tx = threadIdx.x, ty = threadIdx.y;
  const int col = blockIdx.x * 16 + tx, row = blockIdx.y * 16 + ty;
  float total = 0;
  for (int start = 0; start < n; start += 16) {
    left[ty][tx] = a[row * n + start + tx], right[ty][tx] = b[(start + ty) * n + col];
    __syncthreads();
    for (int k = 0; k < 16; k++) total += left[ty][k] * right[k][tx];
    __syncthreads();
  }
  c[row * n + col] = total;
}
__global__ void normalise(const float* x, float* y, int n) {
  const int row = blockIdx.x, lane = threadIdx.x;
  float total = 0;
  for (int i = lane; i < n; i += 32) total += x[row * n + i] * x[row * n + i];
  for (int by = 16; by > 0; by /= 2) total += __shfl_xor_sync(~0u, total, by);
  for (int i = lane; i < n; i += 32) y[row * n + i] = x[row * n + i] / sqrtf(total);
}
__global__ void density(const float* p, float* y, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float total = 0;
  for (int j = 0; j < n; j++) {
    const float dx = p[2 * i] - p[2 * j], dy = p[2 * i + 1] - p[2 * j + 1];
    total += expf(-(dx * dx + dy * dy));
  }
  y[i] = total;
}"""


@cuda.jit
def wave(now: Any, before: Any, c: Any, y: Any) -> None:
    j, i = cuda.grid(2)
    rows, columns = now.shape
    if i >= rows or j >= columns:
        return
    laplacian = float32(-4) * now[i, j]
    if j > 0:
        laplacian += now[i, j - 1]
    if j + 1 < columns:
        laplacian += now[i, j + 1]
    if i > 0:
        laplacian += now[i - 1, j]
    if i + 1 < rows:
        laplacian += now[i + 1, j]
    y[i, j] = float32(2) * now[i, j] - before[i, j] + c[i, j] * c[i, j] * laplacian


@cuda.jit
def product(a: Any, b: Any, y: Any) -> None:
    left = cuda.shared.array((TILE, TILE), float32)
    right = cuda.shared.array((TILE, TILE), float32)
    col, row = cuda.grid(2)
    tx, ty, total = cuda.threadIdx.x, cuda.threadIdx.y, float32(0)
    for start in range(0, a.shape[1], TILE):
        left[ty, tx], right[ty, tx] = a[row, start + tx], b[start + ty, col]
        cuda.syncthreads()
        for k in range(TILE):
            total += left[ty, k] * right[k, tx]
        cuda.syncthreads()
    y[row, col] = total


@cuda.jit
def normalise(x: Any, y: Any) -> None:
    row, lane, total, by = cuda.blockIdx.x, cuda.threadIdx.x, float32(0), 16
    for i in range(lane, x.shape[1], 32):
        total += x[row, i] * x[row, i]
    while by > 0:
        total += cuda.shfl_xor_sync(0xFFFFFFFF, total, by)
        by //= 2
    for i in range(lane, x.shape[1], 32):
        y[row, i] = x[row, i] / math.sqrt(total)


@cuda.jit
def density(p: Any, y: Any) -> None:
    i, total = cuda.grid(1), float32(0)
    if i < len(p):
        for j in range(len(p)):
            dx, dy = p[i, 0] - p[j, 0], p[i, 1] - p[j, 1]
            total += math.exp(-(dx * dx + dy * dy))
        y[i] = total


with warnings.catch_warnings(action="ignore", category=FutureWarning):

    @jit.rawkernel()
    def wave_for_cupy(now: Any, before: Any, c: Any, y: Any) -> None:
        j, i = jit.grid(2)
        rows, columns = now.shape
        if i >= rows or j >= columns:
            return
        laplacian = -4 * now[i, j]
        if j > 0:
            laplacian += now[i, j - 1]
        if j + 1 < columns:
            laplacian += now[i, j + 1]
        if i > 0:
            laplacian += now[i - 1, j]
        if i + 1 < rows:
            laplacian += now[i + 1, j]
        y[i, j] = 2 * now[i, j] - before[i, j] + c[i, j] * c[i, j] * laplacian


def _run(op: adbridge.Op, arrays: list[Any]) -> Run:
    tensors = [torch.from_numpy(x).requires_grad_() for x in arrays]
    return lambda: (y := op(*tensors), *torch.autograd.grad(y, tensors, y.detach()))


def pairs(scale: float) -> Iterator[tuple[str, adbridge.Op, adbridge.Op, list[Any]]]:
    """Each kernel's title, its ops from Python and from CUDA C++, and its inputs."""
    n, side = 32 * math.ceil(32 * scale), TILE * math.ceil(TILE * scale)
    stencil = {"grid": (n // 32, n // 8), "block": (32, 8), "out": lambda x, *_: x}
    for name, f in ("Numba", wave), ("cupyx.jit", wave_for_cupy):
        own = adbridge.python_kernel(f, inputs=("now", "before", "c"), outputs="y", **stencil)  # type: ignore[arg-type]
        yield f"A step of a wave, in {name}", own, simulation.kernel, random("cpu", *[(n, n)] * 3)
    tiles = {"grid": (side // TILE,) * 2, "block": (TILE, TILE)}
    points = {"grid": n // 16, "block": 32, "out": lambda p: adbridge.Spec(2 * n, p.dtype)}
    cases: list[tuple[str, Any, list[str], list[Any], dict[str, Any]]] = [
        ("A product in tiles", product, ["a", "b"], [(side, side)] * 2, tiles),
        ("A norm by warps", normalise, ["x"], [(4 * n, WIDTH)], {"grid": 4 * n, "block": 32}),
        ("All pairs", density, ["p"], [(2 * n, 2)], points),
    ]
    for title, f, inputs, shapes, options in cases:
        options, size = {"out": lambda x, *_: x} | options, shapes[0][f is not density]
        own = adbridge.python_kernel(f, inputs=inputs, outputs="y", **options)
        theirs = adbridge.cuda_kernel(SOURCE, f.__name__, values={"n": size}, **options)
        yield f"{title}, in Numba", own, theirs, random("cpu", *shapes)


def contests(scale: float, device: str) -> Iterator[Contest]:
    for title, own, theirs, arrays in pairs(scale):
        yield Contest(title, _run(own, arrays), [Peer("CUDA C++", _run(theirs, arrays), 1.2)], 1e-4)
