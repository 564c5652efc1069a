"""A Function's own backward is right, but its derivative often is not: what the forward saved has
no history. Such gradients are tied to a *token*, which raises if a derivative comes through it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from adbridge import NoRuleError

from .._launches.launch import DERIVED


def _refusal(name: str) -> NoRuleError:
    return NoRuleError(
        f"A derivative of {name}'s own backward would lack terms, as that uses values which "
        f"autograd has no history of. {DERIVED}, which differentiates its forward instead."
    )


def floats_in(items: Iterable[Any]) -> list[Tensor]:
    return [x for x in items if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())]


class _Token(torch.autograd.Function):
    """An empty tensor that depends on the given ones."""

    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, *tensors: Tensor) -> Tensor:
        return tensors[0].new_empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.function_name = inputs[0]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:
        if grad is not None:
            raise _refusal(ctx.function_name)
        return (None,) * len(ctx.needs_input_grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        return next(x for x in tangents if x is not None).new_empty(0)


class _Tied(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, x: Tensor, token: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.function_name, ctx.dtype = inputs[0], inputs[2].dtype

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, grad.new_empty(0, dtype=ctx.dtype)

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> Tensor:
        raise _refusal(ctx.function_name)


def token_of(name: str, items: Iterable[Any]) -> Tensor | None:
    floats = floats_in(items)
    return _Token.apply(name, *floats) if floats else None


def tied(name: str, results: Sequence[Any], depends_on: Iterable[Any]) -> list[Any]:
    token = token_of(name, depends_on)
    return [
        _Tied.apply(name, x, token) if token is not None and floats_in([x]) else x for x in results
    ]
