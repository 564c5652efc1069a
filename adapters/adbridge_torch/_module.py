"""An op and a tree of parameters, as a `torch.nn.Module`."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor, nn

from adbridge import ArgumentError, Op, convert
from adbridge.adapter import flatten, hidden_arrays

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
"""DDP cannot broadcast these unsigned types, so a buffer holds their bits as signed ones."""


def as_module(op: Op, params: Any) -> nn.Module:
    """A Module whose call is `op(tree, *args, **keywords)`, where the tree is like `params`.

    It has copies of the tree's float arrays as parameters, and of its other arrays as buffers.
    """
    if not isinstance(op, Op):
        raise ArgumentError(f"adbridge_torch.as_module takes an op, got {op!r}.")
    return OpModule(op, params)


class OpModule(nn.Module):
    def __init__(self, op: Op, params: Any) -> None:
        super().__init__()
        leaves, self._structure = flatten(params)
        if fault := hidden_arrays(self._structure):
            raise ArgumentError(f"as_module({op.name}): params{fault}")
        self._op = op
        self._places: list[tuple[list[str], torch.dtype | None]] = []
        """For each leaf, the attributes that lead to it, and its dtype if that is unsigned."""
        for path, leaf in zip(self._structure.paths, leaves, strict=True):
            x = leaf if isinstance(leaf, nn.Parameter) else convert(leaf, "torch", copy=True)
            self._places.append((self._register(path, x), x.dtype if x.dtype in _SIGNED else None))

    def _register(self, path: str, x: Tensor) -> list[str]:
        steps = re.findall(r"""[^][.'"]+""", path) or ["params"]
        names = [step + "_" * (step in _RESERVED) for step in steps]
        owner: Any = self
        for name in names[:-1]:
            if isinstance(owner, nn.Module) and not hasattr(owner, name):
                owner.add_module(name, nn.Module())
            owner = getattr(owner, name, None)
        if not isinstance(owner, nn.Module) or hasattr(owner, names[-1]):
            raise ArgumentError(
                f"as_module({self._op.name}): params{path} would be named {'.'.join(names)}, "
                "which collides with another leaf's name. Rename one."
            )
        if isinstance(x, nn.Parameter) or x.is_floating_point() or x.is_complex():
            owner.register_parameter(
                names[-1], x if isinstance(x, nn.Parameter) else nn.Parameter(x)
            )
        else:
            owner.register_buffer(names[-1], x.view(_SIGNED.get(x.dtype, x.dtype)))
        return names

    def _leaves(self) -> list[Tensor]:
        leaves = []
        for names, dtype in self._places:
            x: Any = self
            for name in names:
                x = getattr(x, name)
            leaves.append(x if dtype is None else x.view(dtype))
        return leaves

    def forward(self, /, *args: Any, **keywords: Any) -> Any:
        leaves = self._leaves()
        if torch.compiler.is_dynamo_compiling():
            from ._dynamo import call_on_tree

            return call_on_tree(self._op, self._structure, leaves, args, keywords)
        return self._op(self._structure.unflatten(leaves), *args, **keywords)

    def __getstate__(self) -> dict[str, Any]:
        """With the tree itself, which its library knows how to pickle."""
        return super().__getstate__() | {"_structure": self._structure.unflatten(self._leaves())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_structure": flatten(state["_structure"])[1]})

    def extra_repr(self) -> str:
        return self._op.name


_RESERVED = frozenset([*dir(OpModule), *dir(nn.Module()), "_op", "_places", "_structure"])
