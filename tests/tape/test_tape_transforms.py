"""vmap, checkpoint, stop_gradient and updates. test_tape_rules.py maps every rule as well."""

import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import adbridge
from adbridge import ArgumentError, NoRuleError, tape
from adbridge.tape import Variable, extend
from frameworks import assert_close

X = np.random.default_rng(0).normal(size=(2, 3, 4))


def test_axes_are_as_in_jax():
    def f(p, x, *, shift):
        return {"y": p["w"] * x + p["b"][0] + shift, "same": p["w"]}, 1.0

    args = {"w": X[0, 0], "b": [X[0].T, X[1]]}, X[1]
    axes = ({"w": None, "b": [1, 0]}, -2), ({"y": 1, "same": None}, 0)
    found, expected = (lib.vmap(f, *axes)(*args, shift=X[0, :, 0]) for lib in (tape, jax))
    assert_close(tuple(jax.tree.leaves(found)), tuple(jax.tree.leaves(expected)))
    assert_close(tape.vmap(tape.vmap(np.dot, (None, 0)), (0, None))(*X), X[0] @ X[1].T)
    assert tape.vmap(tape.grad(lambda x: np.sort(x).prod()))(X[0, :0]).shape == (0, 4)


PARTS = [0, -1, None, ..., slice(None), slice(1, None), "mapped", "mapped 0-d", "array", "mask"]


@given(
    st.lists(st.sampled_from(PARTS), max_size=3).filter(lambda p: p.count(...) < 2), st.booleans()
)
def test_any_index_under_vmap(parts, maps_x):
    def f(x, i):
        mask = np.array([True, False, True])
        named = {"mapped": i, "mapped 0-d": i[0], "array": np.array([[2], [0]]), "mask": mask}
        index = tuple(named[p] if isinstance(p, str) else p for p in parts)
        return x[index] ** 2 + x.at[index].add(x[index] ** 2)[index] + x.at[index].set(3.0).sum()

    xs, rows = np.random.default_rng(1).normal(size=(2, 3, 3, 3)), np.array([[0, 0], [2, 1]])

    def looped(xs):
        return np.stack([f(xs[k * maps_x], rows[k]) for k in range(2)])

    def mapped(xs):
        return tape.vmap(f, (0 if maps_x else None, 0))(xs if maps_x else xs[0], rows)

    (value, pull), (expected, back) = (tape.vjp(g, xs) for g in (mapped, looped))
    assert_close((value, *pull(expected)), (expected, *back(expected)))


def test_an_op_runs_once_for_a_batch_and_any_primitive_can_loop():
    runs = []
    op = adbridge.op(out=lambda x, w: x, batched=("x",))(lambda x, w: runs.append(1) or x * x * w)
    op.pullback(lambda x, w, out: (2 * x.value * w.value * out.grad, None))
    slopes = tape.vmap(tape.grad(lambda x: op(x, X[0, 0]).sum()))(X)
    assert_close((slopes, len(runs)), (2 * X * X[0, 0], 1))
    reverse = extend.Linear(lambda a: a[::-1], lambda g, _: g[::-1])
    for rows in X, X[:0]:
        assert_close(tape.vmap(reverse)(rows), rows[:, ::-1])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: tape.vmap(np.add)(X, X[0]), r"sizes \[2, 3\]"),
        (lambda: tape.vmap(np.add, (0,))(X, X), "one entry for each argument"),
        (lambda: tape.vmap(np.sin, 3)(X), r"argument \[0\] is no .* axis 3"),
        (lambda: tape.vmap(len, ({"b": 0},))({"a": X}), r"no entry for argument \[0\]\['a'\]"),
        (lambda: tape.vmap(np.sin, 0, None)(X), "differs between examples"),
        (lambda: tape.vmap(lambda x: x if x.sum() > 0 else -x)(X), "Use where"),
        (lambda: tape.vmap(lambda x: x[x > 0])(X), "different shapes"),
        (lambda: tape.vmap(lambda x: x.value)(X), "a value for each example"),
        (lambda: tape.grad(lambda x: x.__setitem__(0, 1))(X), r"\.at\[i\]\.set"),
        (lambda: tape.grad(lambda x: tape.at(np.arange(3))[0].set(x))(1.0), "cannot put float64"),
    ],
)
def test_misuse(attempt, message):
    with pytest.raises(ArgumentError, match=message):
        attempt()


def test_only_the_winner_of_a_repeated_index_has_a_gradient():
    y = np.array([1.0, 2, 3])
    value, pull = tape.vjp(lambda y: Variable(np.zeros(2)).at[[0, 0, 1]].set(y), y)
    assert_close((value, *pull(np.ones(2))), ([2, 3], [0, 1, 1]))
    assert_close(tape.at(y)[[1, 1]].add(1), [1, 4, 3])
    with pytest.raises(NoRuleError, match="may repeat"):
        tape.at(y)[[1, 1]].multiply(2)


def test_stop_gradient_at_every_order():
    def f(lib):
        return lambda x: x**2 * lib.stop_gradient({"x": x**3})["x"]

    for way in (lambda m: m.grad), (lambda m: lambda g: lambda x: m.jvp(g, (x,), (x * 0 + 1,))[1]):
        found = tape.vmap(way(tape)(way(tape)(f(tape))))(X[0, 0])
        assert_close(found, jax.vmap(way(jax)(way(jax)(f(jax.lax))))(jnp.array(X[0, 0])))


def peak_arrays(f):
    tracemalloc.start()
    try:
        found = tape.grad(lambda x: f(x).sum())(np.ones(100_000))
        return tracemalloc.get_traced_memory()[1] / 800_000, found[0]
    finally:
        tracemalloc.stop()


def repeated(f, times):
    return lambda x: functools.reduce(lambda y, _: f(y), range(times), x)


def test_checkpoints_save_memory_and_nest():
    whole, expected = peak_arrays(repeated(np.sin, 125))
    flat, first = peak_arrays(repeated(tape.checkpoint(repeated(np.sin, 25)), 5))
    inner = tape.checkpoint(repeated(np.sin, 5))
    nested, second = peak_arrays(repeated(tape.checkpoint(repeated(inner, 5)), 5))
    assert_close((first, second), (expected, expected))
    assert whole > 125
    assert nested <= flat < 36


def test_a_checkpoint_sees_closures_and_random_numbers_as_they_were():
    dropout = adbridge.from_torch(torch.nn.functional.dropout)

    def loss(wrap):
        def f(ws):
            rng, x = np.random.default_rng(0), np.ones(4)
            torch.manual_seed(0)
            for w in ws:
                x = wrap(lambda x: np.sin(x * w + rng.random(4)) + dropout(x * w))(x)  # noqa: B023
            return x.sum()

        return f

    _, pull = tape.vjp(loss(tape.checkpoint), X[0])
    for _ in range(2):
        assert_close(pull(1.0)[0], tape.grad(loss(lambda f: f))(X[0]))


def test_derivatives_inside_and_around_a_checkpoint():
    slope = tape.checkpoint(tape.grad(tape.checkpoint(lambda x: np.sin(x) ** 2)))
    x = X[0, 0]
    assert_close(tape.vmap(tape.grad(slope))(x), 2 * np.cos(2 * x))
    assert_close(tape.grad(lambda x: tape.vmap(tape.grad(slope))(x).sum())(x), -4 * np.sin(2 * x))
