"""Train an Equinox model and a Flax model with a PyTorch optimiser, beside their runs in Optax."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox
import jax
import numpy as np
import optax
import torch
from flax import linen

import adbridge
from adbridge_torch import as_module

STEPS, RATE = 100, 0.02
X = np.random.default_rng(0).uniform(-1, 1, (64, 2)).astype(np.float32)
Y = np.sin(3 * X[:, :1]) * X[:, 1:]
KEYS = list(jax.random.split(jax.random.key(0), STEPS))
Apply = Callable[[Any, Any, Any], Any]
"""From the parameters, a batch and a random key to the predictions."""


def equinox_model() -> tuple[Apply, Any]:
    """The model is its own tree of parameters. Its activation and its dropout's rate are static."""
    mlp = equinox.nn.MLP(2, 1, 32, 2, jax.nn.tanh, dtype=X.dtype, key=jax.random.key(1))

    def apply(model: Any, x: Any, key: Any) -> Any:
        return jax.vmap(model["mlp"])(model["dropout"](x, key=key))

    return apply, {"mlp": mlp, "dropout": equinox.nn.Dropout(0.01)}


class Network(linen.Module):
    @linen.compact
    def __call__(self, x: Any) -> Any:
        for _ in range(2):
            x = linen.Dropout(0.01, deterministic=False)(linen.tanh(linen.Dense(32)(x)))
        return linen.Dense(1)(x)


def flax_model() -> tuple[Apply, Any]:
    def apply(variables: Any, x: Any, key: Any) -> Any:
        return Network().apply(variables, x, rngs={"dropout": key})

    return apply, Network().init(jax.random.key(1), X)


def train_in_pytorch(apply: Apply, params: Any) -> Iterator[float]:
    model = as_module(adbridge.from_jax(apply), params)
    optimiser = torch.optim.Adam(model.parameters(), RATE)
    for key in KEYS:
        optimiser.zero_grad()
        loss = torch.nn.functional.mse_loss(model(torch.tensor(X), key), torch.tensor(Y))
        loss.backward()
        optimiser.step()
        yield loss.item()


def train_in_jax(apply: Apply, params: Any) -> Iterator[float]:
    optimiser = optax.adam(RATE)
    state = optimiser.init(equinox.filter(params, equinox.is_array))

    @equinox.filter_jit
    def step(params: Any, state: Any, key: Any) -> tuple[Any, Any, Any]:
        both = equinox.filter_value_and_grad(lambda p: ((apply(p, X, key) - Y) ** 2).mean())
        loss, grads = both(params)
        updates, state = optimiser.update(grads, state)
        return equinox.apply_updates(params, updates), state, loss

    for key in KEYS:
        params, state, loss = step(params, state, key)
        yield float(loss)


def main() -> None:
    print("model    step  in PyTorch      in JAX")
    for name, made in ("Equinox", equinox_model()), ("Flax", flax_model()):
        for step, pair in enumerate(zip(train_in_pytorch(*made), train_in_jax(*made), strict=True)):
            if step % 11 == 0:
                print(f"{name:8} {step:4} {pair[0]:11.6f} {pair[1]:11.6f}")


if __name__ == "__main__":
    main()
