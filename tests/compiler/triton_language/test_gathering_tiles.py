"""On a GPU, one program collects the terms that many would add to a tile of a gradient."""

import operator
import sys

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

import interpreted_gpu
import stand_in_driver
from adbridge import Spec
from adbridge.compiler._abi.indices import Node
from adbridge.compiler._runtime import storage
from adbridge.compiler._runtime.program_numbers import ProgramNumbers, Undefined
from cuda_ops import plan_of
from frameworks import HAS_GPU, assert_close
from fuzzing import orders
from triton_kernels import op_from

pytestmark = pytest.mark.not_mirrored("they are a GPU's launches already")
slow = pytest.mark.slow


def form_of(op, *inputs):
    """The parts that are launched, and the number of gradients that still take atomics."""
    planned = plan_of(op, *inputs)
    module = vars(sys.modules[planned.function.jit.fn.__module__])
    sums = (x.src for name, x in module.items() if name.startswith("adjoint_"))
    return [x.numbers[3] for x in planned.parts], sum("atomic_add" in text for text in sums)


def normal(*shapes):
    return [np.random.default_rng(at).normal(size=shape) for at, shape in enumerate(shapes)]


def agrees(op, reference, inputs, cupy):
    y, pull = torch.func.vjp(reference, *map(torch.tensor, inputs))
    found = op.vjp_op(*map(cupy.array, (*inputs, y.cos().numpy())))
    assert_close(tuple(x.get() for x in found), pull(y.cos()), 1e-9)


@triton.jit
def layer(x, w, bias, y, m, n, k, BAND: tl.constexpr, IS_LINEAR: tl.constexpr):
    """The programs go down bands of rows, so that neighbours share tiles in the cache."""
    across, number, tile = tl.cdiv(n, 16), tl.program_id(0), tl.arange(0, 16)
    top = number // (BAND * across) * BAND
    height, within = min(tl.cdiv(m, 16) - top, BAND), number % (BAND * across)
    rows, columns = (
        (top + (within if IS_LINEAR else number) % height) * 16 + tile,
        within // height * 16 + tile,
    )
    left, right = x + rows[:, None] % m * k + tile, w + tile[:, None] * n + columns % n
    total = tl.zeros((16, 16), tl.float64)
    for done in range(0, k, 16):
        inside = tile < k - done
        total += tl.dot(tl.load(left, inside[None, :], 0), tl.load(right, inside[:, None], 0))
        left, right = left + 16, right + 16 * n
    total += tl.load(bias + columns, columns < n)
    total = total if IS_LINEAR else tl.sin(total)
    tl.store(y + rows[:, None] * n + columns, total, (rows[:, None] < m) & (columns < n))


def layer_op(band=2, is_linear=True):
    return op_from(
        layer,
        inputs=("x", "w", "bias"),
        out=lambda x, w, _: Spec((x.shape[0], w.shape[1]), x.dtype),
        values=lambda x, w, _: (
            dict(zip("mkn", (x.shape[0], *w.shape), strict=True))
            | {"BAND": band, "IS_LINEAR": is_linear}
        ),
        grid=lambda x, w, _: triton.cdiv(x.shape[0], 16) * triton.cdiv(w.shape[1], 16),
    )


@slow
@pytest.mark.parametrize(
    ("m", "n", "k", "is_linear", "parts", "atomics"),
    [
        (64, 64, 64, True, [0, 1, 2], 1),
        (64, 64, 70, False, [0, 1, 2], 1),
        pytest.param(60, 55, 64, True, [0, 1, 2], 3, id="tiles that wrap around"),
        pytest.param(80, 64, 64, True, [], 3, id="a lower last band"),
        pytest.param(256, 16, 16, True, [0, 1], 2, id="too few tiles, so several programs each"),
    ],
)
def test_a_dense_layer(m, n, k, is_linear, parts, atomics, cupy):
    """The bias keeps its atomics, as each program has only a row of terms for it."""
    op, inputs = layer_op(is_linear=is_linear), normal((m, k), (k, n), n)
    last = (lambda y: y) if is_linear else torch.sin
    agrees(op, lambda x, w, bias: last(x @ w + bias), inputs, cupy)
    assert form_of(op, *inputs) == (parts, atomics)


@slow
def test_a_zero_cotangent_hides_a_nan(cupy):
    x, w, g = np.ones((3, 64, 64))
    x[0, 0], x[1, 1], g[0] = np.nan, np.inf, 0
    expected = np.full((64, 64), 63.0)
    expected[1] = np.inf
    found = layer_op().vjp_op(*map(cupy.array, (x, w, np.ones(64), g)))[1].get()
    np.testing.assert_array_equal(found, expected)


@slow
def test_what_would_not_fit_in_the_budget_is_not_saved(stand_in, monkeypatch):
    op, inputs = (
        layer_op(is_linear=False),
        [Spec(x, np.float64) for x in ((512, 512),) * 2 + (512,)],
    )
    assert plan_of(op, *inputs).most_stored
    monkeypatch.setenv(storage.BUDGET_VARIABLE, "1")
    assert not plan_of(op, *inputs).parts


