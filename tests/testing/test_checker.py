"""The checker catches each kind of wrong rule, and raises no false alarm."""

import ctypes
import itertools

import numpy as np
import pytest

import adbridge
import styles
from adbridge import rules
from adbridge.rules._sparse import product
from adbridge.testing import _check, check_op
from bilinear_warp import cuda_warp, warp
from cuda_sources import CASES, functor
from frameworks import python

RNG = np.random.default_rng(0)
V, W, M = RNG.uniform(0.5, 1.5, 5), RNG.uniform(0.5, 1.5, 5), RNG.uniform(0.5, 1.5, (5, 5))
INDEX = np.array([1, 1, 4, 0, 1])


def made(forward, pullback, pushforward=None, second=None, batching=None, **options):
    op = adbridge.op(**{"out": lambda x, *_: x, "name": "suspect"} | options)(forward)
    for attach, rule in (
        (op.pullback, pullback),
        (op.pushforward, pushforward),
        (op.vjp_op.pullback, second),
        (op.batching, batching),
    ):
        if rule:
            attach(rule)
    return op


def square(pullback=lambda x, out: 2 * x.value * out.grad, forward=lambda x: x * x, **options):
    return made(forward, pullback, **options)


def put(target, index, values):
    target[index] += values


def as_c_code_would(array):
    ctypes.memset(array.ctypes.data, 0, array.nbytes)


def as_if_contiguous(x):
    return np.lib.stride_tricks.as_strided(x, x.shape, (x.itemsize,))


def rebinds(x, out):
    grad = x.grad
    grad = grad + 2 * x.value * out.grad


def wrong_flag(x, y, out):
    if x.active:
        x.grad += y.value * out.grad
    y.grad += x.value * out.grad * x.active


def two_outputs(x, out):
    return 2 * x.value * out[0].grad


