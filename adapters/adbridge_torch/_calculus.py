"""`torch.func`, as the Jacobian tools use it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, func
from torch.overrides import TorchFunctionMode

from adbridge.adapter import Array, Calculus, map_leaves

from ._autograd import in_torch_func

Function = Callable[[Tensor], Tensor]
_NO_ARITHMETIC = {"__get__", "__len__", "detach", "dim", "numpy", "size", "stride"}


class TorchCalculus(Calculus):
    def namespace(self, like: Tensor) -> Any:
        return torch

    def constant(self, values: Array, like: Tensor) -> Tensor:
        return torch.tensor(values, device=like.device)

    def pushforwards(self, f: Function, x: Tensor) -> Function:
        return func.vmap(lambda tangent: func.jvp(f, (x,), (tangent,))[1])

    def pullbacks(self, f: Function, x: Tensor) -> tuple[Tensor, Function]:
        try:
            value, pull = func.vjp(f, x)[:2]
        except RuntimeError as error:
            if "setup_context" not in str(error):
                raise
            return _one_by_one(f, x)
        return value, func.vmap(lambda cotangent: pull(cotangent)[0])

    def rehearse(self, f: Function, x: Tensor) -> None:
        """Nothing is compiled later."""

    def stop(self, x: Tensor) -> Tensor:
        return x.detach()

    def varies(self, x: Tensor) -> bool:
        dual = torch.autograd.forward_ad.unpack_dual
        return x.requires_grad or in_torch_func() or dual(x).tangent is not None

    def with_operands(self, change: Function, f: Function, x: Tensor) -> Tensor:
        with _ChangingOperands(change):
            return f(x)

    def solve(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.linalg.solve_ex(a, b[..., None])[0][..., 0]

    def sparse(self, pattern: Any, like: Tensor) -> Function:
        places = self.constant(np.array(pattern.tocoo().coords, np.int64), like)
        return lambda values: torch.sparse_coo_tensor(
            places, values, pattern.shape, is_coalesced=True, check_invariants=False
        )


class _ChangingOperands(TorchFunctionMode):
    def __init__(self, change: Function) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, f: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        name = getattr(f, "__name__", "")
        if name in _NO_ARITHMETIC:
            return f(*args, **(keywords or {}))
        writes = name == "__setitem__" or name.startswith("__i") or name.rstrip("_") + "_" == name

        def changed(x: Any, _: str) -> Any:
            return self._change(x) if isinstance(x, Tensor) and x.layout is torch.strided else x

        given = [x if writes and not i else map_leaves(changed, x) for i, x in enumerate(args)]
        return f(*given, **(keywords or {}))


def _one_by_one(f: Function, x: Tensor) -> tuple[Tensor, Function]:
    """For a classic `autograd.Function`, which `torch.func` refuses."""
    keep = torch.is_grad_enabled()
    with torch.enable_grad():
        leaf = x if x.requires_grad else x.detach().requires_grad_()
        value = f(leaf)

    def pull(cotangent: Tensor) -> Tensor:
        options = {"retain_graph": True, "create_graph": keep, "materialize_grads": True}
        return torch.autograd.grad(value, leaf, cotangent, **options)[0]

    return value, lambda cotangents: torch.stack([pull(g) for g in cotangents])
