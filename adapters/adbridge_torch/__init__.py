"""adbridge's PyTorch adapter."""

from adbridge.adapter import require

require("torch", "adbridge_torch")

from ._adapter import adapter, function  # noqa: E402
from ._module import OpModule, as_module  # noqa: E402

__all__ = ["adapter", "as_module", "function"]
# So that a pickle names this path.
OpModule.__module__ = as_module.__module__ = function.__module__ = __name__
