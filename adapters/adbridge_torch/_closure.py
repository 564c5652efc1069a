"""What a wrapped function closes over. A PyTorch caller expects gradients for that too."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, func
from torch.nn import Module, ModuleList

from adbridge import RuleError
from adbridge.adapter import flatten


def _modules_in(f: Any) -> list[Module]:
    """`f` itself, its `self`, and the Modules that it names, bare or in a container."""
    found: dict[Module, None] = {}

    def visit(value: Any, depth: int) -> None:
        if isinstance(value, Module):
            found[value] = None
        elif depth:
            for part in _parts(value):
                visit(part, depth - 1)

    visit(f, 3)
    return [*found]


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif type(value).__name__ == "Launcher":
        yield value.function
    elif inspect.ismethod(value):
        yield value.__self__
    elif inspect.isfunction(value):
        names = inspect.getclosurevars(value)
        yield from (*names.nonlocals.values(), *names.globals.values(), *(value.__defaults__ or ()))
    elif type(value) in (list, tuple, dict):
        parts = value.values() if isinstance(value, dict) else value
        yield from (part for part in parts if isinstance(part, Module))


def _taking_params(module: Module) -> Callable[..., Any]:
    def call(*args: Any, params: Any = None, **options: Any) -> Any:
        named = *module.named_parameters(remove_duplicate=False), *module.named_buffers()
        if unknown := sorted(set(params or ()) - (known := {name for name, _ in named})):
            raise RuleError(  # PyTorch would ignore them
                f"{type(module).__name__} has no parameters {unknown}; it has {sorted(known)}."
            )
        return func.functional_call(module, dict(params or {}), args, options)

    return call


class Closure(Module):
    """`f` as a Module that owns those which it closes over, so that they can be given others'
    parameters for one call."""

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__()
        self.parts, self.takes_params = ModuleList(_modules_in(f)), isinstance(f, Module)
        self.function = _taking_params(f) if isinstance(f, Module) else f

    def forward(self, /, *args: Any, **keywords: Any) -> Any:
        return self.function(*args, **keywords)

    def trainable(self, keywords: Mapping[str, Any]) -> dict[str, Tensor] | tuple[()]:
        """But for those that a Module's `params=` replaces. With none it is a static value."""
        given = keywords.get("params") if self.takes_params else None
        replaced = {f"parts.0.{name}" for name in given or ()}
        named = self.named_parameters()
        return {n: x for n, x in named if x.requires_grad and n not in replaced} or ()

    def call_with(self, parameters: Mapping[str, Tensor], args: Any, keywords: Any) -> Any:
        return func.functional_call(self, dict(parameters), args, keywords)


def other_leaves(results: Any, arguments: Any) -> list[Tensor]:
    """The tensors beside the `arguments` that a gradient of the `results` would reach."""

    def nodes(tree: Any) -> set[Any]:
        tensors = (x for x in flatten(tree)[0] if isinstance(x, Tensor) and x.requires_grad)
        return {torch.autograd.graph.get_gradient_edge(x).node for x in tensors}

    seen = nodes(arguments) | {None}
    pending, leaves = nodes(results) - seen, []
    while pending:
        seen.add(node := pending.pop())
        pending |= {parent for parent, _ in node.next_functions} - seen
        if hasattr(node, "variable"):
            leaves.append(node.variable)
    return leaves
