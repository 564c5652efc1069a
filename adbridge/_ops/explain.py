"""What a call would do, in words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from .._base.errors import ArgumentError, ConversionError
from .._base.memory import layout_obstacle
from .._base.spec import Array
from .._calls.rule_call import RuleCall
from .._frameworks.adapter import Adapter
from . import registry
from .implementation import Implementation
from .op import Op, bind, definition_of


def explain(op: Op | str, /, *args: Any, **static: Any) -> str:
    """Which rules a call would run, through which adapter, on which device, and what it would copy.

    `op` is an op or its name. No kernel runs, but a CUDA C++ kernel may be compiled.
    """
    op = registry.get(op) if isinstance(op, str) else op
    if not isinstance(op, Op):
        raise ArgumentError(f"adbridge.explain takes an op or its name, got {op!r}.")
    adapter, call, arrays = bind(op, args, static)
    specs = [adapter.spec(x) for x in arrays]
    devices = sorted({adapter.describe(x)[2] or "the default device" for x in arrays})
    inputs = ", ".join(f"{n}: {s}" for n, s in zip(call.input_names, specs, strict=True))
    lines = [
        f"{op.name}({inputs}) -> {call.pack(call.specs(specs))}",
        f"adapter: {adapter.name} ({type(adapter).__module__.partition('.')[0]})",
        f"device: {', '.join(devices)}",
        *(f"{role}: {place}" for role, place in call.places().items()),
    ]
    implementation = definition_of(op).implementation
    if not any(device.startswith("cuda") for device in devices):
        lines += implementation.describe(call, specs)
    copies = list(_copies(adapter, implementation, call, arrays))
    lines += ["copies:", *(f"  {line}" for line in copies)] if copies else ["copies: none"]
    return "\n".join(lines)


def _copies(
    adapter: Adapter, implementation: Implementation, call: RuleCall, arrays: Sequence[Array]
) -> Iterator[str]:
    contiguous = call.op.strides == "contiguous"
    for name, x in zip(call.input_names, arrays, strict=True):
        try:
            reason = adapter.lend_obstacle(x)
            if not reason and (reason := layout_obstacle(adapter.lend(x), contiguous)):
                reason += " (strides='any' would take it as it is)"
        except ConversionError:
            continue  # a traced array has no memory yet
        if reason:
            yield f"{name}: {reason}"
    if "out" not in implementation.signature.buffers and (why := adapter.result_obstacle(arrays)):
        yield f"out: the kernel returns it, and {why} (a parameter named `out` avoids this)"
    yield from implementation.copies(call)
    pullback = call.find_rule("pullback")
    if pullback and pullback.consumes:
        yield "out.grad: the pullback has consumes=True"
