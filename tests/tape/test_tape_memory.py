"""What the tape keeps: arrays that their owner changes later, and no more than the job needs."""

import tracemalloc

import numpy as np
import pytest
import scipy.linalg

import adbridge
import strict_cupy
from adbridge import tape
from frameworks import assert_close


@adbridge.op(out=lambda w, x: w)
def times(w, x):
    return w * x


@times.pullback
def _(w, x, out):
    return out.grad * x.value, out.grad * w.value


USES = {
    "a product": lambda w, x: w * x,
    "a view": lambda w, x: w * x[::-1],
    "a broadcast view": lambda w, x: (w * np.broadcast_to(x, (2, len(x)))) / 2,
    "a Variable": lambda w, x: w * tape.Variable(x),
    "a matrix product": lambda w, x: w @ x,
    "einsum": lambda w, x: np.einsum("i,i", w, x),
    "an op": times,
    "a checkpoint": lambda w, x: tape.checkpoint(lambda w: (w + x) ** 2 / 2 - w**2 / 2)(w),
    "vmap": lambda w, x: tape.vmap(lambda a, b: a * b)(w, x),
    "a tangent": lambda w, x: tape.jvp(lambda v: v * v / 2, (w,), (x,))[1],
    "a cotangent": lambda w, x: tape.vjp(lambda v: v * v / 2, w)[1](x)[0],
    "a mask": lambda w, x: np.where(x == 1, w, 2 * w),
}
"""The slope of each in `w` is `x`."""


@pytest.mark.parametrize("size", [2, 10_000])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_buffer_may_be_refilled(use, size, on_gpu, monkeypatch):
    xp = strict_cupy.install(monkeypatch) if on_gpu else np

    def loss(w):
        batch, total = xp.empty(size), 0.0
        for value in 1.0, 1.0, 2.0:
            batch[:] = value
            total = total + USES[use](w, batch).sum()
        batch[:] = np.nan
        return total

    assert_close(tape.Variable(tape.grad(loss)(xp.ones(size))).value, np.full(size, 4.0))


def test_a_primal_that_changes_is_noticed():
    params = {"w": np.array([[1.0, 2], [3, 4]]).T}
    _, pull = tape.vjp(lambda p: (p["w"] ** 2).sum(), params)
    params["w"][0] = params["w"][0, ::-1]
    with pytest.raises(adbridge.ArgumentError, match=r"\['w'\] was changed in place.*pass a copy"):
        pull(1.0)

    def changes_its_argument(v, x=params["w"]):
        y = (v**2).sum()
        x[:] = 0
        return y

    with pytest.raises(adbridge.ArgumentError, match="changed in place"):
        tape.grad(changes_its_argument)(params["w"])


def test_on_a_gpu_the_tape_keeps_copies(stand_in):
    x = stand_in.array([1.0, 2])
    value, pull, aux = tape.vjp(lambda x: (y := np.exp(x * x), y), x, has_aux=True)
    x[:], value[:], aux[:] = 0, 0, 0
    assert_close(pull(stand_in.ones(2))[0], [2 * np.e, 4 * np.e**4])


def test_what_comes_out_as_aux_is_read_only():
    aux = tape.vjp(lambda x: (y := np.exp(x), y), np.ones(2), has_aux=True)[2]
    with pytest.raises(ValueError, match="read-only"):
        aux[:] = 0


def peak_bytes(f, *args):
    tracemalloc.start()
    try:
        return f(*args), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_large_constant_is_held_once_and_a_read_only_one_is_not_copied():
    def loss(x):
        for _ in range(20):
            x = a.T @ x
        return x.sum()

    a = np.eye(500)
    assert a.nbytes < peak_bytes(tape.grad(loss), np.ones(500))[1] < 1.5 * a.nbytes
    a.flags.writeable = False
    assert peak_bytes(tape.grad(loss), np.ones(500))[1] < a.nbytes / 4


ROWS = np.random.default_rng(0).normal(size=(400, 100))
SHARED = {
    "an index": lambda w, x: w[np.argmax(x)],
    "take": lambda w, x: np.take(w, np.argmax(x), 0),
    "matmul": lambda w, x: w @ x + x @ w,
    "dot": lambda w, x: np.dot(w, x),
    "einsum": lambda w, x: np.einsum("...ij,...j", w[None], x[None]),
    "solve": np.linalg.solve,
    "solve_triangular": lambda w, x: adbridge.namespace(x).scipy.linalg.solve_triangular(w, x),
}


@pytest.mark.parametrize("use", SHARED)
def test_a_shared_argument_has_one_gradient(use):
    def batched(w):
        return (tape.vmap(SHARED[use], (None, 0))(w, ROWS) ** 2).sum()

    def looped(w):
        return sum((SHARED[use](w, tape.Variable(x)) ** 2).sum() for x in ROWS)

    w = ROWS[:100] + 40 * np.eye(100)
    expected = tape.Variable(tape.grad(looped)(w)).value
    found, peak = peak_bytes(tape.grad(batched), w)
    assert_close(found, expected, 1e-9)
    assert peak < len(ROWS) * w.nbytes / 5


@pytest.mark.parametrize("is_tall", [True, False])
def test_least_squares_is_linear_in_the_long_side(is_tall):
    a = np.random.default_rng(0).random((3000, 4))
    a = a if is_tall else a.T
    b, direction = np.cos(np.arange(len(a))), np.sin(a * 50)
    gradient, peak = peak_bytes(tape.grad(lambda a: np.linalg.lstsq(a, b)[0].sum()), a)
    above, below = (scipy.linalg.lstsq(a + h * direction, b)[0].sum() for h in (1e-6, -1e-6))
    assert_close(np.vdot(gradient, direction), (above - below) / 2e-6, 1e-6)
    assert peak < 100 * a.nbytes
