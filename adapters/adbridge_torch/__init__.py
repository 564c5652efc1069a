"""adbridge's PyTorch adapter."""

from adbridge.adapter import require

require("torch", "adbridge_torch")

from ._adapter import adapter, function  # noqa: E402
from ._extensions.loading import load_extension, load_inline  # noqa: E402
from ._launcher import launcher  # noqa: E402
from ._module import OpModule, as_module  # noqa: E402

__all__ = ["adapter", "as_module", "function", "launcher", "load_extension", "load_inline"]
# So that a pickle names this path.
OpModule.__module__ = as_module.__module__ = function.__module__ = __name__
launcher.__module__ = load_extension.__module__ = load_inline.__module__ = __name__
