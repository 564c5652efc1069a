"""An argument that vmap's examples share has one gradient, and not one for each example."""

import numpy as np
import pytest

import adbridge
from adbridge._calls import batching
from frameworks import assert_close

RNG = np.random.default_rng(0)
W, XS = RNG.normal(size=5), RNG.normal(size=(2, 7, 5))


@adbridge.op(out=lambda w, x: x, derive=True)
def wave(w, x):
    return adbridge.namespace(x).sin(w * x)


@pytest.fixture
def most_at_once(monkeypatch):
    """The most examples that have had gradients of their own. A chunk holds three."""
    sizes, run = [0], batching.Mapped.run

    def noting(self, inputs, buffers):
        results = run(self, inputs, buffers)
        if getattr(self.base, "kind", None) == "pullback":
            sizes[0] = max(sizes[0], results[0].size // W.size)
        return results

    monkeypatch.setattr(batching, "_CHUNK_BYTES", 3 * W.nbytes)
    monkeypatch.setattr(batching.Mapped, "run", noting)
    return sizes


@pytest.mark.parametrize("argnum", [0, 1])
def test_the_gradient_is_summed_in_chunks(fw, most_at_once, argnum):
    mapped = fw.vmap(fw.vmap(wave, (None, 0)), (None, 0))
    value, pull = fw.vjp(mapped, *fw.arrays(W, XS))
    expected = (XS * np.cos(W * XS)).sum((0, 1)), W * np.cos(W * XS)
    assert_close(pull(value * 0 + 1)[argnum], expected[argnum])
    assert most_at_once == [3]


def test_a_sum_may_be_mapped_and_differentiated(fw, most_at_once):
    def gradient(w, xs):
        return fw.grad(lambda w: fw.vmap(wave, (None, 0))(w, xs).sum())(w)

    w, xs = fw.arrays(W, XS)
    assert_close(fw.vmap(gradient, (None, 0))(w, xs), (XS * np.cos(W * XS)).sum(1))
    curvature = -(XS[0] ** 2 * np.sin(W * XS[0])).sum(0)
    assert_close(fw.grad(lambda w: gradient(w, xs[0]).sum())(w), curvature)
    assert_close(fw.jvp(lambda w: gradient(w, xs[0]), (w,), (w * 0 + 1,))[1], curvature)
    mixed = np.cos(W * XS[0]) - W * XS[0] * np.sin(W * XS[0])
    assert_close(fw.grad(lambda xs: gradient(w, xs).sum())(xs[0]), mixed)


def test_a_shared_seed_counts_once_for_each_example(fw, most_at_once):
    pair = adbridge.op(out=lambda w: (w, w), derive=True)(lambda w: (2 * w, 3 * w))
    w, xs = fw.arrays(W, XS[0])

    def total(seed):
        def of(u):
            return fw.vmap(lambda x: pair.vjp_op(w, x, u))(xs).sum()

        return fw.grad(of)(seed)

    assert_close(total(w), np.full(5, 3.0 * 7))


def test_an_op_with_rows_sums_for_itself(fw, most_at_once):
    shapes = []
    scale = adbridge.op(out=lambda w, x: x, batched=("x",))(lambda w, x: w * x)

    @scale.pullback
    def _(w, x, out):
        shapes.append(x.value.shape)
        return (out.grad * x.value).sum(0), out.grad * w.value

    w, xs = fw.arrays(W, XS.reshape(7, 2, 5))
    assert_close(fw.grad(lambda w: fw.vmap(scale, (None, 0))(w, xs).sum())(w), XS.sum((0, 1)))
    assert shapes == [(14, 5)]


def test_a_sum_of_halves_does_not_stall(fw):
    times = adbridge.op(out=lambda w, x: x, batched=True)(lambda w, x: w * x)
    times.pullback(lambda w, x, out: (out.grad * x.value, out.grad * w.value))
    w, xs = fw.arrays(np.ones(2, "f2"), np.ones((3000, 2), "f2"))
    value, pull = fw.vjp(lambda w: fw.vmap(times, (None, 0))(w, xs), w)
    assert_close(pull(value)[0], [3000, 3000])
