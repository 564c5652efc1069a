"""Calls that are like the last but for a scalar, a length or an address. They reuse its plan, and
must not reuse its numbers."""

from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

import adbridge
from adbridge.compiler._runtime import program
from cuda_ops import SCALE, gradient, op_from, scale
from frameworks import assert_close

pytestmark = [pytest.mark.slow, pytest.mark.not_mirrored("the CPU's plans are the subject")]
STEPPED = """__global__ void k(const double* x, const double* w, double* y, int step, double dt) {
  y[threadIdx.x] = sin(dt * x[threadIdx.x]) * w[step];
}"""


@triton.jit
def _by_parity(x, y, s):
    at = tl.arange(0, 8)
    tl.store(y + at, tl.load(x + at) * (s - (s - 1) + s % 2))


def leaves():
    x, w = torch.linspace(0, 1, 8), torch.linspace(1, 2, 600)
    return x.double().requires_grad_(), w.double().requires_grad_()


def stepped(x, w, step, dt):
    return (dt * x).sin() * w[step]


@pytest.fixture(scope="module")
def op():
    return op_from(STEPPED)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 599), st.floats(-2, 2)), min_size=6, max_size=20))
def test_each_backward_has_the_scalars_of_its_own_forward(op, steps):
    def through(f):
        x, w = inputs = leaves()
        for step, dt in steps:
            x = x + f(x, w, step=step, dt=dt)
        return x, *torch.autograd.grad(x.sum(), inputs)

    for ours, theirs in zip(through(op), through(stepped), strict=True):
        assert_close(ours.detach(), theirs.detach(), 1e-9)


def test_the_tape_in_both_modes_and_at_second_order(op):
    x, w = (leaf.detach().numpy() for leaf in leaves())

    def derivatives(f):
        def through(x, w):
            for step in range(9):
                x = x + f(x, w, step=61 * step, dt=step / 7)
            return x.sum()

        slope = adbridge.tape.grad(through)
        return (
            *adbridge.tape.vjp(through, x, w)[1](np.float64(1)),
            adbridge.tape.jvp(through, (x, w), (x, w))[1],
            adbridge.tape.grad(lambda w: (slope(x, w) ** 2).sum())(w),
            adbridge.tape.vmap(lambda x: slope(x, w))(np.stack([x, -x])),
        )

    expected = derivatives(lambda x, w, step, dt: np.sin(dt * x) * w[step])
    for ours, theirs in zip(derivatives(op), expected, strict=True):
        assert_close(ours, theirs, 1e-9)


def test_arrays_that_are_not_plain_after_many_that_were(op):
    x, w = (leaf.detach().numpy() for leaf in leaves())

    def after_many(f):
        for step in range(4):
            assert_close(op(x, w, step=step, dt=0.5), np.sin(x / 2) * w[step], 1e-12)
        return f(lambda x: op(x, w, step=3, dt=0.25))

    for other in x[::-1], x.astype(">f8"), np.repeat(x, 2)[::2]:
        assert_close(after_many(lambda f, x=other: f(x)), np.sin(other / 4) * w[3], 1e-12)
    assert_close(after_many(lambda f: gradient(f, x)), np.cos(x / 4) / 4 * w[3], 1e-12)


def test_a_second_derivative_after_many_calls(op):
    def second(f, step):
        x, w = leaves()
        (slope,) = torch.autograd.grad(f(x, w, step=step, dt=step / 9).sum(), x, create_graph=True)
        return torch.cat(torch.autograd.grad(slope.square().sum(), (x, w)))

    for step in range(8):
        assert_close(second(op, step), second(stepped, step), 1e-12)


@pytest.mark.parametrize("wrong", [600, -1, 2**20])
@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_an_index_that_leaves_the_array_is_caught_however_many_were_right(wrong, library):
    op, tensors = op_from(STEPPED), [x.detach() for x in leaves()]
    arrays = adbridge.convert(tensors, library)
    for step in range(560, 600):
        assert_close(op(*arrays, step=step, dt=0.5), stepped(*tensors, step, 0.5), 1e-12)
    with pytest.raises(adbridge.OutOfBoundsError, match="'w'"):
        op(*arrays, step=wrong, dt=0.5)
    assert_close(op(*arrays, step=7, dt=0.5), stepped(*tensors, 7, 0.5), 1e-12)


@pytest.mark.parametrize("wrong", [2**31, 1.5, "3"])
def test_a_scalar_that_does_not_fit_is_refused_however_many_did(op, wrong):
    for step in range(8):
        op(*leaves(), step=step, dt=0.5)
    with pytest.raises(adbridge.ArgumentError, match="step"):
        op(*leaves(), step=wrong, dt=0.5)


def test_a_stride_that_makes_threads_collide_is_caught_however_many_did_not():
    op = op_from(
        """__global__ void k(const double* x, double* y, int s) {
          y[threadIdx.x * s] = x[threadIdx.x];
        }"""
    )
    x = torch.arange(1.0, 201).double()
    for s in range(20, 0, -1):
        assert op(x, s=s)[: 8 * s : s].tolist() == x[:8].tolist()
    with pytest.raises(adbridge.RaceError):
        op(x, s=0)


