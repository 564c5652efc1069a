"""adbridge's PyTorch adapter."""

from adbridge.adapter import require

require("torch", "adbridge_torch")

from ._adapter import adapter, function  # noqa: E402
from ._module import as_module  # noqa: E402

__all__ = ["adapter", "as_module", "function"]
as_module.__module__ = function.__module__ = __name__  # so that a pickle names this path
