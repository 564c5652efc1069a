"""Devices, streams and lifetimes. The conformance suite's `cuda` rows cover the values."""

import contextlib
import sys
import types
import weakref

import jax
import numpy as np
import pytest
import torch

import adbridge
import strict_cupy
from adbridge import tape
from adbridge._base.memory import keep_until_read
from adbridge.adapter import on_gpu
from adbridge_jax import adapter as jax_adapter
from adbridge_torch import _exchange
from frameworks import address, assert_close, needs_gpu
from styles import square

POWER = """__global__ void k(const float* x, float* y, int n) {
  float a = x[threadIdx.x];
  for (int i = 0; i < n; i++) a *= a;
  y[threadIdx.x] = a;
}"""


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


@pytest.mark.parametrize(
    "f", [lambda x: np.repeat(x, [2, 0, 1]), lambda x: np.take(x, [0, 7, -1], mode="clip")]
)
def test_tape_picks_as_numpy_does(f, cupy):
    x = np.array([1.0, 2, 3])
    assert_close(tape.vjp(f, cupy.array(x))[0], f(x))
    counts = [(f(x) == value).sum() for value in x]
    assert_close(tape.grad(lambda x: f(x).sum())(cupy.array(x)), np.array(counts))


def test_solve_broadcasts_batches(cupy):
    a, b = np.eye(2) * np.array([2.0, 4]).reshape(2, 1, 1), np.ones((3, 1, 2, 1))
    gradient = tape.grad(lambda b: np.linalg.solve(cupy.array(a), b).sum())(cupy.array(b))
    assert_close(gradient, 0.75 * b)


def test_the_stand_in_refuses_what_cupy_does(stand_in):
    x = stand_in.ones((2, 2, 2))
    with pytest.raises(ValueError, match="broadcast"):
        np.linalg.solve(x, x[:1])
    with pytest.raises(TypeError, match="mode"):
        stand_in.take(x, 0, mode="clip")
    with pytest.raises(ValueError, match="repeat"):
        stand_in.repeat(x, np.array([1, 2]), 0)
    assert np.isnan(stand_in.empty(3).get()).all()


def test_foreign_memory_is_not_adopted_on_the_stand_in(stand_in):
    scratch = np.zeros(4)

    def pullback(x, out):
        scratch[...] = out.grad.get()
        lent = strict_cupy.ndarray(scratch)
        lent.memory = "not CuPy's"
        return lent

    op = adbridge.op(out=lambda x: x)(lambda x: x.copy())
    op.pullback(pullback)
    pull = tape.vjp(op, stand_in.ones(4))[1]
    (first,), _ = pull(stand_in.ones(4)), pull(stand_in.zeros(4))
    assert_close(first, np.ones(4))


def test_lent_memory_is_held_until_the_stream_has_read_it(stand_in):
    event, x = types.SimpleNamespace(done=False), stand_in.ones(4)
    stand_in.cuda.get_current_stream().record = lambda: event
    keep_until_read(x)
    x = weakref.ref(x)
    keep_until_read(stand_in.ones(4))
    assert x() is not None
    event.done = True
    keep_until_read(stand_in.ones(4))
    assert x() is None


def test_jax_is_not_lent_misaligned_memory_on_the_stand_in(stand_in):
    x = stand_in.empty(9, "f")
    assert jax_adapter.adopt_obstacle(x) is None
    assert "aligned to 16" in jax_adapter.adopt_obstacle(x[1:])


def test_temporaries_come_from_pytorch_while_it_captures(stand_in, monkeypatch):
    cuda, made = stand_in.cuda, []
    cuda.using_allocator = contextlib.nullcontext
    cuda.UnownedMemory, cuda.MemoryPointer = lambda *given: given, lambda memory, _: memory
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(
        torch,
        "empty",
        lambda size, dtype, device: made.append(device) or torch.zeros(size).to(dtype),
    )
    with _exchange._capturable_temporaries() as allocate:
        pointer, size, owner, _ = allocate(24)
    assert (made, pointer, size) == (["cuda"], owner.data_ptr(), owner.nbytes)


def test_a_graph_of_inductors_leaves_the_op_out():
    square(torch.ones(2))
    assert torch.Tag.cudagraph_unsafe in torch.ops.adbridge.call.default.tags


def test_shapes_are_inferred_for_a_function_with_weights_on_a_gpu(monkeypatch):
    def f(x):
        if x.is_cpu:
            raise RuntimeError("Expected all tensors to be on the same device")
        return x.sum(1)

    def empty(*shape, device=None, make=torch.empty, **options):  # "meta" stands in for a GPU
        return make(*shape, device="meta" if device == "cuda" else device, **options)

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert jax.eval_shape(adbridge.from_torch(f), jax.numpy.ones((4, 3))).shape == (4,)


@needs_gpu
def test_a_derived_pullback_with_storage_replays_in_a_graph():
    op = adbridge.cuda_kernel(POWER, "k", out=lambda x: x, grid=1, block=4)
    x, g, graph = torch.ones(4, device="cuda"), torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    op.vjp_op(x, g, n=3)
    with torch.cuda.graph(graph):
        gradient = op.vjp_op(x, g, n=3)
    x.fill_(2)
    graph.replay()
    assert_close(gradient, np.full(4, 8 * 2**7))


def test_that_pullback_without_a_graph(cupy):
    op = adbridge.cuda_kernel(POWER, "k", out=lambda x: x, grid=1, block=4)
    assert_close(op.vjp_op(cupy.full(4, 2, "f"), cupy.ones(4, "f"), n=3), np.full(4, 8 * 2**7))
