"""How a `__global__` function's parameters, source and options are taken."""

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import adbridge
from adbridge import Spec
from bilinear_warp import cuda_warp
from cuda_ops import (
    BACKWARD,
    X,
    assemble,
    gradient,
    loaded_codes,
    op_from,
    scale,
    write_project,
)
from frameworks import Tape, Torch, assert_close, host


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_template_follows_the_dtype(fw, dtype):
    x = fw.array(X.astype(dtype))
    value, pull = fw.vjp(lambda x: scale()(x, s=3), x)
    assert value.dtype == x.dtype
    assert_close((value, *pull(x)), (3 * X**2, 6 * X**2))


@pytest.mark.slow
def test_integer_instance_and_half_for_a_gpu(tmp_path):
    assert_close(scale()(np.arange(8), s=2), 2 * np.arange(8) ** 2)
    assemble(scale(), X.astype("e"), s=3)
    assemble(cuda_warp(), np.ones((1, 2, 2), "f"), np.ones((2, 3), "f"))


def test_any_size_and_scalar_with_one_compilation():
    op = scale()

    @given(size=st.integers(0, 9000), s=st.floats(-4, 4))
    def check(size, s):
        x = np.linspace(-1, 1, size)
        assert_close(gradient(lambda x: op(x, s=s), x), 2 * s * x)

    assert_close(gradient(lambda x: op(x, s=1), np.ones(9000)), np.full(9000, 2.0))
    check()
    assert len(loaded_codes(op)) == 2  # the kernel and its pullback, for a large launch


def test_dynamic_scalar(fw):
    op, x = scale(dynamic=("s",)), fw.array(X.astype("f"))
    assert_close(op(x, 2), 2 * X**2)
    assert_close(fw.grad(lambda s: op(x, s).sum())(fw.array(2.0)), (X**2).sum())


def test_under_transforms(device):
    op, x = scale(batched=True), Torch(device).array(X.reshape(4, 2))
    compiled = torch.compile(
        lambda x: op(x, s=3), backend="aot_eager", fullgraph=True, dynamic=True
    )
    assert_close(torch.autograd.grad(compiled(x.requires_grad_()).sum(), x)[0], 6 * x)
    assert_close(torch.func.vmap(lambda x: op(x, s=3))(x), 3 * x * x)
    assert_close(jax.jit(jax.hessian(lambda x: op(x, s=3).sum()))(X), 6 * np.eye(8))


def test_nan_and_infinity_pass_through(device):
    fw, x = Tape(device), np.array([np.nan, np.inf, -np.inf, 0, 1, 2, 3, 4])
    op = op_from(
        """__global__ void k(const double* x, double* y) {
          int i = threadIdx.x;
          y[i] = isnan(x[i]) ? 7 : isinf(x[i]) ? x[i] * x[i] : sqrt(x[i]) * 0 + x[i] * x[i];
        }"""
    )
    value, pull = fw.vjp(op, fw.array(x))
    assert_close(value, [7, np.inf, np.inf, 0, 1, 4, 9, 16])
    assert_close(host(pull(fw.array(np.ones(8)))[0]), [0, np.inf, -np.inf, 0, 2, 4, 6, 8])
    pull = fw.vjp(lambda x: scale()(x, s=1), fw.array(x))[1]
    np.testing.assert_array_equal(host(pull(fw.array(np.ones(8)))[0]), 2 * x)
    assert not host(pull(fw.array(np.zeros(8)))[0]).any()  # a zero cotangent wins


def test_absent_input_is_a_null_pointer(fw):
    op = op_from(
        """__global__ void k(const double* x, const double* bias, double* y) {
          y[threadIdx.x] = x[threadIdx.x] * (bias ? bias[0] : 2);
        }"""
    )
    x = fw.array(X)
    assert_close(fw.grad(lambda x: op(x, None).sum())(x), np.full(8, 2))
    assert_close(fw.grad(lambda x: op(x, x).sum())(x), 0.5 + np.eye(8)[0] * X.sum())


