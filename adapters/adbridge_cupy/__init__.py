"""adbridge's adapter for CuPy and NumPy arrays, plain or on the tape. It does not need CuPy."""

from ._adapter import adapter, tape_op

__all__ = ["adapter", "tape_op"]
