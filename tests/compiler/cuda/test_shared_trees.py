"""Trees in shared memory that are raised to a block's reductions, and some that must not be."""

from random import Random

import numpy as np
import pytest
import torch

import adbridge
from forcing import as_if_large, in_segments
from frameworks import assert_close
from printed import printed_pullback
from referee import agrees, random, rows_kernel

pytestmark = pytest.mark.slow
BEFORE = """#define SYNC __syncthreads()
#define START __shared__ T s[128]; s[t] = r; SYNC
#define HALVING for (int by = blockDim.x / 2; by; by /= 2)"""
SIZE = 64
T = torch.arange(SIZE)


def everywhere(name):
    return lambda x: getattr(x, name)().expand(SIZE)


def first_only(x):
    return x.sum() * (T == 0)


RAISED = {
    "START; HALVING { if (t < by) s[t] += s[t + by]; SYNC; } r = s[0]": everywhere("sum"),
    """START; for (int by = 1; by < blockDim.x; by *= 2) {
      if (t % (2 * by) == 0) s[t] = fmax(s[t + by], s[t]); SYNC; } r = s[0]""": everywhere("amax"),
    """START; HALVING { if (t < by) s[t] = r = r + s[t + by]; SYNC; }
    if (t) return""": first_only,
    """START; if (t < 32) { volatile T* w = s;
      w[t] += w[t + 32]; w[t] += w[t + 16]; w[t] += w[t + 8];
      w[t] += w[t + 4]; w[t] += w[t + 2]; w[t] += w[t + 1]; }
    SYNC; r = s[0]""": everywhere("sum"),
    """START; for (int by = 1; by < 64; by *= 2) { r = fmin(r, s[t ^ by]); SYNC; s[t] = r; SYNC; }
    """: everywhere("amin"),
    """__shared__ T s[64]; for (int row = 1; row < n / 16; row++) {
      SYNC; s[t] = sin(r) / 8; SYNC;
      HALVING { if (t < by) s[t] += s[t + by]; SYNC; }
      r = r * s[0]; }""": lambda x: [x := x * x.sin().sum() / 8 for _ in range(3)][-1],
}
NOT_RAISED = {
    "START; HALVING { if (t < by) s[t] += s[t + by]; SYNC; } r = s[0] * s[1]": lambda x: (
        x.sum() * x[1::2].sum()
    ).expand(SIZE),
    """START; HALVING { if (t < by && t + by < n - 1) s[t] += s[t + by]; SYNC; }
    r = s[0]""": lambda x: x[:-1].sum().expand(SIZE),
    """START; HALVING { if (t < by) s[t] += s[t + by]; SYNC; }
    if (t == n - 60) s[0] = r; SYNC; r = s[0]""": lambda x: x[4].expand(SIZE),
    """START; HALVING { if (t < by && by > 1) s[t] += s[t + by]; SYNC; }
    r = s[0] + s[0]""": lambda x: 2 * x[::2].sum().expand(SIZE),
    """START; if (n > 8) s[t] = 2 * r; SYNC;
    HALVING { if (t < by) s[t] += s[t + by]; SYNC; } r = s[0] / 2""": everywhere("sum"),
}


def is_raised(op, x):
    return "The block must be" in adbridge.compiler.pullback_source(op, x)


@pytest.mark.parametrize("code", RAISED | NOT_RAISED)
def test_a_tree_has_its_derivatives(code, device):
    op, x = rows_kernel([f"r = v * v * v; {code}"], BEFORE, block=SIZE), random(SIZE)
    reference, only = (RAISED | NOT_RAISED)[code], ["pullback", "Hessian"]
    with as_if_large():
        agrees(op, lambda x: reference(x**3)[None], x, device=device, only=only)
    assert is_raised(op, x) == (code in RAISED)


def test_a_tree_in_a_loop_with_checkpoints():
    code, reference = [*RAISED.items()][-1]
    op = rows_kernel([f"r = v; {code}"], BEFORE, block=SIZE)
    with as_if_large(), in_segments(2):
        agrees(op, lambda x: reference(x)[None], random(SIZE), only=["pullback"])


def test_a_tree_is_raised_only_for_the_blocks_that_it_sums():
    code = (
        "r = v * v; START; for (int by = 32; by; by /= 2) { if (t < by) s[t] += s[t + by]; SYNC; }"
    )
    for size in 64, 128:
        op, x = rows_kernel([f"{code} r = s[0]"], BEFORE, block=size), random(size)
        with as_if_large():
            agrees(op, lambda x: (x[:64] ** 2).sum() + 0 * x[None], x, only=["pullback"])
        assert is_raised(op, x) == (size == 64)


def test_the_printed_pullback_runs_and_shares_ties_evenly():
    op = rows_kernel([f"r = v; {[*RAISED][1]}"], BEFORE, block=SIZE)
    x, y = np.isin(T, [0, 1, 40]).astype(float), np.ones((1, SIZE))
    assert_close(printed_pullback(op, {"x": x, "y": 0 * y}, {"y": y}, x)["x"], x * SIZE / 3)
    text = adbridge.compiler.pullback_source(op, x).partition("__global__")[2]
    assert "block_max<64>" in text
    assert "__shared__" not in text


def random_tree(rng):
    """Its code and its reference. Most come near to a reduction, and miss it in one way."""
    name, combine = rng.choice([("add", torch.add), ("fmax", torch.fmax), ("fmin", torch.fmin)])
    offsets = [32, 16, 8, 4, 2, 1]
    offsets = rng.choice([offsets] * 4 + [offsets[1:], offsets[::-1], [*offsets, 1]])
    less, reader = rng.choice([0, 0, 0, 1]), rng.choice([0, 0, 0, 1])
    step = "if (t < {0} - {1} * ({0} > 8)) s[t] = {2}(s[t], s[t + {0}]); SYNC"
    code = ["START", *(step.format(by, less, name) for by in offsets), f"r = s[{reader}]"]

    def reference(x):
        for by in offsets:
            x = torch.where(by - less * (by > 8) > T, combine(x, x.roll(-by)), x)
        return x[reader].expand(SIZE)

    return "; ".join(code), reference


def test_random_trees():
    rng, x = Random(0), random(SIZE)
    trees = [random_tree(rng) for _ in range(12)]
    before = f"{BEFORE}\n__device__ double add(double a, double b) {{ return a + b; }}"
    rows = [f"r = v * {n + 1}; {code}" for n, (code, _) in enumerate(trees)]
    op = rows_kernel(rows, before, block=SIZE)

    def reference(x):
        return torch.stack([f(x * (n + 1)) for n, (_, f) in enumerate(trees)])

    with as_if_large():
        agrees(op, reference, x, only=["pullback"])
    text = adbridge.compiler.pullback_source(op, x).partition("__global__")[2]
    assert all(word in text for word in ("block_sum<", "block_m", "__shared__"))
