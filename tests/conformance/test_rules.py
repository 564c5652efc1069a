"""What a rule's author is promised, in every framework."""

import itertools
import threading

import hypothesis.extra.numpy as arrays
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import adbridge
from adbridge import Spec, namespace
from frameworks import address, assert_close, host
from styles import difference, gathered, passed_in, ramp, several, square

X, Y, A = np.arange(1.0, 13.0).reshape(3, 4)
like_x = adbridge.op(out=lambda x, *_: x)


def test_ramp_value_and_jacobians(fw):
    value, pull = fw.vjp(lambda x, y, a: 3 * ramp(x, y, start=2) + a, *fw.arrays(X, Y, A))
    assert_close(value, [30, 46, 68, 96])
    jacobians = np.array([host(pull(fw.array(row))) for row in np.eye(4)]).swapaxes(0, 1)
    assert_close(jacobians, [np.diag([6, 9, 12, 15]), 3 * np.eye(4), np.eye(4)])


def test_two_ops_compose(fw):
    found = fw.grad(lambda x, y: square(ramp(x, y, start=2)).sum())(*fw.arrays(X, Y))
    weights = np.arange(2, 6)
    assert_close(found, 2 * (weights * X + Y) * weights)


def test_forward_runs_once(fw):
    runs = []

    @like_x
    def counted(x):
        runs.append(1)
        return namespace(x).exp(x)

    counted.pullback(lambda x, out: out.grad * out.value)
    _, pull = fw.vjp(counted, fw.array(X))
    for scale in 1, 2, 3:
        assert_close(pull(fw.array(scale * Y))[0], scale * Y * np.exp(X))
    assert len(runs) == 1


def test_consumed_cotangent_is_private(fw):
    @like_x
    def double(x):
        return 2 * x

    @double.pullback(consumes=True)
    def _(x, out):
        x.grad += 2 * out.grad
        out.grad[...] = 0

    cotangent = fw.array(Y)
    _, pull = fw.vjp(double, fw.array(X))
    for _ in range(2):
        assert_close(pull(cotangent)[0], 2 * Y)
    assert_close(cotangent, Y)


def test_same_array_twice_and_broadcast_cotangent(fw):
    assert_close(fw.grad(lambda x: ramp(x, x, start=2).sum())(fw.array(X)), [3, 4, 5, 6])


def test_outputs_taken_in_turn_do_not_leak(fw):
    _, pull = fw.vjp(lambda x, y: several(x, y)[::2], *fw.arrays(X, Y))
    first, second = tuple(fw.arrays(A, 0.0)), tuple(fw.arrays(0 * A, 1.0))
    for _ in range(2):
        assert_close(pull(first), (A * Y, A * X))
        assert_close(pull(second), (2 * X, 0 * X))


def test_unused_output_has_zero_grad(fw):
    assert_close(fw.grad(lambda x, y: several(x, y)[2])(*fw.arrays(X, Y)), 2 * X)


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))], ids=str)
def test_permuted_input(fw, order):
    base = np.arange(24.0).reshape(2, 3, 4)
    x = fw.array(base)
    x = x.permute(order) if fw.name == "torch" else x.transpose(order)
    expected = base.transpose(order)
    value, pull = fw.vjp(square, x)
    assert_close(value, expected**2)
    assert_close(pull(x)[0], 2 * expected**2)


@pytest.mark.parametrize("strides", ["contiguous", "any"])
def test_strided_views(fw, strides):
    seen = []

    @adbridge.op(out=lambda x: x, strides=strides)
    def copy(x, out):
        seen.append(x.flags.c_contiguous)
        out[...] = x

    base = np.arange(20.0).reshape(4, 5)
    assert_close(copy(fw.array(base).T[1:3, :]), base.T[1:3, :])
    assert_close(copy(fw.array(base)[:, ::2]), base[:, ::2])
    assert seen == [strides == "contiguous" or fw.name in ("jax", "jit")] * 2


@pytest.mark.parametrize(
    "dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64]
)
def test_dtypes(fw, dtype):
    x = fw.array(X.astype(dtype))
    value, pull = fw.vjp(square, x)
    (grad,) = pull(x)
    assert value.dtype == grad.dtype == x.dtype
    assert_close((value, grad), (X**2, 2 * X**2))


