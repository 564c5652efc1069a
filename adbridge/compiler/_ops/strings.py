"""`elementwise_kernel` and `reduction_kernel`, which take the arguments of CuPy's classes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..._base.errors import RuleError
from ..._base.signature import REQUIRED, Signature
from ..._ops.declaration import Declaration
from ..._ops.op import Op
from .._languages.strings import parameters
from .._languages.strings.elementwise import Elementwise
from .._languages.strings.reduction import Reduction
from .string_calls import Strings
from .string_kernel import StringKernel


def elementwise_kernel(
    in_params: str,
    out_params: str,
    operation: str,
    name: str = "kernel",
    reduce_dims: bool = True,
    preamble: str = "",
    no_return: bool = False,
    return_tuple: bool = False,
    *,
    loop_prep: str = "",
    after_loop: str = "",
    options: Sequence[str] = (),
    out: Callable[..., Any] | None = None,
    checked: bool | None = None,
    **op_options: Any,
) -> Op:
    """An op from the strings of a `cupy.ElementwiseKernel`. See docs/strings.md.

    `op_options` are those of `adbridge.op`.
    """
    if no_return:
        raise RuleError(f"{name}: an op returns its outputs. Leave out no_return=.")
    text = Elementwise(operation, preamble, loop_prep, after_loop)
    strings = Strings(name, text, *parameters.parse(name, in_params, out_params), out, return_tuple)
    return _make(strings, {"size": None, "block_size": None}, options, checked, op_options)


def reduction_kernel(
    in_params: str,
    out_params: str,
    map_expr: str,
    reduce_expr: str,
    post_map_expr: str,
    identity: str | float | None,
    name: str = "reduce_kernel",
    reduce_type: str | None = None,
    reduce_dims: bool = True,
    preamble: str = "",
    options: Sequence[str] = (),
    *,
    out: Callable[..., Any] | None = None,
    checked: bool | None = None,
    **op_options: Any,
) -> Op:
    """An op from the strings of a `cupy.ReductionKernel`. See docs/strings.md.

    `op_options` are those of `adbridge.op`.
    """
    start = "" if identity is None else str(identity)
    text = Reduction(map_expr, reduce_expr, post_map_expr, start, reduce_type or "", preamble)
    strings = Strings(name, text, *parameters.parse(name, in_params, out_params), out, False)
    return _make(strings, {"axis": None, "keepdims": False}, options, checked, op_options)


def _make(
    strings: Strings,
    static: Mapping[str, Any],
    flags: Sequence[str],
    checked: bool | None,
    options: Mapping[str, Any],
) -> Op:
    name, caller = strings.owner, sys._getframe(2)
    for role, text in {"name": name, **strings.text._asdict()}.items():
        if not isinstance(text, str):
            raise RuleError(f"{name}: {role} must be a string, not {text!r}.")
    strings = replace(strings, inputs=parameters.as_used(strings.inputs, ";".join(strings.text)))
    defaults: dict[str, Any] = {"strides": "any", "zeroed": any(y.is_raw for y in strings.outputs)}
    module = caller.f_globals.get("__name__", "__main__")
    declaration = Declaration(
        module, name, out=strings.results, name=name, **defaults | dict(options)
    )
    declaration.share_name()
    signature = Signature({x.name: REQUIRED for x in strings.inputs}, static, ("out",))
    place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    made = StringKernel(name, place, declaration.result_specs, signature, checked, strings, flags)
    return declaration.make(made, made.derived_rules)
