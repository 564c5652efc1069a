"""A launch proves that a warp's lanes stay together, and its pullback then does not test that."""

from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import adbridge
from adbridge.compiler._abi.indices import Comparison, Node
from adbridge.compiler._runtime.affine import Scope
from adbridge.compiler._runtime.convergence import _is_uniform
from adbridge.compiler._runtime.launch import Launch
from cuda_ops import op_from, plan_of
from forcing import as_if_large
from frameworks import assert_close
from referee import random

RELATIONS = {"slt": np.less, "sle": np.less_equal, "sgt": np.greater, "ne": np.not_equal}


@given(
    st.sampled_from([-2, -1, 0, 1, 1, 3]),
    st.sampled_from([0, 16, 32, 64, 96, 192]),
    st.builds(lambda a, b: 32 * a + b, st.integers(-6, 9), st.sampled_from([-3, -1, 0, 0, 1, 7])),
    st.sampled_from([*RELATIONS]),
)
def test_a_test_that_is_found_uniform_is_so_in_every_warp(step, stride, bound, predicate):
    nodes = [Node("id", 32, number=0), Node("id", 32, number=3)]
    nodes += [Node("constant", 32, number=n) for n in (step, stride, bound)]
    nodes += [Node("mul", 32, (0, 2)), Node("mul", 32, (1, 3)), Node("add", 32, (5, 6))]
    scope = Scope(nodes, Launch((3, 1, 1), (64, 1, 1), 0), [])
    numbers = step * np.arange(64) + stride * np.arange(3)[:, None]
    warps = RELATIONS[predicate](numbers, bound).reshape(-1, 32)
    is_uniform = (warps == warps[:, :1]).all()
    assert is_uniform or not _is_uniform(scope, Comparison(predicate, 7, 4))
    if (step, stride % 32, bound % 32, predicate) == (1, 0, 0, "slt"):
        assert _is_uniform(scope, Comparison(predicate, 7, 4))


def with_length(body, **launch):
    source = f"__global__ void k(const double* x, double* y, int n) {{ {body} }}"
    return op_from(source, values=lambda x: {"n": x.shape[-1]}, **launch)


def gradient(f, x):
    return torch.func.grad(lambda x: (f(x) * random(*x.shape, seed=1)).sum())(x)


@pytest.mark.slow
def test_an_early_return_at_lengths_that_do_and_do_not_part_a_warp():
    body = """int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i >= n) return;
      y[i] = x[i] * __shfl_xor_sync(~0u, sin(x[i]), 1);"""
    op = with_length(body, grid=2, block=64)
    for n in 96, 70, 64, 34, 128:  # in this order, the plan for one length meets the next
        with as_if_large():
            found = gradient(op, x := random(n))
        assert_close(found, gradient(lambda x: x * x.view(-1, 2).flip(1).flatten().sin(), x))
        assert ("barriers.join" in plan_of(op, x.numpy()).plan.code.source) == bool(n % 32)


@pytest.mark.slow
def test_a_scan_repeats_its_shuffles_and_keeps_only_the_carry():
    body = """double carry = 1;
      for (int at = blockIdx.x * n + threadIdx.x; at < (blockIdx.x + 1) * n; at += 32) {
        double v = x[at];
        for (int by = 1; by < 32; by *= 2) {
          double other = __shfl_up_sync(~0u, v, by); if (threadIdx.x >= by) v *= other; }
        y[at] = v *= carry; carry = __shfl_sync(~0u, v, 31); }"""
    op, x = with_length(body, grid=2, block=32), 1 + random(2, 128) / 8
    with as_if_large():
        assert_close(gradient(op, x), gradient(lambda x: x.cumprod(1), x))
    assert plan_of(op, x.numpy()).most_stored <= 2 * 8 * 128 // 32


@pytest.mark.slow
@pytest.mark.parametrize("test", ["x[i] > 0", "i % 64 < n", "i != n"])
def test_what_no_size_settles_is_still_tested(test):
    body = f"int i = threadIdx.x; if ({test}) y[i] = x[i] * __shfl_xor_sync(~0u, x[i], 1);"
    op = with_length(body, grid=1, block=128, out=lambda _: adbridge.Spec(128, np.float64))
    assert "barriers.join" in plan_of(op, np.ones((8, 16))).plan.code.source


def random_warps(seed):
    """Shuffles in loops and branches on which the lanes agree only because 32 divides `n`."""
    choose = Random(seed)

    def statement(depth):
        a, b = choose.sample("uvw", 2)
        kind, by = choose.choice(["up", "down", "xor"]), choose.choice([1, 3, 16])
        mixed = choose.choice([f"{a} * sin(o)", f"cos({a} + o)", f"fmax({a}, o)", f"{a} + o / 4"])
        step = f"double o = __shfl_{kind}_sync(~0u, {b}, by);"
        step += f"if ({choose.choice(['1', 'lane >= by', 'o > 0'])}) {a} = {mixed};"
        plain = [
            f"{{ int by = {by}; {step} }}",
            f"for (int by = 1; by < {choose.choice([4, 32])}; by *= 2) {{ {step} }}",
            f"for (int by = 16; by; by /= 2) {a} += __shfl_xor_sync(~0u, {a}, by); {a} /= 16;",
            f"{a} = __shfl_sync(~0u, {b} * {a}, {choose.choice(['31', 'lane / 2'])});",
            f"if ({b} > 0) {a} = sin({a} * x[(t + 5) % 64]);",
        ]
        heads = ["if (t < n)", "if (t >= n)", "if (2 * t < 2 * n - 1)"]
        heads += [f"for (int k{depth} = t; k{depth} < n + 64; k{depth} += 64)"]
        heads += [f"for (int k{depth} = n - 1 - lane; k{depth} >= -32; k{depth} -= 32)"]
        if depth and choose.random() < 0.6:
            return f"{choose.choice(heads)} {{ {statement(depth - 1)} {statement(depth - 1)} }}"
        return choose.choice(plain)

    body = f"""int t = threadIdx.x, lane = t % 32; double u = x[t], v = x[63 - t], w = 0.5;
      {statement(2)} {choose.choice(["", "if (t >= n) return;"])} {statement(1)}
      y[t] = u + v * w;"""
    source = f"__global__ void k(const double* x, double* y, int n) {{ {body} }}"
    return op_from(source, values={"n": 32}, block=64)


def check_random_warps(seed):
    """Against central differences. The mirror compares the GPU's form."""
    op, (x, along, g) = random_warps(seed), np.random.default_rng(seed).normal(0, 0.7, (3, 64))
    expected = g @ (op(x + 1e-7 * along) - op(x - 1e-7 * along)) / 2e-7
    with as_if_large():
        assert op.vjp_op(x, g) @ along == pytest.approx(expected, 1e-5, 1e-5)
    return plan_of(op, x).plan.instance.converges


@pytest.mark.slow
def test_random_shuffles_in_lanes_that_stay_together():
    assert any([*map(check_random_warps, range(2))])
