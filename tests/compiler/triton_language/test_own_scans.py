"""Scans and reductions with a function of their own have derivatives on tiles, and in Triton."""

import itertools
import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import adbridge
import interpreted_gpu
from adbridge import Spec
from adbridge.compiler import pullback_source
from frameworks import assert_close
from referee import agrees, random
from triton_kernels import op_from

pytestmark = pytest.mark.slow


@triton.jit
def chain(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def log_sum(top, total, other_top, other_total):
    higher = tl.maximum(top, other_top)
    return higher, total * tl.exp(top - higher) + other_total * tl.exp(other_top - higher)


@triton.jit
def in_segments(total, has_start, term, starts):
    return tl.where(starts, term, total + term), has_start | starts


@triton.jit
def welford(mean, squares, count, other_mean, other_squares, other_count):
    gap, share = other_mean - mean, other_count / (count + other_count)
    spread = squares + other_squares + gap * gap * count * share
    return mean + gap * share, spread, count + other_count


@triton.jit
def lowest(key, value, other_key, other_value):
    return tl.minimum(key, other_key), tl.where(other_key < key, other_value, value)


@triton.jit
def rotations(a, b, c, d):
    return a * c - b * d, a * d + b * c


@triton.jit
def combining(x, y, WHICH: tl.constexpr, AXIS: tl.constexpr, BACK: tl.constexpr):
    at = tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8)[None, :]
    u, v = tl.load(x + at), tl.load(x + 32 + at)
    ones = tl.full((4, 8), 1, u.dtype)
    if WHICH == "chain":
        a, b = tl.associative_scan((u, v), AXIS, chain, BACK)
    elif WHICH == "cumprod":
        a, b = tl.cumprod(u, AXIS, BACK), v
    elif WHICH == "log_sum":
        a, b = tl.associative_scan((u, ones), AXIS, log_sum, BACK)
        a, b = a + tl.log(b), v
    elif WHICH == "segments":
        a, b = tl.associative_scan((u * u, v > 0), AXIS, in_segments, BACK)[0], v
    elif WHICH == "rotations":
        a, b = tl.associative_scan((u, v), AXIS, rotations, BACK)
    elif WHICH == "welford":
        a, b, _ = tl.reduce((u, 0 * ones, ones), AXIS, welford, keep_dims=True)
    elif WHICH == "lowest":
        a, b = tl.reduce((u, v), AXIS, lowest, keep_dims=True)
    else:
        a, b = tl.max(u * v, AXIS, return_indices=True, keep_dims=True)
    tl.store(y + at, a * v + b)


def _in_turn(combine, *parts):
    """Along the first axis."""
    steps = itertools.accumulate(zip(*parts, strict=True), lambda a, b: combine(*a, *b))
    return [torch.stack(x) for x in zip(*steps, strict=True)]


def _segments(u, v):
    return _in_turn(lambda a, _, b, starts: (b + a * ~starts, starts), u * u, v > 0)[0], v


REFERENCES = {
    "chain": lambda u, v: _in_turn(chain.fn, u, v),
    "cumprod": lambda u, v: (*_in_turn(lambda a, b: (a * b,), u), v),
    "log_sum": lambda u, v: (u.exp().cumsum(0).log(), v),
    "segments": _segments,
    "rotations": lambda u, v: _in_turn(rotations.fn, u, v),
    "welford": lambda u, v: (u.mean(0), (u - u.mean(0)).square().sum(0)),
    "lowest": lambda u, v: (u.amin(0), v.gather(0, u.argmin(0, True))),
    "argmax": lambda u, v: (u * v).max(0),
}


def case(which, axis=1, back=False):
    def reference(x):
        u, v = (y.transpose(0, axis).flip([0] * back) for y in x)
        a, b = REFERENCES[which](u, v)
        return (a * v + b).flip([0] * back).transpose(0, axis)

    values = {"WHICH": which, "AXIS": axis, "BACK": back}
    return op_from(combining, out=lambda x: Spec((4, 8), x.dtype), values=values), reference


@pytest.mark.parametrize(
    ("which", "axis", "back"),
    [("chain", 0, True), ("cumprod", 1, True), ("log_sum", 1, False), ("segments", 0, False)],
)
def test_scans_to_second_order(which, axis, back):
    x = random(2, 4, 8)
    x[0, 1, 2] = x[0, 2, 2] = x[0, 2, 5] = 0  # nothing is divided by a factor
    x[0] += (which == "log_sum") * torch.arange(8) / 64
    op, reference = case(which, axis, back)
    agrees(op, reference, x, only=["value", "pullback", "pushforward", "Hessian"])
    assert "thread by thread" not in adbridge.explain(op, x)


@pytest.mark.parametrize("which", ["welford", "lowest", "argmax", "rotations"])
def test_reductions_and_coupled_results(which):
    op, reference = case(which, axis=int(which != "lowest"))
    agrees(op, reference, x := random(2, 4, 8), only=["value", "pullback", "Hessian"])
    assert ("@triton.jit" in pullback_source(op, x)) == (which != "rotations")
    reason = re.search(
        r"thread by thread, as (.*) at \S*test_own_scans.py:", adbridge.explain(op, x)
    )
    assert (reason and reason[1].split()[-1]) == {"argmax": None, "rotations": "elements"}.get(
        which, "reduction"
    )


@pytest.mark.not_mirrored("it is a GPU's launch already")
@pytest.mark.parametrize(("which", "back"), [("chain", False), ("chain", True), ("welford", False)])
def test_tritons_own_code(which, back, cupy, monkeypatch):
    monkeypatch.setattr(interpreted_gpu.Module, "triton", "PTX")
    (op, reference), x, g = case(which, back=back), random(2, 4, 8), random(4, 8, seed=1)
    found = op.vjp_op(cupy.array(x.numpy()), cupy.array(g.numpy()))
    assert_close(found.get(), torch.func.vjp(reference, x)[1](g)[0])


def test_an_infinite_factor_that_no_cotangent_passes():
    (op, reference), x, g = case("chain"), random(2, 4, 8), torch.zeros(4, 8, dtype=torch.float64)
    g[:, :5] = 1
    expected = torch.func.vjp(reference, x)[1](g)[0]
    x[0, :, 6] = np.inf
    assert_close(op.vjp_op(x, g), expected)


def test_halves():
    op, reference = case("chain")
    agrees(op, reference, random(2, 4, 8, dtype=torch.float16) / 2, only=["value", "pullback"])
