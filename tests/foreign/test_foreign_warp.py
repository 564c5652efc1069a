import jax
import numpy as np
import pytest

from adbridge import ArgumentError, NoRuleError, Spec, from_warp, tape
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
