"""adbridge's JAX adapter."""

from adbridge.adapter import require

require("jax", "adbridge_jax")

from ._adapter import adapter, custom_vjp  # noqa: E402
from ._native import register_handlers  # noqa: E402

__all__ = ["adapter", "custom_vjp", "register_handlers"]
custom_vjp.__module__ = register_handlers.__module__ = __name__  # so that a pickle names this path
