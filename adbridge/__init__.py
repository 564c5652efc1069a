"""Write a kernel and its pullback once; differentiate it in PyTorch, JAX and a CuPy/NumPy tape."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import registry
from ._convert import convert
from ._errors import (
    ArgumentError,
    CompileError,
    ConversionError,
    DuplicateError,
    Error,
    MissingDependencyError,
    NoRuleError,
    OutOfBoundsError,
    RuleError,
    UnknownOpError,
)
from ._explain import explain
from ._linear import linear
from ._memory import namespace
from ._op import Op, op
from ._spec import Spec

if TYPE_CHECKING:
    from . import compiler, rules, tape
    from .compiler import cuda_kernel, kernel

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "CompileError",
    "ConversionError",
    "DuplicateError",
    "Error",
    "MissingDependencyError",
    "NoRuleError",
    "Op",
    "OutOfBoundsError",
    "RuleError",
    "Spec",
    "UnknownOpError",
    "compiler",
    "convert",
    "cuda_kernel",
    "explain",
    "kernel",
    "linear",
    "namespace",
    "op",
    "registry",
    "rules",
    "tape",
]


def __getattr__(name: str) -> Any:
    """Subpackages load on first use, which keeps `import adbridge` light."""
    if name in ("cuda_kernel", "kernel"):
        return getattr(import_module(".compiler", __name__), name)
    if name in ("compiler", "rules", "tape"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module 'adbridge' has no attribute {name!r}")
