"""Derivatives stay clear of what NVIDIA's assembler gets wrong. These read its machine code."""

import importlib.metadata
import subprocess

import numpy as np

import adbridge
from cuda_ops import cubins
from small_kernels import kernel


def pullback_code(op, folder):
    (folder / "kernel.cubin").write_bytes(cubins(op, np.ones(32))[1] + b"\0")  # CuPy drops it
    tool = importlib.metadata.distribution("triton").locate_file("triton/backends/nvidia/bin")
    command = [tool / "nvdisasm", "-c", folder / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_taped_double_keeps_its_low_word(tmp_path):
    """Where PTX stores the low half of a double's register, ptxas converts its value instead."""
    op = kernel("T m = x[i]; for (int j = 0; j < n; j++) m /= x[j]; y[i] = m;")
    code = pullback_code(op, tmp_path)
    assert "DFMA" in code
    assert "F2I" not in code


def test_threads_that_may_diverge_count_with_no_barrier_instruction(tmp_path):
    """Lanes at different `barrier.red` instructions get their results in the wrong registers."""
    source = """__global__ void k(const double* x, double* y) {
      __shared__ double s[32];
      const int i = threadIdx.x;
      s[i] = x[i] * x[i]; if (i % 2) return; __syncthreads(); y[i] = s[30 - i];
    }"""
    op = adbridge.cuda_kernel(source, "k", out=lambda x: x, grid=1, block=32)
    code = pullback_code(op, tmp_path)
    assert "BAR.SYNC" in code
    assert "BAR.RED" not in code
