"""The host's native launcher: sums across cores, threads, forks, and calls from XLA."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import adbridge
from adbridge import Spec
from adbridge._calls.prepared import Prepared
from cuda_sources import CASES, THREAD
from frameworks import Jit, assert_close, python
from small_kernels import kernel


@cache
def shifted_product(block=64):
    """Threads far apart add to the same elements of x's gradient. A block of 1 has no lanes."""
    return adbridge.cuda_kernel(
        f"""__global__ void k(const double* x, const double* w, double* y, int n, int shift) {{
          {THREAD} if (i + shift < n) y[i] = w[0] * x[i] * x[i + shift];
        }}""",
        "k",
        out=lambda x, w: x,
        values=lambda x, w: {"n": x.size},
        grid=lambda x, w: -(-x.size // block),
        block=block,
    )


def by_hand(x, w, g, shift):
    dx, n = np.zeros_like(x), len(x) - shift
    dx[:n] += w * g[:n] * x[shift:]
    dx[shift:] += w * g[:n] * x[:n]
    return dx, (g[:n] * x[:n] * x[shift:]).sum(keepdims=True)


def inputs(size):
    x, g = np.random.default_rng(size).random((2, size))
    return x, np.array([1.5]), g


@pytest.mark.parametrize("block", [1, 64])
@hypothesis.given(size=st.integers(0, 300_000), share=st.floats(0, 1))
def test_cores_add_up_and_leave_nothing_behind(block, size, share):
    op, shift, args = shifted_product(block), int(size * share), inputs(size)
    found = op.vjp_op(*args, shift=shift)
    assert_close(found, by_hand(*args, shift))
    assert all(map(np.array_equal, found, op.vjp_op(*args, shift=shift)))
    assert all(map(np.array_equal, args, inputs(size)))


def test_sums_larger_than_the_table_of_page_marks():
    args = inputs(9_000_000)
    assert_close(shifted_product().vjp_op(*args, shift=77), by_hand(*args, 77))


@pytest.mark.parametrize("block", [1, 64])
@pytest.mark.parametrize("wanted", [0, 1])
def test_one_gradient_of_two(block, wanted):
    args = inputs(200_000)
    *given, g = map(torch.from_numpy, args)
    given[wanted].requires_grad_()
    shifted_product(block)(*given, shift=5).backward(g)
    assert_close(given[wanted].grad, by_hand(*args, 5)[wanted])


def test_launches_from_many_threads():
    def check(size):
        args = inputs(size)
        assert_close(shifted_product().vjp_op(*args, shift=9), by_hand(*args, 9))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check, [100, 70_000, 200_000] * 20))


def test_a_forked_child_launches_too():
    python(
        "-c",
        """if True:
        import os, signal, numpy as np, adbridge
        total = adbridge.kernel("__global__ void k(float* y) { atomicAdd(y, 1); }", "k")
        def check():
            total(y := np.zeros(1, "f"), grid=4096, block=256)
            assert y[0] == 2**20
        check()
        if not (child := os.fork()):
            signal.alarm(60)
            check()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        check()""",
    )


def test_a_launch_that_cannot_get_its_memory_raises():
    op = adbridge.cuda_kernel(
        "__global__ void k(const float* x, float* y, float* big) { big[0] = y[0] = x[0]; }",
        "k",
        out=lambda x, *, size: x,
        saved=lambda x, *, size: Spec(size, x.dtype),
        grid=1,
        block=1,
    )
    x = np.ones(1, np.float32)
    with pytest.raises(MemoryError, match=r"k: .* out of memory"):
        op.vjp_op(x, x, size=2**50)
    assert_close(op.vjp_op(x, x, size=1), x)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.slow
def test_xla_runs_the_kernel_and_its_derivatives_with_no_python(case, monkeypatch):
    monkeypatch.setattr(Prepared, "run", lambda *_: pytest.fail("XLA called Python"))
    given = case.inputs()

    def sine_sum(f, xp, first, *others):
        return sum(xp.sin(y).sum() for y in jax.tree.leaves(f(first, *others)))

    def ours(x):
        return sine_sum(lambda *args: case.op(*args, **case.static), jnp, x, *given[1:])

    tensors = [torch.as_tensor(x) for x in given]
    grad, value = torch.func.grad_and_value(lambda *x: sine_sum(case.native, torch, *x))(*tensors)
    assert_close(jax.jit(jax.value_and_grad(ours))(given[0]), (value, grad), tol=1e-6)
    assert_close(Jit("cpu").jvp(ours, given[:1], given[:1])[1], (grad * tensors[0]).sum(), tol=1e-6)