@pytest.mark.slow
def test_structs_vectors_typedefs_and_enums(tmp_path):
    op = op_from(
        """
        namespace geometry {
        typedef const float4* Points;
        enum class Axis : short { x, w };
        class Job {
          Points from; float* to; struct { int2 range; float gain[2]; } limits;
         public:
          Job(int);
          __device__ void run(Axis axis, bool twice) const;
        };
        __device__ void Job::run(Axis axis, bool twice) const {
          int i = limits.range.x + threadIdx.x;
          if (i < limits.range.y)
            to[i] = limits.gain[twice] * (axis == Axis::x ? from[i].x : from[i].w);
        }
        __global__ void __launch_bounds__(64) k(const Job job, Axis axis, bool twice, long2 size) {
          if (size.y == 5) job.run(axis, twice);
        }
        }""",
        out=lambda x: Spec(x.shape[0], x.dtype),
        values={"job.limits.range.x": 1, "job.limits.range.y": 3},
    )
    x = np.arange(12, dtype="f").reshape(3, 4)
    static = {
        "job.limits.gain[0]": 1,
        "job.limits.gain[1]": 2,
        "axis": 1,
        "twice": True,
        "size": (0, 5),
    }
    assert_close(op(x, **static), [0, 14, 22])
    assert_close(gradient(lambda x: op(x, **static), x), [[0] * 4, [0, 0, 0, 2], [0, 0, 0, 2]])
    assemble(op, x, **static)


def test_results_in_the_order_of_outputs_and_extra_static_values():
    op = op_from(
        """__global__ void k(double* b, double* x, double* a) {
          a[threadIdx.x] = x[threadIdx.x], b[threadIdx.x] = -x[threadIdx.x];
        }""",
        outputs=("a", "b"),
        out=lambda x, *, count: (Spec(count, x.dtype),) * 2,
        block=lambda x, *, count: count,
    )
    assert_close(op(X, count=3), (X[:3], -X[:3]))


@pytest.mark.not_mirrored("the quotient is undefined")
def test_dividing_by_zero_does_not_end_the_process():
    op = op_from(
        """__global__ void k(const double* x, double* y, int n) {
          y[threadIdx.x] = x[threadIdx.x] + (threadIdx.x ? 0 : 7 % n + 7 / n);
        }"""
    )
    assert_close(op(X, n=0)[1:], X[1:])


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("cp1252"),
    ],
    ids=["plain", "windows", "legacy"],
)
@pytest.mark.slow
def test_file_with_host_code_and_headers(tmp_path, encode):
    op = write_project(tmp_path / 'odd "name" $(x) é', encode)
    assert_close(gradient(op), 3 * X)
    assemble(op, X)
    assert "main.cu:24" in adbridge.explain(op, X)


def test_existing_backward_kernel(fw):
    op, back = op_from(BACKWARD), adbridge.kernel(BACKWARD, "back")

    @op.pullback
    def _(x, out):
        for _ in range(2):
            back(8, out.grad, out.value, x.grad, boost=1.5, grid=8, block=1)

    x = fw.array(X)
    assert_close(fw.grad(lambda x: op(x).sum())(x), 3 * np.exp(X))
    with pytest.raises(adbridge.NoRuleError, match="second derivative"):
        fw.grad(lambda x: fw.grad(lambda x: op(x).sum())(x).sum())(x)


def test_warp_intrinsics_compile_for_a_gpu_with_a_hand_written_pullback():
    op = op_from(
        """__global__ void k(const float* x, float* y) {
          float v = __shfl_down_sync(0xffffffff, x[threadIdx.x], 1);
          asm("ex2.approx.f32 %0, %0;" : "+f"(v));
          y[threadIdx.x] = v;
        }"""
    )
    op.pullback(lambda x, out: out.grad)
    (cubin,) = adbridge.compiler.warm(op, X.astype("f"), arch="sm_80")
    assert cubin.startswith(b"\x7fELF")


def test_rule_for_a_function_with_pointers_and_no_derivable_body(device, tmp_path):
    source = """
    __device__ void cube(const double* from, int at, double& to) {
      to = __longlong_as_double(__double_as_longlong(from[at] * from[at] * from[at]) | 1);
    }
    __device__ double cube_forward(const double* from, int at, double& to) {
      cube(from, at, to);
      return 3 * from[at] * from[at];
    }
    __device__ void cube_reverse(double slope, const double* from, double* d_from, int at,
                                 double& to, double& d_to) {
      atomicAdd(d_from + at, slope * d_to);
      d_to = 0;
    }
    __global__ void k(const double* x, double* y) {
      double sum = 0, term;
      for (int j = 0; j <= threadIdx.x; j++) cube(x, j, term), sum += term * term;
      y[threadIdx.x] = sum;
    }"""
    op, fw = op_from(source, rules={"cube": ("cube_forward", "cube_reverse")}), Tape(device)
    assert_close(gradient(op, fw.array(X)), 6 * X**5 * np.arange(8, 0, -1))
    with pytest.raises(adbridge.NoRuleError, match="passes through an integer"):
        fw.jvp(op, (fw.array(X),), (fw.array(X),))
