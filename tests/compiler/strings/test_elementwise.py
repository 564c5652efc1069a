"""`elementwise_kernel`, against the frameworks' own ops."""

import cmath
import tracemalloc

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import adbridge
import interpreted_gpu
from adbridge import ArgumentError, CompileError, RuleError, Spec, elementwise_kernel, tape
from adbridge.testing import check_op
from frameworks import HAS_GPU, assert_close
from referee import agrees, random

pytestmark = pytest.mark.slow
wave = elementwise_kernel("T x, T w", "T y", "y = x * sin(w * x)", "wave")
PULLBACK = ["value", "pullback"]


def native_wave(x, w):
    return x * (w * x).sin()


def test_in_each_framework(fw):
    x, w = np.linspace(-1, 1, 6).reshape(2, 3), np.array([1.0, 2, 3])
    y, pull = fw.vjp(wave, fw.array(x), fw.array(w))
    dx, dw = pull(fw.array(np.ones((2, 3))))
    assert_close(y, x * np.sin(w * x))
    assert_close(dx, np.sin(w * x) + x * w * np.cos(w * x))
    assert_close(dw, (x * x * np.cos(w * x)).sum(0))


def test_both_modes_second_order_and_the_gpus_compilers(device):
    agrees(wave, native_wave, random(3, 40), random(40, seed=1), device=device)


@hypothesis.settings(max_examples=8)
@hypothesis.given(mutually_broadcastable_shapes(num_shapes=2, max_dims=4, min_side=0, max_side=3))
def test_any_shapes_that_broadcast(shapes):
    x, w = (random(*shape, seed=seed).requires_grad_() for seed, shape in enumerate(shapes[0]))
    found, expected = wave(x, w), native_wave(x, w)
    assert_close(found, expected)
    grads = (torch.autograd.grad(y, (x, w), expected.detach()) for y in (found, expected))
    for a, b in zip(*grads, strict=True):
        assert_close(a, b)


def test_more_rows_than_a_grid_has():
    x, w = random(70_000, 1, dtype=torch.float32), random(32, dtype=torch.float32)
    assert_close(wave(x, w), native_wave(x, w), 1e-5)


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[::2, 1::3], lambda x: x[:1].expand(4, 6)]
)
def test_strided_inputs(view):
    x = view(random(6, 6))
    only = PULLBACK + ["pushforward"] * (0 not in x.stride())  # torch.func.jvp refuses that view
    agrees(wave, native_wave, x, random(x.shape[1], seed=1), only=only)


def test_negative_strides_and_second_derivatives(cupy):
    x = np.linspace(-1, 1, 12).reshape(3, 4)
    for xp in np, cupy:
        given, slope = xp.asarray(x)[::-1, ::-2], tape.grad(lambda x: wave(x, 2).sum())
        own = x[::-1, ::-2]
        assert_close(slope(given), np.sin(2 * own) + 2 * own * np.cos(2 * own))
    curve = tape.grad(lambda x: slope(x).sum())(x[::-1, ::-2])
    assert_close(curve, 4 * np.cos(2 * own) - 4 * own * np.sin(2 * own))


@pytest.mark.not_mirrored("too large for the interpreter")
def test_broadcast_and_strided_inputs_are_not_copied():
    x, w, g = np.ones((1000, 2000))[:, ::2], np.ones(1000), np.ones((1000, 1000))
    assert "x:" not in adbridge.explain(wave, x, w).partition("copies:")[2]
    for run in lambda: wave(x, w), lambda: wave.vjp_op(x, w, g):
        run()
        tracemalloc.start()
        run()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert g.nbytes < peak < 1.1 * g.nbytes


def test_numbers_take_their_parameters_types(fw):
    op = elementwise_kernel(
        "T x, T scale, int32 n, float32 tiny, S label, S index",
        "T y",
        "y = x * scale + n % 10 + tiny * 1e8f + (label == index)",
    )
    x, index = fw.array(np.ones(2, np.float16)), fw.array([7, 2**24 + 1])
    y = op(x, 2, 2**24 + 1, 1e-8, 2**24 + 1, index)
    assert y.dtype == x.dtype
    assert_close(y, [10, 11])


