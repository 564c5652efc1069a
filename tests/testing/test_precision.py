"""The checker on ops that compute in float32 inside, and with `reference=` and tolerances."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import adbridge
from adbridge import ArgumentError
from adbridge.testing import check_op


def norm(errors=(1, 1)):
    """An RMS norm with a gain. Each gradient is multiplied by its error."""

    @adbridge.op(out=lambda x, w: x)
    def forward(x, w):
        v = x.astype("f")
        return (v / np.sqrt((v * v).mean()) * w.astype("f")).astype(x.dtype)

    @forward.pullback
    def _(x, w, out):
        v, g = x.value.astype("f"), out.grad.astype("f")
        size, gain = np.sqrt((v * v).mean()), g * w.value.astype("f")
        grads = (gain - v * (gain * v).mean() / size**2) / size, g * v / size
        return tuple((e * d).astype(x.dtype) for e, d in zip(errors, grads, strict=True))

    return forward


def samples(size, dtype="f"):
    return np.random.default_rng(size).normal(size=(2, size)).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [8, 1000])
def test_float32_inside_passes_and_two_percent_does_not(size, dtype):
    check_op(norm(), *samples(size, dtype))
    for name, errors in ("x", (1.02, 1)), ("w", (1, 1.02)):
        with pytest.raises(AssertionError, match=f"finite differences.* for '{name}[',]"):
            check_op(norm(errors), *samples(size, dtype))


@pytest.mark.parametrize("xp", [np, torch, jnp])
def test_a_reference_in_the_arguments_framework(xp):
    def reference(x, w):
        return x / xp.sqrt((x * x).mean()) * w

    args = [xp.asarray(x) for x in samples(8)]
    check_op(norm(), *args, reference=reference)
    with pytest.raises(AssertionError, match=r"derivatives match the reference.*for 'w'"):
        check_op(norm((1, 1.001)), *args, reference=reference)
    with pytest.raises(AssertionError, match=r"value matches the reference.*for 'out'"):
        check_op(norm(), *args, reference=lambda x, w: x * w)


def test_tolerances_loosen_and_tighten():
    check_op(norm((1, 1.02)), *samples(8), rtol=0.03, atol=1e-5)
    with pytest.raises(AssertionError, match="for 'w'"):
        check_op(norm((1, 1.05)), *samples(8), rtol=0.03, atol=1e-5)
    with pytest.raises(AssertionError, match="reference"):
        check_op(
            norm(),
            *samples(8, "d"),
            reference=lambda x, w: x / (x * x).mean() ** 0.5 * w,
            rtol=1e-12,
        )


def test_bad_options_and_an_ops_own_keyword():
    for options in {"rtol": -1}, {"atol": "small"}, {"reference": 3}:
        with pytest.raises(ArgumentError, match=next(iter(options))):
            check_op(norm(), *samples(8), **options)
    scaled = adbridge.op(out=lambda x: x, derive=True)(lambda x, *, rtol: x * rtol)
    check_op(scaled, np.ones(2), rtol=-3.0)
