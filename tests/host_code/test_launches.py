"""`adbridge.kernel` on PyTorch's tensors, beside the same updates by PyTorch's own in-place ops."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import adbridge
from adbridge.compiler.host_code import InPlaceLaunch
from frameworks import assert_close
from leaves import leaf
from referee import random

SOURCE = """
#include <torch/extension.h>
#define EACH for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x)
__global__ void wave(double* x, double* y, int n) { EACH y[i] = sin(x[i]); }
__global__ void mix(const double* a, double* b, int n) { EACH b[i] = a[i] * b[i] + a[i]; }
__global__ void strided(const double* x, double* y, int n, int x_stride, int y_stride) {
  EACH y[i * y_stride] = x[i * x_stride] * x[i * x_stride];
}
__global__ void row(const double* x, double* rows, int n, int at) {
  EACH rows[at * n + i] = sin(x[i] + at);
}
__global__ void put(const double* x, const int* at, double* rows, int n) {
  EACH rows[*at * n + i] = sin(x[i]);
}
template <class T> __global__ void scale(const T* x, T* y, T* twice, int n, T by) {
  EACH { y[i] = by * x[i]; if (twice) twice[i] = 2 * x[i]; }
}
__global__ void outer(torch::PackedTensorAccessor32<double, 2> x,
                      torch::PackedTensorAccessor32<double, 2> y) {
  for (int j = 0; j < x.size(1); j++) y[threadIdx.x][j] = x[threadIdx.x][j] * x[0][j];
}
__global__ void rotate(const double2* z, double2* w) {
  w[threadIdx.x] = {-z[threadIdx.x].y, z[threadIdx.x].x};
}
__global__ void stash(const double* x, void* bytes, int n) { EACH ((double*)bytes)[i] = 2 * x[i]; }
__global__ void positives(const double* x, double* y, int* count, int n) {
  EACH if (x[i] > 0) y[atomicAdd(count, 1)] = x[i] * x[i];
}
"""


@cache
def kernel(entry):
    return adbridge.kernel(SOURCE, entry)


def launch(entry, *args):
    kernel(entry)(*args, grid=1, block=4)


def wave(x):
    y = torch.empty_like(x)
    launch("wave", x, y, x.numel())
    return y


def agree(f, reference, *inputs):
    """In value and in gradient, both in place and through `torch.func`."""
    expected = reference(*inputs)
    seed = random(*expected.shape, seed=9).to(expected.dtype)
    grads = torch.autograd.grad(expected, inputs, seed, materialize_grads=True)
    assert_close(found := f(*inputs), expected)
    assert_close(torch.autograd.grad(found, inputs, seed, materialize_grads=True), grads)
    assert_close(torch.func.vjp(f, *inputs)[1](seed), grads)


def test_it_has_every_derivative():
    x = leaf(5)
    assert_close(wave(x), x.sin())
    assert gradcheck(wave, x, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(wave, x, check_fwd_over_rev=True)
    assert_close(torch.func.hessian(lambda x: wave(x).sum())(x), -x.sin().diag())
    assert_close(torch.vmap(wave)(batch := random(3, 5)), batch.sin())


def test_old_values_get_the_gradient_that_is_left():
    def f(x, old):
        y = old * 3
        launch("wave", x, y[1:], 3)
        return y

    agree(f, lambda x, old: torch.cat([3 * old[:1], x.sin(), 3 * old[4:]]), leaf(3), leaf(6))


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["wave", "mix"]), st.integers(0, 3), st.integers(0, 3), st.booleans()
        ),
        min_size=1,
        max_size=5,
    )
)
def test_any_sequence_of_launches_on_the_rows_of_two_buffers(steps):
    """A launch may read the row that it writes, and overwrite what an earlier one has read."""

    def run(update, x):
        buffers = x * 1, x.flip(0) * 2
        for entry, source, target, is_across in steps:
            update(entry, buffers[is_across][source], buffers[0][target])
            buffers = buffers[::-1] if is_across else buffers
        return torch.cat(buffers)

    def in_pytorch(entry, a, b):
        b.copy_(a.clone().sin() if entry == "wave" else a.clone() * b.clone() + a)

    x = leaf(4, 3)
    ours, theirs = (
        lambda x, f=f: run(f, x) for f in (lambda e, a, b: launch(e, a, b, 3), in_pytorch)
    )
    agree(ours, theirs, x)
    seconds = []
    for f in ours, theirs:
        (first,) = torch.autograd.grad((f(x) ** 2).sum(), x, create_graph=True)
        seconds.append(torch.autograd.grad(first.sin().sum(), x))
    assert_close(*seconds, 1e-8)


def test_a_thread_sees_its_own_writes_through_an_overlapping_argument():
    def f(x):
        y = x * 1
        kernel("wave")(y, y[1:], 4, grid=1, block=1)
        return y

    def reference(x):
        parts = [x[0]]
        for _ in range(4):
            parts.append(parts[-1].sin())
        return torch.stack(parts)

    agree(f, reference, leaf(5))


def test_threads_that_race_through_an_overlap_are_refused():
    y = random(5)
    with pytest.raises(adbridge.RaceError):
        kernel("wave")(y, y[1:], 4, grid=4, block=1)
    assert_close(y, random(5))


def test_a_kernel_that_is_told_the_strides_gets_the_views_themselves():
    def f(x):
        y = x * 2
        launch("strided", x[:, 0], y[:, 2], 4, 3, 3)
        return y

    agree(f, lambda x: torch.stack([2 * x[:, 0], 2 * x[:, 1], x[:, 0] ** 2], 1), leaf(4, 3))


def test_any_other_gets_copies():
    def f(x):
        y = x * 2
        launch("wave", x[:, 0], y[:, 2], 4)
        return y

    agree(f, lambda x: torch.stack([2 * x[:, 0], 2 * x[:, 1], x[:, 0].sin()], 1), leaf(4, 3))
    with pytest.raises(adbridge.ArgumentError, match=r"\['n'\] may or may not stand for those"):
        launch("wave", random(3, 3).T, random(9), 3)


def test_a_view_gets_its_own_gradient_and_its_base_the_rest():
    x = leaf(8)
    view, y = x[::2], torch.zeros(7, dtype=x.dtype)
    adbridge.kernel(
        "__global__ void k(const double* x, double* y, int stride) "
        "{ y[threadIdx.x] = 3 * x[threadIdx.x]; }", "k",
    )(view, y, 2, grid=1, block=7)  # fmt: skip
    by_view, by_base = torch.autograd.grad(y.sum(), (view, x))
    assert (by_view.tolist(), by_base.tolist()) == ([3] * 4, [3] * 7 + [0])


def test_an_expanded_input():
    def f(x):
        y = torch.empty(4, dtype=x.dtype)
        launch("strided", x.expand(4), y, 4, 0, 1)
        return y

    agree(f, lambda x: (x * x).expand(4), leaf(1))


def test_accessors_follow_strides():
    def f(x):
        y = torch.empty_like(x)
        launch("outer", x.T, y.T)
        return y

    agree(f, lambda x: x * x[:, :1], leaf(3, 4))


def test_complex_tensors_are_pairs():
    def f(z):
        w = torch.empty_like(z)
        launch("rotate", z.conj(), w)
        return w

    z = torch.complex(random(4), random(4, seed=1)).requires_grad_()
    assert_close(f(z), 1j * z.conj())
    assert gradcheck(f, z)


def test_a_scalar_that_is_a_tensor_has_a_gradient_and_an_output_may_be_null():
    def f(x, by):
        y = torch.empty_like(x)
        launch("scale", x, y, None, 4, by)
        return y

    agree(f, torch.mul, leaf(4), leaf())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_in_one_buffer(dtype):
    x = torch.arange(4, dtype=dtype, requires_grad=True)
    both = torch.cat([x, x])
    launch("scale", both[:4], both[:4], both[4:], 4, 3.0)
    assert both.tolist() == [0, 3, 6, 9, 0, 6, 12, 18]
    assert torch.autograd.grad(both.sum(), x)[0].tolist() == [9] * 4


def test_a_counter_gives_the_backward_the_same_slots():
    x, y = leaf(40), torch.zeros(40, dtype=torch.float64)
    kernel("positives")(x, y, torch.zeros(1, dtype=torch.int32), 40, grid=2, block=16)
    (grad,) = torch.autograd.grad(y, x, y.detach())
    assert_close(grad, 2 * x.relu() ** 3)


class Traffic(TorchDispatchMode):
    """Counts the elements that PyTorch's ops write."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        found = func(*args, **kwargs or {})
        self.elements += found.numel() * (not func.is_view) if torch.is_tensor(found) else 0
        return found


