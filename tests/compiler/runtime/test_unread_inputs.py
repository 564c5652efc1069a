"""An op saves only the inputs that the wanted derivatives read. PyTorch's ops are the referee."""

import gc
import itertools
import weakref

import jax
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import adbridge
from frameworks import Jax, Tape, Torch, assert_close, host
from referee import random

pytestmark = [pytest.mark.slow]
N = 1024
ARRAYS = [random(N, seed=seed).abs() + 0.5 for seed in range(3)]
SEED = random(N, seed=3)
KERNEL = """__global__ void k(const double* a, const double* b, const double* c, double* y) {
  const int t = threadIdx.x, i = blockIdx.x * 32 + t;
  %s;
}"""


def rolled(x):
    return x.view(-1, 32).roll(-1, 1).flatten()


CASES = {
    "linear": (
        "y[i] = 2 * a[i] - b[i] + c[i] / 3",
        lambda a, b, c: 2 * a - b + c / 3,
        ["", "", ""],
    ),
    "a product": ("y[i] = a[i] * c[i] + b[i]", lambda a, b, c: a * c + b, ["c", "", "a"]),
    "a quotient": ("y[i] = a[i] / b[i] + c[i]", lambda a, b, c: a / b + c, ["b", "ab", ""]),
    "a square": (
        "y[i] = (a[i] + b[i]) * a[i] - c[i]",
        lambda a, b, c: (a + b) * a - c,
        ["ab", "a", ""],
    ),
    "a branch": (
        "y[i] = c[i] > 1 ? a[i] : -b[i]",
        lambda a, b, c: torch.where(c > 1, a, -b) + 0 * c,
        ["c"] * 3,
    ),
    "a function": (
        "y[i] = sin(a[i]) * b[i] + c[i]",
        lambda a, b, c: a.sin() * b + c,
        ["ab", "a", "a"],
    ),
    "an index": (
        "y[i] = a[int(c[i] * 100)] + b[i]",
        lambda a, b, c: a[(c * 100).long()] + b + 0 * c,
        ["c"] * 3,
    ),
    "shared memory": (
        "__shared__ double s[32]; s[t] = a[i]; __syncthreads();"
        "y[i] = s[(t + 1) % 32] * b[i] + c[i]",
        lambda a, b, c: rolled(a) * b + c,
        ["b", "a", ""],
    ),
    "a shuffle": (
        "y[i] = __shfl_sync(~0u, a[i], (t + 1) % 32) * b[i] + c[i]",
        lambda a, b, c: rolled(a) * b + c,
        ["b", "a", ""],
    ),
    "a sign that is taken off and put back": (
        "y[i] = copysign(fabs(a[i]), a[i]) + b[i] + c[i]",
        lambda a, b, c: a + b + c,
        ["a"] * 3,
    ),
    "an output that is read back": (
        "atomicAdd(&y[i], a[i]); y[i] *= b[i]; y[i] += c[i]",
        lambda a, b, c: a * b + c,
        ["b", "abc", "b"],  # the analysis ignores the order of stores
    ),
    "a recurrence": (
        "double s = a[i]; for (int j = 0; j < i % 3; j++) s = s * b[i] + 1; y[i] = s + c[i]",
        lambda a, b, c: (
            torch.stack([a, a * b + 1, (a * b + 1) * b + 1])[torch.arange(N) % 3, torch.arange(N)]
            + c
        ),
        ["b", "ab", ""],
    ),
}
"""The kernel, its reference, and what the gradient of each input may read."""


def op_for(case):
    return adbridge.cuda_kernel(
        KERNEL % CASES[case][0], "k", out=lambda a, *_: a, grid=32, block=32
    )


@pytest.fixture(scope="module")
def product():
    return op_for("a product")


def with_gradients(active):
    return [x.clone().requires_grad_(on) for x, on in zip(ARRAYS, active, strict=True)]


def saved_names(y, given):
    pairs = zip("abc", given, y.grad_fn.saved_tensors, strict=False)
    return {name for name, x, saved in pairs if saved.data_ptr() == x.data_ptr()}


@pytest.mark.not_mirrored("the launches are those of other tests")
@pytest.mark.parametrize("case", CASES)
def test_each_gradient_is_right_and_has_only_what_it_reads(case):
    op, (_, reference, reads) = op_for(case), CASES[case]
    for active in [*itertools.product([True, False], repeat=3)][:-1] * 2:  # the second is quick
        given = with_gradients(active)
        y, wanted = op(*given), [x for x in given if x.requires_grad]
        assert saved_names(y, given) <= {*"".join(itertools.compress(reads, active))}
        expected = torch.autograd.grad(reference(*given), wanted, SEED)
        assert_close(torch.autograd.grad(y, wanted, SEED), expected)


