"""What Triton's own launcher does around a kernel, and what its callers pass."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import adbridge
from adbridge import ArgumentError, RuleError, Spec
from frameworks import assert_close
from triton_kernels import op_from

pytestmark = pytest.mark.slow


@triton.jit
def accumulate(x, y, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.atomic_add(y + at, tl.load(x + at, at < n), at < n)


def with_hook(hook):
    return triton.autotune([triton.Config({"BLOCK": 4}, pre_hook=hook)], key=[])(accumulate)


def test_a_pre_hook_runs_before_each_launch():
    x, y = np.ones(4), np.full(4, 7.0)
    launch = adbridge.kernel(with_hook(lambda given: given["y"].zero_()))
    for _ in range(2):
        launch(x, y, 4, grid=(1,))
        assert_close(y, x)


def test_an_ops_pre_hook_may_only_zero_an_output():
    assert_close(op_from(with_hook(lambda given: given["y"].zero_()))(np.ones(4), n=4), np.ones(4))
    with pytest.raises(RuleError, match=r"pre_hook changes 'y'.*inout="):
        op_from(with_hook(lambda given: given["y"].fill_(1)))(np.ones(4), n=4)


def test_a_pruned_configuration_is_not_chosen():
    def prune(configs, named, **more):
        return [c for c in configs if c.kwargs["BLOCK"] >= (named | more)["n"]]

    configs = [triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})]
    tuned = triton.autotune(configs, ["n"], prune_configs_by={"early_config_prune": prune})
    op = op_from(tuned(accumulate), values=lambda x: {"n": x.size})
    assert_close(op(np.ones(8)), np.ones(8))
    with pytest.raises(ArgumentError, match="leaves no configuration"):
        op(np.ones(9))


def test_a_heuristic_sees_tensors():
    def block(given):
        x = given["x"]
        return x.numel() if x.dtype == torch.float32 and x.element_size() == x.stride(0) * 4 else 1

    op = op_from(triton.heuristics({"BLOCK": block})(accumulate))
    assert_close(op(np.ones(4, "f"), n=4), np.ones(4))


@triton.jit
def narrow(x, y):
    at = tl.arange(0, 4)
    tl.store(y + at, tl.load(x + at).to(y.dtype.element_ty))


@pytest.mark.parametrize(
    ("dtype", "expected"), [("int8", [44, -1, 0, -3]), ("int16", [300, 32767, -32768, -3])]
)
def test_a_narrow_cast_saturates_at_16_bits(dtype, expected):
    op = op_from(narrow, out=lambda x: Spec(4, dtype))
    assert list(op(np.float32([300, 1e6, -1e6, -3.5]))) == expected


@triton.jit
def exchange(x):
    tl.store(x + 1, tl.atomic_xchg(x, 5.0))


def test_a_float_is_exchanged_atomically():
    adbridge.kernel(exchange)(x := np.ones(2, "f"), grid=(1,))
    assert list(x) == [5, 1]


@triton.jit
def copy(x, y, a, b, N: tl.constexpr):
    i, j = tl.program_id(0), tl.arange(0, N)
    tl.store(y + i * N + j, tl.load(x + i * a + j * b))


VIEWS = {
    "transposed": torch.arange(8.0).view(4, 2).T,
    "every other column": torch.arange(16.0).view(2, 8)[:, ::2],
    "the first columns": torch.arange(16.0).view(2, 8)[:, :4],
    "expanded": torch.arange(4.0).expand(2, 4),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_copy_is_never_read_with_the_strides_of_its_view(name):
    x = VIEWS[name]
    with pytest.raises(ArgumentError, match=r"'x' is a view.*x\.stride\(\)"):
        op_from(copy, grid=2)(x, a=x.stride(0), b=x.stride(1), N=4)
    op = op_from(copy, grid=2, values=lambda x: {"a": x.stride(0), "b": x.stride(1), "N": 4})
    assert_close(op(x), x)
    assert_close(op_from(copy, grid=2)(x, a=4, b=1, N=4), x)
