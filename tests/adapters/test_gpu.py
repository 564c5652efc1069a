"""Devices, streams and lifetimes. The conformance suite's `cuda` rows cover the values."""

import contextlib
import sys
import types

import jax
import numpy as np
import pytest
import torch

import adbridge
from adbridge import tape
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

    def stream(name):
        return types.SimpleNamespace(use=lambda: log.append(name))

    cuda = types.SimpleNamespace(
        Device=entered,
        Stream=types.SimpleNamespace(from_external=lambda s: stream(s.__cuda_stream__())),
        get_current_stream=lambda: stream("the caller's"),
    )
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(cuda=cuda))
    with pytest.raises(ZeroDivisionError), on_gpu(3, 0xABC):
        raise ZeroDivisionError
    assert log == [3, (0, 0xABC), "the caller's", ("left", 3)]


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


@needs_gpu
def test_a_stream_set_with_use_survives_a_call():
    import cupy

    mine = cupy.cuda.Stream()
    mine.use()
    try:
        square(torch.ones(4, device="cuda"))
        assert cupy.cuda.get_current_stream().ptr == mine.ptr
    finally:
        cupy.cuda.Stream.null.use()


@adbridge.op(out=lambda x: x)
def with_temporaries(x):
    return (x + 1) * (x + 2)


@needs_gpu
def test_a_captured_graph_keeps_the_temporaries_of_a_rule():
    import cupy

    x, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    with_temporaries(x)
    with torch.cuda.graph(graph):
        y = with_temporaries(x)
    later = [cupy.full(1000, 7, "f") for _ in range(8)]
    x.fill_(3)
    graph.replay()
    torch.cuda.synchronize()
    assert (y == 20).all()
    assert all((z == 7).all() for z in later)


@needs_gpu
def test_reduce_overhead_runs_the_rule_every_time():
    calls = []
    op = adbridge.op(out=lambda x: x)(lambda x: calls.append(x.sum().item()) or 2 * x)
    f = torch.compile(lambda x: op(x + 1) + 1, mode="reduce-overhead")
    for n in range(4):
        assert (f(torch.full((4,), float(n), device="cuda")) == 2 * n + 3).all()
    assert calls[-4:] == [4, 8, 12, 16]


@needs_gpu
def test_memory_of_another_library_is_not_adopted():
    import cupy

    scratch = torch.zeros(4, device="cuda")
    op = adbridge.op(out=lambda x: x)(lambda x: x.copy())
    op.pullback(lambda x, out: cupy.from_dlpack(scratch.copy_(torch.from_dlpack(out.grad))))
    pull = tape.vjp(op, cupy.ones(4, "f"))[1]
    (first,), _ = pull(cupy.ones(4, "f")), pull(cupy.zeros(4, "f"))
    assert_close(first, np.ones(4))


@needs_gpu
def test_misaligned_gpu_memory_is_copied_for_jax():
    x = torch.arange(9.0, device="cuda")[1:]
    assert_close(adbridge.convert(x, "jax") + 1, x + 1)
    with pytest.raises(adbridge.ConversionError, match="aligned to 16"):
        adbridge.convert(x, "jax", copy=False)


@needs_gpu
def test_module_with_weights_on_the_gpu():
    layer, x = torch.nn.Linear(3, 2).cuda(), jax.numpy.ones((4, 3), "float32")
    grad = jax.grad(lambda x: adbridge.from_torch(layer)(x).sum())(x)
    assert_close(grad, layer.weight.sum(0).expand(4, 3), 1e-6)


@needs_gpu
@pytest.mark.parametrize(
    "f", [lambda x: np.repeat(x, [2, 0, 1]), lambda x: np.take(x, [0, 7, -1], mode="clip")]
)
def test_tape_picks_as_numpy_does(f):
    import cupy

    x = np.array([1.0, 2, 3])
    assert_close(tape.vjp(f, cupy.array(x))[0], f(x))
    counts = [(f(x) == value).sum() for value in x]
    assert_close(tape.grad(lambda x: f(x).sum())(cupy.array(x)), np.array(counts))


@needs_gpu
def test_static_and_dynamic_shared_memory_together_pass_the_default_limit():
    source = """__global__ void k(const float* x, float* y) {
      __shared__ float a[10240]; extern __shared__ float b[];
      int i = threadIdx.x; a[i * 2000] = x[i]; b[i * 1000] = x[i]; __syncthreads();
      y[i] = a[(3 - i) * 2000] * b[i * 1000];
    }"""
    op = adbridge.cuda_kernel(source, "k", out=lambda x: x, grid=1, block=4, shared=16384)
    assert op(torch.tensor([1.0, 2, 3, 4], device="cuda")).tolist() == [4, 6, 6, 4]
