"""A call as plain data, so that a saved program can find its op again in another process."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from . import registry
from ._batching import Mapped, mapped
from ._call import Call, spread
from ._derivative import Derivative
from ._errors import ArgumentError
from ._linear import LinearOp, linear
from ._op import Op, live_ops
from ._primal import Primal
from ._spec import Spec

FORMAT = 1


def store_call(call: Call) -> dict[str, Any]:
    """JSON-ready fields. Saved programs outlive releases: `restore_call` reads every format."""
    depth = 0
    if isinstance(call, Mapped):
        depth, call = call.depth, call.base
    stored: dict[str, Any] = {"format": FORMAT, "mapped": depth}
    if isinstance(call, Derivative):
        masks = call.held, call.kept, call.seeded, call.wanted
        stored["derivative"] = [call.kind, *([int(flag) for flag in mask] for mask in masks)]
        call = call.base
    assert isinstance(call, Primal)
    root = call.op._root
    return stored | {
        "op": root.name,
        "adjoint": root.T.name if isinstance(root, LinearOp) else None,
        "path": list(call.op._path),
        "present": [int(flag) for flag in call.layout.present],
        "static": repr(dict(call.static)),
    }


def _only_op(name: str) -> Op:
    found = registry.get(name)
    namesakes = [op for op in live_ops.values() if op.name == name and not isinstance(op, LinearOp)]
    if len(namesakes) > 1 and name not in registry._claimed:
        raise ArgumentError(
            f"The saved program uses {name}, but {len(namesakes)} ops have that name. "
            "Give each its own with name=, and export again."
        )
    return found


def restore_call(stored: Mapping[str, Any], inputs: Sequence[Spec]) -> Call:
    if stored["format"] > FORMAT:
        raise ArgumentError("This program was saved by a later adbridge. Upgrade to run it.")
    op = _only_op(stored["op"])
    if stored["adjoint"]:
        op = linear(op, _only_op(stored["adjoint"]))
    for step in stored["path"]:
        op = op.vjp_op if step == "vjp_op" else op.jvp_op
    try:
        static = ast.literal_eval(stored["static"])
    except (ValueError, SyntaxError):
        raise ArgumentError(
            f"{op.name}: the saved program has the static arguments {stored['static']}, which "
            "cannot be read back. Export it with literals: numbers, strings, None and tuples."
        ) from None
    specs = [Spec(x.shape[stored["mapped"] :], x.dtype) for x in inputs]
    kind, *flags = stored.get("derivative") or [None]
    masks = [tuple(map(bool, mask)) for mask in flags]
    if kind:
        specs = [
            x if held else Spec(x.shape[:-1], x.dtype)
            for x, held in zip(specs, masks[0], strict=False)
        ]
    base = op._specialise(spread(specs, stored["present"]), static)
    call: Call = base.derivative(kind, *masks) if kind else base
    return mapped(call, stored["mapped"]) if stored["mapped"] else call
