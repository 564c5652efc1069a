"""On a GPU, Triton compiles the kernel and its derivatives. With no GPU, its PTX is interpreted."""

import re

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import adbridge
import interpreted_gpu
import stand_in_driver
import strict_cupy
from adbridge import Spec
from adbridge.compiler import pullback_source, warm
from adbridge.compiler._runtime import storage, tuning
from frameworks import HAS_GPU, assert_close
from printed import printed_pullback
from triton_kernels import CASES, branches, input_of, op_from, softmax

pytestmark = [pytest.mark.slow, pytest.mark.not_mirrored("they are a GPU's launches already")]
RNG = np.random.default_rng(0)


@pytest.fixture
def gpu(cupy, monkeypatch):
    """Triton really compiles. The interpreter has the tensor cores of the A100."""
    monkeypatch.setattr(interpreted_gpu.Module, "triton", "PTX")
    monkeypatch.setattr(interpreted_gpu.Device, "compute_capability", "80")
    return cupy


def op_of(case):
    return op_from(
        case.kernel, out=lambda x: Spec(case.shapes[1], x.dtype), values=case.values, grid=case.grid
    )


def by_triton():
    return HAS_GPU or all(".reqntid" in x.text for x in interpreted_gpu.launches)


@pytest.mark.parametrize("name", ["softmax", "attention", "atomics", "overwritten", "descriptors"])
def test_values_and_gradients(name, gpu):
    case, x = CASES[name], input_of(CASES[name])
    op, (y, pull) = op_of(case), torch.func.vjp(case.reference, x)
    given = gpu.array(x.numpy()), gpu.array(y.cos().numpy())
    if name not in ("attention", "overwritten"):  # Triton's own code for those has races
        assert_close(op(given[0]).get(), y)
    assert_close(op.vjp_op(*given).get(), pull(y.cos())[0])
    assert by_triton()


@pytest.mark.parametrize("name", ["softmax", "dot", "attention", "rearranged", "libdevice"])
def test_the_printed_pullback_runs_in_tritons_interpreter(name):
    case, x = CASES[name], input_of(CASES[name])
    y, pull = torch.func.vjp(case.reference, x)
    arrays = {"x": x.numpy(), "y": np.zeros(y.shape)}
    assert "@triton.jit" in pullback_source(op_of(case), x)
    assert_close(
        printed_pullback(op_of(case), arrays, {"y": y.cos().numpy()}, x)["x"], pull(y.cos())[0]
    )