@pytest.mark.parametrize("how", ["views", "number", "data"])
def test_many_launches_on_a_large_buffer_cost_what_they_touch(how, monkeypatch):
    width, count, x = 64, 20, leaf(64)
    rows, sizes, run = torch.zeros(1 << 14, width, dtype=x.dtype), [], InPlaceLaunch.as_call
    for at in range(1, count + 1):
        if how == "views":
            launch("wave", rows[at - 1] if at > 1 else x, rows[at], width)
        else:
            launch(
                *{
                    "number": ("row", x, rows, width, at),
                    "data": ("put", x, torch.tensor([at]).int(), rows, width),
                }[how]
            )

    def as_call(it, given):
        sizes.extend(window.spec.size for window in it.windows)
        return run(it, given)

    monkeypatch.setattr(InPlaceLaunch, "as_call", as_call)
    total = rows.sum()
    with Traffic() as traffic:
        (grad,) = torch.autograd.grad(total, x)
    assert traffic.elements < 3 * rows.numel()
    assert max(sizes) <= 2 * width
    expected = [x]
    for at in range(1, count + 1):
        expected.append({"views": expected[-1], "number": x + at, "data": x}[how].sin())
    assert_close(grad, torch.autograd.grad(sum(expected[1:]).sum(), x)[0])


