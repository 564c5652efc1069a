"""Every path is right or raises, and an error changes nothing."""

import traceback

import numpy as np
import pytest

import adbridge
from adbridge import ArgumentError, NoRuleError, RuleError, Spec, namespace
from frameworks import Jax, Torch, assert_close, host
from styles import passed_in, ramp, square

X = np.array([1.0, 2.0, 3.0])


def product_with(pullback, **options):
    op = adbridge.op(out=lambda x, y: x, name="product")(lambda x, y: x * y)
    op.pullback(**options)(pullback)
    return op


def touch_and_return(x, y, out):
    x.grad += out.grad
    return out.grad * y.value, None


def write_value(x, y, out):
    x.value[...] = 0


def write_cotangent(x, y, out):
    out.grad *= 2


def assign_wrong_shape(x, y, out):
    x.grad = out.grad[:1]


def assign_cotangent(x, y, out):
    out.grad = x.value


BAD_PULLBACKS = {
    "shape": (lambda x, y, out: (out.grad[:2], None), r"x.grad is float64\[2\], but must be"),
    "broadcastable": (lambda x, y, out: (out.grad.sum(), None), r"x.grad is float64\[\]"),
    "dtype": (lambda x, y, out: (out.grad.astype("f"), None), r"x.grad is float32\[3\]"),
    "complex": (lambda x, y, out: (out.grad * 1j, None), r"Take its \.real"),
    "count": (lambda x, y, out: out.grad, "returned 1 values for 2: x, y"),
    "kind": (lambda x, y, out: (x, None), "x.grad is a GradDual"),
    "silent": (lambda x, y, out: None, "neither wrote nor returned"),
    "both ways": (touch_and_return, "used x.grad and also returned something else"),
    "assigned shape": (assign_wrong_shape, r"assigned to x.grad is float64\[1\]"),
    "assigned cotangent": (assign_cotangent, "assigned to out.grad"),
    "writes input": (write_value, "wrote to a read-only array"),
    "writes cotangent": (write_cotangent, "consumes=True"),
}


@pytest.mark.parametrize("fault", BAD_PULLBACKS)
def test_bad_pullback(fw, fault):
    if fault.startswith("writes") and fw.device == "cuda":
        pytest.skip("CuPy has no read-only arrays")
    pullback, message = BAD_PULLBACKS[fault]
    x, cotangent = fw.arrays(X, X)
    _, pull = fw.vjp(product_with(pullback), x, x)
    with fw.raises(RuleError, f"pullback of product .*test_errors.py.*{message}"):
        host(pull(cotangent))
    assert_close((x, cotangent), (X, X))


def write_input(x, out):
    x *= 2


BAD_FORWARDS = {
    "shape": (lambda x: x[:1], r"is float64\[1\], but must be float64\[3\]"),
    "dtype": (lambda x: x.astype("f"), r"is float32\[3\]"),
    "count": (lambda x: (x, x), "returned 2 results"),
    "nothing": (lambda x: None, "returned 0 results"),
    "ignores out": (lambda x, out: x * 2, "takes `out` but returned something else"),
    "writes input": (write_input, "belong to the caller: x. Work on a copy"),
}


@pytest.mark.parametrize("fault", BAD_FORWARDS)
def test_bad_forward(fw, fault):
    if fault.startswith("writes") and fw.device == "cuda":
        pytest.skip("CuPy has no read-only arrays")
    kernel, message = BAD_FORWARDS[fault]
    x = fw.array(X)
    with fw.raises(RuleError, f"faulty.*{message}"):
        host(adbridge.op(out=lambda x: x, name="faulty")(kernel)(x))
    assert_close(x, X)


def test_kernel_exception_shows_its_traceback_and_the_next_call_works(fw):
    @adbridge.op(out=lambda x: x)
    def picky_kernel(x):
        if x[0] < 0:
            raise ZeroDivisionError("no negatives")
        return x * 2

    with fw.raises(ZeroDivisionError, "no negatives") as caught:
        host(fw.vjp(picky_kernel, fw.array(-X))[0])
    assert "in picky_kernel" in "".join(traceback.format_exception(caught.value))
    assert_close(fw.vjp(picky_kernel, fw.array(X))[0], 2 * X)


def test_missing_pullback(fw):
    bare = adbridge.op(out=lambda x: x, name="bare")(lambda x: x * 2)
    with pytest.raises(NoRuleError, match=r"bare has no pullback.*@bare\.pullback"):
        fw.grad(lambda x: bare(x).sum())(fw.array(X))


def test_missing_pushforward(fw):
    x = fw.array(X)
    with pytest.raises(NoRuleError, match=r"square has no pushforward.*@square\.pushforward"):
        fw.jvp(square, (x,), (x,))