def test_a_scalar_that_the_grid_depends_on():
    op = op_from(SCALE, grid=lambda x, n, s: -(-n // 8))
    x = torch.linspace(1, 2, 64).double()
    for n in range(1, 65, 3):
        assert_close(op(x, n=n, s=n / 2), n / 2 * x * x * (torch.arange(64) < n), 1e-12)


def test_new_lengths_compile_nothing():
    op = scale(block=64, grid=lambda x: -(-x.size // 64))

    def step(n):
        x = torch.linspace(1, 2, n, requires_grad=True)
        assert_close(torch.autograd.grad(op(x, s=3).sum(), x)[0], 6 * x.detach(), 1e-6)

    step(20001)
    with mock.patch.object(program, "compiled", side_effect=AssertionError):
        for n in 32768, 17000, 100, 64, 50003:
            step(n)


class TestARepeatedBareLaunch:
    SHIFT = """__global__ void k(const double* x, double* y, double s) {
      if (threadIdx.x == 0) for (int i = 0; i < 8; ++i) y[i] = s * x[i];
    }"""

    @pytest.fixture
    def launch(self):
        kernel = adbridge.kernel(self.SHIFT, "k")
        for _ in range(3):
            kernel(np.ones(8), np.ones(8), 2.0, grid=1, block=1)
        return lambda *args, **named: kernel(*args, **named, grid=1, block=1)

    def test_it_takes_other_arrays_and_numbers(self, launch):
        for s in 2.0, 2.0, -0.0, 0.0, 3.0, 3.0:
            for call in lambda x, y, s: launch(x, y, s), lambda x, y, s: launch(y=y, s=s, x=x):
                call(x := np.arange(1.0, 9), y := np.ones(8), s)
                assert y.tobytes() == (s * x).tobytes()

    def test_it_sees_that_two_arrays_overlap(self, launch):
        both = np.ones(9)
        launch(both[:8], both[1:], 2.0)
        assert both.tolist() == [2**i for i in range(9)]

    def test_it_refuses_a_read_only_or_a_short_result(self, launch):
        (y := np.ones(8)).flags.writeable = False
        with pytest.raises(adbridge.CompileError, match="writes to 'y'"):
            launch(np.ones(8), y, 2.0)
        with pytest.raises(adbridge.OutOfBoundsError, match="'y'"):
            launch(np.ones(8), np.ones(7), 2.0)


def test_a_triton_op_takes_each_number_as_triton_would():
    """An integer 1 is a constant to Triton, and a float for an integer is another kernel."""
    op = adbridge.triton_kernel(_by_parity, inputs=["x"], outputs=["y"], out=lambda x: x, grid=1)
    x = torch.linspace(1, 2, 8, requires_grad=True)
    for s in 3, 4, 5, 6, 1, 7, 0.5, 1.5, 2.5, 3.5, 2**24 + 1, 2**31 + 5, 2:
        y, factor = op(x, s=s), s - (s - 1) + s % 2
        assert_close(y.detach(), factor * x.detach(), 1e-6)
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [factor] * 8


@pytest.mark.parametrize("library", ["torch", "numpy"])
class TestABareLaunchWithOtherNumbers:
    @pytest.fixture
    def arrays(self, library):
        return adbridge.convert([*(x.detach() for x in leaves()), torch.zeros(8).double()], library)

    def test_each_launch_has_its_own(self, arrays):
        kernel, (x, w, y) = adbridge.kernel(STEPPED, "k"), map(np.asarray, arrays)
        for step, dt in [*((3, n / 7) for n in range(6)), *((n, 0.5) for n in range(560, 600))]:
            kernel(*arrays, step, dt, grid=1, block=8)
            assert_close(y, np.sin(dt * x) * w[step], 1e-12)
        before = y.copy()
        for wrong, error in (600, adbridge.OutOfBoundsError), (2**31, adbridge.ArgumentError):
            with pytest.raises(error):
                kernel(*arrays, wrong, 0.5, grid=1, block=8)
        assert y.tolist() == before.tolist()

    def test_an_alarm_puts_the_arrays_back(self, library):
        source = """__global__ void k(const int* at, double* y, double s) {
          y[at[threadIdx.x]] += s;
        }"""
        kernel = adbridge.kernel(source, "k")
        at, y = adbridge.convert([np.arange(8, dtype="i"), np.zeros(8)], library)
        for s in 1.0, 2.0, 3.0, 4.0:
            kernel(at, y, s, grid=1, block=8)
        at[7] = 8
        with pytest.raises(adbridge.OutOfBoundsError):
            kernel(at, y, 5.0, grid=1, block=8)
        assert y.tolist() == [10] * 8


class TestARepeatedLaunchOnTensors:
    @pytest.fixture
    def launch(self):
        kernel = adbridge.kernel(TestARepeatedBareLaunch.SHIFT, "k")
        for s in 1.0, 2.0, 3.0:
            kernel(*torch.ones(2, 8).double(), s, grid=1, block=1)
        return lambda x, y: kernel(x, y, 2.0, grid=1, block=1) or y

    def test_it_is_recorded_once_a_derivative_is_wanted(self, launch):
        x, ones = leaves()[0], torch.ones(8).double()
        _, tangent = torch.func.jvp(lambda x: launch(x, torch.zeros_like(x)), (ones,), (ones,))
        assert tangent.tolist() == [2] * 8
        assert torch.autograd.grad(launch(x, 0 * ones).sum(), x)[0].tolist() == [2] * 8

    def test_it_sees_views_overlaps_and_other_sizes(self, launch):
        x, both = torch.arange(16.0).double(), torch.ones(9).double()
        assert launch(x[::2], x.new_zeros(8)).tolist() == [*range(0, 32, 4)]
        assert launch(torch._neg_view(x[:8]), x.new_zeros(8)).tolist() == [*range(0, -16, -2)]
        launch(both[:8], both[1:])
        assert both.tolist() == [2**i for i in range(9)]
        with pytest.raises(adbridge.OutOfBoundsError):
            launch(x[:8], x.new_zeros(7))

    def test_autograd_learns_of_the_write(self, launch):
        x, factor = leaves()[0], torch.ones(8).double()
        y = x * factor
        launch(torch.ones(8).double(), factor)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            y.sum().backward()
