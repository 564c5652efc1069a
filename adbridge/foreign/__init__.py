"""Other systems' differentiable functions, as ops. See docs/foreign.md."""

from .._base.pickling import publish
from .._frameworks.engine import Guest
from ._hosted import from_jax, from_torch
from ._warp import from_warp

__all__ = ["Guest", "from_jax", "from_torch", "from_warp"]
publish(globals())
