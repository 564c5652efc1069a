"""The door through which an adapter puts its own operations on the tape."""

from .._base.pickling import publish
from ._engine import (
    Primitive,
    Pull,
    apply,
    changing_operands,
    constant,
    is_changing_operands,
    is_recorded,
    is_traced,
    plain,
)
from ._forms import Linear
from ._scan import scan

__all__ = [
    "Linear",
    "Primitive",
    "Pull",
    "apply",
    "changing_operands",
    "constant",
    "is_changing_operands",
    "is_recorded",
    "is_traced",
    "plain",
    "scan",
]
publish(globals())
