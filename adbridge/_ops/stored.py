"""A call as plain data, so that a saved program can find its op again in another process."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._base.errors import ArgumentError
from .._base.masks import spread
from .._base.spec import Spec
from .._calls.batching import Mapped, mapped
from .._calls.call import Call
from .._calls.derivative import Derivative, DerivativeOpCall
from .._calls.rule_call import RuleCall
from .._calls.rule_table import DERIVATIVE_OPS
from . import registry
from .linear import LinearMap, linear
from .op import Op, definition_of, live_ops

FORMAT = 3
"""Before it, no call has `sums`."""


def store_call(call: Call) -> dict[str, Any]:
    """JSON-ready fields. Saved programs outlive releases: `restore_call` reads every format."""
    stored: dict[str, Any] = {"format": FORMAT, "mapped": 0}
    if isinstance(call, Mapped):
        stored |= {"mapped": call.depth, "sums": [*map(list, call.sums)]}
        call = call.base
    if isinstance(call, Derivative):
        activity = call.activity
        masks = activity.saved_inputs, activity.saved_outputs, activity.seeded, activity.wanted
        stored["derivative"] = [call.kind, *([int(flag) for flag in mask] for mask in masks)]
        call = call.base
    assert isinstance(call, RuleCall)
    forward = call
    while isinstance(forward, DerivativeOpCall):
        forward = forward.inner.base
    return stored | {
        "op": forward.op.name,
        "adjoint": call.source.adjoint.name if isinstance(call.source, LinearMap) else None,
        "path": [DERIVATIVE_OPS[kind] for kind in call.rules.path],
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
    named = (definition_of(op).implementation for op in live_ops.values() if op.name == name)
    namesakes = [x for x in named if not isinstance(x, LinearMap)]
    if len(namesakes) > 1 and not registry.is_claimed(name):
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
            x if saved else Spec(x.shape[:-1], x.dtype)
            for x, saved in zip(specs, masks[0], strict=False)
        ]
    base = definition_of(op).specialise(spread(specs, stored["present"]), static)
    call: Call = base.derivative(kind, *masks) if kind else base
    sums = tuple(map(tuple, stored.get("sums", ())))
    return mapped(call, stored["mapped"], sums) if stored["mapped"] else call
