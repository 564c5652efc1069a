"""Third and higher derivatives of compiled kernels, in every mix of modes."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import adbridge
from adbridge import tape
from forcing import in_order
from frameworks import assert_close
from small_kernels import kernel

SOURCE = """__global__ void k(const double* x, const int* j, const double* w,
                             double* y, int* rank, double* z, int n) {
  __shared__ double s[3];
  int i = threadIdx.x;
  double a = x[i];
  for (int t = 0; t < n; t++) a = sin(a) * w[j[i]];
  s[i] = y[i] = a, rank[i] = i;
  __syncthreads();
  if (i < 2) z[i] = s[i + 1] * x[i];
}"""
P, J = np.array([0.3, 0.5, 0.7, 1.1, 0.9]), np.int32([1, 0, 1])


@pytest.fixture(scope="module")
def op():
    launch = {"grid": 1, "block": 3, "values": {"n": 2}}
    return adbridge.cuda_kernel(SOURCE, "k", out=lambda x, j, w: (x, j, w), **launch)


def third_derivative(f, p, j, modes, transforms):
    def g(p):
        y, _, z = f(p[:3], j, p[3:])
        return (y**2).sum() * z[0] + z[1]

    for mode in modes:
        g = getattr(transforms, mode)(g)
    return (jax.jit(g) if transforms is jax else g)(p)


def in_torch(x, j, w):
    a = torch.sin(torch.sin(x) * w[j]) * w[j]
    return a, j, a[1:] * x[:2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "modes", [*itertools.product(("jacfwd", "jacrev"), repeat=3)], ids="-".join
)
def test_third_derivatives(op, modes, device):
    p, j = torch.tensor(P), torch.tensor(J)
    expected = third_derivative(in_torch, p, j, modes, torch.func)
    assert_close(third_derivative(op, p.to(device), j.to(device), modes, torch.func), expected)
    with jax.default_device(jax.devices(device)[0]):
        assert_close(third_derivative(op, jnp.array(P), jnp.array(J), modes, jax), expected)


@pytest.mark.slow
def test_each_order_up_to_the_limit():
    f = adbridge.elementwise_kernel("T x", "T y", "y = x * exp(x)")
    for order in range(1, 7):
        assert_close((f := tape.grad(f))(0.5), (0.5 + order) * math.exp(0.5))
    with pytest.raises(adbridge.NoRuleError, match="order 7"):
        tape.grad(f)(0.5)


def test_nothing_is_derived_above_a_hand_written_hessian():
    op = kernel("y[i] = x[i] * x[i] * x[i];")

    @op.vjp_op.pullback
    def _(x, g, out):
        x.grad += 100 * out.grad

    def slope(x):
        return tape.grad(lambda x: op(x).sum())(x)

    def curvature(x):
        return tape.jvp(slope, (x,), (np.ones(1),))[1].sum()

    assert curvature(np.ones(1)) == 100
    with pytest.raises(adbridge.NoRuleError, match="order 3"):
        tape.grad(curvature)(np.ones(1))


@pytest.mark.slow
def test_reverse_over_reverse_through_a_growing_tape_of_shuffled_constants():
    """The constant seems to have a derivative, as other floats are shuffled too."""
    op = kernel(
        """T a = __shfl_xor_sync(3, x[i], 1);
        while (__any_sync(3, a < 9)) a *= __shfl_sync(3, T(2), 0);
        y[i] = a * a;""",
        block=2,
    )
    slope = tape.grad(lambda x: op(x).sum())
    with in_order():
        assert_close(tape.grad(lambda x: slope(x).sum())(np.array([3.0, 4.0])), [32, 32])
