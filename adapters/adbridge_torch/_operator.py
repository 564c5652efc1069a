"""The operator `adbridge::call`, which stands for a call in compiled and exported graphs.

`adbridge::call_once` is the same with an effect, so that no compiler merges, drops or repeats it.
`adbridge::update` writes to its results, some of which start as inputs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor
from torch._library.effects import EffectType

from adbridge import Spec
from adbridge.adapter import Call, FrameworkOps

from ._exchange import NUMPY_DTYPE, TORCH_DTYPE, execute
from ._keys import call_for, key_of

_library = torch.library.Library("adbridge", "DEF")


def below_autograd(call: Call, args: Sequence[Tensor]) -> Sequence[Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        if (updating := _in_place(call, args)).updates:
            return _update(call, updating, args)
        if call.repeatable:
            return torch.ops.adbridge.call(list(args), key_of(call))
        with _never_recomputed():
            return torch.ops.adbridge.call_once(list(args), key_of(call))


def _in_place(call: Call, args: Sequence[Tensor]) -> Call:
    """Only for `torch.compile`, whose graph is never saved."""
    if not torch.compiler.is_compiling() or torch.compiler.is_exporting():
        return call
    specs = [Spec(x.shape, NUMPY_DTYPE[x.dtype]) for x in args]
    return call.in_place(specs, args[0].device.type)


def _update(call: Call, updating: Call, args: Sequence[Tensor]) -> Sequence[Tensor]:
    """Inductor drops the copy of a tensor that has no further use."""
    sources = {result: args[at] for at, result in updating.updates}
    results = [
        sources[i].clone(memory_format=torch.contiguous_format)
        if i in sources
        else args[0].new_empty(y.shape, dtype=TORCH_DTYPE[y.dtype])
        for i, y in enumerate(call.specs([Spec(x.shape, NUMPY_DTYPE[x.dtype]) for x in args]))
    ]
    others = [x for at, x in enumerate(args) if at not in dict(updating.updates)]
    torch.ops.adbridge.update(results, others, key_of(updating, call))
    return results


@contextmanager
def _never_recomputed() -> Iterator[None]:
    """A checkpoint marks every node that is traced inside it, even one with an effect."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # a slow import

    mode = get_proxy_mode()
    count = len(mode.tracer.graph.nodes) if mode else 0
    yield
    if mode:
        nodes = mode.tracer.graph.nodes
        for node in islice(reversed(nodes), len(nodes) - count):
            node.meta.pop("recompute", None)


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

    def update(results: Sequence[Tensor], others: Sequence[Tensor], key: str) -> None:
        call, rest = find((), key), iter(others)
        sources = {at: results[result] for at, result in call.updates}
        args = [
            sources[i] if i in sources else next(rest) for i in range(len(others) + len(sources))
        ]
        execute(call, args, into=results)

    # A rule is any Python, which a CUDA graph's replay would skip; so Inductor leaves it out.
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
    for name in "call", "call_once":
        _library.define(f"{name}(Tensor[] args, str key) -> Tensor[]", tags=tags)
        _library.impl(name, run, "CompositeExplicitAutograd")
        for key in ("Autograd", "FuncTorchDynamicLayerFrontMode"):
            _library.impl(name, differentiate, key)
        torch.library.register_fake(f"adbridge::{name}", fake, lib=_library)
    schema = "update(Tensor(a!)[] results, Tensor[] others, str key) -> ()"
    _library.define(schema, tags=(*tags, torch.Tag.needs_exact_strides))
    _library.impl("update", update, "CompositeExplicitAutograd")
    torch.library.register_fake("adbridge::update", lambda *_: None, lib=_library)
    torch.library._register_effectful_op("adbridge::call_once", EffectType.ORDERED, lib=_library)
