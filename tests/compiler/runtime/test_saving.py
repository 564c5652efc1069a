"""A forward that saves what its long loops find, for its pullback. The references are PyTorch's
own ops."""

from contextlib import nullcontext
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import adbridge
from adbridge.compiler._driver import worker
from adbridge.compiler._runtime import saving
from cuda_ops import op_from
from forcing import as_if_large, saving_all
from frameworks import FRAMEWORKS, assert_close
from referee import agrees, random

pytestmark = [pytest.mark.slow, pytest.mark.not_mirrored("a GPU saves nothing")]
NEAREST = """__global__ void k(const double* p, const double* q, double* y, int n, int m) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) {
    double best = 1e30;
    for (int j = 0; j < m; ++j) {
      const double d = (p[i] - q[j]) * (p[i] - q[j]);
      if (d < best) best = d;
    }
    y[i] = exp(-best);
  }
}"""
P, Q = random(2100), random(1400, seed=1) / 8 + torch.arange(1400) - 700
SAVES = "on the CPU the winners of a search"


def nearest(source=NEAREST, **options):
    sizes = {"values": lambda p, q: {"n": p.size, "m": q.size}, "grid": 32, "block": 64}
    return op_from(source, **sizes | options)


@pytest.fixture(scope="module")
def op():
    return nearest()


def reference(p, q):
    return (-(p[:, None] - q).square().amin(1)).exp()


def gradients(f, *arrays):
    given = [x.clone().requires_grad_() for x in arrays]
    return torch.autograd.grad(f(*given).sum(), given)


def bare(p, q):
    y = torch.empty_like(p)
    KERNEL(p, q, y, len(p), len(q), grid=32, block=64)
    return y


KERNEL = adbridge.kernel(NEAREST, "k")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_every_framework_gets_the_gradient(framework, op):
    framework = framework("cpu")
    found = framework.grad(lambda p, q: op(p, q).sum(), 1)(*framework.arrays(P.numpy(), Q.numpy()))
    assert_close(found, gradients(reference, P, Q)[1])
    assert SAVES in adbridge.explain(op, P, Q)


@pytest.mark.parametrize("is_bare", [False, True])
def test_the_pullback_does_not_search_again(is_bare, op):
    """A point that has moved unseen would now win. The third call is a quick one."""
    for _ in range(3):
        p, q = P.clone().requires_grad_(), Q.clone().requires_grad_()
        y = (bare if is_bare else op)(p, q)
        q.data[0] = p.data[0]
        assert_close(torch.autograd.grad(y.sum(), q)[0], gradients(reference, P, Q)[1])


def test_jax_and_the_tape_save_too(op):
    shapes = jax.tree.map(np.shape, jax.vjp(op, P.numpy(), Q.numpy())[1])
    assert str(32 * 64 * 2 * 4) in str(jax.tree.leaves(shapes))  # threads, points and words
    with mock.patch.object(saving.SavingProgram, "family", autospec=True, side_effect=KeyError):
        adbridge.tape.jvp(nearest(), (P.numpy(), Q.numpy()), (P.numpy(), Q.numpy()))
        with pytest.raises(KeyError):
            adbridge.tape.vjp(nearest(), P.numpy(), Q.numpy())


def test_the_value_is_the_same_as_with_no_gradient(op):
    assert torch.equal(op(P.clone().requires_grad_(), Q), op(P, Q))


def test_nothing_is_saved_unless_a_gradient_is_wanted():
    with mock.patch("adbridge.compiler._ops.invocation.saving_for", side_effect=AssertionError):
        assert_close(nearest()(P, Q), reference(P, Q))
        with torch.no_grad():
            assert_close(nearest()(P.clone().requires_grad_(), Q), reference(P, Q))


@pytest.mark.parametrize("is_bare", [False, True])
def test_a_second_derivative(is_bare, op):
    def curvature(f):
        p = P.clone().requires_grad_()
        (slope,) = torch.autograd.grad(f(p, Q).sum(), p, create_graph=True)
        return torch.autograd.grad((slope * P).sum(), p)[0]

    assert_close(curvature(bare if is_bare else op), curvature(reference))


def test_batches_and_checkpoints(op):
    batch, (p, q) = torch.stack([P, -P, P / 2]), (x.numpy() for x in (P, Q))
    expected = gradients(torch.vmap(reference, (0, None)), batch, Q)
    assert_close(gradients(torch.vmap(op, (0, None)), batch, Q)[1], expected[1])
    mapped = jax.jit(jax.grad(lambda q: jax.vmap(op, (0, None))(batch.numpy(), q).sum()))
    assert_close(mapped(q), expected[1])
    each = jax.vmap(jax.grad(lambda p: jax.checkpoint(op)(p, q).sum()))(np.stack([p, -p, p / 2]))
    assert_close(each, expected[0])
    again = gradients(lambda *x: checkpoint(op, *x, use_reentrant=False), P, Q)
    assert_close(again[1], gradients(reference, P, Q)[1])


def test_a_compiled_graph_runs_the_plain_kernel(op):
    found = gradients(torch.compile(op, backend="aot_eager", fullgraph=True), P, Q)
    assert_close(found[1], gradients(reference, P, Q)[1])


@settings(max_examples=12, deadline=None, derandomize=True)
@given(runs=st.integers(1, 4), blocks=st.integers(1, 32), m=st.integers(0, 40))
def test_any_room_gives_the_same_gradient(runs, blocks, m, op):
    p, q = torch.cat([P, -P, P / 2])[: 6000 + 64 * runs + blocks], Q[680:][:m]
    with (
        saving_all(runs),
        mock.patch.object(saving, "_blocks_that_come", return_value=[blocks, 1, 1]),
    ):
        found = gradients(op, p, q)
    expected = gradients(reference, p, q) if m else (0 * p, q)
    for one, other in zip(found, expected, strict=True):
        assert_close(one, other)