def test_several_outputs_a_preamble_and_early_exits():
    op = elementwise_kernel(
        "T x",
        "T y, int32 sign, T z",
        "z += HALF(x); if (x < 0) { sign = -1; continue; } y = cube(x) * GAIN  // no semicolon",
        preamble="#include <cupy/complex.cuh>\n#define HALF(v) ((v) / 2)\n"
        "__device__ T cube(T v) { return v * v * v; }",
        options=("-DGAIN=3", "--use_fast_math"),
    )
    agrees(op, lambda x: (3 * x.relu() ** 3, x / 2), x := random(9), only=PULLBACK)
    assert op(x)[1].tolist() == [-int(v < 0) for v in x]
    assert len(elementwise_kernel("T x", "T y", "y = x", return_tuple=True)(x)) == 1


def test_raw_arrays_and_the_index(device):
    op = elementwise_kernel("T x, raw T w", "T y", "y = x * w[_ind.size() - 1 - i] * w.size()")
    reference = lambda x, w: x * w.flatten().flip(0).view(x.shape) * 6  # noqa: E731
    agrees(op, reference, random(2, 3), random(2, 3, seed=1).T, device=device)


def test_indices_with_axes():
    op = elementwise_kernel(
        "T x, raw T w",
        "T y",
        "const ptrdiff_t at[] = {_ind.get()[1], _ind.get()[0]}; y = x * w[at] * w.shape()[0] * c",
        reduce_dims=False,
        loop_prep="const T c = 2",
    )
    agrees(op, lambda x, w: 6 * x * w.T, random(2, 3), random(3, 2, seed=1), only=PULLBACK)


def test_size_and_raw_outputs():
    steps = elementwise_kernel("raw T x, T by", "T y", "y = by * x[i + 1] * x[i]")
    agrees(steps, lambda x, by: by * x[1:] * x[:-1], random(6), 2.0, size=5, only=PULLBACK)
    scatter = elementwise_kernel(
        "T x, int64 at", "raw T y", "atomicAdd(&y[at], x * x)", out=lambda x, at: Spec(3, x.dtype)
    )
    at = torch.tensor([2, 0, 2, 2])
    agrees(
        scatter, lambda x, at: x.new_zeros(3).index_add(0, at, x * x), random(4), at, only=PULLBACK
    )


