"""PyTorch as a place for `check_op`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from adbridge.adapter import Harness

Flat = Callable[..., Sequence[Tensor]]


def torch_harness(device: str) -> Harness | None:
    if device != "cpu" and not torch.cuda.is_available():
        return None
    return Harness(
        "torch",
        value_transforms={"torch.compile": _compiled},  # torch.func cannot enter compiled code
        vmap=torch.func.vmap,
        strided=lambda x: x.new_zeros((*x.shape, 2))[..., 0].copy_(x),
    )


def _compiled(f: Flat) -> Flat:
    """Through `make_fx`, which traces as the compiler does; Dynamo cannot follow the flattening."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def run(*args: Tensor) -> Sequence[Tensor]:
        graph = make_fx(f, tracing_mode="fake", _allow_non_fake_inputs=True)(*args)
        with torch._dynamo.config.patch(
            recompile_limit=1 << 30, accumulated_recompile_limit=1 << 30
        ):
            return torch.compile(graph, backend="aot_eager", fullgraph=True)(*args)

    return run
