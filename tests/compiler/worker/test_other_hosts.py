"""The runtime and a kernel, compiled for other hosts, and linked against those systems' libraries
as Zig's wheel describes them. None of that code is run."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import adbridge
from adbridge._ops.op import definition_of
from adbridge.compiler._abi.jobs import CpuForm, CpuJob, Host, LauncherJob, Variant
from adbridge.compiler._driver.cache import compiled
from adbridge.compiler._runtime import host
from frameworks import python

HOSTS = {
    "aarch64-linux-gnu.2.28": Host("aarch64-unknown-linux-gnu", "neoverse-n1", "", ()),
    "aarch64-macos": Host("arm64-apple-darwin23.0.0", "apple-m1", "", ()),
}
SOURCE = """#define ADBRIDGE_FLUSH_SUBNORMALS
__global__ void k(const float* x, __half* y, __nv_bfloat16* z, int n) {
  __shared__ float s[32];
  float a = s[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  while (a < n) a += exp10f(__shfl_xor_sync(~0u, a, 1)) + sinf(a) * cosf(a) + j0f(a);
  y[threadIdx.x] = a, z[threadIdx.x] = erff(a) + lgammaf(s[0]);
}"""


@pytest.mark.slow
@pytest.mark.parametrize("target", HOSTS)
def test_all_that_the_code_needs_is_there(target, tmp_path):
    specs = adbridge.Spec(32, "float16"), adbridge.Spec(32, "bfloat16")
    op = adbridge.cuda_kernel(SOURCE, "k", out=lambda x: specs, grid=1, block=32)
    invocation = definition_of(op).implementation.invocation([np.ones(32, "f")], {"n": 1})
    pullback = invocation.program.instance(invocation.types, ("vjp",))
    launcher, kernel, python_api = (tmp_path / name for name in ("launcher.o", "k.o", "python.c"))
    launcher.write_bytes(compiled("k", LauncherJob(HOSTS[target])).binary)
    code = compiled("k", CpuJob(pullback, HOSTS[target], CpuForm(Variant.LANES, 32)))
    kernel.write_bytes(code.binary)
    assert code.lanes == 32

    def link(*provided):
        python_api.write_text("".join(f"void {name}(void) {{}}\n" for name in provided))
        command = [sys.executable, "-m", "ziglang", "build-lib", "-dynamic", "-target", target]
        command += ["-fno-compiler-rt", "-fno-ubsan-rt", "-fno-sanitize-c", "-lc"]
        command += ["-fno-allow-shlib-undefined", "-z", "defs", launcher, kernel, python_api]
        env = os.environ | {"ZIG_GLOBAL_CACHE_DIR": str(tmp_path / "zig")}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stderr

    missing = re.findall(r"undefined symbol: _?(\w+)", link(*host._PYTHON_API.split()[1:]))
    assert missing == host._PYTHON_API.split()[:1]


WITHOUT_NVIDIAS_WHEELS = """
import importlib.metadata as metadata
find = metadata.Distribution.discover
metadata.Distribution.discover = lambda **asked: (
    iter(()) if "nvidia" in (asked.get("name") or "") else find(**asked)
)
"""


@pytest.mark.slow
def test_plain_kernels_need_no_wheel_of_nvidias(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_NVIDIAS_WHEELS)
    script = """import adbridge
for f in "fabs", "std::abs":
    source = "#include <cuda.h>\\n__global__ void k(const double* x, double* y) { *y = %s(*x); }"
    op = adbridge.cuda_kernel(source % f, "k", out=lambda x: x, grid=1, block=1)
    print(adbridge.tape.grad(op)(-3.0))"""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    done = python("-c", script, env={"ADBRIDGE_CACHE": str(tmp_path / "cache")}, check=False)
    assert done.stdout == "-1.0\n"
    assert "needs nvidia-cuda-cccl-cu12" in done.stderr
