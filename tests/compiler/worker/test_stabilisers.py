"""A maximum that cancels has no derivative; one that only nearly does keeps its own."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import adbridge
from forcing import as_if_large
from referee import agrees, random, rows_kernel
from triton_kernels import op_from

pytestmark = pytest.mark.slow
SIZE = 64
BEFORE = """#define EACH for (int j = 0; j < n; j++)
#define LADDER(v, step) for (int by = 16; by; by /= 2) { T o = __shfl_xor_sync(~0u, v, by); step; }
#define TOP T top = -INFINITY, sum = 0; EACH top = fmax(top, x[j])
#define ONLINE T top = -1e30, sum = 0; EACH { T next = fmax(top, x[j]);"""


def top(x):
    return x.amax()


def weights(x):
    return (x - top(x)).exp()


CANCELS = {
    """TOP; EACH sum += exp(x[j] - top); r = exp(v - top) / sum""": lambda x: x.softmax(0),
    """T low = v; LADDER(low, low = low < o ? low : o); T sum = exp((low - v) * x[0]);
    LADDER(sum, sum += o); r = log(sum) - low * x[0]""": lambda x: (
        (-x * x[0]).view(2, 32).logsumexp(1).repeat_interleave(32)
    ),
    """ONLINE sum = sum * exp(top - next) + exp(x[j] - next), top = next; }
    r = v - top - log(sum)""": lambda x: x.log_softmax(0),
}
REMAINS = {
    """TOP; EACH sum += exp(x[j] - top); r = exp(v - top) / (sum + 0.5)""": lambda x: (
        weights(x) / (weights(x).sum() + 0.5)
    ),
    """TOP; EACH sum += exp2((x[j] - top) * 1.4427); r = log(sum) + top""": lambda x: (
        ((x - top(x)) * 1.4427).exp2().sum().log() + top(x)
    ),
    """T top = fmax(v, x[0]), sum = exp(v - top); LADDER(sum, sum += o);
    r = exp(v - top) / sum""": lambda x: (x - x.maximum(x[0])).view(2, 32).softmax(1).flatten(),
    """ONLINE sum += exp(x[j] - next), top = next; } r = log(sum) + top""": lambda x: (
        (x - x.cummax(0)[0]).exp().sum().log() + top(x)
    ),
}


def cancels(op, *args):
    return "a maximum that cancels" in adbridge.explain(op, *args)


@pytest.mark.parametrize("code", CANCELS | REMAINS)
def test_a_maximum_is_left_out_only_if_it_cancels(code, device):
    op, x = rows_kernel([code], BEFORE, block=SIZE), random(SIZE)
    reference, only = (CANCELS | REMAINS)[code], ["pullback", "Hessian"]
    with as_if_large():
        agrees(op, lambda x: (reference(x) + 0 * x)[None], x, device=device, only=only)
        assert cancels(op, x) == (code in CANCELS)


def test_an_online_softmax_needs_no_tape():
    op = rows_kernel([[*CANCELS][-1]], BEFORE, block=SIZE)
    assert "scratch" not in adbridge.compiler.pullback_source(op, random(SIZE))


def test_a_branch_on_the_running_maximum_is_taken_as_it_was(device):
    code = """ONLINE sum *= exp(top - next), top = next;
    if (x[j] > top - 1) sum += exp(x[j] - top); } r = log(sum) + top"""
    op, x = rows_kernel([code], BEFORE, block=SIZE), random(SIZE)

    def reference(x):
        return x[x > x.cummax(0)[0] - 1].logsumexp(0).expand(1, SIZE)

    agrees(op, reference, x, device=device, only=["pullback"])
    assert cancels(op, x)


@triton.jit
def attend(q, k, y, n, AXIS: tl.constexpr, AS_LAID_OUT: tl.constexpr):
    tile = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    top, norm = tl.full((16,), -float("inf"), tl.float32), tl.zeros((16,), tl.float32)
    total = tl.zeros((16, 16), tl.float32)
    for start in range(0, n, 16):
        keys = tl.load(k + start * 16 + tile)
        scores = tl.dot(tl.load(q + tile), tl.trans(keys), input_precision="ieee")
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        factor = norm * 0 + shrink if AS_LAID_OUT else shrink
        total = tl.dot(weights, keys, total * factor[:, None], input_precision="ieee")
        norm, top = norm * shrink + tl.sum(weights, 1), higher
    tl.store(y + tile, total / tl.expand_dims(norm, AXIS))


@pytest.mark.parametrize(("axis", "as_laid_out"), [(1, False), (1, True), (0, False), (0, True)])
def test_attention_cancels_only_along_its_rows(axis, as_laid_out, device):
    values = {"n": 32, "AXIS": axis, "AS_LAID_OUT": as_laid_out}
    op = op_from(attend, inputs=("q", "k"), out=lambda q, k: q, values=values)
    q, k = (random(n, 16, dtype=torch.float32, seed=n) / 2 for n in (16, 32))

    def reference(q, k):
        weights = ((scores := q @ k.T) - scores.amax(1, True)).exp()
        return weights @ k / weights.sum(1).unsqueeze(axis)

    agrees(op, reference, q, k, device=device, only=["pullback"])
    assert cancels(op, q, k) == bool(axis)
    assert ("scratch" in adbridge.compiler.pullback_source(op, q, k)) != bool(axis)


def test_masked_elements_get_zeros():
    op = rows_kernel([[*CANCELS][-1].replace("v - top - log(sum)", "exp(v - top) / sum")], BEFORE)
    x = np.where(np.arange(32) % 3, np.arange(32.0) * 40, -np.inf)
    x[-1] = x[-3] + 1
    g, y = np.arange(32.0), torch.tensor(x).softmax(0).numpy()
    np.testing.assert_allclose(op.vjp_op(x, g[None]), y * (g - g @ y), atol=1e-12)
