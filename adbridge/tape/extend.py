"""The door through which an adapter puts its own operations on the tape."""

from ._engine import Primitive, Pull, apply, is_traced, plain

__all__ = ["Primitive", "Pull", "apply", "is_traced", "plain"]
