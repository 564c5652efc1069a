"""The default checks on a GPU, where nothing may wait for the device."""

import numpy as np
import pytest

import adbridge
import ptx
from adbridge import OutOfBoundsError, RaceError, Spec, tape
from cuda_ops import X, op_from, scale
from cuda_sources import THREAD
from frameworks import HAS_GPU, assert_close

pytestmark = pytest.mark.slow


def by_index(statement, **options):
    source = (
        f"__global__ void k(const double* x, const int* at, double* y) {{ {THREAD} {statement} }}"
    )
    return op_from(source, **options)


def test_a_launch_whose_sizes_prove_an_overrun_is_refused(cupy):
    with pytest.raises(OutOfBoundsError, match=r"cu:3: thread \d of block \d.*of 'y', which has 4"):
        scale(out=lambda x: Spec(4, x.dtype))(cupy.ones(64), s=1.0)


def test_a_bare_launch_is_refused_before_it_writes(cupy):
    source = f"__global__ void k(double* y) {{ {THREAD} y[i] = 1; }}"
    with pytest.raises(OutOfBoundsError, match="of 'y', which has 7 elements"):
        adbridge.kernel(source, "k")(y := cupy.zeros(7), grid=1, block=8)
    assert_close(y, np.zeros(7))


def test_a_launch_whose_sizes_prove_a_race_is_refused(cupy):
    op = by_index("y[0] += x[i];", grid=2, block=64)
    with pytest.raises(RaceError, match="index 0 of 'y'"):
        op(cupy.ones(128), cupy.zeros(1, "i"))


def test_an_access_that_data_may_prevent_is_not_refused(cupy):
    op = by_index("if (at[i]) y[i] = x[i + 1];")
    assert_close(op(cupy.array(X), cupy.array(np.int32([1] * 7 + [0]))), np.append(X[1:], 0))


def test_a_loop_whose_length_depends_on_the_thread_is_not_followed_past_its_end(cupy):
    op = by_index("for (int j = 0; j < 8 - i; j++) y[i] += x[i + j * (i > 0)] * x[at[j]];")
    expected = [X[i + np.arange(8 - i) * (i > 0)].sum() * X[0] for i in range(8)]
    assert_close(op(cupy.array(X), cupy.zeros(8, "i")), np.array(expected))


@pytest.mark.skipif(HAS_GPU, reason="a device-side assert would end the process's CUDA context")
def test_a_derivative_asserts_what_is_not_proven(cupy):
    op = by_index("y[i] = x[at[i]] * x[at[i]];")
    x, at = cupy.array(X), np.arange(8, dtype="i")
    assert_close(op.vjp_op(x, cupy.array(at), cupy.ones(8)), 2 * X)
    with pytest.raises(ptx.Fault, match="assert"):
        op.vjp_op(x, cupy.array(at + 1), cupy.ones(8))


def test_the_derivative_of_scattered_stores_belongs_to_the_value_that_was_returned(cupy):
    op = by_index("y[at[i]] = x[i] * x[i];", grid=2, block=40)
    x, at = 1 + np.arange(80.0), np.random.default_rng(0).integers(0, 9, 80, dtype="i")
    given, indices = cupy.array(x), cupy.array(at)
    y, pull = tape.vjp(lambda x: op(x, indices), given)
    won = y.get()[at] == x * x
    assert won.sum() == 9
    assert_close(pull(cupy.ones(80))[0], 2 * x * won)
    assert_close(op.jvp_op(given, indices, cupy.ones(80)), 2 * np.sqrt(y.get()))
