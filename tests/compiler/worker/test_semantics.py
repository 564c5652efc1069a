"""A kernel means on the CPU what it means on a GPU, and its storage neither leaks nor kills."""

import numpy as np
import pytest

import adbridge
from adbridge import CompileError, tape
from frameworks import Tape, assert_close, host, python
from small_kernels import kernel


def run(op, values, dtype="float64", device="cpu"):
    return host(op(Tape(device).array(np.array(values, dtype)))).tolist()


def test_version_macros(device):
    tests = "CUDA_VERSION >= 11000 && CUDART_VERSION >= 11000 && __CUDACC_VER_MAJOR__ >= 11"
    op = kernel(f"\n#if {tests}\ny[i] = 2 * x[i];\n#endif\n", "#include <cuda_runtime.h>")
    assert run(op, [1], device=device) == [2]


@pytest.mark.parametrize("block", [3, 32])
def test_conversions_saturate(block, device):
    body = (
        "y[i] = i < 4 ? (double)(int)x[i] : i < 6 ? (double)(unsigned)x[i] : __float2int_rd(x[i]);"
    )
    x = [3e9, -3e9, np.nan, -2.5, -7, 1e10, np.inf, -2.5]
    expected = [2**31, -(2**31), 0, -2, 0, 2**32, 2**31, -3]  # as float32 holds them
    assert run(kernel(body, block=block, dtype="float32"), x, "f", device) == expected


FROM_LANE_0 = {
    "a slot": (
        "int at; if (!i) at = atomicAdd(&taken, 32); y[__shfl_sync(~0u, at, 0) + i] = x[i];",
        lambda x: x,
    ),
    "a float": (
        "T v; if (!i) v = x[3], taken++; __syncwarp(); y[i] = taken * __shfl_sync(~0u, v, 0);",
        lambda x: np.full(32, x[3]),
    ),
}


@pytest.mark.parametrize("case", FROM_LANE_0)
def test_lanes_may_shuffle_a_variable_that_only_the_source_has_set(case, device):
    body, reference = FROM_LANE_0[case]
    op = kernel(f"__shared__ int taken; if (!i) taken = 0; __syncwarp(); {body}")
    assert run(op, x := np.arange(32.0), device=device) == reference(x).tolist()


def test_a_function_may_lack_a_return():
    before = """__device__ double put(double* to, double v) { *to = v; }
    __device__ double some(double v, int k) { if (k == 0) return v; if (k == 1) return 2 * v; }"""
    op = kernel("const T v = some(x[i], i); put(y + i, i == 2 ? x[i] : v);", before)
    assert_close(op(x := np.ones(4)), np.array([1, 2, 1, np.nan]))
    assert_close(tape.grad(lambda x: op(x)[:3].sum())(x), np.array([1.0, 2, 1, 0]))


@pytest.mark.parametrize("other", ["long", "int2"])
def test_a_store_under_another_type_is_seen(other, device):
    op = kernel(
        f"""__shared__ T s[4]; const int at = i + int(pad) - 5;
        s[at] = 3 * x[i]; (({other}*)s)[i] = ((const {other}*)x)[n - 1 - i]; y[i] = s[at];"""
    )
    assert run(op, [1, 2, 3, 4], device=device) == [4, 3, 2, 1]
    assert_close(tape.grad(lambda x: op(x)[0])(np.ones(4)), np.array([0.0, 0, 0, 1]))


@pytest.mark.parametrize("block", [3, 32])
def test_fma_rounds_once_and_rn_does_not_fuse(block, device):
    body = "T v = x[i]; y[i] = i ? fmaf(v, v, -__fmul_rn(v, v)) : __fmul_rn(v, v) - v * (v + i);"
    v = np.float32(1.1)
    found = run(kernel(body, block=block, dtype="float32"), [v, v], "f", device)
    assert found[1] == float(v) ** 2 - float(v * v) != 0


@pytest.mark.parametrize("block", [3, 32])
@pytest.mark.not_mirrored("the quotient is undefined")
def test_integer_division_cannot_trap(block):
    op = kernel("int a = x[i], b = x[n - 1 - i]; y[i] = a / b + a % b;", block=block)
    found = run(op, [-(2.0**31), 7, 5, 0, -1, -1])
    assert found[:2] == [-(2.0**31), -7]


