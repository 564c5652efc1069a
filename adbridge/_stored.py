"""A call as plain data, so that a saved program can find its op again in another process."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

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


def _read_static(text: str) -> Any:
    """The values whose `repr` this is: literals, and what has none, such as `inf` or a NumPy
    scalar. Nothing in the text is run."""

    def read(node: ast.expr) -> Any:
        written = ast.get_source_segment(text, node) or ""
        if isinstance(node, ast.Dict):
            return {read(k): read(v) for k, v in zip(node.keys, node.values, strict=True) if k}
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            kind = {ast.Tuple: tuple, ast.List: list, ast.Set: frozenset}[type(node)]
            return kind(map(read, node.elts))
        if isinstance(node, ast.Call) and not node.keywords:
            return _named(ast.unparse(node.func))(*map(read, node.args))
        if isinstance(node, ast.Attribute):
            return _named(written)
        if re.fullmatch(r"[-+.\deinfa]*j", written):  # as a sum it would lose the sign of a zero
            return complex(written)
        return float(written) if written in ("inf", "-inf", "nan") else ast.literal_eval(node)

    return read(ast.parse(text, mode="eval").body)


def _named(name: str) -> Any:
    known = {
        "frozenset": frozenset,
        "dtype": np.dtype,
        "np.True_": np.True_,
        "np.False_": np.False_,
    }
    scalar = np.sctypeDict.get(name.removeprefix("np.").rstrip("_")) if name[:3] == "np." else None
    if name not in known and scalar is None:
        raise ValueError(name)
    return known.get(name, scalar)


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
        static = _read_static(stored["static"])
    except (ValueError, SyntaxError, TypeError):
        raise ArgumentError(
            f"{op.name}: the saved program has the static arguments {stored['static']}, which "
            "cannot be read back. Export it with numbers, strings, dtypes, None and tuples."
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
