"""XLA launches a GPU's kernels through our handler, with no Python."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import adbridge
import interpreted_gpu
import stand_in_driver
from adbridge.adapter import aligned_empty
from adbridge.compiler._runtime import storage
from cuda_ops import op_from, scale
from forcing import as_if_large
from frameworks import HAS_GPU, assert_close
from small_kernels import kernel

pytestmark = pytest.mark.not_mirrored("they are a GPU's launches already")
X = np.linspace(0.5, 2, 8)


@pytest.fixture
def driver(cupy, monkeypatch):
    """On a real GPU there is none to look into."""
    if HAS_GPU:
        with jax.default_device(jax.devices("gpu")[0]):
            yield None
        return
    yield (made := stand_in_driver.install(monkeypatch))
    assert made.depth == 0
    assert "an input was changed" not in made.calls


@pytest.fixture
def logged(stand_in, monkeypatch):
    if HAS_GPU:
        pytest.skip("it would replace the real driver")
    return stand_in_driver.install(monkeypatch)


def natively(f, *args):
    lowered = jax.jit(f).lower(*args)
    assert "adbridge_on_gpu" in lowered.as_text()
    assert "callback" not in lowered.as_text()
    return lowered.compile()(*args)


def test_a_kernel_and_its_derivatives(driver):
    op = kernel("y[i] = sin(x[i]) * x[(i + 1) % n];")

    def all_of(f):
        def total(x):
            return (f(x) ** 2).sum()

        return lambda x: (f(x), jax.grad(total)(x), jax.jvp(f, [x], [x])[1], jax.hessian(total)(x))

    assert_close(natively(all_of(op), X), all_of(lambda x: jnp.sin(x) * jnp.roll(x, -1))(X))


def test_outputs_start_as_zeros_and_code_is_loaded_once(logged):
    f = jax.jit(kernel("atomicAdd(y + i % 2, x[i]);"))
    for _ in range(2):
        assert_close(f(X), np.pad([X[::2].sum(), X[1::2].sum()], (0, 6)))
    assert [logged.calls.count(x) for x in ("cuModuleLoadData", "cuLaunchKernel")] == [1, 2]
    assert "cuStreamSynchronize" not in logged.calls


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_summed_in_float32(driver, dtype):
    """In 16 bits the sum would stop at 2048, or at 256."""
    source = """template <class T> __global__ void k(const T* x, T* y) {
      for (int j = 0; j < 375; j++) y[j * 8 + threadIdx.x] = x[0]; }"""
    op = op_from(source, out=lambda x: adbridge.Spec(3000, x.dtype))
    found = natively(jax.grad(lambda x: op(x).astype(float).sum()), jnp.ones(1, dtype))
    assert found == jnp.array([3000], dtype)


def test_indices_are_widened(driver):
    source = """__global__ void k(const double* x, const long long* at, double* y) {
      y[threadIdx.x] = x[at[threadIdx.x] + 3] * x[threadIdx.x]; }"""
    op, at = op_from(source), np.int32([-3, 4, 0, 0, 1, -1, 2, 2])
    found, expected = (
        jax.value_and_grad(lambda x, f=f: f(x, at).sum()) for f in (op, lambda x, at: x[at + 3] * x)
    )
    assert_close(natively(found, X), expected(jnp.array(X)))


def test_scattered_stores_have_owners(driver):
    source = """__global__ void k(const double* x, const int* at, double* y) {
      y[at[threadIdx.x]] = x[threadIdx.x]; }"""
    op, at = op_from(source), np.int32([0, 0, 0, 1, 1, 2, 3, 3])
    y, gradient = natively(lambda x: (op(x, at), jax.grad(lambda x: op(x, at).sum())(x)), X)
    assert_close(gradient, np.isin(X, y))


def test_the_table_for_a_gather_is_xlas(driver):
    body = "double s = 0; for (int j = 0; j < n; j++) s += x[j] * (i + j); y[i] = sin(s / 64);"
    op, weights = kernel(body), np.add.outer(np.arange(8), np.arange(8)) / 64
    with as_if_large():
        found = natively(jax.grad(lambda x: op(x).sum()), X)
    assert_close(found, np.cos(weights @ X) @ weights)
    assert HAS_GPU or not any("atom" in x.text for x in interpreted_gpu.launches)


def test_loop_storage_is_xlas_and_blocks_run_in_waves(driver, monkeypatch):
    monkeypatch.setenv(storage.BUDGET_VARIABLE, "1")
    op = kernel(
        "T a = x[i]; for (int j = 0; j < 20 * n; j++) a = a * 0.999 + 0.001 * a * a; y[i] = a;"
    )
    found = natively(jax.grad(lambda x: op(x).sum()), np.ones(96))
    assert_close(found, np.full(96, 1.001**1920))


def test_storage_that_depends_on_data_takes_python(logged):
    op = kernel("T a = x[i]; while (a < 100) a = a * a + 1; y[i] = a;")
    text = jax.jit(jax.value_and_grad(lambda x: op(x).sum())).lower(X).as_text()
    assert (text.count("adbridge_on_gpu"), "callback" in text) == (1, True)


def test_vmap_loops_in_the_handler_if_each_example_is_aligned(driver):
    op, rows = scale(dynamic="s"), aligned_empty(adbridge.Spec((3, 8), X.dtype))
    rows[:] = X, 2 * X, -X  # XLA borrows these, so that two arguments below start at one address
    both = jax.vmap(jax.vmap(op, (0, None)), (None, 0))
    assert_close(natively(jax.vmap(op, (0, None)), rows, 3.0), 3 * rows**2)
    assert "callback" in jax.jit(both).lower(rows, np.array([1.0, 2.0])).as_text()
    product = op_from("__global__ void k(const double* a, const double* b, double* y) "
                      "{ y[threadIdx.x] = a[threadIdx.x] * b[threadIdx.x]; }")  # fmt: skip
    table = jax.vmap(jax.vmap(product, (0, None)), (None, 0))
    assert_close(natively(table, rows, rows[:2]), rows[:2, None] * rows)


def test_many_examples_take_one_launch_from_python_if_the_op_allows(logged):
    f = jax.jit(jax.vmap(adbridge.elementwise_kernel("T x", "T y", "y = x * x")))
    assert ["callback" in f.lower(np.ones((n, 8))).as_text() for n in (2, 1000)] == [False, True]


def test_an_update_is_in_place(logged):
    op = op_from("__global__ void k(double* x) { x[threadIdx.x] *= 2; }", inout="x")
    assert_close(natively(lambda x: op(op(x + 1)), X), 4 * X + 4)
    assert {"cuMemcpyDtoDAsync_v2", "cuMemsetD8Async"}.isdisjoint(logged.calls)


def test_much_shared_memory_and_a_grids_barrier(driver):
    source = """#include <cooperative_groups.h>
    __global__ void k(const double* x, double* y, double* other) {
      extern __shared__ double s[];
      int i = blockIdx.x * 4 + threadIdx.x;
      s[2000 * threadIdx.x] = x[i];
      other[i] = s[2000 * threadIdx.x];
      cooperative_groups::this_grid().sync();
      y[i] = other[7 - i]; }"""
    op = op_from(source, out=lambda x: (x, x), grid=2, block=4, shared=50_000)
    assert_close(natively(op, X)[0], X[::-1])


def test_a_refusal_names_the_op_and_the_next_call_works(logged, monkeypatch):
    f = jax.jit(scale(name="squares"), static_argnames="s")
    with monkeypatch.context() as patch:
        patch.setattr(interpreted_gpu.Function, "run", lambda *_: 1 / 0)
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"squares: the GPU refused.*ZeroDiv"):
            f(X, s=2.0).block_until_ready()
    assert logged.depth == 0
    assert_close(f(X, s=2.0), 2 * X**2)


def test_a_stored_program_runs(driver):
    """tests/stored/format_3/write.py made it."""
    path = Path(__file__).parents[2] / "stored" / "format_3" / "for_a_gpu.jax"
    import adbridge_jax

    adbridge_jax.register_handlers()
    x = np.float16(X)
    y, gradient = jax.export.deserialize(bytearray(path.read_bytes())).call(np.stack([x, -x]))
    assert_close((y, gradient), (3 * np.stack([x, x]) ** 2, 6 * np.stack([x, -x])), 2e-3)
