"""Train a small transformers model with Optax under `jax.jit`, beside its run in PyTorch."""

import copy
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import adbridge

STEPS, RATE, VOCABULARY = 40, 0.01, 32
TOKENS = (np.arange(8)[:, None] + 3 * np.arange(16)).astype(np.int32) % VOCABULARY
"""Each row counts in threes, which is what the model is to learn."""


def new_model() -> torch.nn.Module:
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=4, use_cache=False, **sizes)
    return LlamaForCausalLM(config)


def train_in_jax(model: torch.nn.Module) -> Iterator[float]:
    apply, optimiser = adbridge.from_torch(model), optax.adam(RATE)
    params = adbridge.convert(dict(model.named_parameters()), "jax", copy=True)
    state = optimiser.init(params)

    def loss_of(params: Any, tokens: Any) -> Any:
        logits = apply(input_ids=tokens, params=params).logits  # the model's own result type
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()

    @jax.jit
    def step(params: Any, state: Any, tokens: Any) -> tuple[Any, Any, Any]:
        loss, grads = jax.value_and_grad(loss_of)(params, tokens)
        updates, state = optimiser.update(grads, state)
        return optax.apply_updates(params, updates), state, loss

    for _ in range(STEPS):
        params, state, loss = step(params, state, TOKENS)
        yield float(loss)


def train_in_pytorch(model: torch.nn.Module) -> Iterator[float]:
    optimiser, tokens = torch.optim.Adam(model.parameters(), RATE), torch.tensor(TOKENS).long()
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimiser.step()
        yield loss.item()


def main() -> None:
    model = new_model()
    print("step      in JAX  in PyTorch")
    runs = train_in_jax(model), train_in_pytorch(copy.deepcopy(model))
    for step, pair in enumerate(zip(*runs, strict=True)):
        if step % 3 == 0:
            print(f"{step:4} {pair[0]:11.6f} {pair[1]:11.6f}")


if __name__ == "__main__":
    main()
