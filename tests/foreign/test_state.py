"""A wrapped PyTorch function that draws random numbers, has state or closes over parameters."""

import functools
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from adbridge import RuleError, from_torch, tape
from frameworks import assert_close, host

X = np.array([0.5, 1.0, 2.0])


class Doubling(nn.Module):
    def __init__(self, size=3, in_place=False):  # `torch.func` refuses a write in place
        super().__init__()
        self.in_place = in_place
        self.register_buffer("bank", torch.ones(size, dtype=torch.float64))

    def forward(self, x):
        y = x * x * self.bank[:3].clone()
        self.bank = self.bank.mul_(2) if self.in_place else self.bank * 2
        return y


def compiled(f, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(f, backend=backend, fullgraph=True)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: m,
        lambda m: m.forward,
        lambda m: lambda x: m(x),
        lambda m: functools.partial(lambda layers, x: layers[0](x), [m]),
    ],
    ids=["module", "method", "closure", "partial"],
)
@pytest.mark.parametrize("outer", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_parameters_get_their_gradient_from_a_pytorch_caller(wrap, outer):
    layer, x = nn.Linear(3, 2).double(), torch.tensor(X)
    layer.bias.requires_grad_(False)
    op = from_torch(wrap(layer))
    loss = outer(lambda x: (op(x) ** 2).sum())
    for _ in range(2):
        expected = torch.autograd.grad((layer(x) ** 2).sum(), layer.weight)
        assert_close(torch.autograd.grad(loss(x), layer.weight), expected)
        with torch.no_grad():
            layer.weight += 1


def test_params_replaces_only_the_parameters_that_it_names():
    layer, weight = nn.Linear(3, 1).double(), torch.ones(1, 3, dtype=float, requires_grad=True)
    from_torch(layer)(torch.tensor(X), params={"weight": weight}).sum().backward()
    assert_close((weight.grad, layer.bias.grad), ([X], [1]))
    assert layer.weight.grad is None


def test_a_tensor_that_would_get_no_gradient_is_refused():
    hidden = types.SimpleNamespace(gain=torch.ones(3, dtype=float, requires_grad=True))
    for op in from_torch(lambda x: x * hidden.gain), from_torch(lambda x: x * hidden.gain.exp()):
        with pytest.raises(RuleError, match=r"shape \(3,\) that requires a gradient.*argument"):
            op(torch.tensor(X))
    assert_close(from_torch(lambda x: x * hidden.gain.detach())(torch.tensor(X)), X)
    assert_close(tape.grad(lambda x: from_torch(lambda x: x * hidden.gain)(x).sum())(X), [1] * 3)


def test_a_function_may_make_leaves_of_its_own():
    def slope(x):
        shift = torch.zeros_like(x, requires_grad=True)
        return torch.autograd.grad(((x + shift) ** 3).sum(), shift, create_graph=True)[0]

    x = torch.tensor(X, requires_grad=True)
    assert_close(torch.autograd.grad(from_torch(slope, out=lambda x: x)(x).sum(), x)[0], 6 * X)


@pytest.mark.parametrize("size", [3, 1 << 18])
def test_a_buffer_of_any_size_moves_once_at_every_order(fw, size):
    layer = Doubling(size).to(fw.device)
    op, x = from_torch(lambda x: layer(x)), fw.array(X)
    slope = fw.grad(lambda x: op(x).sum())
    assert_close(slope(x), 2 * X)
    assert_close(fw.grad(lambda x: slope(x).sum())(x), [4] * 3)
    assert_close(fw.jvp(op, (x,), (x,)), (4 * X * X, 8 * X * X))
    assert_close(layer.bank[-1], 8)


@pytest.mark.parametrize("size", [3, 1 << 18])
def test_a_buffer_that_is_written_in_place(size):
    op = from_torch(layer := Doubling(size, in_place=True))
    slope = jax.grad(lambda x: jax.lax.scan(lambda x, _: (op(x), None), x, length=2)[0].sum())
    assert_close(slope(X), 8 * X**3)
    assert_close(layer.bank[-1], 4)


def test_a_module_that_cannot_be_found_still_moves_once():
    hidden = types.SimpleNamespace(norm=nn.BatchNorm1d(1, affine=False).double(), count=Doubling())
    later_pullback(from_torch(lambda x: hidden.norm(x)), X[None, :, None])[1]()
    assert hidden.norm.num_batches_tracked == 1
    assert_close(hidden.norm.running_mean, [0.1 * X.mean()])
    with pytest.raises(RuleError, match="gave other results"):
        tape.jvp(from_torch(lambda x: hidden.count(x)), (X,), (X,))
    assert_close(hidden.count.bank, [2] * 3)


def later_pullback(op, x):
    """Of a batch, which keeps no graph."""
    y, pull = tape.vjp(tape.vmap(op), x)
    return y, lambda: pull(np.ones_like(y))[0]


@pytest.mark.parametrize("training", [False, True])
def test_a_change_of_mode_does_not_reach_an_earlier_call(training):
    layer = nn.Dropout(0.5).train(training)
    y, pull = later_pullback(from_torch(layer), np.ones((2, 64)))
    layer.train(not training)
    assert_close(pull(), y)
    assert layer.training != training


def test_a_change_that_cannot_be_undone_raises():
    layer, dropout = nn.Linear(3, 1).double(), nn.Dropout(0.5)
    pull = later_pullback(from_torch(layer), np.zeros((2, 3)))[1]  # the results stay the same
    with torch.no_grad():
        layer.weight += 1
    with pytest.raises(RuleError, match=r"a parameter .* has changed"):
        pull()
    pull, dropout.p = later_pullback(from_torch(dropout), np.ones((2, 64)))[1], 0.25
    with pytest.raises(RuleError, match="gave other results"):
        pull()
    noisy = from_torch(lambda x: x * np.random.default_rng().random())
    with pytest.raises(RuleError, match="global generator"):
        later_pullback(noisy, np.ones((2, 3)))[1]()


def test_threads_keep_their_own_masks():
    op = from_torch(nn.Dropout(0.5))

    def is_right(_):
        y, pull = later_pullback(op, np.ones((2, 20_000)))
        return (pull() == y).all()

    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(is_right, range(40)))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_keeps_each_call(backend):
    op, x = from_torch(nn.Dropout(0.5)), torch.ones(64, requires_grad=True)
    assert compiled(lambda x: op(x) - op(x), backend)(x).any()
    y = compiled(lambda x: checkpoint(lambda x: op(x) ** 2, x, use_reentrant=False), backend)(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)
    unused = from_torch(layer := Doubling())
    compiled(lambda x: (unused(x), x + 1)[1], backend)(torch.tensor(X))
    assert_close(layer.bank, [2] * 3)