def test_out_settles_a_type():
    op = elementwise_kernel(
        "X x, Y w", "Z y", "y = x * w", out=lambda x, w: Spec(x.shape, "float32")
    )
    found = op(np.arange(3), np.full(3, 0.5))
    assert (found.dtype, found.tolist()) == (np.float32, [0, 0.5, 1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_floats(dtype, device):
    x, w = random(40, 3, dtype=dtype), random(3, dtype=dtype, seed=1)
    agrees(wave, native_wave, x, w, device=device)
    agrees(wave, native_wave, x.T, w[:, None], only=PULLBACK)


FORMULAS = {
    "x * conj(w) / (2 + x) - 0.5 * w": lambda x, w: x * w.conj() / (2 + x) - 0.5 * w,
    "exp(x) * log(w) + sqrt(x)": lambda x, w: x.exp() * w.log() + x.sqrt(),
    "sin(x) * cos(w) + tan(x) + tanh(w)": lambda x, w: x.sin() * w.cos() + x.tan() + w.tanh(),
    "pow(x, w) + pow(x, 2) + cosh(w)": lambda x, w: x**w + x**2 + w.cosh(),
    "T(abs(x) * w.real(), arg(x) + norm(w))": (
        lambda x, w: torch.complex(x.abs() * w.real, x.angle() + w.abs() ** 2)
    ),
}


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_numbers(dtype):
    names = [f"y{i}" for i in range(len(FORMULAS))]
    operation = "".join(f"{y} = {formula};" for y, formula in zip(names, FORMULAS, strict=True))
    op = elementwise_kernel("T x, T w", ", ".join(f"T {y}" for y in names), operation)
    x, w, g = (torch.view_as_complex(random(4, 3, 2, seed=seed)).to(dtype) for seed in range(3))
    tolerance = 1e-9 if dtype is torch.complex128 else 2e-4

    def native(x, w):
        return tuple(f(x, w) for f in FORMULAS.values())

    for given in [(x, w[0]), (x.T, w.T)][: 1 + (dtype is torch.complex128)]:
        seeds = (g.reshape(given[0].shape),) * len(names)
        (found, pull), (expected, back) = (torch.func.vjp(f, *given) for f in (op, native))
        for a, b in zip((*found, *pull(seeds)), (*expected, *back(seeds)), strict=True):
            assert_close(a, b, tolerance)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_inverse_complex_functions_on_their_cuts_and_far_from_1(dtype):
    slopes = {
        "asin": lambda z: 1 / np.sqrt(1 - z) / np.sqrt(1 + z),
        "acos": lambda z: -1 / np.sqrt(1 - z) / np.sqrt(1 + z),
        "atan": lambda z: 1 / (1 + z * z),
        "asinh": lambda z: 1 / np.sqrt(1 + z * z),
        "acosh": lambda z: 1 / np.sqrt(z - 1) / np.sqrt(z + 1),
        "atanh": lambda z: 1 / (1 - z * z),
    }
    names = ", ".join(f"T of_{f}" for f in slopes)
    op = elementwise_kernel("T z", names, "".join(f"of_{f} = {f}(z);" for f in slopes))
    parts = [sign * x for x in (0.0, 1e-12, 0.3, 1.5, 1e4, 1e25) for sign in (1, -1)]
    z = np.array([complex(x, y) for x in parts for y in parts], dtype)
    tolerance = 1e-12 if dtype is np.complex128 else 1e-5
    for f, found in zip(slopes, op(z), strict=True):
        expected = [getattr(cmath, f)(x) for x in z.tolist()]
        np.testing.assert_allclose(found, expected, rtol=tolerance, err_msg=f)
    z = np.array([0.5, -0.5, 0.5j, 1e-6 + 1e-6j, 2 - 3j, -2 + 0.1j], dtype)
    for f, found in zip(slopes, tape.jvp(op, (z,), (np.ones_like(z),))[1], strict=True):
        assert_close(found, slopes[f](z), 10 * tolerance)


def test_complex_numbers_in_jaxs_convention():
    op = elementwise_kernel("S least, T z", "T y", "S size = abs(z); y = z * (size - least) / size")
    z = jnp.array([1 + 2j, -3j])

    def gradient(f):
        return jax.jit(jax.grad(lambda z: (f(z) ** 2).imag.sum()))(z)

    assert_close(gradient(lambda z: op(0.5, z)), gradient(lambda z: z * (1 - 0.5 / abs(z))))
    assert adbridge.compiler.warm(op, 0.5, z, arch="sm_90")[0].startswith(b"\x7fELF")


def test_the_checker_and_checked_mode():
    check_op(wave, np.linspace(0.5, 1, 6).reshape(2, 3), np.ones(3))
    checked = elementwise_kernel("T x, raw T w", "T y", "y = x * w[i]", checked=True)
    z = np.array([1j, 2, 3 + 1j])
    assert_close(checked.vjp_op(z[::-1], z, z)[0], abs(z) ** 2)
    with pytest.raises(adbridge.OutOfBoundsError, match="'w'"):
        checked(np.ones(3), np.ones(2))


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 1)])
@pytest.mark.parametrize("shapes", [((3,), (2, 3)), ((), ()), ((3,), ())])
def test_vmap_with_gradients_for_each_example(axes, shapes):
    x, w = (
        random(*shape, seed=1)
        if axis is None
        else random(*shape, 4).movedim(-1, min(axis, len(shape)))
        for shape, axis in zip(shapes, axes, strict=True)
    )
    axes = tuple(a and min(a, len(shape)) for a, shape in zip(axes, shapes, strict=True))

    def each(f):
        gradient = torch.func.grad(lambda *x: (f(*x) ** 2).sum(), (0, 1))
        forward = lambda *x: torch.func.jvp(f, x, x)  # noqa: E731
        return *torch.vmap(gradient, axes)(x, w), *torch.vmap(forward, axes)(x, w)

    for a, b in zip(each(wave), each(native_wave), strict=True):
        assert_close(a, b)


@pytest.mark.skipif(HAS_GPU, reason="only the stand-in counts launches")
def test_vmap_is_one_launch_on_a_gpu(stand_in):
    x, w = stand_in.asarray(np.full((5, 2, 3), 0.5)), stand_in.asarray(np.ones((1, 3)))
    _, call, _ = adbridge.adapter.bind(wave.vjp_op, [x[0], w[0], x[0]], {})
    buffers = adbridge.adapter.Buffers.plain(stand_in)
    _, dw = adbridge.adapter.mapped(call).run([x, w, x], buffers)
    assert_close(dw, np.full((5, 3), 2 * 0.5**3 * np.cos(0.5)))
    assert len(interpreted_gpu.launches) == 1


def test_vmap_keeps_each_examples_own_index():
    op = elementwise_kernel("T x", "T y", "y = x * i")
    assert_close(jax.jit(jax.vmap(op))(jnp.ones((2, 3))), [[0, 1, 2]] * 2)
    assert_close(torch.vmap(op)(torch.ones(2, 3)), [[0, 1, 2]] * 2)