@slow
@pytest.mark.skipif(HAS_GPU, reason="it would replace the real driver")
def test_under_xla_with_one_gradient(stand_in, monkeypatch):
    stand_in_driver.install(monkeypatch)
    op, (x, w, bias) = layer_op(is_linear=False), normal((64, 64), (64, 64), 64)
    found = jax.jit(jax.grad(lambda w: op(x, w, bias).sum()))(w)
    assert_close(found, x.T @ np.cos(x @ w + bias), 1e-9)
    assert [x.grid[0] for x in interpreted_gpu.launches[-2:]] == [16, 16]


@triton.jit
def attention(q, k, v, y, n, IS_CAUSAL: tl.constexpr):
    own, tile = tl.program_id(0) * 16, tl.arange(0, 16)
    at = (tl.program_id(1) * n + tile[:, None]) * 16 + tile
    query = tl.load(q + own * 16 + at)
    top, norm = tl.full((16,), -float("inf"), query.dtype), tl.full((16,), 1, query.dtype)
    total = tl.zeros((16, 16), query.dtype)
    for start in range(0, own + 16 if IS_CAUSAL else n, 16):
        scores = tl.dot(query, tl.trans(tl.load(k + start * 16 + at))) * 0.25
        if IS_CAUSAL:
            scores = tl.where(own + tile[:, None] >= start + tile, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * shrink[:, None] + tl.dot(weights, tl.load(v + start * 16 + at))
        norm, top = norm * shrink + tl.sum(weights, 1), higher
    tl.store(y + own * 16 + at, total / norm[:, None])


@slow
@pytest.mark.parametrize("is_causal", [False, True])
def test_attentions_keys_and_values(is_causal, cupy):
    values = {"n": 64, "IS_CAUSAL": is_causal}
    op, inputs = (
        op_from(attention, inputs=[*"qkv"], values=values, grid=(4, 2)),
        normal(*[(2, 64, 16)] * 3),
    )
    agrees(op, lambda *x: F.scaled_dot_product_attention(*x, is_causal=is_causal), inputs, cupy)
    assert form_of(op, *inputs) == ([0, 1], 2 * is_causal)
    assert plan_of(op, *inputs).most_stored == 3 * 16 * 8, "three numbers for each query"


@triton.jit
def product(a, b, y):
    tile = tl.arange(0, 16)
    rows, columns = tl.program_id(0) * 16 + tile[:, None], tl.program_id(1) * 16 + tile
    total = tl.zeros((16, 16), tl.float32)
    for k in range(0, 64, 16):
        left = tl.load(a + rows * 64 + k + tile)
        total = tl.dot(left, tl.load(b + (k + tile[:, None]) * 64 + columns), total)
    tl.store(y + rows * 64 + columns, total)


@slow
def test_what_triton_compiles_has_tensor_cores_and_no_atomics(cupy, monkeypatch):
    """Small integers are exact in float16. The interpreter has the tensor cores of the A100."""
    monkeypatch.setattr(interpreted_gpu.Module, "triton", "PTX")
    monkeypatch.setattr(interpreted_gpu.Device, "compute_capability", "80")
    a, b, g = np.random.default_rng(0).integers(-2, 3, (3, 64, 64)).astype(np.float16)
    op = op_from(product, inputs=("a", "b"), grid=(4, 4), num_warps=1)
    found = op.vjp_op(*map(cupy.array, (a, b, g)))
    np.testing.assert_array_equal([x.get() for x in found], [g @ b.T, a.T @ g])
    text = plan_of(op, a, b).compiled().ptx
    assert b".f16.f16" in text
    assert b"atom." not in text


@slow
def test_random_orders_of_tiles(cupy):
    forms = [orders.check(seed, cupy) for seed in range(12)]
    assert set().union(*forms) == {"gathered", "saving", "stored"}


def towards_zero(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


IN_PYTHON = {name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "eq", "ne")}
IN_PYTHON |= {"and": operator.and_, "or": operator.or_, "usub.sat": lambda a, b: max(a - b, 0)}
IN_PYTHON |= {"shl": operator.lshift, "lshr": operator.rshift, "ashr": operator.rshift}
for sign in "su":
    IN_PYTHON |= {sign + name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")}
    IN_PYTHON |= {f"{sign}min": min, f"{sign}max": max, f"{sign}div": towards_zero}
    IN_PYTHON[f"{sign}rem"] = lambda a, b: a - towards_zero(a, b) * b
NUMBERS = st.integers(-70, 70) | st.integers(-(2**63), 2**63 - 1)


@pytest.mark.parametrize("name", [*IN_PYTHON, "sext", "zext"])
@given(bits=st.sampled_from([8, 32, 64]), a=NUMBERS, b=NUMBERS)
def test_integers_wrap_around_as_in_llvm(name, bits, a, b):
    nodes = [Node("constant", bits, number=a), Node("scalar", bits, number=0)]
    is_cast, is_shift = name.endswith("ext"), "sh" in name
    nodes.append(Node(name, 64, (0,)) if is_cast else Node(name, bits, (0, 1)))
    values, amount = ProgramNumbers(nodes, (1, 1, 1), [np.int64(b)]), b % 2**bits
    least = -(2 ** (bits - 1)) if name[0] == "s" or name == "ashr" else 0
    a, b = ((x - least) % 2**bits + least for x in (a, b))
    if (is_shift and amount >= bits) or (name[1:] in ("div", "rem") and not b):
        with pytest.raises(Undefined):
            values.of(2)
    else:
        expected = a % 2**64 if is_cast else IN_PYTHON[name](a, b) % 2**bits
        assert values.of(2).tolist() == [expected]
