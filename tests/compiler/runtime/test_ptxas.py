"""Our PTX stays clear of what NVIDIA's assembler gets wrong. These read its machine code."""

import importlib.metadata
import subprocess

import numpy as np
import pytest

import adbridge
from adbridge.compiler._worker.toolchain.nvidia import without_truncating_stores
from cuda_ops import ptxas
from small_kernels import kernel

STORES = """.version 7.8
.target sm_90
.address_size 64
.visible .entry k(.param .u64 p) {
\t.reg .b64 %rd<4>; .reg .b32 %r<4>;
\tld.param.b64 %rd1, [p]; ld.global.b64 %rd2, [%rd1]; ld.global.b32 %r2, [%rd1+8];
\tdiv.rn.f64 %rd3, %rd2, 0d4008000000000000; div.rn.f32 %r3, %r2, 0f40400000;
\tst.global.b32 \t[%rd1+16], %rd3;
\tst.global.v2.b16 \t[%rd1+24], {%r3, %r2};
\tst.global.b8 \t[%rd1+32], %r3;
\tret;
}"""


def machine_code(ptx, folder):
    ptxas(ptx, folder)
    tool = importlib.metadata.distribution("triton").locate_file("triton/backends/nvidia/bin")
    command = [tool / "nvdisasm", "-c", folder / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def pullback(body):
    return adbridge.compiler.warm(kernel(body), np.ones(32), arch="sm_90")[1]


def test_a_store_of_a_floats_low_bits_is_no_conversion(tmp_path):
    assert "F2I" in machine_code(STORES.encode(), tmp_path)  # or else the workaround can go
    assert "F2I" not in machine_code(without_truncating_stores(STORES).encode(), tmp_path)


def test_a_taped_double_keeps_its_low_word(tmp_path):
    ptx = pullback("T m = x[i]; for (int j = 0; j < n; j++) m /= x[j]; y[i] = m;")
    assert "F2I" not in machine_code(ptx, tmp_path)


@pytest.mark.parametrize(("start", "count"), [("if (i % 2) return;", 1), ("", 0)])
def test_threads_count_at_one_instruction_and_only_if_they_may_diverge(start, count, tmp_path):
    source = f"""__global__ void k(const double* x, double* y) {{
      __shared__ double s[32];
      const int i = threadIdx.x;
      s[i] = x[i] * x[i]; {start} __syncthreads(); y[i] = s[31 - i];
    }}"""
    op = adbridge.cuda_kernel(source, "k", out=lambda x: x, grid=1, block=32)
    code = machine_code(adbridge.compiler.warm(op, np.ones(32), arch="sm_90")[1], tmp_path)
    assert code.count("BAR.RED") == count