def test_complex_convention(fw):
    @adbridge.op(out=lambda z: Spec(z.shape, np.finfo(z.dtype).dtype))
    def power(z):
        return abs(z) ** 2

    power.pullback(lambda z, out: 2 * z.value * out.grad)
    assert_close(fw.grad(power)(fw.array(1 + 2j)), 2 - 4j if fw.conjugates else 2 + 4j)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)], ids=str)
def test_scalar_and_empty_arrays(fw, shape):
    x = fw.array(np.full(shape, 3.0))
    assert_close(fw.grad(lambda x: square(x).sum())(x), np.full(shape, 6.0))


def test_absent_input_and_keywords(fw):
    @adbridge.op(out=lambda x, bias, scale: x)
    def affine(x, bias=None, scale=1, *, sign=1):
        return sign * scale * x + (0 if bias is None else bias)

    @affine.pullback
    def _(x, bias, scale, out, *, sign):
        for_scale = sign * (x.value * out.grad).sum()
        return sign * scale.value * out.grad, bias and out.grad, for_scale

    x, y = fw.arrays(X.astype("f"), Y.astype("f"))
    assert_close(fw.grad(lambda x: affine(x, None, 3, sign=-1).sum())(x), np.full(4, -3))
    assert_close(fw.grad(lambda b: affine(x, bias=b).sum())(y), np.ones(4))
    assert_close(fw.grad(lambda s: affine(x, scale=s).sum())(x[0]), X.sum())


def test_numbers_take_the_arrays_float_type(fw):
    seen = []

    @like_x
    def probe(x, *numbers):
        seen.extend(Spec(n.shape, n.dtype) for n in numbers)
        return x

    host(probe(fw.array(X.astype("f")), 2, 0.5, np.float64(1), 1j, True))
    assert seen == [Spec((), d) for d in ["f", "f", "f", "F", "?"]]


def test_static_values_that_compare_equal_stay_apart(fw):
    @like_x
    def length(x, out, *, value):
        out[...] = len(repr(value))

    x = fw.array(X)
    for value in 1, 1.0, True, (1,), (1.0,), 0.0, -0.0, np.float32(1):
        assert host(length(x, value=value))[0] == len(repr(value))


def test_integer_input_has_no_gradient(fw):
    x, index, y = fw.arrays(X, [1, 1, 3, 1], Y)
    assert_close(fw.grad(lambda x: gathered(x, index, y).sum())(x), [0, 19, 0, 7])
    assert_close(fw.grad(lambda x: ramp(x, index, start=0).sum())(x), [0, 1, 2, 3])


def test_inactive_input_gets_scratch(fw):
    seen = []

    @like_x
    def add(x, y):
        return x + y

    @add.pullback
    def _(x, y, out):
        seen.append((x.active, y.active, y.shape, y.dtype))
        x.grad += out.grad
        y.grad += 100
        return x.grad, y.grad

    x, y = fw.arrays(X, Y)
    assert_close(fw.grad(lambda x: add(x, y).sum())(x), np.ones(4))
    assert seen == [(True, False, (4,), np.float64)]
    assert_close(y, Y)


def test_buffers_arrive_zeroed_wherever_they_stand(fw):
    @like_x
    def first_only(out, x):
        out[0] += x[0]

    for _ in range(3):
        assert_close(first_only(fw.array(X + 7)), [8, 0, 0, 0])


def test_returned_arrays_never_alias(fw):
    scratch = []

    @adbridge.op(out=lambda x: (x, x, x, x, x))
    def aliasing(x):
        xp = namespace(x)
        scratch[:] = scratch or [xp.empty(4), xp.empty(8)]
        scratch[0][...] = scratch[1][:4] = x
        new = x + 0
        return x, new, new, scratch[0], scratch[1][:4]

    x = fw.array(X)
    first, second = aliasing(x), aliasing(fw.array(Y))
    assert_close(first, (X,) * 5)
    assert len({address(a) for a in (x, *first, *second)}) == 11