@triton.jit
def matmul(a, b, y, n, step, TILE: tl.constexpr = 16, PRECISION: tl.constexpr = None):
    rows, inner = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, TILE)
    left, right = a + rows[:, None] * n + inner[None, :], b + inner[:, None] * step + inner[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for _ in range(0, n, TILE):
        total = tl.dot(tl.load(left), tl.load(right), total, PRECISION)
        left, right = left + TILE, right + TILE * step
    tl.store(y + rows[:, None] * TILE + inner[None, :], total)


def product(tile=16, **constants):
    return op_from(
        matmul,
        inputs=("a", "b"),
        out=lambda a, b: Spec((a.shape[0], tile), a.dtype),
        values=lambda a, b: {"n": b.shape[0], "step": tile, "TILE": tile, **constants},
        grid=lambda a, b: a.shape[0] // tile,
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_products_on_tensor_cores(dtype, gpu):
    """Small integers are exact in every type."""
    a, b, g = (RNG.integers(-2, 3, shape).astype(dtype) for shape in [(32, 48), (48, 16), (32, 16)])
    op, given = product(), [*map(gpu.array, (a, b, g))]
    found = [x.get().astype(float) for x in (op(*given[:2]), *op.vjp_op(*given))]
    a, b, g = (x.astype(float) for x in (a, b, g))
    assert_close(tuple(found), (a @ b, g @ b.T, a.T @ g))
    kind = {np.float16: "f16", np.float32: "tf32"}.get(dtype, "bf16")
    assert all(re.search(rf"mma\S+\.{kind}\.{kind}", x.text) for x in interpreted_gpu.launches)


def test_a_pullback_keeps_the_precision_that_the_kernel_asks_for():
    x = np.zeros((16, 16), np.float32)
    for precision, uses_tensor_cores in (None, True), ("ieee", False):
        _, pullback, _ = warm(product(16, PRECISION=precision), x, x, arch="sm_90")
        assert (b"mma" in pullback) == uses_tensor_cores


def test_moving_pointers_need_no_storage():
    text = pullback_source(product(), *[np.zeros((16, 16), np.float32)] * 2)
    assert "scratch" not in text
    assert text.partition("def matmul_pullback")[2].count("strong_dot(") == 2


def test_a_zero_cotangent_hides_a_nan_from_a_product(gpu):
    a, b, g = np.ones((3, 16, 16), np.float32)
    a[0, 0], a[1, 1], g[0] = np.nan, np.inf, 0
    expected = np.full((16, 16), 15.0)
    expected[1] = np.inf
    found = product().vjp_op(*map(gpu.array, (a, b, g)))[1].get()
    np.testing.assert_array_equal(found, expected)


def test_a_loop_runs_again_with_strong_zeros_only_after_a_nan(gpu):
    a, b = np.ones((16, 32), np.float32), np.ones((32, 16), np.float32)
    for first, expected in (3, 34), (np.inf, np.inf):
        b[0, 0] = b[1, 1] = first
        along = np.ones_like(a)
        along[:, 1] = 0
        found = product().jvp_op(*map(gpu.array, (a, b, along, np.zeros_like(b)))).get()
        np.testing.assert_array_equal(found[0, :3], [expected - 1, 31, 31])


@triton.jit
def scaled_rows(x, gain, y, n):
    at = tl.arange(0, 32)
    for row in range(n):
        own = tl.load(gain + at, at < 30, 2.0)
        tl.store(y + row * 32 + at, tl.load(x + row * 32 + at) * own * own)


def test_a_load_that_a_loop_repeats_gets_one_term(gpu):
    x, gain, g = RNG.normal(size=(5, 32)), RNG.normal(size=30), RNG.normal(size=(5, 32))
    op = op_from(scaled_rows, inputs=("x", "gain"), values={"n": 5})
    found = op.vjp_op(*map(gpu.array, (x, gain, g)))
    assert_close(found[0].get(), g * np.append(gain, [2, 2]) ** 2)
    assert_close(found[1].get(), 2 * gain * (x * g).sum(0)[:30])
    assert b"atom" not in warm(op, x, gain, arch="sm_90")[1]


@triton.jit
def recurrence(x, y, n):
    at = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 512 + tl.arange(0, 512)
    v = tl.load(x + at)
    for _ in range(n):
        v = v * 0.99 + 0.01 * v * v
    tl.store(y + at, v)


def test_programs_that_store_run_in_waves(stand_in, monkeypatch):
    monkeypatch.setenv(storage.BUDGET_VARIABLE, "1")
    x = stand_in.array(np.resize([0.0, 1, 1], 512 * 90))
    found = op_from(recurrence, grid=(10, 9)).vjp_op(x, stand_in.ones(x.shape), n=4)
    assert_close(found.get(), np.where(x.get(), 1.01, 0.99) ** 4)
    assert [x.grid for x in interpreted_gpu.launches] == [(10, 6, 1), (10, 3, 1)]


@triton.jit
def staircase(x, y):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    v = tl.load(x + at)
    for _ in range(0, (tl.program_id(0) + 1) * 64, 64):
        v = v * 0.99 + 0.01 * v * v
    tl.store(y + at, v)


def test_a_loop_that_ends_with_its_program_has_bounded_storage(cupy):
    op, x = op_from(staircase, grid=5), np.resize([0.0, 1, 1], 64 * 5)
    found = op.vjp_op(cupy.array(x), cupy.ones(x.shape)).get()
    assert_close(found, np.where(x, 1.01, 0.99) ** np.arange(1, 6).repeat(64))
    assert "pullback: Triton" in str(adbridge.explain(op, x))


@triton.jit
def triangle(x, y, n):
    v, row = tl.load(x + tl.arange(0, 256)), 0
    while (row < n) & (tl.max(v) < 2):
        for _ in range(row):
            v = v * 0.99 + 0.01 * v * v
        v, row = v * 0.99 + 0.01 * v * v, row + 1
    tl.store(y + tl.arange(0, 256), v)


def test_tapes_that_grow_and_that_hold_others(gpu):
    x = gpu.array(np.resize([0.0, 1, 1], 256))
    found = op_from(triangle).vjp_op(x, gpu.ones(256), n=10)
    assert_close(found.get(), np.where(x.get(), 1.01, 0.99) ** 55)
    assert by_triton()


@triton.jit
def gathered(x, at, y):
    own = tl.arange(0, 8)
    tl.store(y + own, tl.load(x + tl.load(at + own)) * 2)


def test_an_index_from_data_has_an_assert(stand_in):
    op, x = op_from(gathered, inputs=("x", "at")), stand_in.ones(8)
    at = stand_in.array(np.int32([0, 0, 1, 2, 3, 3, 3, 7]))
    assert_close(op.vjp_op(x, at, x).get(), 2 * np.bincount(at.get()))
    with pytest.raises(AssertionError, match="an index is outside 'x'"):
        op.vjp_op(x, at + 1, x)


@triton.jit
def _most_and_sum(a, b, c, d):
    return tl.maximum(a, c), b + d


@triton.jit
def of_all_types(x, flags, small, y, gain, is_on, far, bits: tl.uint32):
    at = tl.arange(0, 32)
    counts = tl.load(small + at)
    most, total = tl.reduce((counts, counts.to(tl.int32)), 0, _most_and_sum)
    weight = (
        (counts >> 1).to(tl.int32)
        + most
        + total % 7
        + tl.cumsum(at, 0)
        + (bits >> 31)
        + far // 2**33
    )
    v = tl.load(x + at)
    chosen = tl.where(tl.load(flags + at) & is_on, v * gain, -v)
    tl.store(y + at, chosen * weight + v * tl.floor(tl.div_rn(v, 0.1)))


def test_numbers_and_arrays_of_all_types(gpu):
    x, flags, small = np.arange(32, dtype=np.float32), np.arange(32) % 3 == 0, np.arange(224, 256)
    values = {"gain": 2.5, "is_on": True, "far": 2**34, "bits": 2**31 + 5}
    op = op_from(of_all_types, inputs=("x", "flags", "small"), values=values)
    weight = small // 2 + 255 + small.sum() % 7 + np.arange(32).cumsum() + 1 + 2
    slopes = np.where(flags, 2.5, -1) * weight + np.floor(x / np.float32(0.1))
    given = [*map(gpu.array, (x, flags, np.uint8(small)))]
    assert_close(op(*given).get(), x * slopes)
    assert_close(op.vjp_op(*given, gpu.ones(32, np.float32)).get(), slopes)
    assert by_triton()
    assert "tl.div_rn(" in pullback_source(op, x, flags, np.uint8(small))


def test_a_view_that_is_not_aligned_gets_its_own_code(gpu):
    launch = adbridge.kernel(softmax)
    for start in 0, 1:
        x, y = (
            gpu.array(RNG.normal(size=513).astype(np.float32))[start:],
            gpu.zeros(512, np.float32),
        )
        launch(x, y, 512, BLOCK=512, grid=(1,), num_stages=2)
        assert_close(y.get(), torch.tensor(x.get()[:512]).softmax(0), 1e-6)
    assert HAS_GPU or ["ld.global.v4" in x.text for x in interpreted_gpu.launches] == [True, False]


def test_explain_says_which_language_runs():
    x = input_of(CASES["branches"])
    op = op_from(branches, out=lambda x: Spec(32, x.dtype), grid=4)
    reason = "its loops store too much, or an amount that depends on data"
    for line in "forward: Triton", f"pullback: CUDA C++, as {reason}", "pushforward: Triton":
        assert line in str(adbridge.explain(op, x))
    assert pullback_source(op, x).startswith(f"// This is not Triton, as {reason}.")


@triton.jit
def added(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.static_assert(BLOCK < 256)
    tl.atomic_add(y + at, tl.load(x + at, at < n) * 3, at < n)


@triton.jit
def by_rows(x, y, n, BLOCK: tl.constexpr):
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(
            y + tl.program_id(0) * n + at,
            tl.load(x + tl.program_id(0) * n + at, at < n) * 3,
            at < n,
        )


def tuned(function, **options):
    configs = [triton.Config({"BLOCK": size}) for size in (64, 256, 32, 128)]
    decorated = triton.autotune(configs, key=["n"])(function)
    return op_from(decorated, values=lambda x: {"n": x.shape[-1]}, **options)


def blocks(x, BLOCK):
    return triton.cdiv(x.size, BLOCK)


def test_the_fastest_configuration_wins_once_for_each_key(stand_in, monkeypatch):
    """Time is counted in programs here."""
    launches = interpreted_gpu.launches
    monkeypatch.setattr(tuning.time, "perf_counter", lambda: sum(x.grid[0] for x in launches))
    op, x = tuned(added, grid=blocks), stand_in.arange(256.0)
    assert_close(op(x).get(), 3 * np.arange(256.0))
    assert {x.grid[0] for x in launches} == {4, 8, 2}
    launches.clear()
    assert_close(op(x[None]).get()[0], 3 * np.arange(256.0))
    assert [x.grid[0] for x in launches] == [2]
    assert not strict_cupy.host_reads[2:]


def test_nothing_is_timed_in_a_graph_or_with_a_chosen_config(stand_in):
    x = stand_in.arange(256.0)
    tuned(added, grid=blocks, config=2)(x)
    stand_in.cuda.get_current_stream().capturing = True
    tuned(added, grid=blocks)(x)
    assert [x.grid[0] for x in interpreted_gpu.launches] == [8, 4]


def test_a_grid_that_was_written_for_the_first_configuration(stand_in):
    x = stand_in.arange(256.0)
    assert_close(tuned(added, grid=4)(x).get(), 3 * x.get())
    assert len(interpreted_gpu.launches) == 1
    assert_close(tuned(by_rows, grid=2)(x.reshape(2, 128)).get().ravel(), 3 * x.get())
    assert len({x.text for x in interpreted_gpu.launches[1:]}) == 4


@pytest.mark.skipif(HAS_GPU, reason="it would replace the real driver")
def test_xla_tunes_in_its_first_call(stand_in, monkeypatch):
    driver, x = stand_in_driver.install(monkeypatch), np.arange(256.0)
    f = jax.jit(jax.value_and_grad(lambda x, op=tuned(added, grid=blocks): (op(x) ** 2).sum()))  # noqa: B008
    assert_close(f(x), (9 * (x**2).sum(), 18 * x))
    assert {x.grid[0] for x in interpreted_gpu.launches} == {4, 8, 2}
    driver.calls.clear()
    assert_close(f(x), (9 * (x**2).sum(), 18 * x))
    assert [driver.calls.count(x) for x in ("cuLaunchKernel", "cuStreamSynchronize")] == [2, 0]


@pytest.mark.gpu
def test_each_framework_tunes_and_differentiates(fw):
    op, x = tuned(added, grid=blocks), np.arange(256.0)
    assert_close(op(fw.array(x)), 3 * x)
    assert_close(fw.grad(lambda x: (op(x) ** 2).sum())(fw.array(x)), 18 * x)
