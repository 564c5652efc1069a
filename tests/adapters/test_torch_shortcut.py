"""A call that comes again takes a shortcut. It must give what the usual way gives, errors too."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import adbridge
from adbridge import ArgumentError, NoRuleError, RuleError
from cuda_ops import op_from
from frameworks import assert_close
from styles import STYLES, ramp

X = torch.linspace(0.5, 4, 8, dtype=torch.float64)


def leaf(x=X):
    return x.clone().requires_grad_()


def python_cube():
    op = adbridge.op(out=lambda x: x)(lambda x: x**3)
    op.pullback(lambda x, out: 3 * x.value**2 * out.grad)
    op.pushforward(lambda x, out: 3 * x.value**2 * x.tangent)
    op.vjp_op.pullback(
        lambda x, g, out: (6 * x.value * g.value * out.grad, 3 * x.value**2 * out.grad)
    )
    return op


def compiled_cube():
    return op_from("""template <class T> __global__ void k(const T* x, T* y) {
      const T v = x[threadIdx.x]; y[threadIdx.x] = v * v * v;
    }""")


def repeat(f):
    for _ in range(3):
        f(X)
        (y := f(leaf())).backward(X)
    assert y.grad_fn._forward_cls.__module__.endswith("_shortcut")
    return f


@pytest.fixture(params=[python_cube, compiled_cube])
def cube(request):
    return repeat(request.param())


@pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)
@pytest.mark.parametrize("active", [(True, True), (False, True), (True, False)])
def test_every_style_of_rule(style, active):
    index = torch.tensor([2, 0, 2])
    for seed in range(4):
        given = [*map(torch.tensor, style.values(seed))]
        wanted = [x.requires_grad_() for x, flag in zip(given, active, strict=True) if flag]
        found, expected = style.bridged(*given, index), style.native(*given, index)
        assert_close(found, expected)
        g = expected.detach().cos()
        for a, b in zip(
            *(torch.autograd.grad(y, wanted, g) for y in (found, expected)), strict=True
        ):
            assert_close(a, b)


def odd_tensors():
    misaligned = np.frombuffer(bytearray(65), np.float64, offset=1)
    misaligned[:] = X
    yield from (X.repeat_interleave(2)[::2], X[:1].expand(8), (1j * X).conj().imag)
    yield from (torch._neg_view(X), torch._efficientzerotensor(8, dtype=X.dtype))
    yield from (torch.from_numpy(misaligned), torch.nn.Parameter(X))


def test_tensors_whose_memory_is_not_their_values(cube):
    for odd in odd_tensors():
        values = torch.tensor(odd.detach().clone().tolist(), dtype=X.dtype)
        for _ in range(2):
            assert_close(cube(odd), values**3)
        assert_close(torch.autograd.grad(cube(x := leaf()), x, odd)[0], 3 * X**2 * values)


def test_other_arguments_are_checked_afresh(cube):
    assert_close(cube(X.float()), X.float() ** 3, 1e-6)
    assert cube(X.view(2, 4)).shape == (2, 4)
    assert cube(X.to("meta")).is_meta
    assert_close(cube(X.numpy()), X**3)
    nested = torch.nested.nested_tensor([X], layout=torch.jagged)
    for bad in [X.to_sparse()], [nested], ["text"], [X, X], []:
        repeat(cube)
        with pytest.raises(ArgumentError):
            cube(*bad)


def test_transforms_and_tracers_still_see_the_op(cube):
    slopes = 3 * X**2
    assert_close(torch.func.grad(lambda x: cube(x).sum())(X), slopes)
    assert_close(torch.vmap(cube)(X.expand(3, 8))[2], X**3)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(cube(forward_ad.make_dual(leaf(), X)))[1], slopes * X)
    cube(X)
    assert_close(make_fx(lambda x: cube(x))(X)(2 * X), 8 * X**3)
    assert_close(torch.compile(lambda x: cube(x), backend="eager", fullgraph=True)(X), X**3)
    x, seeds = leaf(), torch.eye(8, dtype=X.dtype)
    assert_close(torch.autograd.grad(cube(x), x, seeds, is_grads_batched=True)[0], slopes.diag())
    (first,) = torch.autograd.grad(cube(x), x, X, create_graph=True)
    assert_close(torch.autograd.grad(first.sum(), x)[0], 6 * X**2)


def test_the_grad_mode_and_the_flags_are_followed(cube):
    with torch.no_grad():
        assert not any(cube(leaf()).requires_grad for _ in range(3))
    assert cube(leaf()).requires_grad
    with torch.inference_mode():
        assert all(cube(X).is_inference() for _ in range(3))
    assert not cube(X).requires_grad
    assert not cube(X).is_inference()


def test_an_input_that_changes_before_the_backward(cube):
    y = cube(x := leaf() + 0)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(X)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.repeat_interleave(2), lambda x: x[::2]
    ):
        y = cube(x := leaf())
    assert_close(torch.autograd.grad(y, x, X)[0], 3 * X**3)


def test_a_new_rule_takes_effect(cube):
    y = cube(x := leaf())
    cube.pullback(lambda x, out: 7 * out.grad, override=True)
    for result in y, cube(x), cube(x), cube(x), cube(x):
        assert_close(torch.autograd.grad(result, x, X)[0], 7 * X)


def test_static_values_are_not_mixed_up():
    for start in [1, 1, 1, 2, 2, 2, 1]:
        assert_close(ramp(X, X, start=start), (start + torch.arange(8)) * X + X)


def test_a_rule_is_still_checked():
    fault = []

    @adbridge.op(out=lambda x: x)
    def op(x):
        if fault == ["write"]:
            x += 1
        return x[:2] if fault == ["shape"] else x

    for _ in range(3):
        assert op(X).data_ptr() != X.data_ptr()
        with pytest.raises(NoRuleError):
            op(leaf()).sum().backward()
    op.pullback(lambda x, out: out.grad.astype("f") if fault else out.grad)
    repeat(op)
    y, fault[:] = op(leaf()), ["dtype"]
    with pytest.raises(RuleError, match="must be float64"):
        y.backward(X)
    for fault[0], message in ("write", "read-only"), ("shape", r"must be float64\[8\]"):
        with pytest.raises(RuleError, match=message):
            op(leaf())
