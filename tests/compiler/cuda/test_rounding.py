"""An expression that decides a branch or an index rounds alike wherever it is computed."""

import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import adbridge
from forcing import as_if_large
from frameworks import assert_close
from referee import agrees, random, rows_kernel
from small_kernels import kernel
from triton_kernels import op_from

pytestmark = pytest.mark.slow
COUNT = 32
SCORES = {
    "v * x[j] + x[n - 1 - j]": lambda product, other: product + other,
    "x[n - 1 - j] - v * x[j]": lambda product, other: other - product,
    "-(v * x[j]) - x[n - 1 - j]": lambda product, other: -product - other,
}


def at_the_best(score, x):
    """The sine of the product that has the best score."""
    products = x[:, None] * x
    return products.sin().gather(1, score(products, x.flip(0)).argmax(1)[:, None])[:, 0]


@pytest.mark.parametrize("test", ["{} == best[t]", "!({} < best[t])"])
def test_a_second_pass_finds_the_maximum_of_the_first(test, device):
    """Only the second pass has another use for the product."""
    rows = [
        f"""best[t] = -1e30f;
        for (int j = 0; j < n; j++) best[t] = fmaxf(best[t], {score});
        for (int j = 0; j < n; j++) if ({test.format(score)}) r += sinf(v * x[j])"""
        for score in SCORES
    ]
    op = rows_kernel(rows, start=f"__shared__ T best[{COUNT}];", dtype=torch.float32)
    agrees(
        op,
        lambda x: torch.stack([at_the_best(score, x) for score in SCORES.values()]),
        random(COUNT, dtype=torch.float32),
        device=device,
        only=["value", "pullback"],
    )


@triton.jit
def two_passes(x, y, n, N: tl.constexpr):
    own = tl.load(x + tl.arange(0, N))
    best, found = tl.full((N,), -1e30, tl.float32), tl.zeros((N,), tl.float32)
    for j in range(n):
        best = tl.maximum(best, own * tl.load(x + j) + tl.load(x + n - 1 - j))
    for j in range(n):
        product = own * tl.load(x + j)
        found += tl.where(product + tl.load(x + n - 1 - j) == best, tl.sin(product), 0)
    tl.store(y + tl.arange(0, N), found)


def test_the_same_in_triton(device):
    op = op_from(two_passes, values={"n": COUNT, "N": COUNT})
    x, only = random(COUNT, dtype=torch.float32), ["value", "pullback"]
    agrees(op, lambda x: at_the_best(torch.add, x), x, device=device, only=only)


@pytest.mark.not_mirrored("only the CPU has lanes")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_function_gives_one_lane_what_it_gives_all(dtype):
    """Each lane evaluates it for its own element. Then all do for the same one, and compare."""
    rows = [
        f"""best[t] = {f.format("v")}; __syncthreads();
        for (int j = 0; j < n; j++) r += {f.format("x[j]")} == best[j];
        __syncthreads()"""
        for f in ("exp({})", "tanh({})", "log(9 + {})", "sin({})", "pow(9 + {}, T(0.3))")
    ]
    op = rows_kernel(rows, start="__shared__ T best[256];", block=256, dtype=dtype)
    with as_if_large():
        assert op(x := random(256, dtype=dtype)).unique().tolist() == [256]
        assert re.search(r"forward: \d+ threads at a time", adbridge.explain(op, x))


def test_floats_that_are_compared_by_their_bits():
    """The scores are positive, so their bits sort as they do."""
    score = "__float_as_int(v * x[j] + (x[n - 1 - j] + 16))"
    row = f"""int best = 0;
        for (int j = 0; j < n; j++) best = max(best, {score});
        for (int j = 0; j < n; j++) if ({score} == best) r += sinf(v * x[j])"""
    x = random(COUNT, dtype=torch.float32)
    assert_close(rows_kernel([row], dtype=x.dtype)(x)[0], at_the_best(torch.add, x), 1e-5)


def test_an_index_is_taken_from_a_fused_sum_even_if_its_product_has_another_use():
    """In float32, 0.7 is a little less; and ten times that rounds to 7."""
    op = kernel("T p = x[i] * 10; y[i] = floorf(p - 7) + p;", dtype="float32")
    assert op(np.float32([0.7])).tolist() == [6]