@pytest.mark.parametrize("test", ["v == 1", "v >= 1 & v <= 1"])
@pytest.mark.parametrize("way", ["op", "launch", "launch in place"])
def test_a_factor_that_changes_no_value_still_has_its_slope(way, test):
    source = KERNEL % f"const double v = b[i]; y[i] = a[i] * ({test} ? v * 2 : 2) + c[i]"
    a, b, c = ARRAYS[0], (torch.arange(N) % 3).double().requires_grad_(), ARRAYS[2]
    if way == "launch in place":
        source = source.replace("b[i]", "y[i]")
    if way == "op":
        y = adbridge.cuda_kernel(source, "k", out=lambda a, *_: a, grid=32, block=32)(a, b, c)
    else:
        y = torch.zeros_like(a) if way == "launch" else b.clone()
        adbridge.kernel(source, "k")(a, b, c, y, grid=32, block=32)
    assert_close(torch.autograd.grad(y, b, SEED)[0], 2 * a * SEED * (b == 1))


@pytest.mark.parametrize("kind", [Torch, Jax, Tape])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_field_is_freed_in_each_framework(kind, is_mapped, product):
    framework, fields = kind("cpu"), []
    a, b, c = framework.arrays(*(x.numpy() for x in ARRAYS))

    def f(a):
        field = a[None] * 2 if is_mapped else a * 2
        fields.append(weakref.ref(framework.memory_owner(field)))
        return (framework.vmap(product, (0, None, None)) if is_mapped else product)(
            field, b, c
        ).sum()

    pull = framework.vjp(f, a)[1]
    gc.collect()
    assert fields[0]() is None
    assert_close(pull(framework.array(1.0))[0], 2 * ARRAYS[2])


def test_xla_keeps_no_field_for_each_step(product):
    def loss(a, c):
        return jax.lax.scan(lambda u, _: (product(u, u, c), None), a, length=100)[0].sum()

    a, c = ARRAYS[0].numpy(), ARRAYS[2].numpy() / 100
    sizes = [
        jax.jit(jax.grad(loss, at)).lower(a, c).compile().memory_analysis().temp_size_in_bytes
        for at in (0, 1)
    ]
    assert sizes[0] < 10 * a.nbytes < 100 * a.nbytes <= sizes[1]
    assert_close(jax.jit(jax.grad(loss))(a, c), (1 + c) ** 100)


@pytest.mark.parametrize("kind", [Torch, Jax, Tape])
def test_an_outer_derivative_may_be_by_another_input(kind, product):
    framework = kind("cpu")
    a, b, c = framework.arrays(*(x.numpy() for x in ARRAYS))

    def slope(c):
        return framework.grad(lambda a: (product(a, b, c) ** 2).sum())(a).sum()

    assert_close(framework.grad(slope)(c), 4 * ARRAYS[0] * ARRAYS[2] + 2 * ARRAYS[1])


def test_a_second_derivative_in_eager_pytorch(product):
    a, b, c = with_gradients([True] * 3)
    (slope,) = torch.autograd.grad(product(a, b, c).square().sum(), a, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), (b, c)), (2 * c, 4 * a * c + 2 * b))


@pytest.mark.parametrize("kind", [Torch, Jax, Tape])
def test_a_rule_that_comes_too_late_is_refused(kind):
    framework, op = kind("cpu"), op_for("linear")
    pulls = [framework.vjp(op, *framework.arrays(*host(ARRAYS)))[1] for _ in range(3)]
    op.pullback(lambda a, b, c, out: (a.value, b.value, c.value))
    for pull in pulls:
        with pytest.raises(adbridge.RuleError, match="attached after this call"):
            pull(framework.array(host(SEED)))
    assert_close(
        framework.vjp(op, *framework.arrays(*host(ARRAYS)))[1](framework.array(host(SEED))),
        (*ARRAYS,),
    )


def test_a_triton_kernel():
    @triton.jit
    def scaled(a, b, c, y):
        at = tl.program_id(0) * 128 + tl.arange(0, 128)
        tl.store(y + at, tl.load(a + at) * tl.load(c + at) + tl.sum(tl.load(b + at)))

    op = adbridge.triton_kernel(
        scaled, inputs=(*"abc",), outputs=("y",), out=lambda a, *_: a, grid=8
    )
    y = op(*(given := with_gradients([True, True, False])))
    assert saved_names(y, given) == {"c"}
    sums = SEED.view(8, 128).sum(1).repeat_interleave(128)
    assert_close(torch.autograd.grad(y, given[:2], SEED), (SEED * ARRAYS[2], sums))


def test_explain_says_what_each_gradient_does_without(product):
    text = adbridge.explain(product, *map(np.asarray, ARRAYS))
    assert "the gradient of 'a' does not need: 'a', 'b'\n" in text
    assert "the gradient of 'c' does not need: 'b', 'c'\n" in text