def test_jax_keeps_each_call():
    op, ones = from_torch(nn.Dropout(0.5)), jnp.ones(64)
    assert jax.jit(lambda x: op(x) - op(x))(ones).any()

    def masks(x):  # the call does not depend on the step
        return jax.lax.scan(lambda x, _: (x, x * op(ones)), x, length=2)[1]

    for rows in masks(ones), jax.jit(masks)(ones), jax.vjp(masks, ones)[0]:
        assert (rows[0] != rows[1]).any()
    unused = from_torch(layer := Doubling())
    jax.jit(lambda x: (unused(x), x + 1)[1])(X).block_until_ready()
    jax.effects_barrier()
    assert_close(layer.bank, [2] * 3)


def test_vmap_draws_as_it_is_told():
    op, x = from_torch(nn.Dropout(0.5)), torch.ones(2, 64, requires_grad=True)
    same = torch.vmap(op, randomness="same")
    y = same(x)
    assert_close((y[0], *torch.autograd.grad(y.sum(), x)), (y[1], y))
    assert not torch.equal(y, same(x))
    assert not torch.equal(*torch.vmap(op, randomness="different")(x))
    with pytest.raises(Exception, match="cannot give it vmap's randomness"):
        compiled(same)(x)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_jax_array_is_never_written_to(outer):
    op, w = from_torch(nn.Embedding(2, 2, max_norm=1.0)), jnp.ones((2, 2))
    row = outer(lambda w: op(jnp.array([0]), params={"weight": w}))(w)
    assert_close((host(row), w), ([[0.5**0.5] * 2], np.ones((2, 2))), 1e-6)
