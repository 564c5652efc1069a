"""What the compiler derives, against PyTorch's own differentiation of the same functions."""

import jax
import numpy as np
import pytest
import torch
from torch import func

from cuda_ops import assemble
from cuda_sources import CASES, functor
from frameworks import Torch, assert_close

cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def both_sides(case, device):
    """The op and its twin, as functions from the float inputs to the float outputs."""

    def restrict(f, device):
        given = Torch(device).arrays(*case.inputs())

        def restricted(*floats):
            supply = iter(floats)
            results = f(*(next(supply) if x.is_floating_point() else x for x in given))
            return tuple(y for y in jax.tree.leaves(results) if y.is_floating_point())

        return restricted, tuple(x for x in given if x.is_floating_point())

    return restrict(lambda *x: case.op(*x, **case.static), device), restrict(case.native, "cpu")


def noise(arrays, seed):
    rng = np.random.default_rng(seed)
    return tuple(torch.tensor(rng.normal(size=x.shape), device=x.device) for x in arrays)


def pull(f):
    def gradients(*x):
        value, back = func.vjp(f, *x)
        return (*value, *back(tuple(y * n for y, n in zip(value, noise(value, 1), strict=True))))

    return gradients


def push(f):
    return lambda *x: func.jvp(f, x, tuple(a * n for a, n in zip(x, noise(x, 2), strict=True)))[1]


def compare(case, device, *transforms):
    results = []
    for f, x in both_sides(case, device):
        for transform in transforms:
            f = transform(f)
        results.append(f(*x))
    assert_close(*results, tol=1e-8)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(c, id=c.name, marks=[pytest.mark.slow] * (i % 3 > 0))
        for i, c in enumerate(CASES)
    ],
)
def test_first_order(case, device):
    compare(case, device, pull)
    compare(case, device, push)


@cases
@pytest.mark.slow
def test_second_order(case, device):
    for inner in pull, push:
        for outer in pull, push:
            compare(case, device, inner, outer)


@cases
@pytest.mark.slow
def test_compiles_for_a_gpu(case):
    pullback, *others = assemble(case.op, *case.inputs(), order=2, **case.static)
    assert len(others) == 3
    assert b"atom.cas" not in pullback


@pytest.mark.parametrize("slope", [None, 6], ids=["derived", "custom rule"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.slow
def test_functor(fw, slope, dtype):
    op, ones = functor(slope), fw.array(np.ones(16, dtype))
    cells = np.arange(16, dtype=dtype)
    for a, b, da in (
        (0 * cells + 12, 0 * cells + 437, 0 * cells + 72),
        (cells, 3 * cells**2 + 5, 6 * cells),
    ):
        value, back = fw.vjp(op, fw.array(a))
        assert_close((value, *back(ones)), (b, da))
        assert_close(fw.jvp(op, (fw.array(a),), (ones,)), (b, da))


@pytest.mark.slow
def test_custom_rule_is_the_one_that_runs_and_keeps_a_tape_for_each_call(device, tmp_path):
    fw, a = Torch(device), np.arange(100.0)  # each thread calls the function four or five times
    op, ones = functor(slope=7), fw.array(np.ones(100))
    assert_close(fw.vjp(op, fw.array(a))[1](ones)[0], 7 * a)
    assert_close(fw.jvp(op, (fw.array(a),), (ones,))[1], 7 * a)
    assert_close(
        func.grad(lambda x: func.grad(lambda z: op(z).sum())(x).sum())(fw.array(a)), 7 * ones
    )
    assemble(op, a, order=2)


def test_a_tangent_that_is_the_inputs_own_memory(fw):
    """Where a pointer may lead to a nondiff array, equal addresses are taken to mean that."""
    case = next(case for case in CASES if case.name == "nondiff, chosen at run time")
    (x, table), own = case.inputs(), np.arange(24) % 3 > 0
    given, constant = fw.arrays(x, table)

    def along_itself(f):
        return lambda x: fw.jvp(f, (x,), (x,))[1]

    first = along_itself(lambda x: case.op(x, constant))
    assert_close(first(given), np.where(own, 2 * x, table) * x)
    assert_close(along_itself(first)(given), np.where(own, 4 * x, table) * x)
    hessian_product = fw.vjp(fw.grad(lambda x: case.op(x, constant).sum()), given)[1]
    assert_close(hessian_product(given)[0], 2 * x * own)
