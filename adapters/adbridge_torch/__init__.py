"""adbridge's PyTorch adapter."""

from adbridge.adapter import require

require("torch", "adbridge_torch")

from ._adapter import adapter, function  # noqa: E402

__all__ = ["adapter", "function"]
function.__module__ = __name__  # so that a pickle names this path