@pytest.mark.parametrize("size", [5, 100_003])
def test_the_launcher_converts_halves(size, monkeypatch):
    monkeypatch.setattr(Prepared, "run", lambda *_: pytest.fail("XLA called Python"))
    op = kernel("y[i] = x[i] * x[i];", dtype="float16")
    x = (np.arange(size) % 64 / 8).astype("e")
    assert_close(Jit("cpu").vjp(op, x)[1](x)[0], (2 * x.astype("f") ** 2).astype("e"))
    assert_close(Jit("cpu").jvp(op, [x], [x])[1], (2 * x.astype("f") ** 2).astype("e"))


def test_a_rule_attached_later_replaces_the_prepared_launch():
    op, x = shifted_product.__wrapped__(), jnp.ones(8)

    def gradients():
        grad = jax.grad(lambda x: op(x, x[:1] * 0 + 1, shift=0).sum())
        return grad(x), jax.jit(grad)(x)

    assert_close(gradients(), (2 * x, 2 * x))
    op.pullback(lambda x, w, out: (7 * out.grad, None))
    assert_close(gradients(), (7 * x, 7 * x))


def test_each_shard_of_a_mesh_is_a_native_call(monkeypatch):
    monkeypatch.setattr(Prepared, "run", lambda *_: pytest.fail("XLA called Python"))
    x, w, _ = inputs(400_000)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "rows")
    sharded = jax.shard_map(
        lambda x, w: shifted_product()(x, w, shift=0),
        mesh=mesh,
        in_specs=(jax.P("rows"), jax.P()),
        out_specs=jax.P("rows"),
    )
    found = jax.jit(jax.grad(lambda *args: sharded(*args).sum(), (0, 1)))(x, w)
    assert_close(found, by_hand(x, w, np.ones_like(x), 0))


MIXED = """__global__ void k(const double* x, const int* index, const double* absent,
                              const double* w, int* count, double* y, double* sums) {
  const int i = threadIdx.x;
  y[i] = sin(x[index[i]] * w[i % 2]) * sums[i], count[i] = i + !absent;
  sums[i] *= x[i] * x[i];
}"""


@pytest.mark.parametrize("inner", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize("outer", [jax.jacrev, jax.jacfwd])
def test_xla_runs_batches_and_second_derivatives_with_no_python(inner, outer):
    op = adbridge.cuda_kernel(
        MIXED, "k", inout="sums", out=lambda x, index, *_: (index, x, x), grid=1, block=4
    )
    index = jnp.int32([2, 2, 0, 1])

    def ours(x, w, sums):
        _, y, sums = op(x, index, None, w, sums)
        return y * sums

    def reference(x, w, sums):
        return jnp.sin(x[index] * jnp.tile(w, 2)) * sums * sums * x * x

    def second(f):  # through the squares, the first derivative's seeds vary too
        def first(*args):
            return inner(lambda *x: f(x[0] ** 2, *x[1:]), (0, 1, 2))(*args)

        return jax.jit(jax.vmap(outer(first, (0, 1, 2)), (0, None, 0)))

    rng = np.random.default_rng(0)
    args = rng.normal(size=(3, 4)), rng.normal(size=2), rng.normal(size=(3, 4))
    assert "callback" not in second(ours).lower(*args).as_text()
    assert_close(*(tuple(jax.tree.leaves(second(f)(*args))) for f in (ours, reference)))


@hypothesis.settings(max_examples=15)
@hypothesis.given(
    batch=st.tuples(st.integers(0, 40), st.integers(1, 3)),
    size=st.sampled_from([5, 900, 40_000]),
    axes=st.sampled_from([(0, None), (None, 0), (0, 0)]),
)
@pytest.mark.parametrize("vmap", [torch.func.vmap, lambda *x: jax.jit(jax.vmap(*x))])
def test_a_batch_gives_what_its_examples_give(vmap, batch, size, axes):
    rng, is_torch = np.random.default_rng(0), vmap is torch.func.vmap
    hypothesis.assume(batch[0] or not is_torch)
    x, g = rng.random((2, batch[0] if axes[0] == 0 else 1, batch[1], size))
    w = rng.random((batch[0] if axes[1] == 0 else 1, 1))

    def pullback(x, g, w):
        return shifted_product().vjp_op(x, w, g, shift=2)

    f = vmap(vmap(pullback, (0, 0, None)), (axes[0], *axes))
    given = (a if axis == 0 else a[0] for a, axis in zip((x, g, w), (axes[0], *axes), strict=True))
    dx, dw = f(*map(torch.from_numpy if is_torch else jnp.asarray, given))
    assert dx.shape == (*batch, size)
    for i, j in np.ndindex(batch):
        expected = by_hand(x[i % len(x), j], w[i % len(w)], g[i % len(x), j], 2)
        assert_close((dx[i, j], dw[i, j]), expected)
