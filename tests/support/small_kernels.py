"""Kernels of a line or two, and their Jacobians in both modes."""

import numpy as np

import adbridge
from frameworks import Tape, host

C_TYPES = {"float64": "double", "float32": "float", "float16": "__half"}


def kernel(body, before="", threads=None, block=32, dtype="float64", **options):
    """`body` sees x, y, their type T and size n, the thread's index i, and a C scalar `pad` = 5."""
    source = f"""{before}
using T = {C_TYPES[dtype]};
__global__ void k(const T* x, T* y, int n, int threads, T pad) {{
  int i = blockIdx.x * blockDim.x + threadIdx.x; if (i >= threads) return;
  {body}
}}"""
    return adbridge.cuda_kernel(
        source,
        "k",
        out=lambda x: x,
        values=lambda x: {"n": x.size, "threads": threads or x.size, "pad": 5.0},
        grid=lambda x: -(-(threads or x.size) // block),
        block=block,
        **options,
    )


def jacobians(op, x, device="cpu"):
    x = Tape(device).array(x)
    return [host(adbridge.jacobian(op, x, mode=mode)) for mode in ("reverse", "forward")]


def by_differences(op, x):
    return np.stack([(op(x + h) - op(x - h)) / 2e-6 for h in 1e-6 * np.eye(x.size)], 1)
