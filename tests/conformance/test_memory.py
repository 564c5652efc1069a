"""Rules see the framework's own memory, and nothing holds on to it for longer than it must."""

import gc
import sys
import weakref

import numpy as np
import pytest

import adbridge
from frameworks import address, assert_close, host
from styles import square

X = np.arange(1.0, 1001.0)


def test_no_copies(fw):
    seen = {}

    @adbridge.op(out=lambda x: x)
    def cube(x, out):
        seen.update(x=address(x), out=address(out))
        out[...] = x**3

    @cube.pullback
    def _(x, out):
        seen.update(value=address(x.value), cotangent=address(out.grad), grad=address(x.grad))
        x.grad += 3 * x.value**2 * out.grad

    x, cotangent = fw.arrays(X, X)
    value, pull = fw.vjp(cube, x)
    (grad,) = pull(cotangent)
    assert_close(grad, 3 * X**3)
    ours = {"x": x, "out": value, "value": x, "cotangent": cotangent, "grad": grad}
    if fw.name == "jit":  # there, jax.vjp's residuals are JAX's to place
        del ours["value"], seen["value"]
    if (fw.name, fw.device) == ("tape", "cuda"):  # it cannot see a change there, so it keeps copies
        ours, seen = ({key: x[key] for key in ("cotangent", "grad")} for x in (ours, seen))
    assert seen == {name: address(array) for name, array in ours.items()}


def test_returned_array_is_adopted(fw):
    if fw.name in ("jax", "jit") or (fw.name, fw.device) == ("torch", "cuda"):
        pytest.skip("this framework has to own its results; explain lists the copy")
    seen = []

    def noted(array):
        seen.append(address(array))
        return array

    op = adbridge.op(out=lambda x: x)(lambda x: noted((x * 2).reshape(x.shape)))
    op.pullback(lambda x, out: noted(out.grad * 2))
    value, pull = fw.vjp(op, fw.array(X))
    (grad,) = pull(fw.array(X))
    assert seen == [address(value), address(grad)]


@pytest.mark.parametrize(("reads", "freed"), [(("out",), True), (None, False)])
@pytest.mark.slow
def test_reads_lets_other_values_go(fw, reads, freed):
    if fw.name == "jit":
        pytest.skip("a compiled function's intermediates are not Python objects")
    op = adbridge.op(out=lambda x: x)(lambda x: adbridge.namespace(x).exp(x))
    op.pullback(reads=reads)(lambda x, out: out.grad * out.value)
    watched = []

    def f(x):
        inner = x / 1000
        watched.append(weakref.ref(fw.memory_owner(inner)))
        return op(inner)

    _, pull = fw.vjp(f, fw.array(X))
    gc.collect()
    assert (watched[0]() is None) == freed
    assert_close(pull(fw.array(X))[0], X * np.exp(X / 1000) / 1000)


@pytest.mark.slow
def test_100_000_kernel_calls_do_not_grow_memory(fw):
    if fw.name == "jax":
        step, repeats = square, 100_000  # eager jax.grad is slow in itself
    elif fw.name == "torch":
        step, repeats = lambda x: square(x.detach().requires_grad_()).backward(x), 50_000
    else:
        step, repeats = fw.grad(lambda x: (square(x) ** 2).sum()), 50_000
    x = fw.array(X[:4])

    def blocks_after(count):
        for _ in range(count):
            result = step(x)
        host(result)
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(1000)
    assert blocks_after(repeats) - before < 1000


def test_caches_stay_bounded_when_every_call_differs():
    op = adbridge.op(out=lambda x, *, k: x)(lambda x, *, k: x * k)

    def blocks_after(values):
        for k in values:
            op(X[:2], k=k)
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(range(2048))
    assert blocks_after(range(2048, 10 * 1024)) - before < 1000
