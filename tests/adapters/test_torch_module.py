"""`as_module`, with Equinox's and Flax's own trees."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import adbridge
from adbridge import ArgumentError, from_jax
from adbridge_torch import as_module
from frameworks import assert_close, needs_a_recent_dynamo

equinox = pytest.importorskip("equinox", reason="needs the `models` extra")
X = np.linspace(-1, 1, 8).reshape(4, 2)
apply = from_jax(lambda model, x, scale=1: scale * jax.vmap(model)(x))


def new_mlp(seed=0, activation=jax.nn.tanh):
    return equinox.nn.MLP(2, 1, 3, 1, activation, key=jax.random.key(seed))


def test_names_gradients_and_state():
    module = as_module(apply, mlp := new_mlp())
    module(torch.tensor(X), scale=2).sum().backward()
    grads = equinox.filter_grad(lambda m: 2 * jax.vmap(m)(X).sum())(mlp)
    names = [f"layers.{i}.{part}" for i in (0, 1) for part in ("weight", "bias")]
    assert [*module.state_dict()] == names
    assert_close([p.grad for p in module.parameters()], tuple(jax.tree.leaves(grads)))
    before, twin = np.array(mlp.layers[0].weight), copy.deepcopy(module)
    torch.optim.SGD(module.parameters(), 1).step()
    assert_close((mlp.layers[0].weight, twin(torch.tensor(X))), (before, jax.vmap(mlp)(X)))
    module.load_state_dict(as_module(apply, other := new_mlp(1)).state_dict())
    found = module.to(torch.float32)(torch.tensor(X).float())
    assert found.dtype == torch.float32
    assert_close(found, jax.vmap(other)(X), 1e-5)


@pytest.mark.slow
@needs_a_recent_dynamo
def test_compiles_as_one_graph_for_each_structure():
    for activation in jax.nn.tanh, jnp.sin:
        module = as_module(apply, mlp := new_mlp(0, activation))
        found = torch.compile(module, backend="aot_eager", fullgraph=True)(torch.tensor(X))
        found.sum().backward()
        grads = equinox.filter_grad(lambda m: jax.vmap(m)(X).sum())(mlp)
        assert_close(found, jax.vmap(mlp)(X))
        assert_close([p.grad for p in module.parameters()], tuple(jax.tree.leaves(grads)))


@pytest.mark.slow
def test_keys_and_counters_are_buffers():
    nnx = pytest.importorskip("flax.nnx", reason="needs the `models` extra")
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 9, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    module = as_module(from_jax(lambda model, x: model(x)), model)
    assert (len([*module.parameters()]), len([*module.buffers()])) == (2, 2)
    expected, x = model(X), torch.tensor(X)
    assert_close((module(x), copy.deepcopy(module)(x)), (expected, expected))
    assert_close(torch.compile(module, backend="aot_eager", fullgraph=True)(x), expected)


def test_pickles():
    layer = equinox.nn.Linear(2, 1, key=jax.random.key(0))
    module = pickle.loads(pickle.dumps(as_module(apply, layer)))
    assert_close(module(torch.tensor(X)), jax.vmap(layer)(X))


def test_any_op_and_awkward_names():
    scaled = adbridge.op(out=lambda w, x: x, derive=True)(lambda w, x: w * x)
    assert_close(as_module(scaled, X)(torch.tensor(X)), X * X)
    op = from_jax(lambda p: p["a.b"] * p["training"][0][p["n"]])
    module = as_module(op, {"a.b": X, "training": [X], "n": np.array(1), "note": "static"})
    assert [*module.state_dict()] == ["n", "a.b", "training_.0"]
    assert_close(module.eval()(), X * X[1])
    with pytest.raises(ArgumentError, match=r"params\['a.b'\] would be named a.b"):
        as_module(op, {"a": {"b": X}, "a.b": X})
    with pytest.raises(ArgumentError, match="takes an op"):
        as_module(jnp.sin, X)
