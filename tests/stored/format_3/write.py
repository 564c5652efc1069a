"""Writes this folder's file. It needs no GPU. Do not run it again: the file is the test."""

from pathlib import Path

import jax
import numpy as np

import adbridge

SOURCE = """__global__ void k(const __half* x, __half* y) {
  y[threadIdx.x] = 3 * float(x[threadIdx.x]) * float(x[threadIdx.x]);
}"""

if __name__ == "__main__":
    op = jax.vmap(adbridge.cuda_kernel(SOURCE, "k", out=lambda x: x, grid=1, block=8))
    both = jax.jit(lambda x: (op(x), jax.grad(lambda x: op(x).sum())(x)))
    anywhere = [jax.export.DisabledSafetyCheck.platform()]  # so that a stand-in can run it
    exported = jax.export.export(both, platforms=["cuda"], disabled_checks=anywhere)
    content = exported(jax.ShapeDtypeStruct((2, 8), np.float16)).serialize()
    Path(__file__).with_name("for_a_gpu.jax").write_bytes(content)