def test_a_gradient_that_somebody_else_holds_is_not_changed():
    x, y, seen = leaf(3), torch.zeros(9, dtype=torch.float64), []
    launch("wave", x, y[:3], 3)
    y.register_hook(seen.append)
    launch("wave", x, y[3:6], 3)
    edge = torch.autograd.graph.get_gradient_edge(y)
    launch("wave", x, y[6:], 3)
    launch("wave", x, y[6:], 3)
    seed = torch.ones_like(y)
    _, by_edge = torch.autograd.grad(y, (x, edge), seed)
    assert [seen[0].tolist(), by_edge.tolist()] == [[1] * 3 + [0] * 6, [1] * 6 + [0] * 3]
    assert seed.tolist() == [1] * 9


def test_a_buffer_serves_one_training_step_after_another():
    x, buffer = leaf(4), torch.zeros(4, dtype=torch.float64)
    for _ in range(3):
        launch("wave", x, buffer, 4)
        assert_close(torch.autograd.grad(buffer.sum(), x)[0], x.cos())
    launch("mix", x, buffer, 4)
    with pytest.raises(adbridge.RuleError, match="has freed that launch's graph"):
        buffer.sum().backward()


def test_under_a_checkpoint_a_buffer_is_reused_too():
    def f(x):
        a, b = x * 1, torch.empty_like(x)
        for _ in range(2):
            launch("wave", a, b, 4)
            launch("wave", b, a, 4)
        return a

    x = leaf(4)
    grads = (
        torch.autograd.grad(y.sum(), x)
        for y in (checkpoint(f, x, use_reentrant=False), x.sin().sin().sin().sin())
    )
    assert_close(*grads)


def test_versions_move_only_for_what_is_written():
    x, y = random(4), random(4)
    launch("wave", x, y, 4)
    assert (x._version, y._version) == (0, 1)
    w = leaf(4)
    product = w * y
    launch("wave", x, y, 4)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_an_input_that_pytorch_changes_afterwards_is_noticed():
    x = leaf(4) * 1
    y = wave(x)
    x.add_(1)
    with pytest.raises(adbridge.RuleError, match="needs 'x', which has been modified"):
        y.sum().backward()


@pytest.mark.parametrize(
    "arguments, kind, message",
    [
        (lambda x, y: ("wave", y, x, 4), adbridge.ArgumentError, "'y', which is a leaf"),
        (lambda x, y: ("wave", x, y, 5), adbridge.OutOfBoundsError, "index 4 of"),
        (lambda x, y: ("wave", x.float(), y, 4), adbridge.ArgumentError, "'x' is float32"),
        (lambda x, y: ("wave", x, y.numpy(), 4), adbridge.ArgumentError, "one framework"),
        (lambda x, y: ("wave", x, y.to("meta"), 4), adbridge.ArgumentError, "on cpu and on meta"),
        (lambda x, y: ("wave", x, y, 1.5), adbridge.ArgumentError, "'n' must be a number"),
        (
            lambda x, y: ("wave", (z := x * 1), z.detach(), 4),
            adbridge.ArgumentError,
            "not detached",
        ),
        (
            lambda x, y: ("stash", x, y.view(torch.uint8), 4),
            adbridge.NoRuleError,
            "keeps floats in 'bytes'",
        ),
    ],
)
def test_a_bad_launch_changes_nothing(arguments, kind, message):
    x, y = leaf(4), random(4, seed=1)
    with pytest.raises(kind, match=message):
        launch(*arguments(x, y))
    assert_close((x, y), (random(4), random(4, seed=1)))


def test_a_repeated_launch_still_restores_its_arrays_after_a_fault():
    rows = torch.zeros(2, 4, dtype=torch.float64)
    for _ in range(2):
        launch(
            "put",
            torch.full([4], math.pi / 2, dtype=rows.dtype),
            torch.tensor([0]).int(),
            rows.view(-1)[:6],
            4,
        )
    with pytest.raises(adbridge.OutOfBoundsError):
        launch("put", random(4), torch.tensor([1]).int(), rows.view(-1)[:6], 4)
    assert_close(rows, np.array([[1] * 4, [0] * 4]))


def test_other_frameworks_are_refused():
    import jax.numpy as jnp

    with pytest.raises(adbridge.ArgumentError, match="cannot update jax arrays in place"):
        launch("wave", jnp.ones(4), jnp.ones(4), 4)


@pytest.mark.slow
def test_under_torch_compile():
    x = leaf(4)
    y = torch.compile(lambda x: wave(2 * x) * x, backend="aot_eager")(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], (2 * x).sin() + 2 * x * (2 * x).cos())


def test_a_second_derivative_of_a_function_that_saved_intermediates_is_refused():
    class Wave(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x + math.pi / 2)
            return wave(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * wave(*ctx.saved_tensors)

    x = leaf(4)
    assert_close(torch.autograd.grad(Wave.apply(x).sum(), x)[0], x.cos())
    with pytest.raises(adbridge.NoRuleError, match='backward="derived"'):
        torch.autograd.grad(Wave.apply(x).sum(), x, create_graph=True)
