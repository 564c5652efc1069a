"""Write a kernel and its pullback once; differentiate it in PyTorch, JAX and a CuPy/NumPy tape."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import registry
from ._base.errors import (
    ArgumentError,
    CompileError,
    ConversionError,
    DeviceAssertionError,
    DuplicateError,
    Error,
    MissingDependencyError,
    NonFiniteError,
    NoRuleError,
    OutOfBoundsError,
    RaceError,
    RuleError,
    UnknownOpError,
)
from ._base.memory import namespace
from ._base.pickling import keep_old_pickles_loading, publish
from ._base.spec import Spec
from ._base.version import __version__ as __version__
from ._frameworks.convert import convert
from ._ops.explain import explain
from ._ops.linear import linear
from ._ops.op import Op
from ._ops.python_kernel import op
from ._ops.scan import scan

if TYPE_CHECKING:
    from . import compiler, foreign, jacobians, rules, tape, testing
    from .compiler import (
        cuda_kernel,
        elementwise_kernel,
        kernel,
        python_kernel,
        reduction_kernel,
        triton_kernel,
    )
    from .foreign import from_jax, from_torch, from_warp
    from .jacobians import Banded, BlockDiagonal, jacobian, newton, prepare_jacobian

_LAZY = {
    "compiler": (
        "cuda_kernel",
        "elementwise_kernel",
        "kernel",
        "python_kernel",
        "reduction_kernel",
        "triton_kernel",
    ),
    "jacobians": ("Banded", "BlockDiagonal", "jacobian", "newton", "prepare_jacobian"),
    "foreign": ("from_jax", "from_torch", "from_warp"),
    "rules": (),
    "testing": (),
    "tape": (),
}
__all__ = [
    "ArgumentError",
    "Banded",
    "BlockDiagonal",
    "CompileError",
    "ConversionError",
    "DeviceAssertionError",
    "DuplicateError",
    "Error",
    "MissingDependencyError",
    "NoRuleError",
    "NonFiniteError",
    "Op",
    "OutOfBoundsError",
    "RaceError",
    "RuleError",
    "Spec",
    "UnknownOpError",
    "compiler",
    "convert",
    "cuda_kernel",
    "elementwise_kernel",
    "explain",
    "foreign",
    "from_jax",
    "from_torch",
    "from_warp",
    "jacobian",
    "jacobians",
    "kernel",
    "linear",
    "namespace",
    "newton",
    "op",
    "prepare_jacobian",
    "python_kernel",
    "reduction_kernel",
    "registry",
    "rules",
    "scan",
    "tape",
    "testing",
    "triton_kernel",
]
publish(globals())
keep_old_pickles_loading()


def __getattr__(name: str) -> Any:
    """Subpackages load on first use, which keeps `import adbridge` light."""
    for package, names in _LAZY.items():
        if name == package or name in names:
            module = import_module(f".{package}", __name__)
            return module if name == package else getattr(module, name)
    raise AttributeError(f"module 'adbridge' has no attribute {name!r}")
