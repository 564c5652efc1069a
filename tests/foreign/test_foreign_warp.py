import jax
import numpy as np
import pytest

from adbridge import ArgumentError, NoRuleError, RuleError, Spec, from_warp, tape
from adbridge.testing import check_op
from frameworks import assert_close, host

wp = pytest.importorskip("warp", reason="needs Warp")
X, Y = np.array([0.5, 1.0, 2.0]), np.array([3.0, -1.0, 0.25])


@wp.kernel
def spring(
    ends: wp.array(dtype=wp.vec3),
    links: wp.array2d(dtype=int),
    stiffness: float,
    energy: wp.array(dtype=float),
):
    i = wp.tid()
    energy[i] = stiffness * wp.length_sq(ends[links[i, 0]] - ends[links[i, 1]])


@wp.kernel(enable_backward=False)
def no_adjoint(x: wp.array(dtype=float), y: wp.array(dtype=float)):
    y[wp.tid()] = x[wp.tid()]


springs = from_warp(
    spring,
    out=lambda ends, links: Spec(links.shape[0], ends.dtype),
    dim=lambda ends, links: links.shape[0],
)
ENDS, LINKS = np.stack([X, Y, X * Y]).astype("f"), np.array([[0, 1], [0, 2], [1, 2], [0, 1]], "i")


def test_warp_kernel(fw):
    def native(ends):
        return 1.5 * ((ends[LINKS[:, 0]] - ends[LINKS[:, 1]]) ** 2).sum(1)

    cotangent = fw.array(np.arange(4, dtype="f"))
    value, pull = fw.vjp(lambda e: springs(e, fw.array(LINKS), stiffness=1.5), fw.array(ENDS))
    expected, back = jax.vjp(native, ENDS)
    for _ in range(2):
        assert_close((value, *pull(cotangent)), (expected, *back(host(cotangent))), 1e-5)


def test_warp_checks():
    check_op(springs, ENDS, LINKS, stiffness=1.5)
    with pytest.raises(ArgumentError, match=r"'ends' is float64\[3, 3\]. Pass float32"):
        springs(ENDS.astype(float), LINKS, stiffness=1.0)
    with pytest.raises(NoRuleError, match="no pullback"):
        tape.grad(lambda x: from_warp(no_adjoint, out=lambda x: x, dim=3)(x).sum())(ENDS[0])


@wp.func
def total_of(x: wp.array(dtype=float), n: int):
    total = float(1.0)  # noqa: UP018
    for j in range(n):
        total += x[j]
    return total


@wp.kernel
def share(x: wp.array(dtype=float), way: int, n: int, y: wp.array(dtype=float)):
    i = wp.tid()
    total = float(1.0)  # noqa: UP018
    if way == 0:
        for j in range(n):
            total += x[j]
    elif way == 1:
        for j in range(n):
            total *= x[j]
    else:
        total = total_of(x, n)
    y[i] = x[i] / total


@wp.kernel
def kinked(x: wp.array(dtype=float), way: int, y: wp.array(dtype=float)):
    i = wp.tid()
    v, w = x[i], x[(i + 1) % x.shape[0]]
    if way == 0:
        y[i] = wp.abs(v) + wp.max(v, w) + wp.clamp(v, 0.0, 1.0)
    elif way == 1:
        y[i] = wp.floor(v) * w + wp.sign(v)
    elif way == 2:
        wp.atomic_add(y, 0, wp.abs(v - w) + wp.where(v > 0.0, v, 0.0))
    else:
        y[i] = wp.sqrt(wp.abs(v)) + wp.sin(300.0 * v)


def slopes(kernel, x, options=(), **static):
    op = from_warp(kernel, out=lambda x: x, dim=lambda x: x.size, **dict(options))
    return lambda: tape.grad(lambda x: op(x, **static).sum())(x.astype("f"))


@pytest.mark.parametrize("size", [2, 100_000])
@pytest.mark.parametrize("way", [0, 1])
def test_a_wrong_adjoint_raises_every_time(way, size):
    run = slopes(share, x := np.linspace(2, 3, size), way=way, n=2)
    for _ in range(2):
        with pytest.raises(RuleError, match=r"share: Warp's adjoint for 'x' is wrong.*wp\.func"):
            run()
    assert slopes(share, x, {"check": False}, way=way, n=2)().shape == x.shape


def test_the_cure_works():
    assert_close(slopes(share, np.array([1.0, 2]), way=2, n=2)(), [1 / 16, 1 / 16], 1e-6)


@pytest.mark.parametrize("way", range(4))
def test_a_kink_is_no_fault(way):
    rng = np.random.default_rng(way)
    for size in 1, 3, 50, 20_000:
        spread = (scale * rng.normal(size=size) for scale in (1e-4, 1, 1e3))
        for x in np.zeros(size), np.ones(size), rng.integers(-2, 3, size), *spread:
            assert slopes(kinked, x, way=way)().shape == x.shape
