"""A large launch multiplies plainly, and runs again with strong zeros if that gives a NaN."""

from unittest import mock

import jax
import numpy as np
import pytest
import torch

import adbridge
from adbridge.compiler._runtime import program
from cuda_ops import gradient, loaded_codes, op_from
from cuda_sources import THREAD
from frameworks import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.not_mirrored("only the CPU's code differs")]
N = 1 << 17


def root(place="i", **options):
    source = f"""#include <cuda_fp16.h>
    template <class T> __global__ void k(const T* x, T* y, float s) {{
      {THREAD} y[i] = T(s * sqrtf(float(x[{place}])));
    }}"""
    return op_from(source, **{"grid": N // 64, "block": 64} | options)


def case(hidden, at=N - 1):
    """The input, a cotangent that is 0 where that is `hidden`, and the gradient for s = 2."""
    x, g = np.random.default_rng(0).uniform(1, 2, (2, N)).astype(np.float32)
    g[at] = 0
    expected = g / np.sqrt(x)
    x[at] = hidden
    return x, g, expected


def speculations(op):
    return [code.is_speculative for steps, code in loaded_codes(op) if steps]


@pytest.mark.parametrize("checked", [None, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_zero_wins_whenever_it_is_first_needed(dtype, checked):
    op = root(checked=checked)

    def agrees(hidden, s=2.0, at=N - 1):
        x, g, expected = map(torch.from_numpy, case(hidden, at))
        x = x.to(dtype).requires_grad_()
        (found,) = torch.autograd.grad(op(x, s=s), x, g.to(dtype))
        assert_close(found.float(), expected * s / 2, 3e-3)

    for s in 2.0, 2.0, 3.0, 4.0, 2.0:
        agrees(1, s)
    assert speculations(op) == [True]
    for hidden, at in (0, N - 1), (1, 5), (np.nan, 0), (-1, N // 2):
        agrees(hidden, at=at)
    assert speculations(op) == [True, False]


def test_a_gradient_that_the_cores_sum_in_float64():
    x, g = np.array([4, 0], np.float32), np.tile(np.float32([1, 0]), N // 2)
    op = root("i % 2", out=lambda x: adbridge.Spec((N,), x.dtype))
    assert op.vjp_op(x, g, s=2.0).tolist() == [N // 4, 0]


def test_under_jit_and_vmap_with_one_example_that_needs_it():
    op, (x, g, expected), fine = root(), case(0), case(1)[0]
    pullback = jax.jit(jax.vmap(lambda x: jax.vjp(lambda x: op(x, s=2.0), x)[1](g)[0]))
    for middle in fine, x, x, fine:
        assert_close(pullback(np.stack([fine, middle, fine])), np.stack([expected] * 3), 1e-6)


def test_forward_mode_and_a_nan_that_is_right():
    op, (x, g, expected) = root(), case(0)
    x[0] = expected[0] = np.nan
    np.testing.assert_allclose(op.jvp_op(x, g, s=2.0), expected, 1e-6)
    assert speculations(op) == [True, False]


def test_a_warmed_cache_has_both_forms():
    op, (x, g, expected) = root(), case(0)
    adbridge.compiler.warm(op, x, s=2.0, arch="cpu")
    with mock.patch.object(program, "compiled", side_effect=AssertionError):
        assert_close(op.vjp_op(x, g, s=2.0), expected, 1e-6)


def test_a_rule_that_would_swallow_the_nan_gets_the_zero():
    source = f"""__device__ float same(float x) {{ return x; }}
    __device__ int forward(float x, float& y) {{ y = x; return 0; }}
    __device__ void clipped(int, float x, float& dx, float g) {{ dx += fminf(g, 100.f); }}
    __global__ void k(const float* x, float* y) {{
      {THREAD} const float r = sqrtf(same(x[i]));
      y[i] = x[i] > 0 ? r : 0.f;
    }}"""
    op = op_from(source, grid=N // 64, block=64, rules={"same": ("forward", "clipped")})
    assert gradient(op, np.tile(np.float32([0, 4]), N // 2))[:2].tolist() == [0, 0.25]