def test_a_rule_that_is_written_later_is_used():
    op = nearest()
    gradients(op, P, Q)
    op.pullback(lambda p, q, *, out: (np.ones(p.shape), np.ones(q.shape)))
    assert_close(gradients(op, P, Q)[0], torch.ones_like(P))


def test_the_checks_still_hold():
    op = nearest(NEAREST.replace("j < m", "j <= m"))
    with pytest.raises(adbridge.OutOfBoundsError, match="index 1400 of 'q'"):
        gradients(op, P, Q)
    with pytest.raises(adbridge.RaceError, match="'y'"):
        gradients(nearest(NEAREST.replace("y[i]", "y[i / 2]")), P, Q)


def test_a_kernel_that_prints_is_left_alone():
    op = nearest(NEAREST.replace("y[i] =", 'if (best < 0) printf("never"); y[i] ='))
    assert SAVES not in adbridge.explain(op, P, Q)


def test_a_warm_cache_has_both_codes(tmp_path, monkeypatch):
    monkeypatch.setenv("ADBRIDGE_CACHE", str(tmp_path))
    adbridge.compiler.warm(nearest(), P, Q, arch="cpu")
    monkeypatch.setattr(worker, "run", mock.Mock(side_effect=AssertionError))
    assert_close(gradients(nearest(), P, Q)[1], gradients(reference, P, Q)[1])


def column(body, dtype="double", before=""):
    return op_from(
        f"""{before}
        using T = {dtype};
        __global__ void k(const T* x, T* y, int n) {{ const int t = threadIdx.x; {body}; }}""",
        out=lambda x: adbridge.Spec((8,), x.dtype),
        values=lambda x: {"n": x.shape[0]},
    )


EACH = "for (int j = 0; j < n; ++j)"
CASES = {
    "a maximum and a sum": (
        f"T top = -1e9, sum = 0; {EACH} top = fmax(top, x[8 * j + t]);"
        f"{EACH} sum += exp(x[8 * j + t] - top); y[t] = top + log(sum)",
        lambda x: x.logsumexp(0),
        "the winners of a search and a sum",
    ),
    "an index": (
        f"T top = -1e9; long at = 0; {EACH} if (x[8 * j + t] > top) top = x[8 * j + t], at = j;"
        "y[t] = at * top",
        lambda x: x.argmax(0) * x.amax(0),
        "the winners of a search",
    ),
    "a mean of some": (
        f"T sum = 0; short count = 0; {EACH} if (x[8 * j + t] > 0) sum += x[8 * j + t], count++;"
        "y[t] = sin(sum / count)",
        lambda x: (x.relu().sum(0) / (x > 0).sum(0)).sin(),
        "a sum",
    ),
    "a sum that no slope needs": (
        f"T sum = 0; {EACH} sum += x[8 * j + t] * x[8 * j + t]; y[t] = 3 * sum",
        lambda x: 3 * x.square().sum(0),
        "",
    ),
    "a float's bits": (
        f"T top = -1e9; long bits = 0; {EACH} if (x[8 * j + t] > top) "
        "top = x[8 * j + t], bits = ((const long*)x)[8 * (n - 1 - j) + t];"
        "((long*)y)[t] = bits",
        lambda x: x.flip(0).gather(0, x.argmax(0)[None])[0],
        "",
    ),
}


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_what_loops_find(name, is_large):
    (body, expected, finds), x = CASES[name], random(40, 8)
    with saving_all(), as_if_large() if is_large else nullcontext():
        agrees(op := column(body), expected, x, only=["pullback"])
        found = (
            adbridge.explain(op, x).partition("the forward saves: its inputs")[2].splitlines()[0]
        )
    assert found.partition(",")[0] == (finds and f"; and on the CPU {finds}")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_search_among_halves(dtype):
    op = column(
        f"T top = x[t]; {EACH} if (x[8 * j + t] > top) top = x[8 * j + t]; y[t] = top * top",
        *{
            torch.float16: ("__half", "#include <cuda_fp16.h>"),
            torch.bfloat16: ("__nv_bfloat16", "#include <cuda_bf16.h>"),
        }[dtype],
    )
    x = (random(40, 8).argsort(0) / 8).to(dtype)
    with saving_all():
        agrees(op, lambda x: x.amax(0).square(), x, only=["value", "pullback"])
        assert SAVES in adbridge.explain(op, x)


@pytest.mark.parametrize("count", [3, 9])
def test_winners_are_saved_only_if_they_fit_the_registers(count):
    kept = [f"b{k}" for k in range(count)]
    swaps = (f"if (d < {b}) {{ double t = {b}; {b} = d; d = t; }}" for b in kept)
    source = (
        NEAREST.replace("best = 1e30", ", ".join(f"{b} = 1e30" for b in kept))
        .replace("const double d", "double d")
        .replace("if (d < best) best = d;", " ".join(swaps))
        .replace("exp(-best)", " + ".join(f"exp(-{b})" for b in kept))
    )
    op = nearest(source)

    def expected(p, q):
        return (-(p[:, None] - q).square().topk(count, largest=False).values).exp().sum(1)

    assert (SAVES in adbridge.explain(op, P, Q)) == (count == 3)
    assert_close(gradients(op, P, Q)[1], gradients(expected, P, Q)[1])
