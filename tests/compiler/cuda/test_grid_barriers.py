"""Cooperative launches: `grid.sync()`."""

from contextlib import nullcontext
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from torch.nn.functional import pad

import adbridge
import interpreted_gpu
import strict_cupy
from adbridge import ArgumentError, RaceError, Spec
from adbridge.compiler._runtime import gpu
from cuda_ops import op_from
from forcing import as_if_large
from frameworks import as_tuple, assert_close
from referee import agrees, random

pytestmark = pytest.mark.slow
SOLVERS = Path(__file__).with_name("solvers.cu")


def heat(block=32):
    return adbridge.cuda_kernel(
        SOLVERS,
        "heat",
        inout="u",
        out=lambda u, rate: (u, u),
        values=lambda u, rate: {"n": u.size},
        grid=lambda u, rate: -(-u.size // block),
        block=block,
    )


def heat_in_torch(u, rate, steps):
    before = u
    for _ in range(steps):
        before, u = u, u + rate * torch.tanh(pad(u, (1, 0))[:-1] - 2 * u + pad(u, (0, 1))[1:])
    return u, before


def mirror(grid):
    return adbridge.cuda_kernel(
        SOLVERS,
        "mirror",
        out=lambda x: Spec((4, x.size), x.dtype),
        values=lambda x: {"n": x.size, "steps": 4},
        grid=grid,
        block=32,
    )


def mirror_in_torch(x):
    rows = [x]
    for _ in range(3):
        rows.append(rows[-1].flip(0).sin() * rows[-1][0] + x)
    return torch.stack(rows)


def power():
    return adbridge.cuda_kernel(
        SOLVERS,
        "power",
        out=lambda a: (Spec(a.shape[0], a.dtype),) * 2 + (Spec(20, a.dtype),),
        values=lambda a: {"n": a.shape[0], "most": 20},
        grid=3,
        block=8,
    )


def power_in_torch(a):
    v, norms = torch.ones_like(a[0]), []
    while len(norms) < 2 or abs(norms[-1] - norms[-2]) >= 1e-3 * norms[-1]:
        norms.append((w := a @ v) @ w)
        v = w * norms[-1].rsqrt()
    assert 2 < len(norms) < 20
    return v, w, pad(torch.stack(norms), (0, 20 - len(norms)))


def tiles():
    return adbridge.cuda_kernel(
        SOLVERS, "tiles", out=lambda x: (x, Spec((2, 3), x.dtype)), grid=3, block=32
    )


def tiles_in_torch(x):
    totals = []
    for _ in range(2):
        rows = [*x]
        for b in range(3):
            for _ in range(b):
                rows[b] = rows[b].roll(-1).sin()
        totals.append(((x := torch.stack(rows)) ** 2).sum(1))
        x = x * totals[-1].roll(-1).cos()[:, None]
    return x, torch.stack(totals)


CASES = {
    "heat": (heat, lambda u, r: heat_in_torch(u, r, 4), [random(70), random(70, seed=1) / 4]),
    "mirror": (lambda: mirror(2), mirror_in_torch, [random(150, dtype=torch.float32)]),
    "power": (power, power_in_torch, [random(20, 20) + 0.7]),
    "tiles": (tiles, tiles_in_torch, [random(3, 32)]),
}


@pytest.mark.parametrize("in_lanes", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_solver_has_every_derivative(name, in_lanes, device):
    make, reference, args = CASES[name]
    only = ["value", "pullback"] if in_lanes else None if name == "mirror" else ["value", "Hessian"]
    with as_if_large() if in_lanes else nullcontext():
        static = {"steps": 4} if name == "heat" else {}
        agrees(make(), reference, *args, device=device, only=only, **static)


def test_a_large_grid_is_shared_among_the_cores():
    u, rate = random(20_000).requires_grad_(), (random(20_000, seed=1) / 4).requires_grad_()
    found, expected = heat(128)(u, rate, steps=50)[0], heat_in_torch(u, rate, 50)[0]
    assert_close(found, expected)
    gradients = [torch.autograd.grad(y.sin().sum(), (u, rate)) for y in (found, expected)]
    for a, b in zip(*gradients, strict=True):
        assert_close(a, b, 1e-7)


def test_under_jit_and_vmap():
    x = random(3, 150, dtype=torch.float32)
    found = jax.jit(jax.vmap(jax.grad(lambda x: mirror(2)(x).sum())))(x.numpy())
    expected = torch.vmap(torch.func.grad(lambda x: mirror_in_torch(x).sum()))(x)
    assert_close(np.asarray(found), expected.numpy(), 1e-4)


def test_a_bare_launch_on_tensors():
    u, rate = random(70).requires_grad_(), random(70, seed=1) / 4
    y = u.clone()
    adbridge.kernel(SOLVERS, "heat")(y, rate, torch.zeros_like(rate), 70, 4, grid=3, block=32)
    expected = heat_in_torch(u, rate, 4)[0]
    assert_close(*(torch.autograd.grad(v.sin().sum(), u)[0] for v in (y, expected)))


def test_the_printed_pullback_runs():
    x = random(150, dtype=torch.float32)
    text = adbridge.compiler.pullback_source(mirror(2), x)
    assert "The launch must be a cooperative one" in text
    d_x, rows, scratch = np.zeros(150, "f"), np.zeros((4, 150), "f"), np.zeros(64 * 4096, "b")
    pullback = adbridge.kernel(text, "mirror_pullback", checked=False)
    pullback(x.numpy(), d_x, rows, rows + 1, 150, 4, scratch, 4096, grid=2, block=32)
    assert_close(d_x, torch.func.grad(lambda x: mirror_in_torch(x).sum())(x).numpy(), 1e-4)


@pytest.mark.parametrize("checked", [None, True])
def test_a_missing_barrier_is_a_race(checked):
    source = SOLVERS.read_text().replace("cg::sync(grid);", "if (step < 3) cg::sync(grid);")
    kernel, rows = adbridge.kernel(source, "mirror", checked=checked), np.zeros((4, 64), "f")
    kernel(np.ones(64, "f"), rows, 64, 3, grid=2, block=32)
    with pytest.raises(RaceError, match=r"source\.cu:\d+.*of 'rows'"):
        kernel(np.ones(64, "f"), rows, 64, 4, grid=2, block=32)


@pytest.mark.parametrize("n", [70, 20_000])
def test_a_block_that_never_comes_is_named_and_nothing_is_lost(n):
    u, spare, blocks = np.ones(n), np.zeros(n), -(-n // 128)
    with pytest.raises(RaceError, match=rf"block {blocks} has ended while others wait in grid"):
        adbridge.kernel(SOLVERS, "heat")(u, u + 0, spare, n, 4, grid=blocks + 1, block=128)
    assert (u == 1).all()
    assert not spare.any()


def test_more_blocks_than_any_gpu_holds_are_refused():
    with pytest.raises(ArgumentError, match=r"mirror: it synchronises.*At most 8,192.*9,000"):
        mirror(9000)(np.ones(150, "f"))


def test_a_gpu_refuses_what_it_cannot_hold(monkeypatch):
    """CuPy would launch fewer blocks, and the storage cannot be shared out in waves."""
    cupy = strict_cupy.install(monkeypatch)
    x = cupy.ones(150, "f")
    with pytest.raises(ArgumentError, match="At most 256 of this size"):
        mirror(257)(x)
    monkeypatch.setenv("ADBRIDGE_GPU_HEAP_MB", "1")
    with pytest.raises(MemoryError, match="its grid's loops store does not fit in 1 MB"):
        heat().vjp_op(*[cupy.ones(70)] * 4, steps=10**4)


@pytest.mark.not_mirrored("it runs in the interpreter itself")
def test_on_a_gpu_a_block_that_runs_out_of_storage_leaves_none_waiting(monkeypatch):
    cupy, x = strict_cupy.install(monkeypatch), random(3, 32)
    monkeypatch.setattr(gpu, "_FIRST_GUESS", 16)
    seeds = random(3, 32, seed=1), random(2, 3)
    (found,) = as_tuple(tiles().vjp_op(*(cupy.array(y.numpy()) for y in (x, *seeds))))
    assert len(interpreted_gpu.launches) > 1
    assert_close(found.get(), torch.func.vjp(tiles_in_torch, x)[1](seeds)[0].numpy())


def test_a_barrier_that_is_never_reached_limits_nothing():
    source = """__global__ void k(const double* x, double* y) {
      if (sizeof *x == 4) cooperative_groups::this_grid().sync();
      if (!blockIdx.x) *y = 2 * *x;
    }"""
    assert op_from(source, grid=9000, block=1)(np.ones(1)) == 2
