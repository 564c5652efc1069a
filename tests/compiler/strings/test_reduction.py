"""`reduction_kernel`, against PyTorch's own ops."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from adbridge import ArgumentError, CompileError, reduction_kernel, tape
from frameworks import assert_close
from referee import agrees, random

pytestmark = pytest.mark.slow
PULLBACK = ["value", "pullback"]
norm = reduction_kernel("T x", "T y", "x * x", "a + b", "y = sqrt(a)", "0", "norm")
dot = reduction_kernel("T a, T b", "T y", "a * b", "a + b", "y = a", 0)
KINDS = {
    "product": (("1 + x / 8", "a * b", "y = a", "1"), lambda x, axis: (1 + x / 8).prod(axis)),
    "maximum": (("x", "max(a, b)", "y = a", "-INFINITY"), torch.amax),
    "minimum by a test": (("x", "a < b ? a : b", "y = a", "1.0 / 0.0"), torch.amin),
    "log-sum-exp": (
        ("x", "max(a, b) + log1p(exp(-abs(a - b)))", "y = a", "-INFINITY"),
        torch.logsumexp,
    ),
}


def test_in_each_framework(fw):
    x = np.arange(6.0).reshape(2, 3)
    y, pull = fw.vjp(lambda x: norm(x, axis=1, keepdims=True), fw.array(x))
    assert_close(y, expected := np.linalg.norm(x, axis=1, keepdims=True))
    assert_close(pull(fw.array(np.ones((2, 1))))[0], x / expected)


def test_both_modes_second_order_and_the_gpus_compilers(device):
    agrees(norm, lambda x: x.norm(dim=-1), random(3, 70), axis=-1, device=device)


@pytest.mark.parametrize("kind", KINDS)
def test_associative_expressions(kind):
    strings, reference = KINDS[kind]
    op = reduction_kernel("T x", "T y", *strings)
    for shape in (3, 5), (2, 77):
        agrees(op, lambda x: reference(x, 1), random(*shape), axis=1, only=PULLBACK)


def test_a_product_with_a_zero_and_a_maximum_with_a_tie():
    product, maximum = (
        reduction_kernel("T x", "T y", "x", join, "y = a", start)
        for join, start in [("a * b", 1), ("max(a, b)", 0)]
    )
    assert_close(tape.grad(product)(np.array([2.0, 0, 3])), [0, 6, 0])
    assert_close(tape.grad(maximum)(np.array([2.0, 1, 2])), [0.5, 0, 0.5])
    assert maximum(-np.ones(3)) == 0  # the identity takes part


@pytest.mark.parametrize(
    "shape, axis", [((2, 1500), 1), ((300, 40), 0), ((40, 3), 0), ((9, 2, 9), (0, 2))]
)
def test_each_way_to_share_the_work_out(shape, axis):
    agrees(norm, lambda x: x.norm(dim=axis), random(*shape), axis=axis, only=PULLBACK)


@hypothesis.settings(max_examples=6)
@hypothesis.given(
    st.lists(st.tuples(st.integers(0, 3), st.booleans(), st.booleans()), max_size=3), st.booleans()
)
def test_any_axes_with_broadcasting(axes, keepdims):
    a = random(*(size for size, _, _ in axes)).numpy()
    b = random(*(1 if is_broadcast else size for size, is_broadcast, _ in axes), seed=1).numpy()
    axis = tuple(at for at, (*_, is_reduced) in enumerate(axes) if is_reduced)
    y, pull = tape.vjp(lambda a: dot(a, b, axis=axis, keepdims=keepdims), a)
    assert_close(y, np.sum(a * b, axis, keepdims=keepdims))
    assert_close(pull(np.ones_like(y))[0], np.broadcast_to(b, a.shape))


def test_a_struct_as_the_reduce_type_and_two_outputs():
    op = reduction_kernel(
        "T x, T least",
        "T mean, T spread",
        "Moments(x, x * x, 1)",
        "Moments(a.sum + b.sum, a.squares + b.squares, a.count + b.count)",
        "mean = a.sum / a.count; spread = sqrt(a.squares / a.count - mean * mean + least)",
        None,
        reduce_type="Moments",
        preamble="""struct Moments {
          T sum, squares; int count;
          __device__ Moments(T s = 0, T q = 0, int n = 0) : sum(s), squares(q), count(n) {}
        };""",
    )

    def reference(x, least):
        return x.mean(1), (x.var(1, correction=0) + least).sqrt()

    agrees(op, reference, random(2, 50), torch.tensor(0.5).double(), axis=1)


def test_the_indices_and_a_raw_input():
    op = reduction_kernel(
        "S label, raw T scores",
        "T y",
        "scores[_j * 4 + label]",
        "a + b",
        "y = a * _out_ind.size() / _in_ind.size()",
        "0",
    )
    labels = torch.tensor([3, 0, 1])
    agrees(op, lambda at, x: x[range(3), at].mean(), labels, random(3, 4), only=PULLBACK)


def test_halves_are_summed_in_float32_and_complex_numbers_work():
    ones = np.ones(5000, np.float16)
    assert (dot(ones, ones).dtype, dot(ones, ones)) == (np.float16, 5000)
    z = np.exp(1j * np.arange(40.0))
    assert_close(dot(z, z[::-1]), z @ z[::-1])
    assert_close(dot.vjp_op(z, z, np.array(1j))[0], 1j * z.conj())


@pytest.mark.not_mirrored("too large for the interpreter")
def test_a_long_reduction():
    x = random(3_000_001, dtype=torch.float32)
    op = reduction_kernel("T x", "T y", *KINDS["log-sum-exp"][0])
    assert_close(op.vjp_op(x, torch.tensor(1e6)), 1e6 * x.double().softmax(0), 2e-2)


def test_vmap_and_shards():
    x = random(8, 2, 3)
    expected = x / x.norm(dim=1, keepdim=True)
    assert_close(torch.vmap(torch.func.grad(lambda x: norm(x, axis=0).sum()))(x), expected)
    assert_close(jax.jit(jax.vmap(norm))(jnp.asarray(x)), x.norm(dim=(1, 2)))
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    shards = jax.device_put(x.numpy(), jax.NamedSharding(mesh, jax.P("rows")))
    gradient = jax.jit(jax.grad(lambda x: norm(x, axis=1).sum()))
    assert "all-gather" not in gradient.lower(shards).compile().as_text()
    assert_close(gradient(shards), expected)
    assert_close(jax.jit(lambda x: norm(x, axis=0))(shards), x.norm(dim=0))


@pytest.mark.parametrize("axis", [2, (0, -2), 0.5, "rows"])
def test_a_bad_axis(axis):
    with pytest.raises(ArgumentError, match=r"norm: axis=.* which have 2"):
        norm(np.ones((2, 2)), axis=axis)


def test_an_error_quotes_the_users_expression():
    with pytest.raises(CompileError, match=r"(?s)bad: .*reduce_expr:1.*a \+ c"):
        reduction_kernel("T x", "T y", "x", "a + c", "y = a", "0", "bad")(np.ones(2))
