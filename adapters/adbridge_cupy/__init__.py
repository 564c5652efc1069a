"""adbridge's adapter for CuPy and NumPy arrays, plain or on the tape. It does not need CuPy."""

from ._adapter import adapter, tape_op

__all__ = ["adapter", "tape_op"]
tape_op.__module__ = __name__  # so that a pickle names this path
