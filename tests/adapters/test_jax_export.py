"""`jax.export` of compiled kernels, whose code travels in the program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adbridge
from adbridge.compiler._runtime import custom_calls
from cuda_ops import op_from
from forcing import as_if_large
from frameworks import assert_close, python
from small_kernels import kernel

pytestmark = pytest.mark.slow
X = np.linspace(0.5, 2, 8)
ELSEWHERE = """
import sys, jax, numpy as np, adbridge_jax
jax.config.update("jax_enable_x64", True)
adbridge_jax.register_handlers()
f = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read())).call
x = np.linspace(0.5, 2, 16).reshape(2, 8)
with jax.default_device("cpu"):
    np.save(sys.argv[2], [f(x), jax.grad(lambda x: f(x).sum())(x)])
"""


def test_another_process_runs_and_differentiates_it(tmp_path):
    op, x = kernel("y[i] = sin(x[i]) * x[i];"), np.linspace(0.5, 2, 16).reshape(2, 8)
    exported = jax.export.export(jax.jit(jax.vmap(op)), platforms=["cpu", "cuda"])(x)
    assert all(f"adbridge_on_{name}" in exported.mlir_module() for name in ("cpu", "gpu"))
    (tmp_path / "program").write_bytes(exported.serialize(vjp_order=1))
    python("-c", ELSEWHERE, tmp_path / "program", tmp_path / "found.npy")
    assert_close(
        np.load(tmp_path / "found.npy"), np.stack([np.sin(x) * x, np.cos(x) * x + np.sin(x)])
    )


def test_a_large_launch_keeps_its_strong_zeros():
    op = kernel("T root = sqrt(x[i]); y[i] = x[i] > 0 ? root : 0;")
    x = np.resize([4.0, -1.0], 64)
    with as_if_large():
        exported = jax.export.export(jax.jit(jax.grad(lambda x: op(x).sum())))(x)
    assert_close(exported.call(x), np.resize([0.25, 0], 64))


def test_its_guards_still_raise():
    source = """__global__ void k(const double* x, const int* at, double* y) {
      y[threadIdx.x] = x[at[threadIdx.x]]; }"""
    at = np.arange(8, dtype=np.int32)
    f = jax.export.export(jax.jit(op_from(source)))(X, at).call
    with pytest.raises(Exception, match="exported kernel, an index is outside"):
        f(X, at + 1).block_until_ready()
    assert_close(f(X, at[::-1]), X[::-1])


def test_a_processor_that_lacks_its_instructions_refuses_it(monkeypatch):
    here = custom_calls.host()
    richer = type(here)(here.triple, here.cpu, f"{here.features},+avx9000", here.vector_maths)
    monkeypatch.setattr(custom_calls, "host", lambda: richer)
    exported = jax.export.export(jax.jit(kernel("y[i] = 17 * x[i];")))(X)
    with pytest.raises(Exception, match=r"exported on a machine that has \+avx9000"):
        exported.call(X).block_until_ready()


def test_a_later_format_is_refused(monkeypatch):
    monkeypatch.setattr(custom_calls, "_FORMAT", 2)
    exported = jax.export.export(jax.jit(kernel("y[i] = 17 * x[i];")))(X)
    with pytest.raises(Exception, match="Upgrade adbridge"):
        exported.call(X).block_until_ready()


def test_a_rule_in_python_cannot_be_exported():
    op = adbridge.op(out=lambda x: x)(lambda x, out: np.copyto(out, x))
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        jax.export.export(jax.jit(op))(jnp.ones(2))
