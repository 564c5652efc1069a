"""On a GPU a pullback recovers a running product by dividing, whatever its factors are."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import adbridge
from cuda_ops import op_from
from referee import C_TYPES, agrees, random

THREADS, STEPS = 4, 8


def op_with(body, dtype=torch.float64):
    """Each thread has a row of `a` and of `c`."""
    source = f"""using T = {C_TYPES[dtype]};
    __global__ void k(const T* a, const T* c, T* y, int n) {{
      a += threadIdx.x * n, c += threadIdx.x * n;
      T p = 1, sum = 0;
      {body}
      y[threadIdx.x] = sum;
    }}"""
    return op_from(
        source,
        out=lambda a, _: adbridge.Spec(a.shape[0], a.dtype),
        values=lambda a, _: {"n": a.shape[1]},
        block=THREADS,
    )


def has_tape(op, *arrays):
    return "scratch" in adbridge.compiler.pullback_source(op, *(x.numpy() for x in arrays))


def before(factors):
    return torch.cat([factors[:, :1] ** 0, factors[:, :-1]], 1).cumprod(1)


LOOP = "for (int j = 0; j < n; j++)"
PLAIN = f"{LOOP} sum += p * c[j], p *= a[j];"
OVER = f"{LOOP} sum += p * a[j] * c[j], p *= 1 - a[j];"


def over(a, c, counts=True):
    return (before(1 - a) * a * c * counts).sum(1)


DIVIDED = {
    PLAIN: lambda a, c: (before(a) * c).sum(1),
    OVER: over,
    f"{LOOP} {{ const T w = p * a[j]; sum += w * c[j], p -= w; }}": over,
    f"{LOOP} {{ sum += p * a[j] * c[j]; p = fma(-p, a[j], p); }}": over,
    f"{LOOP} {{ if (c[j] < 0) continue; sum += p * a[j] * c[j], p *= 1 - a[j]; }}": lambda a, c: (
        over(a * (c >= 0), c)
    ),
    f"{LOOP} {{ sum += p * a[j] * c[j], p *= 1 - a[j]; if (p < 0.1) break; }}": lambda a, c: over(
        a, c, before(1 - a) >= 0.1
    ),
    """for (int j = 0; j < n; j++, a++, c++) {
      const T next = p * (1 - *a); if (next < 0.1) break; sum += p * *a * *c, p = next;
    } sum += p;""": lambda a, c: (
        over(a, c, kept := (1 - a).cumprod(1) >= 0.1) + (1 - a * kept).prod(1)
    ),
    """bool done = false;
    for (int j = 0; !done && j < n; j++) {
      if (c[j] < -1) continue;
      const T alpha = fmin(0.99, a[j]);
      if (alpha < 0.01) continue;
      const T next = p * (1 - alpha);
      if (next < 0.1) { done = true; continue; }
      sum += c[j] * alpha * p, p = next;
    }""": lambda a, c: over(
        alpha := a.clamp(max=0.99) * (c >= -1) * (a >= 0.01), c, (1 - alpha).cumprod(1) >= 0.1
    ),
    f"p = sin(c[0]); {LOOP} p *= exp(-a[j] * c[j]); sum = p * p;": lambda a, c: (
        (c[:, 0].sin() * (-a * c).sum(1).exp()) ** 2
    ),
}
TAPED = {
    f"{LOOP} sum += p * c[j], p = p * a[j] + 1;": lambda a, c: recurrence(
        a, c, lambda p, a: p * a + 1
    ),
    f"{LOOP} sum += p * c[j], p *= p * a[j];": lambda a, c: recurrence(
        a, c, lambda p, a: p * p * a
    ),
    f"{LOOP} sum += sin(p) * c[j], p *= a[j];": lambda a, c: (before(a).sin() * c).sum(1),
    f"{LOOP} sum += p * c[j], p *= p > 0.3 ? a[j] : 2;": lambda a, c: recurrence(
        a, c, lambda p, a: p * torch.where(p > 0.3, a, 2)
    ),
    f"{LOOP} sum += p * c[j], p = a[j] > 0.5 ? a[j] : p * a[j];": lambda a, c: recurrence(
        a, c, lambda p, a: torch.where(a > 0.5, a, p * a)
    ),
}
NESTED = {
    f"for (int r = 1; r < n / 2; r++) {{ p = r; {LOOP} sum += p * c[j], p *= a[j] * r; }}": (
        lambda a, c: sum((r * before(a * r) * c).sum(1) for r in range(1, STEPS // 2))
    ),
    """for (int r = 0; r < n; r += n / 2)
      for (int j = r; j < r + n / 2; j++) sum += p * a[j] * c[j], p *= 1 - a[j];""": over,
}
CASES = DIVIDED | TAPED | NESTED


def recurrence(a, c, step):
    p, total = 1 + 0 * a[:, 0], 0
    for j in range(a.shape[1]):
        p, total = step(p, a[:, j]), total + p * c[:, j]
    return total


@pytest.mark.slow
@pytest.mark.parametrize("body", CASES, ids=range(len(CASES)))
def test_the_gradient_and_whether_it_has_a_tape(body):
    op, a, c = op_with(body), random(THREADS, STEPS).sigmoid(), random(THREADS, STEPS, seed=1)
    a[1, 2], a[2, 3], a[2, 5] = 0, 1, 1
    agrees(op, CASES[body], a, c, only=["pullback"])
    assert body in NESTED or has_tape(op, a, c) == (body in TAPED)


def gradients(op, xp, a, c):
    found = op.vjp_op(xp.array(a), xp.array(c), xp.ones(THREADS, a.dtype))
    return [x if xp is np else x.get() for x in found]


@pytest.mark.slow
@pytest.mark.not_mirrored("they are a GPU's launches already")
def test_each_gradient_keeps_its_digits_at_zeros_and_past_an_underflow(cupy):
    op = op_with(PLAIN, torch.float32)
    factors = st.sampled_from([0, -0.0, 1, -0.7, 0.3, 1e-3, 3e-20, -1e-30, 1e-42, 50])

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(st.lists(factors, min_size=THREADS * STEPS, max_size=THREADS * STEPS))
    def check(given):
        a = np.float32(given).reshape(THREADS, STEPS)
        wide = torch.tensor(a).double()
        found = gradients(op, cupy, a, np.ones_like(a))[1]
        np.testing.assert_allclose(found, before(wide), 2e-6, 1e-37)

    check()


@pytest.mark.slow
@pytest.mark.not_mirrored("they are a GPU's launches already")
def test_opacities_near_1_and_a_long_ray(cupy):
    a = np.float32(1 - 10.0 ** -np.random.default_rng(0).uniform(0, 0.02, (THREADS, 600)))
    a[0, 5], a[1, 1:4], a[2, 300:], a[3, -1] = 1 - 2**-24, 1 - 2**-20, 0.999, 1
    c = np.random.default_rng(1).uniform(1, 2, a.shape).astype("f")
    found = gradients(op_with(OVER, torch.float32), cupy, a, c)[1]
    wide = torch.tensor(a).double()
    np.testing.assert_allclose(found, before(1 - wide) * wide, 1e-5, 1e-37)


@pytest.mark.slow
@pytest.mark.not_mirrored("they are a GPU's launches already")
def test_a_factor_that_is_not_finite_spoils_nothing_before_it(cupy):
    a = np.full((THREADS, STEPS), 0.5)
    a[:, 4] = np.inf, -np.inf, np.nan, 0
    found = gradients(op_with(PLAIN), cupy, a, np.ones_like(a))[1]
    np.testing.assert_array_equal(found, before(torch.tensor(a)))
