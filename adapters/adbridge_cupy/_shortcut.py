"""A quick way for a compiled kernel on plain NumPy arrays, whose scalars keep changing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from adbridge import Spec
from adbridge.adapter import Buffers, RuleCall, remember, spec_of
from adbridge.tape import extend

Shortcut = Callable[[Sequence[Any], Mapping[str, Any]], Any]
_BUFFERS = Buffers.plain(np)


def varying_shortcut(
    call: RuleCall,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    rebind: object,
    known: dict[Any, Any],
) -> Shortcut | None:
    """From the second call with arrays like these. It gives `None` where it does not fit."""
    if not (likeness := _likeness(args)):
        return None
    if (key := (np, call.rules.revision(), *keywords, *likeness)) not in known:
        remember(known, key, True)
        return None
    inputs: list[Spec] = [*map(spec_of, args)]
    if not (known[key] and (vary := call.varying(inputs))):
        known[key] = False
        return None
    names, specs, revision = {*keywords}, call.specs(inputs), call.rules.revision()

    def shortcut(args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        fits = keywords.keys() == names and _likeness(args) == likeness
        if not (fits and call.rules.revision() == revision and (launch := vary(keywords))):
            return None
        results = [_BUFFERS.new(at, spec, False) for at, spec in enumerate(specs)]
        return call.pack(results) if launch(*[x.ctypes.data for x in (*args, *results)]) else None

    return shortcut


def _likeness(args: Sequence[Any]) -> list[Any] | None:
    """`None` unless machine code can take them as they are."""
    for x in args:
        if type(x) is not np.ndarray or not (x.flags.c_contiguous and x.flags.aligned):
            return None
        if not x.dtype.isnative:
            return None
    return None if extend.is_changing_operands() else [(x.shape, x.dtype) for x in args]