counter = itertools.count()
WRONG = {
    "constant factor": (square(lambda x, out: x.value * out.grad), [V], "factor of 0.5"),
    "sign": (made(lambda x: np.cos(x), lambda x, out: np.sin(x.value) * out.grad), [V], "sign"),
    "no transpose": (made(lambda x: M @ x, lambda x, out: M @ out.grad), [V], "not its transpose"),
    "transposed": (made(lambda a: M @ a, lambda a, out: (M.T @ out.grad).T), [M], "is transposed"),
    "no conjugate": (square(), [V + 1j * W], "conjugate"),
    "no accumulation": (
        made(lambda x, i: x[i], lambda x, i, out: put(x.grad, i.value, out.grad)),
        [V, INDEX],
        r"'x' at index \(1,\).*accumulation",
    ),
    "cotangent ignored": (square(lambda x, out: 2 * x.value), [V], "factor of out.grad"),
    "product rule": (
        made(lambda x: x * np.sin(x), lambda x, out: np.sin(x.value) * out.grad),
        [V],
        "missing term",
    ),
    "input for output": (
        made(lambda x: np.tanh(x), lambda x, out: (1 - x.value**2) * out.grad),
        [V],
        "finite differences",
    ),
    "swapped gradients": (
        made(lambda x, y: x * y, lambda x, y, out: (x.value * out.grad, y.value * out.grad)),
        [V, W],
        "'x'",
    ),
    "forgotten input": (
        made(lambda x, y: x * y, lambda x, y, out: (y.value * out.grad, None)),
        [V, W],
        "'y'.*all zeros",
    ),
    "forgotten output": (
        made(lambda x: (x * x, 3 * x), two_outputs, out=lambda x: (x, x)),
        [V],
        "finite differences",
    ),
    "last element": (
        square(lambda x, out: put(x.grad, slice(-1), (2 * x.value * out.grad)[:-1])),
        [V],
        r"index \(4,\)",
    ),
    "one of a thousand": (
        square(lambda x, out: 2 * x.value * out.grad * (np.arange(1000) != 777)),
        [np.linspace(1, 2, 1000)],
        "finite differences",
    ),
    "shift direction": (
        made(lambda x: np.roll(x, 1), lambda x, out: np.roll(out.grad, 1)),
        [V],
        "transpose",
    ),
    "broadcast mean": (
        made(
            lambda x, s: x * s, lambda x, s, out: (s.value * out.grad, (x.value * out.grad).mean())
        ),
        [V, np.array(2.0)],
        "'s'.*factor of 0.2",
    ),
    "clamp ignored": (
        made(lambda x: np.minimum(x, 1), lambda x, out: out.grad),
        [V],
        "Some elements",
    ),
    "rebinding": (square(rebinds), [V], "all zeros"),
    "zero by zero": (
        made(lambda x: x * x, lambda x, out: 2 * out.value / x.value * out.grad),
        [np.arange(3.0)],
        "not finite",
    ),
    "one percent, float32": (
        square(lambda x, out: np.float32(2.02) * x.value * out.grad),
        [V.astype("f")],
        "factor of 1.01",
    ),
    "wrong flag": (made(lambda x, y: x * y, wrong_flag), [V, W], r"\.active"),
    "cotangent used up": (
        square(lambda x, out: (2 * x.value * out.grad, as_c_code_would(out.grad))[0]),
        [V],
        r"'out\.grad'.*consumes",
    ),
    "input overwritten": (
        square(forward=lambda x: (x * x, as_c_code_would(x))[0]),
        [V],
        "inputs unchanged",
    ),
    "state": (square(forward=lambda x: x * x + next(counter)), [V], "repeated call"),
    "unwritten": (
        square(forward=lambda x, out: np.square(x[1:], out=out[1:]).sum() and None, zeroed=False),
        [V],
        r"written.*index \(0,\)",
    ),
    "strides ignored": (
        square(forward=lambda x: as_if_contiguous(x) ** 2, strides="any"),
        [V],
        "non-contiguous",
    ),
    "rows not independent": (
        made(lambda x: x.cumsum(), lambda x, out: out.grad[::-1].cumsum()[::-1], batched=True),
        [V],
        "vmap equals a loop",
    ),
    "batching rule": (square(batching=lambda x: x * x[:1]), [V], "vmap equals a loop"),
    "pushforward": (
        square(pushforward=lambda x, out: x.value * x.tangent),
        [V],
        "pushforward matches",
    ),
    "second derivative": (
        square(second=lambda x, g, out: (None, 2 * x.value * out.grad)),
        [V],
        r"suspect\.vjp_op",
    ),
    "wrong adjoint": (adbridge.linear(*[made(lambda x: M @ x, None)] * 2), [V], "transpose"),
    "no rule": (square(None), [V], "has no pullback"),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("mistake", WRONG)
def test_wrong_rule_is_caught(mistake):
    op, args, message = WRONG[mistake]
    before = [x.copy() for x in args]
    with pytest.raises(AssertionError, match=message) as caught:
        check_op(op, *args)
    assert " failed in " in str(caught.value)
    np.testing.assert_equal(args, before)


def right_calls(rng, dtype):
    def draw(*shape):
        return rng.uniform(0.3, 2, shape).astype(dtype)

    x, y, a = draw(3, 2), draw(3, 2), draw(2, 3, 3)
    image, coords = draw(2, 4, 5), 2 * draw(2, 6, 6) - 1
    yield styles.ramp, (draw(4), draw(4)), {"start": 2}
    for op in styles.passed_in, styles.returned, styles.residuals, styles.several:
        yield op, (x, y), {}
    yield styles.square, (draw(100) * 1e-3,), {}
    yield styles.gathered, (x, rng.integers(0, 3, 3), y), {}
    yield styles.complex_product, (x + 1j * y, y - 1j * x), {}
    yield styles.weighted, (x, y[0]), {}
    yield styles.difference, (x * 100,), {}
    yield warp, (image, coords), {}
    yield rules.cholesky, (a @ a.mT + np.eye(3, dtype=dtype),), {}
    yield rules.masked_min, (x.round(0), rng.integers(0, 2, (3, 2)).astype(dtype)), {"axis": 0}
    yield (
        product,
        (draw(3), np.array([0, 2, 1], "i"), np.array([0, 2, 3], "i"), x),
        {"shape": (2, 3), "by_columns": False},
    )
    yield KERNELS[0], (image, coords), {}
    yield KERNELS[1], (draw(16),), {}


KERNELS = []


@pytest.fixture(autouse=True)
def kernels(request):
    if "alarm" in request.node.name and not KERNELS:
        KERNELS.extend([cuda_warp(), functor(6)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
def test_no_false_alarm_in_any_framework(dtype):
    for op, args, static in right_calls(np.random.default_rng(0), dtype):
        check_op(op, *args, **static)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
def test_no_false_alarm_over_many_seeds(dtype, monkeypatch):
    """Finite differences, where chance has a part, are taken on the tape."""
    everywhere = _check.places
    monkeypatch.setattr(_check, "places", lambda devices: itertools.islice(everywhere(devices), 1))
    for seed in range(1, 7):
        for op, args, static in right_calls(np.random.default_rng(seed), dtype):
            check_op(op, *args, **static)


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.inputs()[0].size < 200], ids=lambda c: c.name
)
@pytest.mark.slow
def test_derived_kernels_pass(case, monkeypatch):
    everywhere = _check.places
    monkeypatch.setattr(_check, "places", lambda devices: itertools.islice(everywhere(devices), 1))
    check_op(case.op, *case.inputs(), **case.static)


@pytest.mark.slow
def test_check_command(tmp_path):
    assert python("-m", "adbridge", "check", "adbridge.rules").stdout.endswith(
        "3 passed, 0 failed\n"
    )
    (tmp_path / "mine.py").write_text(
        "import adbridge, numpy\n"
        "bad = adbridge.op(out=lambda x: x, samples=lambda: [numpy.ones(2)])(lambda x: 2 * x)\n"
        "bad.pullback(lambda x, out: out.grad)\n"
    )
    done = python("-m", "adbridge", "check", "mine", cwd=tmp_path, check=False)
    assert done.returncode == 1
    assert "factor of 0.5" in done.stdout
    for module, message in ("json", "no op with samples"), ("absent", "No module named"):
        assert message in python("-m", "adbridge", "check", module, check=False).stderr


@pytest.mark.slow
def test_doctor():
    output = python("-m", "adbridge", "doctor").stdout
    assert "torch -> jax   on cpu: zero-copy" in output
    assert "jax   -> torch on cpu: copied: jax arrays are immutable" in output
    assert "Compiler: it gives 6.0" in output