def test_shards_need_no_gather_unless_the_index_is_used():
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    values, w = np.linspace(0, 1, 24).reshape(8, 3), np.arange(3.0)
    x = jax.device_put(values, jax.NamedSharding(mesh, jax.P("rows")))
    gradient = jax.jit(jax.grad(lambda x, w: wave(x, w).sum(), (0, 1)))
    assert "all-gather" not in gradient.lower(x, w).compile().as_text()
    assert_close(gradient(x, w)[1], (values**2 * np.cos(w * values)).sum(0))
    ramp = elementwise_kernel("T x", "T y", "y = x + i")
    assert_close(jax.jit(ramp)(x), values + np.arange(24).reshape(8, 3))


def test_torch_compile_with_dynamic_shapes():
    compiled = torch.compile(
        lambda x, w: wave(x, w) + wave(x, 2), backend="aot_eager", dynamic=True
    )
    for rows in 3, 5:
        x, w = random(rows, 4), random(4)
        assert_close(compiled(x, w), native_wave(x, w) + native_wave(x, 2))


def test_a_pullback_by_hand_replaces_the_derived_one():
    op = elementwise_kernel("T x", "T y", "y = rint(x)")
    op.pullback(lambda x, out: out.grad * x.value.size)
    assert_close(
        torch.vmap(torch.func.grad(lambda x: op(x).sum()))(random(2, 3)), np.full((2, 3), 3)
    )


def test_a_name_stays_text():
    name = 'a"b\n#error */ $(x)'
    ops = [elementwise_kernel("T x", "T y", f"y = {n} * x", name) for n in (2, 3)]
    assert [(op.name, op(np.ones(1))[0]) for op in ops] == [(name, 2), (name, 3)]


@pytest.mark.parametrize(
    "inputs, message",
    [
        ("T x,", "the parameter '' in in_params"),
        ("T x y", "'T x y' in in_params is not of the form"),
        ("T x); evil(", r"'T x\); evil\('"),
        ("real x", "'real x' in in_params has the type 'real'"),
        ("T i", "'T i'.* Rename it"),
        ("T y", "two parameters are named 'y'"),
        (None, "in_params is None"),
    ],
)
def test_bad_parameters(inputs, message):
    with pytest.raises(RuleError, match=f"bad: .*{message}"):
        elementwise_kernel(inputs, "T y", "y = 1", "bad")


X = np.ones(3)


@pytest.mark.parametrize(
    "strings, args, keywords, message",
    [
        (
            "T x, T w | T y",
            (X, X.astype("f")),
            {},
            r"'T w' is float32\[3\], but must be float64, as T",
        ),
        ("float32 x | T y", (X,), {}, "no input settles the type of 'T y'"),
        ("float32 x | float32 y", (X,), {}, "'float32 x' is float64"),
        (
            "T x, T w | T y",
            (X, np.ones(2)),
            {},
            r"do not broadcast: 'T x' is \[3\], 'T w' is \[2\]",
        ),
        ("T x, int8 n | T y", (X, 200), {}, "'int8 n' must be a number that fits int8, not 200"),
        ("T x, int32 n | T y", (X, 2.5), {}, "fits int32, not 2.5"),
        ("T x, T w | T y", (X, 1j), {}, "fits float64, not 1j"),
        ("T x, T w | T y", (X, None), {}, "'T w' is None"),
        ("raw T x | T y", (X,), {}, "all arrays are raw. Pass size="),
        ("T x | T y", (X,), {"size": 3}, "only for a kernel whose arrays are all raw"),
        ("T x | raw T y", (X,), {}, "nothing gives the shape of 'raw T y'"),
        ("T x | T y", (X, X), {}, "got 2 inputs"),
    ],
)
def test_bad_calls(strings, args, keywords, message):
    with pytest.raises(ArgumentError, match=f"bad: .*{message}"):
        elementwise_kernel(*strings.split("|"), "", "bad")(*args, **keywords)


def test_errors_quote_the_users_line():
    with pytest.raises(CompileError, match=r"(?s)bad: .*operation:2.*y = sine\(x\)"):
        elementwise_kernel("T x", "T y", "y = 0;\ny = sine(x)", "bad")(X)
    with pytest.raises(CompileError, match=r"(?s)preamble:1.*return v \+;"):
        elementwise_kernel("T x", "T y", "y = f(x)", preamble="T f(T v) { return v +; }")(X)
    bits = elementwise_kernel("T x", "T y", "y = __longlong_as_double(__double_as_longlong(x) + 1)")
    with pytest.raises(adbridge.NoRuleError, match="operation:1"):
        bits.vjp_op(X, X)
