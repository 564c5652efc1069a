import jax
import numpy as np
import pytest
from PIL import Image

from adbridge import ArgumentError, NoRuleError, newton, tape
from frameworks import ROOT, assert_close, host, python
from styles import square

P = np.array([[4.0, 1], [9, 2], [2, 3]])


def system(z, p):
    """x² = a and x y = b, so x = √a and y = b / √a. Its Jacobian is not symmetric."""
    return z * z[:, :1] - p


def roots(p):
    return p / p[:, :1] ** 0.5


def solve(fw, f, *args, **options):
    def call(*args):
        return newton(f, *args, **options)

    return (jax.jit(call) if fw.name == "jit" else call)(*fw.arrays(*args))


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.slow
def test_roots_and_steps(fw, mode):
    start = np.array([[2.0, 0.5], [1.3, 1], [50, 1]])
    result = solve(fw, system, start, P, mode=mode)
    assert_close(result.x, roots(P))
    assert host(result.converged).all()
    first, second, third = host(result.steps)
    assert 0 == first < second < third
    cut = solve(fw, system, start, P, max_steps=2, mode=mode)
    assert_close((cut.converged, cut.steps), ([True, False, False], [0, 2, 2]))


@pytest.mark.slow
def test_damping_rescues_an_overshoot(fw):
    result = solve(fw, lambda x: fw.xp.arctan(x), np.array([[3.0], [-40]], "f"))
    assert_close(result.x, [[0], [0]], 1e-5)


@pytest.mark.slow
def test_bad_rows_do_not_spoil_the_others(fw):
    """A good row; a singular start; no root; a NaN."""
    start, p = np.array([[1.0], [0], [1], [1]]), np.array([[4.0], [4], [-4], [np.nan]])
    result = solve(fw, lambda x, p: x * x - p, start, p)
    assert_close((result.converged, result.x[0]), ([True, False, False, False], [2]))
    assert np.isfinite(host(result.x)).all()
    x0, rows = fw.arrays(start, p)
    shared = fw.grad(lambda s: newton(lambda x, s: x * x - rows - s, x0, s).x.sum())
    assert_close(shared(fw.array(0.0)), 0.25)


@pytest.mark.slow
def test_derivatives_are_implicit(fw):
    p = fw.array(P)

    def found(p):
        return (newton(system, fw.array(np.ones((3, 2))), p).x ** 3).sum()

    def closed(p):
        return (roots(p) ** 3).sum()

    def along(f):
        return lambda q: fw.jvp(f, (q,), (p,))[1]

    def summed(f):
        return lambda q: (fw.grad(f)(q) ** 2).sum()

    assert_close(fw.grad(found)(p), fw.grad(closed)(p), 1e-8)
    for inner in along, summed:
        assert_close(fw.grad(inner(found))(p), fw.grad(inner(closed))(p), 1e-8)
        assert_close(along(inner(found))(p), along(inner(closed))(p), 1e-8)
    with pytest.raises(NoRuleError, match="order 3"):
        fw.grad(summed(summed(found)))(p)
    at_the_root = fw.grad(lambda p: newton(system, fw.array(roots(P)), p).x.sum())(p)
    assert_close(at_the_root, fw.grad(lambda p: roots(p).sum())(p))  # no step was taken to unroll


def test_op_with_only_a_pullback_and_a_captured_parameter(fw):
    x0 = fw.array(np.ones((3, 2)))
    found = fw.grad(lambda p: newton(lambda x, q: square(x) - q["a"] * p, x0, {"a": 1.0}).x.sum())
    assert_close(found(fw.array(P)), 0.5 / np.sqrt(P))


def test_bad_input(fw):
    x = fw.array(P)
    for args, options, message in [
        ((lambda x: x, x[0]), {}, r"shape \(rows, n\)"),
        ((lambda x: x[:, :1], x), {}, "must be like 'x0'"),
        ((lambda x: x, x), {"tol": -1}, "tol=-1"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            newton(*args, **options)


@pytest.mark.slow
def test_closed_orbits_example(tmp_path):
    output = python(ROOT / "examples/closed_orbits.py", cwd=tmp_path).stdout
    assert "converged: 100000 of 100000" in output
    assert float(output.split("largest residual:")[1].split()[0]) <= 1e-10
    assert Image.open(tmp_path / "closed_orbits.png").size == (640, 480)


@pytest.mark.slow
def test_a_failed_row_leaves_the_others_derivatives_alone(fw):
    root, start = fw.arrays([[2.0], [np.nan]], np.ones((2, 1)))

    def first(p):
        return newton(lambda x, p: x * x - p * p * p * root, start, p).x[0, 0]

    p = fw.array(2.0)  # the root is sqrt(2) * p**1.5
    assert_close(fw.grad(first)(p), np.array(3.0), 1e-8)
    assert_close(fw.grad(fw.grad(first))(p), np.array(0.75), 1e-8)


@pytest.mark.parametrize("size", [3, 200], ids=["as many as rows", "large"])
@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("is_passed", [False, True], ids=["closed over", "passed"])
@pytest.mark.slow
def test_a_failed_row_does_not_reach_a_shared_parameter(fw, size, mode, is_passed):
    data, start = fw.arrays([[4.0], [-1.0], [9.0]], np.ones((3, 1)))

    def total(w):
        def f(x, given=w):  # the failed row's NaN arises from the parameter and the data together
            return x - fw.xp.sqrt(data * (given * given).sum())

        return newton(f, start, *[w] * is_passed, mode=mode).x.sum()

    w = np.linspace(1, 2, size)
    with np.errstate(invalid="ignore"):
        assert_close(fw.grad(total)(fw.array(w)), 5 * w / np.linalg.norm(w), 1e-8)


def test_with_no_root_at_all_the_gradient_is_zero(fw):
    data, start, a = fw.arrays([[-4.0], [-1.0]], np.ones((2, 1)), 2.0)
    slope = fw.grad(lambda a: newton(lambda x, a: x - a * fw.xp.sqrt(data), start, a).x.sum())
    with np.errstate(invalid="ignore"):
        assert_close(slope(a), 0)


def test_a_failed_row_of_a_large_parameter_has_zero_gradient():
    p = np.full((40, 1), 4.0)
    p[3] = -1

    def total(p):
        return newton(lambda x, p: x - np.sqrt(p), np.ones((40, 1)), p).x.sum()

    with np.errstate(invalid="ignore"):
        assert_close(tape.grad(total)(p), np.where(p > 0, 0.25, 0))


def test_a_singular_root_has_no_derivative_and_the_others_keep_theirs(fw):
    start, p = fw.arrays([[0.0], [1.0]], [[0.0], [4.0]])
    value, pull = fw.vjp(lambda p: newton(lambda x, p: x * x - p, start, p).x, p)
    assert_close(value, np.array([[0.0], [2]]), 1e-8)
    assert_close(pull(fw.array([[0.0], [1]]))[0], np.array([[0], [0.25]]), 1e-8)
    assert np.isnan(host(pull(fw.array([[1.0], [1]]))[0])).tolist() == [[True], [False]]


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.slow
def test_coupled_rows_have_no_derivative(fw, mode):
    def solve(p):
        return newton(
            lambda x, p: x + 0.3 * x.sum() - p,
            fw.array(np.zeros((2, 1))),
            p,
            mode=mode,
            max_steps=200,
        ).x

    with fw.raises(ArgumentError, "depends on other rows"):
        host(fw.grad(lambda p: solve(p)[0, 0])(fw.array([[1.0], [2]])))
