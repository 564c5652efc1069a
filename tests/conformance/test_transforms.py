"""The matrix: transform x framework x rule style, each against the framework's own ops."""

from functools import partial

import jax
import jax.numpy as jnp
import jax.test_util
import pytest
import torch
from torch.autograd import forward_ad

from frameworks import Jax, Torch
from styles import STYLES
from transforms import (
    ANY_FRAMEWORK,
    JAX,
    TORCH,
    compare,
    compiled,
    jax_grad,
    jax_while,
    leaves,
    torch_backward,
    torch_create_graph,
    torch_forward_ad,
)

styles = pytest.mark.parametrize("style", STYLES, ids=lambda style: style.name)


@styles
@pytest.mark.parametrize("name", TORCH)
@pytest.mark.slow
def test_torch(name, style, device):
    compare(Torch(device), TORCH[name], style, 1e-4 if name == "autocast" else 1e-9)


@styles
@pytest.mark.parametrize("name", JAX)
@pytest.mark.slow
def test_jax(name, style, device):
    compare(Jax(device), JAX[name], style)


@styles
@pytest.mark.parametrize("name", ["grad", "jvp", "vmap, nested", "grad of vmap", "hessian"])
@pytest.mark.slow
def test_jax_under_jit(name, style, device):
    compare(Jax(device), lambda f, x, y: jax.jit(lambda a, b: JAX[name](f, a, b))(x, y), style)


@styles
@pytest.mark.parametrize("name", ANY_FRAMEWORK)
@pytest.mark.slow
def test_any_framework(name, style, fw):
    """These need only what every class in frameworks.py has, so a new adapter gets them."""
    compare(fw, partial(ANY_FRAMEWORK[name], fw), style)


def test_forward_over_forward(fw):
    def twice(f, x, y):
        return fw.jvp(lambda a, b: fw.jvp(f, (a, b), (b, x))[1], (x, y), (y, x * x))

    compare(fw, twice, STYLES[0])


@styles
def test_torch_gradcheck(style, device):
    fw = Torch(device)
    f, inputs = style.pair(fw)[0], leaves(*fw.arrays(*style.values()))
    assert torch.autograd.gradcheck(
        f, inputs, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True
    )
    assert torch.autograd.gradgradcheck(f, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@styles
def test_jax_check_grads(style, device):
    fw = Jax(device)
    f, inputs = style.pair(fw)[0], fw.arrays(*style.values())
    jax.test_util.check_grads(f, inputs, order=1, eps=1e-6)
    jax.test_util.check_grads(f, inputs, order=2, modes=["rev"], eps=1e-6)


@styles
def test_shapes_without_data(style):
    x, y = style.values()
    found = jax.eval_shape(style.pair(Jax("cpu"))[0], jnp.asarray(x), jnp.asarray(y))
    assert (found.shape, found.dtype) == (x.shape, x.dtype)
    meta = Torch("meta")
    for grad in torch_backward(style.pair(meta)[0], *meta.arrays(x, y)):
        assert (grad.shape, grad.is_meta) == (x.shape, True)
    with torch._subclasses.FakeTensorMode():
        fake = Torch("cpu")
        assert torch_backward(style.pair(fake)[0], *fake.arrays(x, y))[0].shape == x.shape


def test_cells_that_the_frameworks_rule_out_raise():
    (x, y), f = Jax("cpu").arrays(*STYLES[0].values()), STYLES[0].pair(Jax("cpu"))[0]
    with pytest.raises(ValueError, match="while_loop"):
        jax_grad(jax_while(f))(x, y)
    with pytest.raises(NotImplementedError, match="host_callbacks"):
        jax.export.export(jax.jit(f))(x, y)
    (x, y), f = Torch("cpu").arrays(*STYLES[0].values()), STYLES[0].pair(Torch("cpu"))[0]
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        torch_create_graph(compiled(f), x, y)
    with pytest.raises(RuntimeError, match="Nested forward mode"), forward_ad.dual_level():
        torch_forward_ad(f, x, y)