def exponential(reads):
    @adbridge.op(out=lambda x: x, saved=lambda x: x, name="exponential")
    def op(x, saved):
        saved[...] = namespace(x).exp(x)
        return saved

    @op.pullback(reads=reads)
    def _(x, out, saved):
        return out.grad * (out.value if reads == ("out",) else saved.value)

    op.pushforward(reads=reads)(
        lambda x, out, saved: x.tangent * (out.value if reads == ("out",) else saved.value)
    )
    return op


@pytest.mark.parametrize("reads", [None, ("out",), ("saved",)], ids=str)
@pytest.mark.parametrize("outer", ["grad", "jvp"])
@pytest.mark.parametrize("inner", ["grad", "jvp"])
def test_second_derivative_never_treats_kept_values_as_constants(fw, reads, outer, inner):
    op, one = exponential(reads), fw.array(1.0)

    def differentiate(f, mode):
        return fw.grad(f) if mode == "grad" else lambda x: fw.jvp(f, (x,), (one,))[1]

    first = differentiate(lambda x: op(x) + x * x * x, inner)
    assert_close(first(one), np.e + 3)
    with pytest.raises(NoRuleError, match=r"second derivative.*@exponential\.(vjp|jvp)_op\.pu"):
        differentiate(first, outer)(one)


def test_third_derivative(fw):
    one = fw.array(1.0)
    with pytest.raises(NoRuleError, match=r"order 3.*@passed_in\.vjp_op\.vjp_op\.pullback"):
        fw.grad(fw.grad(fw.grad(lambda x: passed_in(x, one))))(one)


def test_linear_in_its_first_input_only(fw):
    scale = adbridge.op(out=lambda x, w: x)(lambda x, w: x * w)
    op, (x, w) = adbridge.linear(scale, scale), fw.arrays(X, 2 * X)
    assert_close(fw.grad(lambda x: op(x, w).sum())(x), 2 * X)
    with pytest.raises(NoRuleError, match="only the first input"):
        fw.grad(lambda w: op(x, w).sum())(w)


def test_reading_a_value_that_reads_leaves_out(fw):
    op = product_with(lambda x, y, out: (out.grad * y.value, out.grad * x.value), reads=("y",))
    with fw.raises(RuleError, r"read x\.value, which its reads= leaves out"):
        host(fw.grad(lambda x: op(x, x).sum())(fw.array(X)))


def test_bad_arguments(fw):
    x = fw.array(X)
    for args, static, message in [
        ((x,), {"start": 1}, "input 'y' is missing"),
        ((x, x, x), {"start": 1}, r"got 3 inputs. Call it as styles.ramp\(x, y, start=...\)"),
        ((x, x), {}, "static argument 'start' is missing"),
        ((x, x), {"start": 1, "stop": 2}, "no parameter 'stop'"),
        ((x, x), {"start": 1, "out": x}, "'out' is allocated for you"),
        ((x, x), {"start": 1, "x": x}, "'x' is given twice"),
        ((x, [1.0]), {"start": 1}, "input 'y' is a list"),
        ((None, None), {"start": 1}, "every input is absent"),
        ((x, x), {"start": [1]}, "'start' must be a hashable constant"),
        ((x, x), {"start": (x,)}, "'start' .* holds an array"),
    ]:
        with pytest.raises(ArgumentError, match=f"ramp: .*{message}"):
            ramp(*args, **static)


def test_mixed_frameworks(fw):
    other = Jax("cpu") if fw.name == "torch" else Torch("cpu")
    with pytest.raises(ArgumentError, match=r"ramp: input '.' belongs to .*adbridge\.convert"):
        ramp(fw.array(X), other.array(X), start=0)


def test_unsupported_device(fw):
    elsewhere = "cuda" if fw.device == "cpu" else "cpu"
    op = adbridge.op(out=lambda x: x, devices=(elsewhere,))(lambda x: x)
    with pytest.raises(ArgumentError, match=f"on {fw.device}, but the op runs only on {elsewhere}"):
        fw.vjp(op, fw.array(X))


def test_batched_needs_a_shared_leading_axis(fw):
    op = adbridge.op(out=lambda x, w: x, batched=True)(lambda x, w: x * w)
    with pytest.raises(ArgumentError, match=r"share their leading axis.*batched=\('x',\)"):
        op(*fw.arrays(np.ones((2, 3)), X))


def test_wrong_seed_for_a_derivative_op(fw):
    x = fw.array(X)
    with pytest.raises(ArgumentError, match=r"cotangents \[float64\[3\]\], but got \[float64\[2"):
        square.vjp_op(x, x[:2])


def test_out_function_must_return_specs(fw):
    with pytest.raises(RuleError, match=r"returned \(3,\). Return adbridge.Spec"):
        adbridge.op(out=lambda x: x.shape and (3,))(lambda x: x)(fw.array(X))
    with pytest.raises(RuleError, match="sizes are integers"):
        adbridge.op(out=lambda x: Spec((x.size / 2,), x.dtype))(lambda x: x)(fw.array(X))
