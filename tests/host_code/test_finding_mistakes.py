"""Where a derivative stops being finite; an op's name in the frameworks' tools; its signature."""

import inspect
import pydoc

import jax
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import adbridge
from adbridge import tape
from adbridge_torch import launcher
from frameworks import assert_close

SOURCE = """__global__ void root(const double* x, double* y, int n, double by) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  const double square = x[i] * x[i];
  if (i < n) y[i] = by * exp(
      sqrt(square + x[i]));
}"""
AT_ZERO = np.array([1.0, 2, 3, 0])
MESSAGE = r"root: .*:5: the derivative of sqrt is NaN or infinite in thread 1 of block 1"


def root(**options):
    options = {"values": {"n": 4, "by": 1.0}} | options
    return adbridge.cuda_kernel(SOURCE, "root", out=lambda x: x, grid=2, block=2, **options)


def test_checked_mode_names_the_line_the_operation_and_the_thread():
    op, x = root(checked=True), AT_ZERO + 1
    with pytest.raises(adbridge.NonFiniteError, match=MESSAGE):
        tape.grad(lambda x: op(x).sum())(AT_ZERO)
    with pytest.raises(adbridge.NonFiniteError, match=MESSAGE):
        tape.jvp(op, (AT_ZERO,), (np.ones(4),))
    with pytest.raises(Exception, match=MESSAGE):
        jax.jit(jax.grad(lambda x: op(x).sum()))(AT_ZERO).block_until_ready()
    length = np.sqrt(x * x + x)
    assert_close(tape.grad(lambda x: op(x).sum())(x), np.exp(length) * (x + 0.5) / length)


def test_the_default_allows_it_and_a_seed_is_not_the_kernels_fault():
    assert tape.grad(lambda x: root()(x).sum())(AT_ZERO)[3] == np.inf
    (found,) = tape.vjp(root(checked=True), AT_ZERO + 1)[1](np.array([np.nan, 0, 0, 0]))
    assert np.isnan(found).tolist() == [True, False, False, False]


@triton.jit
def logs(x, y):
    at = tl.arange(0, 4)
    tl.store(y + at, tl.log(tl.load(x + at)))


def test_in_a_launcher():
    x, y = torch.tensor(AT_ZERO, requires_grad=True), torch.empty(4, dtype=torch.float64)
    launcher(lambda: logs[(1,)](x, y), checked=True)()
    line = logs.fn.__code__.co_firstlineno + 3
    with pytest.raises(adbridge.NonFiniteError, match=rf"\.py:{line}: .* of log .* thread 3"):
        y.sum().backward()


def by_op(x):
    return root()(x)


def by_launch(x):
    adbridge.kernel(SOURCE, "root")(x, y := torch.empty_like(x), 4, 1.0, grid=2, block=2)
    return y


@pytest.mark.parametrize("f", [by_op, by_launch])
def test_pytorchs_tools_name_the_op(f):
    x = torch.tensor(AT_ZERO - 1.5, requires_grad=True)
    with torch.profiler.profile() as profile:
        f(x).sum().backward()
    assert {"root", "rootBackward"} <= {event.name.split(".")[-1] for event in profile.events()}
    with (
        pytest.warns(UserWarning, match="Anomaly|Error detected"),
        torch.autograd.detect_anomaly(),
        pytest.raises(RuntimeError, match="rootBackward' returned nan"),
    ):
        f(x).sum().backward()


def test_jaxs_profiler_gets_the_name():
    lowered = jax.jit(root()).lower(AT_ZERO)
    assert ".root/ffi_call" in lowered.as_text(debug_info=True)


def test_help_shows_the_ops_own_signature():
    @adbridge.op(out=lambda x: x)
    def shifted(x, out, *, by=2):
        """Adds a number."""
        out[...] = x + by

    assert str(inspect.signature(shifted)) == "(x, *, by=2)"
    assert "shifted(x, *, by=2)" in pydoc.render_doc(shifted)
    assert "Adds a number." in pydoc.render_doc(shifted)
    assert "root(x, *, n=4, by=1.0)" in pydoc.render_doc(root())


def test_a_keyword_overrides_a_constant():
    op, x = root(), AT_ZERO
    assert_close((op(x, by=3.0), op(x)), [by * np.exp(np.sqrt(x * x + x)) for by in (3, 1)])
