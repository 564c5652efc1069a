"""`rules=`: arrays with no derivative, tapes that mix types, and structs that are copied."""

import jax
import numpy as np
import pytest
import torch

import adbridge
from adbridge import Spec
from cuda_sources import functor
from referee import agrees

X, W = torch.tensor([2.0, 3]), torch.tensor([5.0, 7])
WEIGHTED = """__device__ float f(float v, const float* w) { return v * v * *w; }
__device__ int forward(float v, const float* w, float& y) { y = f(v, w); return 0; }
__device__ void reverse(int, float v, float& dv, const float* w, float* dw, float g) {
  dv += 2 * v * *w * g, atomicAdd(dw, v * v * g);
}
__device__ void tangent(float v, float dv, const float* w, const float* dw, float& y, float& dy) {
  y = f(v, w), dy = 2 * v * *w * dv + v * v * *dw;
}"""


def with_rule(functions, body, parts=("forward", "reverse"), **options):
    source = f"""{functions}
    __global__ void k(const float* x, const float* w, float* y) {{ int i = threadIdx.x; {body} }}"""
    launch = {"out": lambda x, w: x, "grid": 1, "block": 2}
    return adbridge.cuda_kernel(source, "k", rules={"f": parts}, **launch, **options)


@pytest.mark.slow
@pytest.mark.parametrize("weight", ["w + i", "i ? table + 2 : table + 1"])
def test_what_has_no_derivative_is_given_one_to_add_to(weight, device):
    functions = "__constant__ float table[3] = {1, 5, 7};\n" + WEIGHTED
    parts, w = ("forward", "reverse", "tangent"), W.to(device, copy=True)
    op = with_rule(functions, f"y[i] = f(x[i], {weight});", parts, nondiff="w")
    only = ["pullback", "pushforward", "Hessian"]
    agrees(lambda x: op(x, w), lambda x: x * x * W, X, device=device, only=only)
    assert w.tolist() == [5, 7]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "values"),
    [("float s[1]; int n;", "v * v, 3"), ("float s[3]; int n;", "v * v, v, v, 3")],
)
def test_a_tape_of_floats_and_integers_has_a_second_derivative(fields, values):
    functions = f"""struct Tape {{ {fields} }};
    __device__ float f(float v) {{ return v * v * v; }}
    __device__ Tape forward(float v, float& y) {{ y = f(v); return {{{values} * int(v > 0)}}; }}
    __device__ void reverse(Tape t, float v, float& dv, float g) {{
      dv += t.n * g * (sizeof t.s > 4 ? t.s[sizeof t.s / 4 - 1] * v : t.s[0]);
    }}"""
    op = with_rule(functions, "y[i] = f(x[i]);")
    agrees(lambda x: op(x, W), lambda x: x**3, X, only=["pullback", "Hessian"])


def test_a_pullback_has_a_derivative_by_its_cotangent():
    op = with_rule(WEIGHTED, "y[i] = f(x[i], w + i);")
    found = torch.func.grad(lambda g: op.vjp_op(X, W, g)[0].sum())(torch.ones(2))
    torch.testing.assert_close(found, 2 * X * W)


@pytest.mark.slow
def test_a_rule_that_differs_on_purpose_holds_at_second_order():
    op, x, g = functor(slope=7), np.float32([1, 2]), np.float32([3, 5])

    def total(x, g):
        return op.vjp_op(x, g).sum()  # of 7 x g

    in_torch = torch.func.grad(total, (0, 1))(torch.tensor(x), torch.tensor(g))
    for found in in_torch, jax.jit(jax.grad(total, (0, 1)))(x, g):
        np.testing.assert_allclose(np.stack(found), [7 * g, 7 * x])


def test_a_copy_of_floats_beside_a_pointer_is_refused():
    functions = """struct S { const float* p; float a[5]; };
    __device__ float f(const S& s) { return s.a[0] * *s.p; }
    __device__ int forward(const S& s, float& y) { y = f(s); return 0; }
    __device__ void reverse(int, const S& s, S& d, float g) { d.a[0] += g * *s.p; }"""
    op = with_rule(
        functions, "S s[2]; s[i].p = w, s[i].a[0] = x[i]; S c = s[w[i] > 6]; y[i] = f(c);"
    )
    with pytest.raises(adbridge.NoRuleError, match="field by field"):
        op.vjp_op(X, W, X)


SKEWED = """__device__ double f(double a, double b) { return rint(a) * b; }
__device__ double forward(double a, double b, double& y) { y = f(a, b); return a * b; }
__device__ void reverse(double ab, double a, double& da, double b, double& db, double g) {
  da += ab * b * g, db += sin(a * g);
}
__global__ void k(const double* x, double* y, int n) {
  __shared__ double s[2];
  double v = x[threadIdx.x];
  for (int i = 0; i < n && v < 99; ++i) v = sin(f(v + 1, x[2])) + v * v / 4;
  s[threadIdx.x] = v, __syncthreads();
  y[threadIdx.x] = v * s[1 - threadIdx.x];
}"""


def skewed_pullback(x, g, n):
    """Of `SKEWED`, written out. Its rule is no derivative of anything, and not even linear."""
    v, values, by_weight = x[:2], [], 0
    for _ in range(n):
        values.append(v)
        v = torch.sin(torch.round(v + 1) * x[2]) + v * v / 4
    g = (g + g.flip(0)) * v.flip(0)
    for v in reversed(values):
        inner = g * torch.cos(torch.round(v + 1) * x[2])
        by_weight = by_weight + torch.sin((v + 1) * inner).sum()
        g = g * v / 2 + (v + 1) * x[2] ** 2 * inner
    return torch.cat([g, by_weight[None]])


@pytest.mark.slow
@pytest.mark.parametrize("modes", ["f", "r", "rr", "fr"])
def test_higher_derivatives_are_those_of_the_rules_own_code(modes):
    op = adbridge.cuda_kernel(
        SKEWED,
        "k",
        rules={"f": ("forward", "reverse")},
        out=lambda x: Spec(2, x.dtype),
        grid=1,
        block=2,
    )
    point = torch.tensor([0.3, -0.2, 0.4, 0.7, -1.1], dtype=torch.float64)

    def found(p):
        return op.vjp_op(p[:3], p[3:], n=11)

    def expected(p):
        return skewed_pullback(p[:3], p[3:], 11)

    for mode in modes:
        jacobian = torch.func.jacfwd if mode == "f" else torch.func.jacrev
        found, expected = jacobian(found), jacobian(expected)
    torch.testing.assert_close(found(point), expected(point))


@pytest.mark.slow
def test_a_pushforwards_gradient_follows_the_tangent_function():
    functions = WEIGHTED.replace("dy = 2 * v", "dy = 7 * v")
    op = with_rule(functions, "y[i] = f(x[i], w + i);", ("forward", "reverse", "tangent"))
    found = torch.func.grad(lambda x, u: op.jvp_op(x, W, u, 0 * W).sum(), (0, 1))(X, W)
    torch.testing.assert_close(found, (7 * W * W, 7 * X * W))
