"""Derivatives that are taken on whole tiles, and those that must be taken thread by thread."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import adbridge
from adbridge import Spec, tape
from cuda_ops import loaded_codes
from forcing import as_if_large, in_segments
from frameworks import assert_close
from printed import printed_pullback
from referee import agrees, random
from triton_kernels import op_from

pytestmark = pytest.mark.slow
PULLBACK = ["value", "pullback"]


@triton.jit
def product(a, b, y, length, M: tl.constexpr, N: tl.constexpr):
    rows, columns, inner = tl.arange(0, M), tl.arange(0, N), tl.arange(0, 16)
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, length, 16):
        left = tl.load(a + rows[:, None] * length + start + inner[None, :])
        right = tl.load(b + columns[:, None] * length + start + inner[None, :])
        total += tl.dot(left, tl.trans(right))
    tl.store(y + rows[:, None] * N + columns[None, :], total)


def product_op(**options):
    return op_from(
        product,
        inputs=("a", "b"),
        out=lambda a, b: Spec((a.shape[0], b.shape[0]), a.dtype),
        values=lambda a, b: {"length": a.shape[1], "M": a.shape[0], "N": b.shape[0]},
        **options,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_products_pullback_stores_nothing(dtype, device):
    op, a, b = product_op(), random(16, 32, dtype=dtype), random(32, 32, dtype=dtype, seed=1)
    with as_if_large():
        agrees(op, lambda a, b: a @ b.T, a, b, only=PULLBACK, device=device)
        text = adbridge.explain(op, a, b)
    assert "loop storage: none\n" in text
    assert "the pullback is derived on whole tiles" in text


def test_a_zero_cotangent_is_strong_in_a_product():
    a, b, seed = np.ones((3, 16, 16), "f")
    a[3, 5], b[7, 2], seed[3], seed[:, 7] = np.inf, np.nan, 0, 0
    da, db = tape.vjp(product_op(), a, b)[1](seed)
    assert_close(da, seed @ np.ones((16, 16)))
    assert_close(db, seed.T @ np.ones((16, 16)))


def test_the_printed_pullback_of_tiles_runs():
    a, b, seed = np.random.default_rng(0).normal(size=(3, 16, 16)).astype("f")
    found = printed_pullback(product_op(), {"a": a, "b": b, "y": 0 * seed}, {"y": seed}, a, b)
    assert_close(np.stack([found["a"], found["b"]]), [seed @ b, seed.T @ a], 1e-5)


@triton.jit
def largest(x, y, n):
    at, total = tl.arange(0, 64), tl.zeros((2,), tl.float32)
    for step in range(n):
        v = tl.load(x + at) * 1.1 + tl.load(x + 64 + step)
        total = tl.sin(total) + tl.max(tl.reshape(v, (2, 32)), 1)
    tl.store(y + tl.arange(0, 2), total)


def test_a_maximum_that_is_computed_again_keeps_its_winners():
    def reference(x):
        total = x.new_zeros(2)
        for step in range(3):
            total = total.sin() + (x[:64] * 1.1 + x[64 + step]).view(2, 32).amax(1)
        return total

    x = random(67, dtype=torch.float32)
    x[[0, 1, 20]] = 5  # which share evenly
    with as_if_large():
        agrees(op_from(largest, out=lambda x: Spec(2, x.dtype)), reference, x, n=3)


@triton.jit
def recurrence(x, y, n):
    at = tl.arange(0, 64)
    state = tl.load(x + at)
    for step in range(n):
        state = tl.sin(state * tl.load(x + (at + step) % 64)) + tl.sum(state) / 128
    tl.store(y + at, state)


def test_tiles_take_checkpoints(device):
    def reference(x):
        state = x
        for step in range(7):
            state = (state * x.roll(-step)).sin() + state.sum() / 128
        return state

    op = op_from(recurrence, num_warps=1)
    with in_segments(3):
        agrees(op, reference, random(64), only=["pullback", "Hessian"], device=device, n=7)
    derived = [code for steps, code in loaded_codes(op) if steps]
    assert device != "cpu" or any(x.is_reused for c in derived for x in c.footprint.allocations)
    assert not any(code.why_not_as_tiles for code in derived)


@triton.jit
def highest(x, y):
    at = tl.arange(0, 8)
    tl.atomic_max(y + at % 2, tl.load(x + at) * tl.load(x + at))


def test_explain_says_why_threads_are_differentiated():
    op, x = op_from(highest, out=lambda x: Spec(2, x.dtype)), random(8, dtype=torch.float32)
    agrees(op, lambda x: (x * x).view(4, 2).amax(0), x, only=PULLBACK)
    assert "thread by thread, as it uses the bits of floats" in adbridge.explain(op, x)


@triton.jit
def first_of_each_pair(x, y):
    even, _ = tl.split(tl.reshape(tl.load(x + tl.arange(0, 16)), (8, 2)))
    tl.store(y + tl.arange(0, 8), even * even)


@pytest.mark.not_mirrored("only the CPU tells an unused load from a used one")
def test_an_unused_element_outside_the_array_gets_no_gradient():
    op, x = op_from(first_of_each_pair, out=lambda x: Spec(8, x.dtype)), np.arange(15.0)
    assert_close(tape.grad(lambda x: op(x).sum())(x), 2 * x * (x % 2 == 0))
    assert all(code.guards.bounds for steps, code in loaded_codes(op) if steps)
