"""The tape's rules, against NumPy's values and against JAX's derivatives or finite differences."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st

import adbridge
import strict_cupy
from adbridge import tape
from adbridge.tape import Variable
from frameworks import ROOT, Tape, assert_close, python
from tape_expressions import ANY_DTYPE, BY_DIFFERENCES, COMPLEX_BY_DIFFERENCES, MODES, REAL

IN_JAX = [(e, np.float64) for e in ANY_DTYPE + REAL] + [(e, np.complex128) for e in ANY_DTYPE]
OTHERS = [(e, np.float64) for e in BY_DIFFERENCES + COMPLEX_BY_DIFFERENCES]
OTHERS += [(e, np.complex128) for e in COMPLEX_BY_DIFFERENCES]


def each(cases):
    return pytest.mark.parametrize(
        ("expression", "dtype"), cases, ids=lambda p: getattr(p, "__name__", p)
    )


def sample(dtype):
    real, imag = np.random.default_rng(0).uniform(0.15, 0.85, (2, 4, 3, 4))
    return list(real + 1j * imag / 2 if dtype is np.complex128 else real)


def evaluate(expression, x, y):
    if isinstance(x, jax.Array):
        xp, sp = jnp, jax.scipy
    elif isinstance(x, Variable) or isinstance(y, Variable):
        xp = adbridge.namespace(x if isinstance(x, Variable) else y)
        sp = xp.scipy
    else:
        xp, sp = np, scipy
    names = {"xp": xp, "sp": sp, "x": x, "y": y}
    if re.search(r"\ba\b[^b]", expression):
        names["a"] = x[:, :3] * y[:, 1:] + xp.diag(xp.arange(1, 4).astype(x.dtype))
    if ".at[" in expression and xp is not jnp:
        names["xp"] = adbridge.namespace(Variable(x))
        expression = re.sub(r"\b([xy])\.at\[", r"Variable(\1).at[", expression)
    return eval(expression, names | {"Variable": Variable})


def derivatives(lib, expression, x, y, u, v):
    """Values, first and second derivatives in all four orders of the modes."""
    f = functools.partial(evaluate, expression)

    def pull(f):
        def gradients(x, y):
            value, back = lib.vjp(f, x, y)
            first, second = back(value.conj() if lib is jax else value)
            return (first + 2 * second).conj() if lib is jax else first + 2 * second

        return gradients

    def push(f):
        return lambda x, y: lib.jvp(f, (x, y), (u * y, v * x))[1]

    orders = pull(f), push(f), pull(pull(f)), push(pull(f)), pull(push(f)), push(push(f))
    return (lib.vjp(f, x, y)[0], *(g(x, y) for g in orders))


def check_on_the_stand_in(expression, values, expected, monkeypatch):
    cupy = strict_cupy.install(monkeypatch)
    found = derivatives(tape, expression, *map(cupy.array, values))
    assert not strict_cupy.host_reads
    assert_close(found, expected, 1e-8)


@each(IN_JAX)
@pytest.mark.slow
def test_rule_matches_jax(expression, dtype, device, monkeypatch):
    values = sample(dtype)
    # XLA may compute a complex modulus twice, and then find that neither equals the maximum.
    with jax.disable_jit("ord=xp.inf" in expression):
        expected = jax.jit(functools.partial(derivatives, jax, expression))(*values)
    assert_close(derivatives(tape, expression, *Tape(device).arrays(*values)), expected, 1e-8)
    if device == "cpu":
        check_on_the_stand_in(expression, values, expected, monkeypatch)


@each(OTHERS)
def test_rule_matches_differences(expression, dtype, monkeypatch):
    x, y, u, v = sample(dtype)
    f = functools.partial(evaluate, expression)

    def slope(f):
        return (f(x + 1e-6 * u, y + 1e-6 * v) - f(x - 1e-6 * u, y - 1e-6 * v)) / 2e-6

    def gradients(x, y):
        value, pull = tape.vjp(f, x, y)
        return np.stack(pull(value))

    value, tangent = tape.jvp(f, (x, y), (u, v))
    assert_close(tangent, slope(f), 1e-6)
    assert_close(np.vdot(gradients(x, y), [u, v]).real, np.vdot(value, slope(f)).real, 1e-6)
    assert_close(tape.jvp(gradients, (x, y), (u, v))[1], slope(gradients), 1e-5)
    if "radius=3" not in expression:  # no filter's size may depend on a value on a GPU
        expected = derivatives(tape, expression, x, y, u, v)
        check_on_the_stand_in(expression, (x, y, u, v), expected, monkeypatch)


@each(IN_JAX + OTHERS)
def test_vmap_checkpoint_and_single_precision(expression, dtype):
    def both(x, y, f=functools.partial(evaluate, expression)):  # noqa: B008
        value, pull = tape.vjp(f, x, y)
        return value, *pull(value)

    x, y, u, v = sample(dtype)
    f, xs, ys = functools.partial(evaluate, expression), np.stack([x, u]), np.stack([y, v])
    expected = [*map(np.stack, zip(both(x, y), both(u, v), strict=True))]
    assert_close(tape.vmap(both)(xs, ys), tuple(expected), 1e-9)
    assert_close(both(xs, ys, tape.checkpoint(tape.vmap(f))), tuple(expected), 1e-9)
    assert_close(tuple(z[1] for z in tape.vmap(both, (0, None))(xs, y)), both(u, y), 1e-9)
    assert_close(tuple(z[1] for z in tape.vmap(both, (None, 0))(x, ys)), both(x, v), 1e-9)
    single = np.complex64 if dtype is np.complex128 else np.float32
    found = both(x.astype(single), y.astype(single))
    assert found[1].dtype == found[2].dtype == single
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours / (scale := 1 + abs(theirs[0]).max()), theirs[0] / scale, 2e-3)


@each([case for case in IN_JAX + OTHERS if not re.search(r"\.at\[|descending|min=", case[0])])
def test_values_and_dtypes_are_numpys(expression, dtype):
    for kind in dtype, np.complex64 if dtype is np.complex128 else np.float32:
        x, y = (z.astype(kind) for z in sample(dtype)[:2])
        found, expected = (
            evaluate(expression, Variable(x), Variable(y)).value,
            evaluate(expression, x, y),
        )
        scale = 1 + abs(expected).max()
        assert_close(found / scale, expected / scale, 1e-9 if kind is dtype else 1e-3)
        assert found.dtype == expected.dtype


@pytest.mark.parametrize(
    "expression",
    [
        'xp.einsum("ij,kj->ik", x.T, y.T) + xp.kron(x, y).sum() + xp.inner(x, y).sum()',
        "xp.fft.irfft(xp.fft.rfft(x) * xp.fft.fft(y, 2)) + xp.fft.fftshift(x, 1)[:, :2]",
        "xp.pad(x, 1, constant_values=2) * xp.vstack([x, y]).sum() + xp.cross(x, y).sum()",
        "xp.hsplit(x, 3)[1] * xp.gradient(y, axis=1) + xp.interp(x, xp.arange(2.0), xp.ones(2))",
        "x.at[:, 0].set(y[:, 1]).at[xp.arange(0)].add(y) * sp.special.erf(x)",
        "sp.special.logsumexp(x * y, 1) + xp.linalg.det(x[:, None] * y[..., None])",
        "xp.linalg.det(x @ y.T) + xp.linalg.slogdet(x @ y.T)[1] + xp.linalg.pinv(x).sum()",
        "xp.linalg.eigh(x[:, None] * x[..., None])[1] * xp.linalg.svd(y[:, None])[1][..., None]",
        "xp.linalg.qr(x[..., None])[0][..., 0] + sp.linalg.solve_triangular(x @ y.T, y)",
    ],
)
def test_empty_arrays(expression, monkeypatch):
    values = [np.ones((0, 3))] * 4
    x = jnp.ones((0, 3))
    found = derivatives(tape, expression, *values)
    assert_close(found[0], evaluate(expression, x, x))
    assert [y.shape for y in found[1:]] == [x.shape, found[0].shape, *[x.shape] * 3, found[0].shape]
    check_on_the_stand_in(expression, values, found, monkeypatch)


@given(st.integers(0, 5), st.integers(0, 99), st.booleans())
@pytest.mark.parametrize("mode", MODES)
def test_map_coordinates_is_scipys(mode, order, seed, prefilter):
    rng = np.random.default_rng(seed)
    image = rng.normal(size=rng.integers(16, 30, rng.integers(1, 3)))
    points = rng.uniform(-40, 70, (image.ndim, 99))
    points[:, :30] = rng.uniform(-2, 18, (image.ndim, 30))
    options = {"order": order, "mode": mode, "cval": 0.5, "prefilter": prefilter}
    found = adbridge.namespace(v := Variable(image)).ndimage.map_coordinates(v, points, **options)
    assert_close(found.value, scipy.ndimage.map_coordinates(image, points, **options), 1e-8)


def test_where_a_formula_would_divide_by_zero():
    singular = np.array([[1.0, 2], [2, 4]])
    assert_close(tape.grad(np.linalg.det)(singular), [[4, -2], [-2, 1]])
    assert_close(tape.grad(lambda a: (np.linalg.eigvalsh(a) ** 2).sum())(np.eye(2)), 2 * np.eye(2))
    assert_close(tape.grad(lambda a: np.linalg.norm(a, "nuc"))(np.eye(2)), np.eye(2))
    special = adbridge.namespace(Variable(0.0)).special
    for f, third in (
        (special.j1, -3 / 8),
        (special.i1, 3 / 8),
        (lambda x: x * np.sinc(x), -(np.pi**2)),
    ):
        assert_close(tape.grad(tape.grad(tape.grad(f)))(0.0), third)
    assert_close(tape.grad(special.logsumexp)(np.array([1e3, 1e3, -np.inf])), [0.5, 0.5, 0])


@pytest.mark.parametrize("rank", range(5))
def test_the_determinant_has_a_hessian_at_every_rank(rank):
    def by_permutations(a):
        orders = itertools.permutations(range(4))
        return sum(np.linalg.det(np.eye(4)[[*p]]) * np.prod(a[range(4), p]) for p in orders)

    left, right, direction = np.random.default_rng(rank).normal(size=(3, 4, 4))
    a = left[:, :rank] @ right[:rank]
    found, expected = (
        tape.jvp(tape.grad(f), (a,), (direction,))[1] for f in (np.linalg.det, by_permutations)
    )
    assert_close(found, expected, 1e-9)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_vectors_of_repeated_values_have_no_finite_derivative():
    for vectors in (lambda a: np.linalg.eigh(a)[1]), (lambda a: np.linalg.svd(a)[0]):
        assert not np.isfinite(tape.grad(lambda a, f=vectors: f(a)[0, 1])(np.eye(2))).all()


@pytest.mark.parametrize(
    "f", [scipy.special.erf, scipy.special.logsumexp, lambda v: scipy.ndimage.gaussian_filter(v, 1)]
)
def test_a_direct_call_of_scipy_names_the_namespace(f):
    with pytest.raises(adbridge.Error, match=r"adbridge\.namespace\(v\)\.scipy"):
        tape.vjp(f, np.ones(3))


def test_a_function_of_scipys_with_no_rule_says_so():
    with pytest.raises(adbridge.NoRuleError, match=r"no rule for ndimage\.sobel"):
        tape.vjp(lambda v: adbridge.namespace(v).scipy.ndimage.sobel(v), np.ones(3))


@pytest.mark.slow
def test_all_that_autograd_and_cupy_share_has_a_rule():
    pytest.importorskip("cupy", reason="needs CuPy, though no GPU")
    table = python(ROOT / "tools/tape_coverage.py").stdout
    assert table in (ROOT / "docs/tape.md").read_text()
    assert all(row.split("|")[3] == row.split("|")[4] for row in table.splitlines()[2:])
