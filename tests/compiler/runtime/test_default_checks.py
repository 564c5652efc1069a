"""With default settings, a kernel's fault is an error that says where it is, on the CPU."""

from contextlib import nullcontext

import hypothesis
import jax
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import strategies as st

import adbridge
from adbridge import DeviceAssertionError, OutOfBoundsError, RaceError, Spec, tape
from adbridge.compiler._abi.checks import NO_GUARDS
from cuda_ops import X, gradient, loaded_codes, op_from, scale
from cuda_sources import THREAD
from forcing import lanes_at_any_cost
from frameworks import Jit, Tape, Torch, assert_close

pytestmark = pytest.mark.slow
on_the_cpu = pytest.mark.parametrize("cpu", [Torch("cpu"), Jit("cpu"), Tape("cpu")], ids=repr)
unmirrored = pytest.mark.not_mirrored("a GPU does not look for this fault")

GATHER = f"""__global__ void k(const double* x, const int* at, double* y, int n) {{
  {THREAD} if (i < n) y[i] = x[at[i]] * x[at[i]];
}}"""
SCATTER = f"""__global__ void k(const double* x, const int* at, double* y, int n) {{
  {THREAD} if (i < n) y[at[i]] = x[i] * x[i];
}}"""
BY_INDEX = {"values": lambda x, at: {"n": at.size}, "grid": lambda x, at: -(-at.size // 32)}
gather = op_from(GATHER, out=lambda x, at: Spec(at.shape, x.dtype), block=32, **BY_INDEX)
scatter = op_from(SCATTER, block=32, **BY_INDEX)


def one_block(body, block=8, **options):
    source = f"__global__ void k(const double* x, double* y) {{\n  {THREAD}\n  {body}\n}}"
    return op_from(source, block=block, **options)


class TestBounds:
    def test_the_error_names_the_line_the_array_the_index_and_the_thread(self):
        at = np.arange(40, dtype="i") % 8
        at[35] = 8
        message = (
            r"k: source\.cu:2: thread 3 of block 1 reads index 8 of 'x', which has 8 elements\."
            ".*checked=False"
        )
        with pytest.raises(OutOfBoundsError, match=message):
            gather(np.arange(16.0)[:8], at)

    @pytest.mark.parametrize(
        ("body", "message"),
        [
            ("y[i + 1] = x[i];", "stores to index 8 of 'y'"),
            ("y[i] = x[i - 1];", "reads index -1 of 'x'"),
            ("atomicAdd(y + 1000000 * i, x[i]);", "atomically updates index 1000000 of 'y'"),
            ("y[i] = ((const double2*)x)[i].y;", "reads index 9 of 'x'"),
            ("for (int j = 0; j <= 8; j++) y[i] += x[j];", "reads index 8 of 'x'"),
            ("int j = 0; while (x[j] >= 0) j++; y[i] = j;", "reads index 8 of 'x'"),
            ("y[i] = (i % 2 ? x : y)[i + i % 2];", "reads index 8 of 'x'"),
            (
                "__shared__ double s[7], after[8]; s[i] = after[i] = x[i]; y[i] = s[i] + after[i];",
                "index 7 of 's' in shared memory",
            ),
            (
                "extern __shared__ double s[]; s[i] = x[i]; __syncthreads(); y[i] = s[7 - i];",
                "index 0 of 's' in shared memory, which has 0 elements",
            ),
            ("double w[4] = {x[0], x[1]}; y[i] = w[int(x[i])];", "index 4 of 'w', a local array"),
        ],
    )
    def test_each_kind_of_access(self, body, message):
        with pytest.raises(OutOfBoundsError, match=message):
            one_block(body)(X)

    def test_a_large_launch_into_a_small_output(self):
        with pytest.raises(OutOfBoundsError, match="index 4 of 'y', which has 4 elements"):
            scale(out=lambda x: Spec(4, x.dtype))(np.ones(1 << 20), s=1.0)

    @on_the_cpu
    def test_in_each_framework_and_under_vmap(self, cpu):
        x, good, bad = cpu.arrays(X, np.int32([[0, 7], [1, 1]]), np.int32([[0, 7], [1, -100]]))

        def slope(at):
            mapped = cpu.vmap(gather, (None, 0))
            return jax.block_until_ready(cpu.grad(lambda x: mapped(x, at).sum())(x))

        with cpu.raises(OutOfBoundsError, "index -100 of 'x'"):
            slope(bad)
        assert_close(slope(good), 2 * X * [1, 2, 0, 0, 0, 0, 0, 1])

    def test_under_torch_compile(self):
        compiled = torch.compile(lambda x, at: gather(x, at), backend="aot_eager", fullgraph=True)
        with pytest.raises(OutOfBoundsError, match="index 8 of 'x'"):
            compiled(torch.tensor(X), torch.tensor([0, 8], dtype=torch.int32))

    def test_a_repeated_small_call_is_still_checked(self):
        x, at = torch.tensor(X, requires_grad=True), torch.tensor([0, 7], dtype=torch.int32)
        for _ in range(5):
            gather(x, at).sum().backward()
        with pytest.raises(OutOfBoundsError, match="index 8 of 'x'"):
            gather(x, at + 1)

    @pytest.mark.parametrize(
        "derivative",
        [
            lambda at, g: gather.vjp_op(X, at, g),
            lambda at, g: gather.jvp_op(X, at, X),
            lambda at, g: gather.vjp_op.vjp_op(X, at, g, X),
            lambda at, g: gather.jvp_op.jvp_op(X, at, X, X, X),
        ],
        ids=["vjp", "jvp", "vjp of vjp", "jvp of jvp"],
    )
    def test_a_derivative_that_runs_without_its_kernel(self, derivative):
        with pytest.raises(OutOfBoundsError, match="index 100000000 of 'x'"):
            derivative(np.int32([0, 100_000_000]), np.ones(2))

    @unmirrored
    @pytest.mark.parametrize("size", [40, 1 << 15], ids=["threads", "lanes"])
    @hypothesis.given(st.integers(0, 39), st.integers(-3, 11) | st.integers(-(2**31), 2**31 - 1))
    def test_exactly_the_indices_outside_are_refused(self, size, place, index):
        at = np.arange(size, dtype="i") % 8
        at[-1 - place] = index
        if 0 <= index < 8:
            assert_close(gather(X, at), X[at] ** 2)
        else:
            with pytest.raises(OutOfBoundsError, match=f"index {index} of 'x'"):
                gather(X, at)

    @unmirrored
    def test_a_load_that_is_never_used_is_no_fault(self):
        op = one_block("double next = x[i + 1], own = x[i]; y[i] = x[i] < 4 ? own * next : own;")
        assert_close(op(X), np.append(X[:-1] * X[1:], 4))
        assert_close(gradient(op), np.append(X[1:], 1) + np.append(0, X[:-1]))
        with pytest.raises(OutOfBoundsError, match="index 8 of 'x'"):
            op(X / 2)

    def test_what_the_launch_proves_has_no_guard(self):
        op = scale()
        gradient(lambda x: op(x, s=2.0), np.ones(13))
        assert {code.guards for _, code in loaded_codes(op)} == {NO_GUARDS}

    @pytest.mark.parametrize("test", ["p < x + n", "p != x + i + n"])
    def test_a_loop_on_pointers_is_proven_too(self, test):
        source = f"""__global__ void k(const double* x, double* y, int n) {{
          {THREAD} for (const double* p = x + i; {test}; p += 8) y[i] += *p; }}"""
        op, x = op_from(source, out=lambda x: Spec(8, x.dtype)), np.arange(24.0)
        assert_close(op(x, n=24), x.reshape(3, 8).sum(0))
        assert {code.guards for _, code in loaded_codes(op)} == {NO_GUARDS}
        with pytest.raises(OutOfBoundsError, match="index 24 of 'x'"):
            op(x, n=32)

    @pytest.mark.not_mirrored("it reads outside its array")
    def test_checked_false_checks_nothing(self):
        assert one_block("y[i] = x[i + 1];", checked=False)(np.arange(9.0)[:8])[7] == 8


class TestRaces:
    @pytest.mark.parametrize(
        ("body", "launch", "message"),
        [
            ("y[0] += x[i];", {"grid": 8, "block": 64}, "index 0 of 'y'.*use atomicAdd"),
            ("y[threadIdx.x] = x[i];", {"grid": 8, "block": 64}, "block 0.*block 1.*each block"),
            ("y[i] = x[i]; y[i] += y[(i + 64) % 512];", {"grid": 8, "block": 64}, "of 'y'"),
            (
                "__shared__ double s[64]; s[i] = x[i]; y[i] = s[63 - i];",
                {"block": 64},
                r"source\.cu:3: a race at index \d+ of 's' in shared memory.*__syncthreads",
            ),
        ],
        ids=["a plain sum", "one row for all blocks", "another block's result", "no barrier"],
    )
    def test_at_addresses_that_follow_from_the_launch(self, body, launch, message):
        with pytest.raises(RaceError, match=f"{message}.*checked=False"):
            one_block(body, **launch)(np.arange(512.0))

    @on_the_cpu
    def test_in_each_framework(self, cpu):
        op = one_block("__shared__ double s[64]; s[i] = x[i]; y[i] = s[63 - i];", block=64)
        with cpu.raises(RaceError, "of 's' in shared memory"):
            cpu.vjp(op, cpu.array(np.arange(64.0)))

    @pytest.mark.not_mirrored("a GPU refuses it from the sizes")
    def test_a_race_that_the_first_data_hides_is_found_later(self):
        op = one_block("y[i / 2] = x[i];")
        assert_close(op(np.ones(8)), np.repeat([1.0, 0], 4))
        with pytest.raises(RaceError, match="index 0 of 'y'"):
            op(X)

    @unmirrored
    @pytest.mark.parametrize(("grid", "block"), [(1, 8), (1, 64), (8, 8)])
    def test_a_read_that_races_is_a_fault_only_if_it_is_used(self, grid, block):
        body = """const int count = gridDim.x * blockDim.x, n = 100;
            for (int j = i; j < n; j += count) y[j] = x[j] * x[j];
            __syncthreads();
            for (int j = i; j < n; j += 4 * count) {
              double held[4];
              for (int u = 0; u < 4; u++) held[u] = y[min(n - 1, j + u * count)];
              for (int u = 0; u < 4; u++) if (j + u * count < n) y[j + u * count] = 3 * held[%s];
            }"""
        x = np.linspace(1, 2, 100)
        assert_close(gradient(one_block(body % "u", block, grid=grid), x), 6 * x)
        if grid * block > 32:  # in one warp, lock step gives it a meaning
            with pytest.raises(RaceError, match="index 99 of 'y'"):
                one_block(body % "3", block, grid=grid)(x)

    def test_a_flag_that_races_is_a_fault(self):
        body = "__shared__ int due; if (i == 0) due = 1; if (due) y[i] = x[i];"
        with pytest.raises(RaceError, match="'due'"):
            one_block(body, 64)(np.ones(64))

    def test_threads_that_store_one_value_give_one_gradient(self):
        op = one_block("y[0] = x[0] * x[1];", grid=4)
        assert_close(gradient(op), [X[1], X[0], 0, 0, 0, 0, 0, 0])

    @pytest.mark.parametrize("in_lanes", [False, True], ids=["threads", "lanes"])
    def test_one_warp_with_no_barrier_runs_in_lock_step(self, in_lanes):
        op = one_block(
            """__shared__ double s[32];
            for (int r = 0; r < 3; r++) {
              s[i] = x[r * 32 + i] * x[r * 32 + i];
              __syncthreads();
              if (i == 0) for (int j = 0; j < 32; j++) y[r] += s[j];
            }""",
            block=32,
            out=lambda x: Spec(3, x.dtype),
        )
        x, weights = np.arange(96.0).reshape(3, 32), np.array([1.0, 10, 100])
        with lanes_at_any_cost() if in_lanes else nullcontext():
            y, pull = tape.vjp(op, x)
            assert_close((y, *pull(weights)), ((x * x).sum(1), 2 * x * weights[:, None]))

    @unmirrored
    @pytest.mark.parametrize("size", [64, 1 << 15], ids=["threads", "lanes"])
    @hypothesis.given(st.integers(0, 63), st.integers(0, 63))
    def test_scattered_stores_race_exactly_where_two_indices_meet(self, size, one, other):
        at = np.random.default_rng(0).permutation(size).astype("i")
        x = 1 + np.arange(size) / size
        at[one] = at[other := (other * size // 64)]
        if one == other:
            assert_close(scatter(x, at)[at], x * x)
        else:
            with pytest.raises(RaceError, match=f"index {at[one]} of 'y'"):
                scatter(x, at)

    @pytest.mark.parametrize("rows", [4, 1024], ids=["threads", "lanes"])
    def test_rows_that_their_own_threads_update_twice(self, rows):
        source = """__global__ void k(double* y, const int* at) {
          double* own = y + at[blockIdx.x] * 32 + threadIdx.x;
          for (int j = 0; j < at[gridDim.x]; j++) { *own += 1; __syncwarp(); }
        }"""
        op = op_from(source, inout="y", grid=rows, block=32)
        y, at = np.full((rows, 32), 5.0), np.random.default_rng(0).permutation(rows)
        for times in 1, 2, 2, 1:
            assert_close(op(y, np.int32([*at, times])), y + times)
        with pytest.raises(RaceError, match="of 'y'"):
            op(y, np.int32([*at[1:], at[1], 1]))

    def test_rows_that_are_scattered_whole(self):
        op = op_from(SCATTER, block=32, **BY_INDEX)
        rows = np.random.default_rng(0).permutation(1024)
        x, at = np.arange(1.0 * (1 << 15)), np.int32(32 * rows[:, None] + np.arange(32))
        assert_close(op(x, at)[at.ravel()], x * x)
        at[700] = at[3]
        with pytest.raises(RaceError, match="of 'y'"):
            op(x, at)

    @pytest.mark.not_mirrored("a GPU gives it to another of the threads")
    def test_equal_values_scattered_to_one_element_count_once(self):
        at = np.zeros(64, "i")
        assert_close(gradient(lambda x: scatter(x, at), np.full(64, 3.0)).sum(), 6)


class TestAssertions:
    @pytest.mark.parametrize(
        ("statement", "message"),
        [
            ("assert(x[i] > 0);", r"x\[i\] > 0"),
            ("if (x[i] <= 0) __trap();", "__trap"),
        ],
    )
    def test_it_names_the_line_and_the_thread(self, statement, message):
        op = one_block(f"{statement} y[i] = x[i] * x[i];")
        assert_close(gradient(op), 2 * X)
        for call in op, lambda x: op.vjp_op(x, X):
            with pytest.raises(DeviceAssertionError, match=rf"cu:3.*{message}.*thread 5.*=False"):
                call(np.where(np.arange(8) == 5, -1, X))

    @pytest.mark.parametrize("options", [{"checked": False}, {"defines": {"NDEBUG": 1}}], ids=str)
    @pytest.mark.not_mirrored("a GPU keeps its assertions")
    def test_turned_off(self, options):
        assert_close(one_block("assert(x[i] < 0); y[i] = x[i];", **options)(X), X)


class TestBareLaunches:
    @pytest.mark.parametrize("size", [64, 1 << 20], ids=["copied", "tried out"])
    @pytest.mark.parametrize(("index", "error"), [(-1, OutOfBoundsError), (0, RaceError)])
    def test_the_arrays_are_unchanged_after_a_fault(self, size, index, error):
        launch, y = adbridge.kernel(SCATTER, "k"), np.full(size, 7.0)
        x, at = np.arange(64.0), np.arange(64, dtype="i")
        with pytest.raises(error, match=f"index {index} of 'y'"):
            launch(x, np.append(at[:-1], index).astype("i"), y, 64, grid=2, block=32)
        assert (y == 7).all()
        launch(x, at, y, 64, grid=2, block=32)
        assert_close(y[:64], x * x)

    def test_arguments_that_overlap(self):
        source = f"__global__ void k(const double* x, double* y) {{ {THREAD} y[i] = 2 * x[i]; }}"
        launch, x = adbridge.kernel(source, "k"), np.arange(129.0)
        with pytest.raises(RaceError):
            launch(x[:-1], x[1:], grid=2, block=64)
        launch(x, x, grid=2, block=64)
        assert_close(x[:128], 2 * np.arange(128))


@triton.jit
def _shifted(x, y, by, N: tl.constexpr):
    at = tl.arange(0, N)
    values = tl.load(x + at + by)
    tl.device_assert(values > 0, "not positive")
    tl.store(y + at, values)


class TestOtherLanguages:
    def test_strings(self):
        take = adbridge.elementwise_kernel("raw T x, int32 at", "T y", "y = x[at]")
        with pytest.raises(OutOfBoundsError, match="index 8 of 'x'"):
            take(X, np.int32([0, 8]))
        total = adbridge.elementwise_kernel("T x", "raw T y", "y[0] += x", out=lambda x: x)
        with pytest.raises(RaceError, match="index 0 of 'y'"):
            total(X)

    def test_triton(self):
        def op(grid):
            roles = {"inputs": "x", "outputs": "y", "out": lambda x: x}
            return adbridge.triton_kernel(_shifted, grid=grid, values={"N": 8}, **roles)

        with pytest.raises(OutOfBoundsError, match=r"checks\.py:\d+.*index 8 of 'x'"):
            op(1)(X, by=1)
        with pytest.raises(DeviceAssertionError, match=r"checks\.py:\d+.*not positive"):
            op(1)(-X, by=0)
        assert_close(gradient(lambda x: op(2)(x, by=0)), np.ones(8))