def test_batched_is_one_kernel_call(fw):
    vmap = fw.vmap
    shapes = []

    @adbridge.op(out=lambda x, y: x, batched=True)
    def product(x, y):
        shapes.append(x.shape)
        return x * y

    @product.pullback
    def _(x, y, out):
        shapes.append(x.shape)
        return out.grad * y.value, out.grad * x.value

    a, b = np.arange(24.0).reshape(2, 3, 4), np.arange(20.0).reshape(5, 4)
    nested = vmap(vmap(product, (1, None)), (None, 0))(*fw.arrays(a, np.stack([b[:2]] * 5)))
    assert_close(nested, np.stack([a.swapaxes(0, 1) * b[:2]] * 5))
    assert_close(vmap(fw.grad(lambda x, y: product(x, y).sum()))(*fw.arrays(a, a)), a)
    assert_close(vmap(product)(*fw.arrays(X, Y)), X * Y)
    assert set(shapes) == {(30, 4), (6, 4), (4,)}
    assert len(shapes) <= 4
    assert vmap(product)(*fw.arrays(a[:0], a[:0])).shape == (0, 3, 4)


def test_batching_rule(fw):
    vmap = fw.vmap
    shapes = []

    @adbridge.op(out=lambda a, x: Spec(a.shape[:1], a.dtype))
    def matvec(a, x):
        return a @ x

    matvec.pullback(lambda a, x, out: (out.grad[:, None] * x.value, out.grad @ a.value))

    @matvec.batching
    def _(a, x, out):
        shapes.append((a.shape, x.shape))
        out[...] = (a @ x[..., None])[..., 0]

    @matvec.vjp_op.batching
    def _(a, x, g, out):
        shapes.append(g.shape)
        out[0][...] = g[..., None] * x[:, None]
        out[1][...] = (g[:, None] @ a)[:, 0]

    a, x = np.arange(6.0).reshape(3, 2), np.arange(10.0).reshape(5, 2)
    assert_close(vmap(matvec, (None, 0))(*fw.arrays(a, x)), x @ a.T)
    assert shapes == [((1, 3, 2), (5, 2))]
    gradient = fw.grad(lambda a, x: (matvec(a, x) ** 2).sum(), 1)
    assert_close(vmap(gradient, (None, 0))(*fw.arrays(a, x)), 2 * x @ a.T @ a)
    assert shapes[2:] == [(5, 3)]


def test_derivative_ops_can_be_called(fw):
    x, y, a = fw.arrays(X, Y, A)
    assert_close(passed_in.vjp_op(x, y, a), (3 * X**2 * Y * A, X**3 * A))
    assert_close(passed_in.jvp_op(x, y, a, x), 3 * X**2 * Y * A + X**4)
    assert_close(passed_in.vjp_op.vjp_op(x, y, a, 0 * x, y)[2], X**3 * Y)
    assert_close(fw.grad(lambda x: passed_in.vjp_op(x, y, a)[1].sum())(x), 3 * X**2 * A)


def test_linear_has_every_order_and_a_transpose(fw):
    def quartic(t):
        return (difference(t * fw.array(X)) ** 4).sum()

    found = fw.grad(fw.grad(fw.grad(quartic)))(fw.array(2.0))
    assert_close(found, 48 * ((X[1:] - 2 * X[:-1]) ** 4).sum())
    assert_close(difference.T(fw.array([1.0, 0, 0])), [-2, 1, 0, 0])
    assert difference.T.T is difference


def test_threads(fw):
    results = {}

    def work(k):
        gradient = fw.grad(lambda x: ramp(x, x, start=k).sum())
        results[k] = [host(gradient(fw.array(X + i))) for i in range(50)]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for k in range(4):
        assert_close(np.array(results[k]), np.tile(k + 1 + np.arange(4), (50, 1)))


@given(
    x=arrays.arrays(
        float,
        arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
        elements={"min_value": -9, "max_value": 9},
    )
)
def test_any_shape_and_values(fw, x):
    _, pull = fw.vjp(square, fw.array(x))
    assert_close(pull(fw.array(x + 1))[0], 2 * x * (x + 1))