@pytest.mark.parametrize(
    "host_code",
    [
        "void set(double h) { cudaMemcpyToSymbol(c, &h, 8); }",
        "void set() { void* p; cudaGetSymbolAddress(&p, c); }",
        "#define PUT(to, h) cudaMemcpyToSymbolAsync(to, &h, 8)\nvoid set(double h) { PUT(c, h); }",
    ],
)
def test_a_constant_that_the_host_sets_is_a_parameter(host_code):
    before = f"__constant__ double c[1] = {{0}};\n{host_code}"
    source = f"{before}\n__global__ void k(const double* x, double* y) {{ *y = c[0] * *x; }}"
    op = adbridge.cuda_kernel(source, "k", out=lambda x, c: x, grid=1, block=1)
    assert op(np.array([2.0]), np.array([3.0])) == [6]


def test_a_constant_that_the_host_leaves_keeps_its_initialiser():
    before = """__constant__ double c[1] = {3}, e[1] = {4}; __constant__ double d[1] = {0};
    void set(double c) { cudaMemcpyToSymbol(d, &c, 8); }"""
    assert run(kernel("y[i] = c[0] * x[i];", before), [2]) == [6]


@pytest.mark.parametrize("name", ['"optional.h"', "<optional.h>"])
def test_the_cache_notices_a_header_that_appears(name, tmp_path):
    before = f"#if __has_include({name})\n#include {name}\n#else\n#define C 1\n#endif"
    for factor in 1, 7:
        assert run(kernel("y[i] = C * x[i];", before, include_dirs=tmp_path), [1]) == [factor]
        (tmp_path / "optional.h").write_text("#define C 7\n")


def test_an_oversized_local_array_is_refused():
    op = kernel(
        "T big[1 << 21]; for (int j = 0; j < 1 << 21; j++) big[j] = j * x[i]; y[i] = big[n];"
    )
    with pytest.raises(CompileError, match=r"take 16777216 bytes, the most in 'big'.*saved="):
        op(np.ones(2))


ITERATION = """__global__ void k(const float* x, float* y) {
  int i = blockIdx.x * 256 + threadIdx.x; float a = x[i], s = a;
  for (int t = 0; t < 70 || fabsf(s * s - a) > 1e-3f; t++) s = 0.5f * (s + a / s);
  y[i] = s;
}"""


def test_loop_storage_lasts_through_many_steps(device):
    """A hundred of these would fill a device heap, if each thread leaked its outgrown tapes."""
    op = adbridge.cuda_kernel(ITERATION, "k", out=lambda x: x, grid=256, block=256)
    x = Tape(device).array(np.full(1 << 16, 16, "f"))
    for _ in range(100 if device == "cuda" else 1):
        gradient = tape.grad(lambda x: op(x).sum())(x)
    assert_close(gradient, np.full(1 << 16, 1 / 8), 1e-5)


@pytest.mark.slow
def test_loop_storage_is_freed_and_too_much_is_a_memory_error():
    script = """
import resource, jax, numpy as np, pytest, adbridge
from adbridge import tape
from small_kernels import kernel

def pages(which):
    return int(open("/proc/self/statm").read().split()[which]) * resource.getpagesize()

source = '''__global__ void k(const float* x, float* y, int steps) {
  __shared__ float s[64]; int i = threadIdx.x;
  y[i] = x[i]; __syncthreads();
  float v = y[63 - i];  // reading an output back rules checkpoints out
  for (int t = 0; t < steps && v < 9; t++) {
    s[i] = v; __syncthreads(); v = sinf(v) * s[(i + 1) % 64] + .5f; __syncthreads();
  }
  y[i] = v;
}'''
op, x = adbridge.cuda_kernel(source, "k", out=lambda x: x, grid=1, block=64), np.ones(64, "f")
grad = lambda steps: tape.grad(lambda x: op(x, steps=steps).sum())(x)
first, before = grad(5000), pages(1)
for _ in range(20):
    grad(5000)
assert pages(1) - before < 20 << 20
resource.setrlimit(resource.RLIMIT_AS, (pages(0) + (100 << 20), -1))
with pytest.raises(MemoryError, match="k: the launch ran out of memory.*shorter loops"):
    grad(500_000)
print((grad(5000) == first).all())
"""
    assert python("-c", script).stdout == "True\n"


def test_storage_beyond_the_machines_memory_is_refused_at_once():
    body = "T a = x[i]; for (long t = 0; t < (long)n << 40; t++) a = sin(a); y[i] = a;"
    with pytest.raises(MemoryError):
        kernel(body).vjp_op(np.ones(1), np.ones(1))
