"""Corners of CuPy's behaviour that published strings rely on."""

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from adbridge import ArgumentError, Spec, elementwise_kernel, reduction_kernel, tape
from frameworks import assert_close

pytestmark = pytest.mark.slow
EXTREMES = {
    "max": reduction_kernel("T x", "T y", "x", "max(a, b)", "y = a", "-INFINITY"),
    "min": reduction_kernel("T x", "T y", "x", "a < b ? a : b", "y = a", "INFINITY"),
}


@pytest.mark.parametrize("name", EXTREMES)
@pytest.mark.parametrize(("shape", "axis"), [((3, 5), 1), ((300, 2), 0), ((2, 700), 1)])
@hypothesis.settings(max_examples=5)
@hypothesis.given(st.integers(0, 1000))
def test_elements_that_tie_share_evenly(name, shape, axis, seed):
    x = np.random.default_rng(seed).integers(0, 3, shape).astype(float)
    is_best = x == getattr(x, name)(axis, keepdims=True)
    found = tape.grad(lambda x: EXTREMES[name](x, axis=axis).sum())(x)
    assert_close(found, is_best / is_best.sum(axis, keepdims=True))


def test_an_empty_reduction_needs_an_identity():
    assert EXTREMES["max"](np.zeros(0)) == -np.inf
    with pytest.raises(ArgumentError, match="no identity"):
        reduction_kernel("T x", "T y", "x", "max(a, b)", "y = a", None)(np.zeros(0))


def test_axis_may_be_a_list():
    assert EXTREMES["max"](np.arange(6.0).reshape(2, 3), axis=[0, 1]) == 5


def test_a_number_for_a_raw_parameter_is_a_number():
    assert list(elementwise_kernel("T x, raw T gain", "T y", "y = x * gain")(np.ones(2), 3)) == [
        3,
        3,
    ]


def test_the_declared_output_gives_the_loops_shape():
    op = elementwise_kernel("raw T x", "T y", "y = x[i / 2]", out=lambda x: Spec((2, 2), x.dtype))
    assert_close(op(np.arange(2.0)), [[0, 0], [1, 1]])


def test_an_element_is_a_reference_into_its_array():
    step = elementwise_kernel("T x", "T y", "y = i + 1 < _ind.size() ? (&x)[1] - x : 0")
    x = np.array([1.0, 4, 9])
    assert_close(step(x), [3, 5, 0])
    assert_close(tape.grad(lambda x: step(x).sum())(x), [-1, 0, 1])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--define-macro=GAIN=2"], 2),
        (["-D", "GAIN=3"], 3),
        (["-DGAIN=4", "--undefine-macro=GAIN"], 0),
    ],
)
def test_each_spelling_of_a_macro(options, expected):
    text = "\n#ifdef GAIN\ny = GAIN * x;\n#else\ny = 0;\n#endif\n"
    assert elementwise_kernel("T x", "T y", text, options=options)(np.ones(1)) == expected


def test_subnormal_floats_are_flushed_unless_an_option_says_otherwise():
    x, arguments = np.float32([1e-30]), ("T x", "T y", "y = x * T(1e-10)")
    assert elementwise_kernel(*arguments)(x) == 0
    assert elementwise_kernel(*arguments, options=["--ftz=false"])(x) == x * np.float32(1e-10) > 0


def test_a_complex_exponential_does_not_overflow_early():
    x = np.complex64([100, 89 + 1.5j])
    found = elementwise_kernel("T x", "T y", "y = exp(x)")(x)
    assert found[0] == np.inf
    assert_close(found[1].real, np.exp(89) * np.cos(1.5), 1e-5)


def test_debug_nans_sees_a_gradient(device):
    op = elementwise_kernel("T x", "T y", "y = sqrt(x) - sqrt(2 * x)")
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jax.grad(lambda x: op(x).sum())(jax.device_put(np.zeros(2), jax.devices(device)[0]))
