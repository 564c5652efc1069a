"""The tape's engine, against closed forms."""

import copy
import math
import pickle
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import adbridge
from adbridge import ArgumentError, NoRuleError, Spec, tape
from adbridge.tape import Variable
from frameworks import ROOT, assert_close, host, python


def test_numpy_and_cupy_functions_dispatch():
    cupy = pytest.importorskip("cupy", reason="needs CuPy, though no GPU")
    x = np.array([[0.3, 0.4]])
    for xp in np, cupy:
        found = tape.grad(lambda v, xp=xp: xp.sum(xp.divide(xp.sin(v), xp.abs(v))) + xp.mean(v))(x)
        assert_close(found, np.cos(x) / x - np.sin(x) / x**2 + 0.5)
    assert_close(
        tape.grad(lambda v: np.linalg.norm(x * np.concatenate([v, v])[:1]))(x),
        x**3 / np.linalg.norm(x * x),
    )


@given(shapes=mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3))
def test_broadcasting_and_promotion(shapes):
    x, y = np.full(shapes.input_shapes[0], 2, "f"), np.full(shapes.input_shapes[1], 3.0)
    for_x, for_y = tape.grad(lambda x, y: (x * y).sum(), (0, 1))(x, y)
    assert (for_x.dtype, for_y.dtype) == (x.dtype, y.dtype)
    size = math.prod(shapes.result_shape)
    assert_close(
        (for_x, for_y), (0 * x + 3 * size / (x.size or 1), 0 * y + 2 * size / (y.size or 1))
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_points_where_formulas_break():
    x = np.array([0.0, 2.0, 3.0])
    for f, expected in [
        (np.prod, [6, 0, 0]),
        (lambda v: np.sign(v + 1j).real.sum(), (1 + x * x) ** -1.5),
        (lambda v: (v**0 + v**2 + 0.0 ** (v + 1)).sum(), [0, 4, 6]),
        (lambda v: np.linalg.vector_norm(0 * v) + abs(v * 1j).sum(), [0, 1, 1]),
        (lambda v: np.where(v > 0, v, np.inf * v.value).sum(), [0, 1, 1]),
        (lambda v: v[v > 1].sum() + v[[0, 0]].sum(), [2, 1, 1]),
        (lambda v: np.max(v * [1, np.nan, 1] + 0), [0, np.nan, 0]),
        (lambda v: v.astype(np.float32).sum() + v.astype(int).sum(), [1, 1, 1]),
        (lambda v: copy.deepcopy({"v": v})["v"].sum(), [1, 1, 1]),
    ]:
        assert_close(tape.grad(f)(x), expected)


def test_no_perturbation_confusion():
    def forward(f):
        return lambda x: tape.jvp(f, (x,), (1.0,))[1]

    for outer in tape.grad, forward:
        for inner in tape.grad, forward:
            assert outer(lambda x, d=inner: x * d(lambda y: x + y)(1.0))(1.0) == 1
            assert outer(lambda x, d=inner: x * d(lambda y: x)(x))(1.0) == 0
    f = np.sin
    for d in [tape.grad, forward] * 3:
        f = d(f)
    assert_close(f(0.5), -np.sin(0.5))


def test_containers_aux_and_argnums():
    def f(params, scale, *, shift):
        return (params["w"][0] * params["w"][1]).sum() * scale + shift, {
            "aux": scale * 2,
            "n": "text",
        }

    params = {"w": [np.ones(2), 3.0], "unused": (np.ones(1), None)}
    (value, aux), (grads, for_scale) = tape.value_and_grad(f, (0, -1), True)(params, 2.0, shift=1)
    assert (value, aux, for_scale) == (13, {"aux": 4, "n": "text"}, 6)
    assert type(aux["aux"]) is not Variable
    assert_close((*grads["w"], grads["unused"][0]), ([6, 6], 4, [0]))
    assert tape.jvp(lambda p: ({"y": p["x"] ** 2}, 7), ({"x": 3.0},), ({"x": 1.0},), True) == (
        {"y": 9},
        {"y": 6},
        7,
    )


def test_gradients_are_the_callers_own():
    x, cotangent = np.ones(3), np.ones(3)
    first, second = tape.vjp(lambda a, b: a + b, x, x)[1](cotangent)
    first += 1
    tape.grad(np.sum)(x)[0] = 5
    assert_close((second, cotangent), (x, x))


def test_an_index_array_may_be_reused():
    def f(x):
        index, total = np.zeros(1, int), 0
        for i in range(3):
            index[0] = i
            total = total + (i + 1) * (x[index] + np.take(x, index)).sum()
        return total

    assert_close(tape.grad(f)(np.ones(3)), [2, 4, 6])


def test_constant_variable():
    v = Variable([1.0, 2.0])
    assert isinstance(np.sin(v), Variable)
    assert_close(tape.grad(lambda x: (x * v).sum())(np.ones(2)).value, [1, 2])


def write_in_place(v):
    v += 1


def add_into(v):
    total = np.zeros(2)
    total += v


@pytest.mark.parametrize(
    "escape",
    [
        *(np.asarray, np.array, pickle.dumps, write_in_place, add_into),
        lambda v: np.array([v[0], v[1]]),
        lambda v: float(v[0]),
        lambda v: math.sin(v[0]),
        lambda v: v[0].item(),
        lambda v: np.from_dlpack(v),
        lambda v: np.sin(v, out=np.zeros(2)),
        lambda v: np.sum(v, out=np.zeros(())),
        lambda v: np.sin(v, np.zeros(2)),
        lambda v: v.__setitem__(0, 1),
        lambda v: np.zeros(2).__setitem__(..., v),
        lambda v: np.zeros(2).__setitem__(0, v[0]),
        lambda v: np.zeros(2, int).__setitem__(0, v[0]) or np.ones(2).dot(v),
        lambda v: v * np.ma.ones(2),
        *(np.unique, np.median, np.add.reduce, np.spacing),
        lambda v: np.sum(v, where=v > 0),
        lambda v: np.sin(v, where=v > 0),
        lambda v: v.reshape(2, 1, order="F"),
        lambda v: np.pad(v, 1, "median"),
        lambda v: np.linalg.qr(v[:, None], "complete"),
        lambda v: tape.jvp(adbridge.namespace(v).special.gammainc, (v, v), (v, v)),
    ],
)
def test_nothing_falls_off_the_tape(escape):
    with pytest.raises(
        (ArgumentError, NoRuleError, ValueError), match=r"adbridge\.tape|a sequence"
    ):
        tape.vjp(escape, np.ones(2))


def test_values_that_the_tape_holds_are_read_only():
    value, _ = tape.vjp(np.exp, np.ones(2))
    for held in value, Variable(np.ones(2)).value:
        with pytest.raises(ValueError, match="read-only"):
            held[0] = 5


def test_misuse():
    leaked, x = [], np.ones(2)
    tape.grad(lambda v: leaked.append(v) or v.sum())(x)
    for attempt, message in [
        (lambda: leaked[0] * 2, "used after"),
        (lambda: tape.grad(lambda v: v)(x), "one real scalar result"),
        (lambda: tape.grad(np.sum)(np.arange(2)), "has no derivative"),
        (lambda: tape.grad(np.sum, 1)(x), "argnums=1"),
        (lambda: tape.grad(np.sum, has_aux=True)(x), r"returns \(value, aux\)"),
        (lambda: tape.vjp(np.sin, x)[1](np.ones(3)), r"must be float64\[2\]"),
        (lambda: tape.jvp(np.sin, (x,), (x.astype("f"),)), r"must be float64\[2\]"),
        (lambda: tape.jvp(np.sin, x, x), "takes tuples"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            attempt()


@pytest.mark.slow
def test_chain_of_100_000_ops():
    def chain(x):
        for _ in range(100_000):
            x = x * 1.00001
        return x

    assert_close(tape.grad(chain)(1.0), 1.00001**100_000, 1e-9)
    assert_close(tape.vjp(chain, 1.0)[0], 1.00001**100_000, 1e-9)  # dropped with no backward pass


def test_memory_is_freed_during_the_backward_pass():
    held = {}
    probe = adbridge.op(out=lambda x: x)(lambda x: x)
    probe.pullback(lambda x, out: held.update(end=tracemalloc.get_traced_memory()[0]) or out.grad)

    def chain(x):
        x = probe(x)
        for _ in range(50):
            x = np.sin(x) + 1
        held["start"] = tracemalloc.get_traced_memory()[0]
        return x.sum()

    tracemalloc.start()
    try:
        tape.grad(chain)(np.ones(100_000))
    finally:
        tracemalloc.stop()
    assert 50 < held["start"] / 800_000 < 56  # one array for each sine, none for the sums
    assert held["end"] / 800_000 < 8


@adbridge.op(out=lambda x, index, bias: (x, Spec((), "int64"), Spec((), x.dtype)), derive=True)
def softened(x, index, bias=None, *, power=2):
    xp = adbridge.namespace(x)
    y = xp.tanh(x[index] + (0 if bias is None else bias)) ** power
    return y, xp.argmax(y), xp.sum(x * y)


def test_derive_gives_every_order(fw):
    index, x = fw.array([1, 1, 0]), fw.array([0.3, -0.5, 0.8])

    def ours(t):
        y, _, total = softened(t * x, index, power=3)
        return y.sum() * total

    def native(t):
        y = fw.xp.tanh((t * x)[index]) ** 3
        return y.sum() * (t * x * y).sum()

    t = fw.array(0.7)
    for step in fw.grad, lambda f: lambda s: fw.jvp(f, (s,), (t,))[1], fw.grad:
        ours, native = step(ours), step(native)
        assert_close(host(ours(t)), native(t))
    assert "derived by the tape" in adbridge.explain(softened, x, index)


def test_derive_refuses_what_it_cannot_trace():
    with pytest.raises(adbridge.RuleError, match="returns its results"):
        adbridge.op(out=lambda x: x, derive=True)(lambda x, out: None)
    op = adbridge.op(out=lambda x: x, derive=True)(lambda x: np.asarray(x) * 2)
    with pytest.raises(ArgumentError, match="lose its derivative"):
        jax.grad(op)(jax.device_put(1.0, jax.devices("cpu")[0]))


def test_fit_example_recovers_the_parameters():
    first, *rows = python(ROOT / "examples/fit_curve.py").stdout.splitlines()
    assert "successfully" in first
    assert len(rows) == 4
    for _, value, _, error, _, true in map(str.split, rows):
        assert abs(float(value) - float(true)) < 3 * float(error) < 0.1


@pytest.mark.parametrize("dtype", [bool, "u1", "i1", "f2"])
@pytest.mark.parametrize("name", ["minimum", "maximum", "arctan2", "power", "hypot", "divide"])
def test_small_operands_count_as_their_values(name, dtype):
    f, x = getattr(np, name), np.array([0.5, 1.5, 1.25])
    small = np.array([1, 127, 0 if name == "power" else 100]).astype(dtype)
    for order in 1, -1:
        found = tape.grad(lambda x, order=order: f(*(x, small)[::order]).sum())(x)
        above, below = (f(*(x + h, small.astype(float))[::order]) for h in (1e-7, -1e-7))
        np.testing.assert_allclose(found, (above - below) / 2e-7, 1e-5, 1e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_degenerate_arguments_give_numpys_values():
    x = np.array([10.0, 200])
    for f in (lambda x: np.var(x, ddof=3)), (lambda x: np.diff(x, n=0, prepend=1.0)):
        np.testing.assert_array_equal(tape.vjp(f, x)[0], f(x))


@pytest.mark.parametrize("row", [lambda x, i: x[i], lambda x, i: np.take(x, i, 0)])
def test_a_loop_over_rows_makes_few_whole_arrays(row, monkeypatch):
    x, made, zeros = np.arange(600.0).reshape(200, 3), [], np.zeros
    monkeypatch.setattr(np, "zeros", lambda *args: made.append(args[0]) or zeros(*args))

    def loss(x):
        return sum((row(x, i) ** 3).sum() for i in range(200))

    assert_close(tape.grad(loss)(x), 3 * x**2)
    assert 0 < made.count(x.shape) <= 2
    assert_close(tape.grad(lambda x: tape.grad(loss)(x).sum())(x), 6 * x)
