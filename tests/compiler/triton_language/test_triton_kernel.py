"""`triton_kernel` and the launcher: arguments, decorators, hand-written backwards and errors."""

import inspect

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import adbridge
from adbridge import ArgumentError, CompileError, NoRuleError, RuleError, Spec, tape
from forcing import as_if_large
from frameworks import assert_close, python
from referee import agrees, random
from triton_kernels import op_from, softmax

pytestmark = pytest.mark.slow
X = np.linspace(0.5, 4, 8)
PULLBACK = ["value", "pullback"]


def softmax_op(**options):
    return adbridge.triton_kernel(
        softmax,
        inputs=("x",),
        outputs=("y",),
        out=lambda x: x,
        values=lambda x: {"n": x.shape[1], "BLOCK": triton.next_power_of_2(x.shape[1])},
        grid=lambda x: (x.shape[0],),
        **options,
    )


def test_in_each_framework(fw):
    x, g = np.arange(6.0).reshape(2, 3) ** 2 / 9, np.eye(2, 3)
    y, pull = fw.vjp(softmax_op(), fw.array(x))
    assert_close(y, p := np.exp(x) / np.exp(x).sum(1, keepdims=True))
    assert_close(pull(fw.array(g))[0], p * (g - (p * g).sum(1, keepdims=True)))


@pytest.mark.not_mirrored("only the CPU's code differs")
def test_a_large_launch_runs_in_lanes():
    op, x = softmax_op(), random(3, 250, dtype=torch.float32)
    with as_if_large():
        agrees(op, lambda x: x.softmax(1), x, only=PULLBACK)
        assert adbridge.explain(op, x).count("32 threads at a time") == 3


@triton.autotune([triton.Config({"BLOCK": n}, num_warps=2) for n in (4, 8)], key=["n"])
@triton.heuristics({"HAS_BIAS": lambda args: args["bias"] is not None})
@triton.jit
def tuned(x, bias, y, n, gain, step, BLOCK: tl.constexpr, HAS_BIAS: tl.constexpr, power=2):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + at * step, mask=at < n).to(tl.float32)
    if HAS_BIAS:
        v += tl.load(bias + at, mask=at < n)
    tl.store(y + at, gain * power * v * v + BLOCK, mask=at < n)


def tuned_op(**options):
    return op_from(
        tuned,
        inputs=("x", "bias"),
        values=lambda x, bias: {"n": x.size, "step": 1},
        grid=lambda x, bias, BLOCK: triton.cdiv(x.size, BLOCK),
        **options,
    )


