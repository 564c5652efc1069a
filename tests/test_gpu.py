"""Devices, streams and lifetimes. The conformance suite's `cuda` rows cover the values."""

import contextlib
import sys
import types

import jax
import pytest
import torch

import adbridge
from adbridge.adapter import on_gpu
from frameworks import address, assert_close, needs_gpu
from styles import square


def test_device_and_stream_are_entered_in_order_and_restored(monkeypatch):
    """With a stand-in for CuPy, so that this much runs without a GPU."""
    log = []

    @contextlib.contextmanager
    def entered(what):
        log.append(what)
        try:
            yield
        finally:
            log.append(("left", what))

    stream = types.SimpleNamespace(from_external=lambda s: entered(s.__cuda_stream__()))
    cuda = types.SimpleNamespace(Device=entered, Stream=stream)
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(cuda=cuda))
    with pytest.raises(ZeroDivisionError), on_gpu(3, 0xABC):
        raise ZeroDivisionError
    assert log == [3, (0, 0xABC), ("left", (0, 0xABC)), ("left", 3)]


def noting_places():
    import cupy

    places = []

    def note():
        places.append((cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr))

    op = adbridge.op(out=lambda x: x)(lambda x: note() or 2 * x)
    op.pullback(lambda x, out: note() or 2 * out.grad)
    return op, places


@needs_gpu
def test_rules_run_on_the_callers_stream():
    import cupy

    (op, places), stream = noting_places(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        op(torch.ones(4, device="cuda", requires_grad=True)).sum().backward()
        assert torch.cuda.current_stream() == stream
    assert places == [(0, stream.cuda_stream)] * 2
    assert cupy.cuda.get_current_stream().ptr == 0
    places.clear()
    jax.jit(op)(jax.numpy.ones(4)).block_until_ready()
    assert places[0][1] != 0


@needs_gpu
def test_copy_is_ordered_after_its_producer_and_nothing_synchronises():
    square(torch.ones(8, 8, device="cuda").T)  # CuPy compiles its kernels
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = torch.zeros(8, 8, device="cuda")
        torch.cuda._sleep(2_000_000_000)
        y = square(x.fill_(3).T)
        assert not stream.query()
        del x
        litter = [torch.full((8, 8), 7.0, device="cuda") for _ in range(8)]
    stream.synchronize()
    assert (y == 9).all()
    assert (litter[0] == 7).all()


@needs_gpu
def test_second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    import cupy

    op, places = noting_places()
    with cupy.cuda.Device(1):
        other = cupy.ones(4)
    for x in torch.ones(4, device="cuda:1"), other, jax.device_put(1.0, jax.devices()[1]):
        assert_close(op(x), 2 * x)
        assert places.pop()[0] == 1
        assert torch.cuda.current_device() == cupy.cuda.Device().id == 0


@needs_gpu
def test_convert_shares_gpu_memory():
    x = torch.arange(64.0, device="cuda")
    lent = adbridge.convert(x, "cupy", copy=False)
    for to in "torch", "jax":
        assert address(adbridge.convert(lent, to, copy=False)) == address(x)
    with pytest.raises(adbridge.ConversionError, match="it is on cuda:0"):
        adbridge.convert(x, "numpy", copy=False)
    with pytest.raises(adbridge.ArgumentError, match="different devices"):
        square.vjp_op(x, x.cpu())
