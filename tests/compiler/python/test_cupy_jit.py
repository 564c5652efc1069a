"""`cupyx.jit.rawkernel` functions, beside PyTorch's ops."""

import cupy
import numpy as np
import pytest
import torch
from cupyx import jit

import adbridge
from adbridge import ArgumentError, CompileError, OutOfBoundsError, Spec
from frameworks import assert_close
from referee import agrees, random

pytestmark = pytest.mark.slow


@jit.rawkernel(device=True)
def both(v):
    return cupy.tanh(v), v**2 + abs_of(v)


@jit.rawkernel(device=True)
def abs_of(v):
    return cupy.abs(v)


@jit.rawkernel()
def language(x, y, scale):
    i, j = jit.grid(2)
    rows, columns = x.shape
    if i < rows and j < columns:
        row = x[i]
        a, b = both(row[j])
        total = cupy.float64(0)
        for k in range(len(row) - 1, -1, -1):
            total += row[k] * (k // 2 + k % 3)
        y[i, j] = scale * max(a, b - 1) + total / x.size + cupy.arctan2(a, b)


@jit.rawkernel()
def sums(x, y):
    t = jit.threadIdx.x
    own = jit.shared_memory(cupy.float32, 2)
    v = x[jit.blockIdx.x, t] * x[jit.blockIdx.x, t]
    for by in jit.range(5, unroll=True):
        v += jit.shfl_down_sync(0xFFFFFFFF, v, cupy.uint32(16 >> by))
    if jit.laneid() == 0:
        own[t // 32] = v
    jit.syncthreads()
    if t == 0:
        jit.atomic_add(y, 0, own[0] * own[1])


@jit.rawkernel()
def libraries(x, y):
    grid = jit.cg.this_grid()
    reduce = jit.cub.WarpReduce[cupy.float32]
    room, i = jit.shared_memory(reduce.TempStorage, 1), jit.grid(1)
    total = reduce(room[0]).Sum(x[i])
    if jit.threadIdx.x == 0:
        y[jit.blockIdx.x] = total
    grid.sync()
    if i == 0:
        y[2] = y[0] * y[1]


@jit.rawkernel(mode="numpy")
def shifted(x, y, by):
    i = jit.grid(1)
    y[i] = cupy.sin(x[i + by])  # outside


@jit.rawkernel()
def untyped(x, y):
    y[0] = x[0]
    y[1] = [x[0]]  # untyped


def op_of(f, inputs="x", **options):
    options = {"out": lambda x, *_: x, "grid": 1, "block": 8} | options
    return adbridge.python_kernel(f, inputs=inputs.split(), outputs="y", **options)


def test_the_language(device):
    def reference(x, scale):
        a, b, k = x.tanh(), x**2 + x.abs(), torch.arange(5)
        total = (x * (k // 2 + k % 3)).sum(1, keepdim=True)
        return scale * a.maximum(b - 1) + total / x.numel() + a.atan2(b)

    op = op_of(language, "x scale", block=(4, 8))
    agrees(op, reference, random(3, 5), random(), device=device)


def test_shared_memory_shuffles_and_atomics(device):
    op = op_of(sums, out=lambda x: Spec(1, x.dtype), grid=3, block=64)
    x, only = random(3, 64, dtype=torch.float32), ["value", "pullback"]
    agrees(
        op,
        lambda x: (x * x).reshape(3, 2, 32).sum(2).prod(1).sum()[None],
        x,
        device=device,
        only=only,
    )


def test_cub_and_cooperative_groups():
    def reference(x):
        return torch.cat([totals := x.reshape(2, 32).sum(1), totals.prod()[None]])

    op = op_of(libraries, out=lambda x: Spec(3, x.dtype), grid=2, block=32)
    x = random(64, dtype=torch.float32)
    agrees(op, reference, x, only=["value", "pullback"])
    assert adbridge.compiler.warm(op, x, arch="sm_90", order=0)[0].startswith(b"\x7fELF")


def test_float16():
    x = random(8, dtype=torch.float16)
    agrees(op_of(shifted), torch.sin, x, by=0, only=["value", "pullback"])


def test_complex_arrays():
    x = torch.view_as_complex(random(8, 2)).requires_grad_()
    found = op_of(shifted)(x, by=0)
    assert_close(*(torch.autograd.grad(y.abs().sum(), x)[0] for y in (found, x.sin())))


def test_a_bare_launch_on_views():
    x, y = random(16).requires_grad_(), torch.zeros(8, 2, dtype=torch.float64)
    adbridge.kernel(shifted)(x[::2], y[:, 1], 0, grid=1, block=8)
    assert_close(y[:, 1], x[::2].sin())
    assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos() * (torch.arange(16) % 2 == 0))


def line_of(comment):
    with open(__file__) as file:
        number = next(n for n, line in enumerate(file, 1) if line.endswith(f"# {comment}\n"))
    return rf"test_cupy_jit\.py:{number}\b"


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: op_of(shifted)(x, by=1), OutOfBoundsError, f"{line_of('outside')}.*8 of 'x'"),
        (lambda x: op_of(untyped)(x), CompileError, f"{line_of('untyped')}: CuPy cannot"),
        (lambda x: op_of(both), ArgumentError, "both is a device function"),
        (lambda x: op_of(shifted)(x, by=(1, 2)), ArgumentError, "'by' must be an array or a n"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make(np.ones(8))