def test_configurations_heuristics_keywords_and_absent_arrays():
    assert_close(tuned_op()(X, X, gain=0.5), 4 * X**2 + 4, 1e-6)
    assert_close(tuned_op(config=1)(X, None, gain=0.5, power=4), 2 * X**2 + 8, 1e-6)
    own = tuned_op(config=triton.Config({"BLOCK": 2}))
    assert_close(tape.grad(lambda x: own(x, None, gain=3.0).sum())(X), 12 * X, 1e-6)
    assert_close(own(X, None, gain=1, BLOCK=16), 2 * X**2 + 16, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_floats(dtype, device):
    x, bias = random(8, dtype=dtype), random(8, dtype=dtype, seed=1)
    agrees(tuned_op(), lambda x, b: (x + b) ** 2 + 4, x, bias, gain=0.5, device=device)


@triton.jit
def update(state, new, int, size):
    """Two of its names are C++ keywords."""
    at = tl.arange(0, 8)
    v = tl.load(state + at) * tl.load(new + tl.load(int + at))
    tl.store(state + at, v)
    tl.store(size, tl.sum(v))


def test_inout_nondiff_and_saved():
    op = adbridge.triton_kernel(
        update,
        inputs=("state", "new", "int"),
        outputs=("state", "size"),
        inout="state",
        nondiff="new",
        out=lambda state, *_: state,
        saved=lambda state, *_: Spec((), state.dtype),
        grid=1,
    )
    state, at = X.copy(), np.arange(8)[::-1]
    y, pull = tape.vjp(lambda state, new: op(state, new, at), state, X)
    assert_close(y, X * X[::-1])
    assert_close(np.stack(pull(X)), [X * X[::-1], 0 * X])
    assert_close(state, X)


@triton.jit
def scale(x, w, y):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(y + at, tl.load(x + at) * tl.load(w + tl.arange(0, 64)))


@triton.jit
def scale_backward(x, w, g, dx, dw, lock, BLOCK: tl.constexpr):
    """Programs take turns at `dw`."""
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * BLOCK + columns
    tl.store(dx + at, tl.load(g + at) * tl.load(w + columns))
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(dw + columns, tl.load(dw + columns) + tl.load(g + at) * tl.load(x + at))
    tl.atomic_xchg(lock, 0)


def test_a_hand_written_backward(device):
    op = op_from(scale, inputs=("x", "w"), grid=lambda x, w: x.shape[0])
    backward = adbridge.kernel(scale_backward)

    @op.pullback
    def _(x, w, out):
        lock = adbridge.namespace(x).zeros(1, np.int32)
        arrays = x.value, w.value, out.grad, x.grad, w.grad, lock
        backward(*arrays, BLOCK=64, grid=lambda meta: (x.value.size // meta["BLOCK"],), num_warps=2)

    agrees(op, torch.mul, random(3000, 64), random(64, seed=1), only=PULLBACK, device=device)
    given = *[np.ones(64)] * 3, np.ones(64), np.ones(64), np.zeros(1, np.int32)
    assert adbridge.compiler.warm(backward, *given, BLOCK=64, arch="sm_90")[0][:4] == b"\x7fELF"


@triton.jit
def twice(x, y, z):
    at = tl.arange(0, 8)
    v = tl.load(x + at)
    tl.store(y + at, 2 * v)
    tl.store(z + at, v)


def test_a_launch_in_place_loads_before_it_stores():
    x, z = X.copy(), np.zeros(8)
    adbridge.kernel(twice)(x, x, z, grid=(1,))
    assert_close(np.stack([x, z]), [2 * X, X])


@triton.jit
def faulty(x, y, HOW: tl.constexpr):
    at = tl.arange(0, 8)
    v = tl.load(x + at + (HOW == "bounds"))
    if HOW == "assembly":
        v = tl.inline_asm_elementwise("mov.b64 $0, $1;", "=d,d", [v], tl.float64, True, 1)
    if HOW == "address":
        v += x.to(tl.int64)
    if HOW == "shapes":
        v += tl.arange(0, 4)
    if HOW == "bits":
        v = (v.to(tl.int64, bitcast=True) + 1).to(tl.float64, bitcast=True)
    if HOW == "input":
        tl.store(x, 0.0)
    tl.store(y + at, v)


def line_of(words):
    lines, first = inspect.getsourcelines(faulty.fn)
    return f"test_triton_kernel.py:{first + next(i for i, x in enumerate(lines) if words in x)}"


@pytest.mark.parametrize(
    "how, kind, message",
    [
        ("assembly", CompileError, f"{line_of('inline_asm')}: inline assembly is not supported"),
        ("address", CompileError, f"{line_of('x.to(tl')}: a cast between pointers and integers"),
        ("shapes", CompileError, r"(?s)Triton cannot compile.*v \+= tl.arange\(0, 4\)"),
        ("bits", NoRuleError, line_of("bitcast")),
        ("input", RuleError, "writes to the input 'x'"),
        ("bounds", adbridge.OutOfBoundsError, "index 8 of 'x'"),
        (None, ArgumentError, "'HOW' is missing"),
    ],
)
def test_faults_are_named(how, kind, message):
    x, op = X.copy(), op_from(faulty, checked=how == "bounds")
    with pytest.raises(kind, match=message):
        tape.grad(lambda x: op(x, HOW=how).sum())(x)
    assert_close(x, X)


def test_bad_options_and_arguments():
    for options, message in [
        ({"inputs": "z"}, r"inputs= names \['z'\]; choose from"),
        ({"outputs": ("x", "y")}, r"inout= must name .*\['x'\]"),
        ({"config": 3}, "config=3 is neither"),
    ]:
        with pytest.raises(RuleError, match=message):
            op_from(faulty, **options)
    with pytest.raises(RuleError, match=r"is not a @triton\.jit function"):
        op_from(faulty.fn)
    with pytest.raises(ArgumentError, match="'gain' cannot be 'high'"):
        tuned_op()(X, X, gain="high")
    with pytest.raises(ArgumentError, match=r"'x' cannot be complex128\[8\]"):
        tuned_op()(X + 0j, X, gain=1)
    with pytest.raises(ArgumentError, match="num_warps=3 must be"):
        tuned_op(num_warps=3)(X, X, gain=1)


def test_compiling_needs_no_pytorch(tmp_path):
    (tmp_path / "alone.py").write_text("""
import sys
sys.modules["torch"] = None
import adbridge, numpy, triton, triton.language as tl

@triton.jit
def square(x, y):
    tl.store(y, tl.load(x) * tl.load(x))

op = adbridge.triton_kernel(square, inputs="x", outputs="y", out=lambda x: x, grid=1)
print(adbridge.tape.grad(op)(numpy.array(3.0)))
""")
    assert python(tmp_path / "alone.py").stdout.strip() == "6.0"
