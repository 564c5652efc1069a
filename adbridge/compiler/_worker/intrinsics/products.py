"""The intrinsics of a running product that can be undone. Only a GPU has them.

`multiplied` in include/printed.h describes its state.
"""

from __future__ import annotations

from .entry import PURE, Intrinsic

STATES = {kind: f"{{ {kind}, {kind}, i64, i64 }}" for kind in ("float", "double")}
MULTIPLIED, DIVIDED, VALUE = (
    {kind: f"adbridge_{name}_{kind}" for kind in STATES}
    for name in ("multiplied", "divided", "product_value")
)


def _pure(name: str, result: str, operands: str, cuda: str) -> tuple[str, Intrinsic]:
    return name, Intrinsic(cuda=cuda, declaration=f"declare {result} @{name}({operands}) {PURE}")


PRODUCTS = dict(
    entry
    for kind, state in STATES.items()
    for entry in (
        _pure(MULTIPLIED[kind], state, f"{state}, {kind}", "multiplied({0}, {1})"),
        _pure(DIVIDED[kind], state, f"{state}, {kind}", "divided({0}, {1})"),
        _pure(VALUE[kind], kind, state, "product_value({0})"),
    )
)
