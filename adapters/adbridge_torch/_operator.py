"""The operator `adbridge::call`, which stands for a call in compiled and exported graphs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from adbridge.adapter import Call, FrameworkOps

from ._exchange import TORCH_DTYPE, execute
from ._keys import call_for, key_of

_library = torch.library.Library("adbridge", "DEF")


def below_autograd(call: Call, args: Sequence[Tensor]) -> Sequence[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.adbridge.call(list(args), key_of(call))


def define(torch_ops: FrameworkOps) -> None:
    """`torch.library.custom_op` will not do: under it, forward mode silently gives zeros."""

    def find(args: Sequence[Tensor], key: str) -> Call:
        return call_for(key, lambda: [torch_ops.spec(x) for x in args])

    def run(args: Sequence[Tensor], key: str) -> list[Tensor]:
        return execute(find(args, key), args)

    def differentiate(args: Sequence[Tensor], key: str) -> list[Tensor]:
        return list(torch_ops.apply(find(args, key), args))

    def fake(args: Sequence[Tensor], key: str) -> list[Tensor]:
        specs = find(args, key).specs([torch_ops.spec(x) for x in args])
        return [args[0].new_empty(y.shape, dtype=TORCH_DTYPE[y.dtype]) for y in specs]

    # A rule is any Python, which a CUDA graph's replay would skip; so Inductor leaves it out.
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
    _library.define("call(Tensor[] args, str key) -> Tensor[]", tags=tags)
    _library.impl("call", run, "CompositeExplicitAutograd")
    for key in ("Autograd", "FuncTorchDynamicLayerFrontMode"):
        _library.impl("call", differentiate, key)
    torch.library.register_fake("adbridge::call", fake, lib=_library)
