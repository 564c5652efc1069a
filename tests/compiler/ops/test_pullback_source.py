"""`pullback_source` and `python -m adbridge derive`."""

import re
import subprocess
import sys

import numpy as np
import pytest

import adbridge
from adbridge import Spec
from adbridge.compiler import pullback_source
from cuda_ops import SCALE, X, op_from, scale
from cuda_sources import functor
from frameworks import ROOT, assert_close
from nvidia import nvrtc_ptx
from printed import printed_pullback
from small_kernels import by_differences, kernel

W = np.linspace(-1, 2, 8)


def test_it_has_the_documented_signature_and_nvrtc_compiles_it():
    text = pullback_source(scale(), X, s=3)
    head = "(const double* x, double* d_x, double* y, double* d_y, int n, double s) {"
    assert f'extern "C" __global__ void k_pullback{head}' in " ".join(text.split())
    assert text.startswith("// Launch k_pullback")
    assert ".entry k_pullback(" in nvrtc_ptx(text)


BODIES = {
    "a loop that data ends": "T v = x[i]; while (v < 40) v = v * v / 3 + 1; y[i] = v;",
    "variables that swap": """T a = x[i], b = 1;
        for (int j = 0; j < n; j++) { T c = a; a = b, b = c; if (j % 3) a = sin(a * c); }
        y[i] = a - b;""",
    "names that the text uses too": """T max = x[i], product = exp(max), t1 = max * product, k = 2;
        for (int storage = 0; storage < i; ++storage) k = fmax(k * max / 5, log(t1 + k));
        y[i] = k * t1;""",
    "a method": """struct P { T v; __device__ void grow(T by) { this->v = this->v * by + 1; } };
        P p[3];
        for (int j = 0; j < 3; j++) p[j].v = x[j];
        p[i % 3].grow(x[i]), y[i] = p[n % 3].v;""",
    "a table and a local array": """static const T table[3] = {0.1, -2, 1e-3};
        T own[4]; for (int j = 0; j < 4; j++) own[j] = x[(i + j) % n] * table[j % 3];
        y[i] = own[i % 4] * own[n % 3];""",
    "a pointer to either": """T own[2] = {x[i] * x[i], 1}; const T* p = i % 2 ? own : x;
        y[i] = p[i / 4] * p[0];""",
    "dynamic shared memory": """extern __shared__ T s[]; s[i] = sin(x[i]);
        __syncthreads(); y[i] = s[7 - i] * s[i];""",
    "threads that return early": """__shared__ T s[8]; s[i] = x[i] * x[i];
        if (i > 5) return;
        __syncthreads(); T v = __shfl_xor_sync(~0u, s[5 - i], 1); y[i] = v * v;""",
    "integers that wrap": """unsigned h = i * 2654435761u; short low = h >> 7;
        long wide = (long)low * n;
        y[i] = x[__builtin_bswap32(h) % n] * (wide % 5) * __popc(h)
            + x[abs(low) % 7] / max(1u, h >> 29);""",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BODIES)
def test_it_gives_the_gradient_when_launched_as_it_says(name):
    op = kernel(BODIES[name], block=8, shared=64)
    found = printed_pullback(op, {"x": X, "y": 0 * X}, {"y": W}, X)
    np.testing.assert_allclose(found["x"], W @ by_differences(op, X), 1e-5, 1e-7)
    assert ".entry k_pullback(" in nvrtc_ptx(pullback_source(op, X))


def test_a_rule_and_halves_carry_over():
    x, w = np.float32([1, 2]), np.float32([3, 5])
    op = functor(slope=7)
    assert_close(printed_pullback(op, {"f_a": x, "f_b": 0 * x}, {"f_b": w}, x)["f_a"], 7 * x * w)
    op, third = kernel("y[i] = x[i] / T(3) * x[i];", dtype="float16"), np.float32(x.astype("e") / 3)
    assert "in float32" in pullback_source(op, x.astype("e"))
    found = printed_pullback(op, {"x": x, "y": 0 * x}, {"y": w}, x.astype("e"))["x"]
    np.testing.assert_allclose(found, w * (third + x / 3), 1e-6)


def test_a_maximum_by_atomics_takes_two_launches():
    source = """__global__ void k(const float* x, float* y) {
      atomicMax((int*)y, __float_as_int(x[threadIdx.x]));
    }"""
    op, x = op_from(source, out=lambda x: Spec(1, x.dtype)), np.float32([1, 2, 9, 3, 4, 5, 6, 7])
    found = printed_pullback(op, {"x": x, "y": 0 * x[:1]}, {"y": np.float32([5])}, x)
    assert found["x"].tolist() == [0, 0, 5, 0, 0, 0, 0, 0]


def test_strings_have_one_too():
    op = adbridge.elementwise_kernel("T x", "T y", "T wave = sin(x); y = wave * wave", "waves")
    text = pullback_source(op, X)
    assert re.search(r"double wave = sin\(", text)
    assert "_pullback(" in nvrtc_ptx(text)


def test_what_has_no_source_is_refused():
    with pytest.raises(adbridge.ArgumentError, match="an op from a kernel's source"):
        pullback_source(adbridge.op(out=lambda x: x)(lambda x: x), X)
    with pytest.raises(adbridge.NoRuleError, match="passes through an integer"):
        pullback_source(kernel("y[i] = __longlong_as_double(__double_as_longlong(x[i]) >> 1);"), X)


def derive(*arguments):
    command = [sys.executable, "-m", "adbridge", "derive", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
def test_the_command(tmp_path):
    (path := tmp_path / "my kernel.cu").write_text(SCALE.replace("s * x[i]", "GAIN * x[i]"))
    assert "(const float* x, float* d_x," in derive(path, "k", "-DGAIN").stdout
    text = derive(path, "k", "-D", "GAIN=2.5", "--template", "T=double").stdout
    gradient = np.zeros(8)
    adbridge.kernel(text, "k_pullback")(X, gradient, None, W.copy(), 8, 0, grid=1, block=8)
    assert_close(gradient, 5 * X * W)
    for arguments, cause in [
        ((path, "other", "-DGAIN"), "other"),
        ((tmp_path / "absent.cu", "k"), "cannot read"),
        ((path, "k", "-DGAIN", "--inout", "z"), "choose from"),
    ]:
        done = derive(*arguments)
        assert (done.returncode, done.stdout) == (1, "")
        assert cause in done.stderr
        assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_the_manual_shows_the_real_text(capsys):
    page = (ROOT / "docs/derive.md").read_text()
    code, shown, _ = re.findall(r"^```(?:python|cpp)\n(.*?)^```", page, re.M | re.S)
    exec(code, {})
    assert capsys.readouterr().out.strip() == shown.strip()
    assert shown.count("\n") <= 60
