"""The module paths in pickles. New ones name public paths, so private modules are free to move.
Those of format 1 name the private modules of that release, which are stood in for here."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

_FORMAT_1_MODULES = (
    "_batching _binding _calculus _call _containers _convert _dispatch _errors _explain _linear "
    "_memory _op _primal _results _spec _static _stored compiler._cuda_op compiler._deploy "
    "compiler._host compiler._kernel compiler._program compiler._source foreign._function"
).split()
_FORMAT_1_KERNEL_PARTS = "CpuCode", "Leaf", "Program", "Source", "Types"
_FORMAT_1_NAMES = {"Primal": "RuleCall", "Tracer": "FrameworkOps"}


def publish(namespace: Mapping[str, Any]) -> None:
    """Make a public module, given by its `globals()`, the `__module__` of what it exports."""
    for name in namespace["__all__"]:
        value = namespace.get(name)
        home = getattr(value, "__module__", "")
        if callable(value) and home.startswith("adbridge.") and "._" in home:
            value.__module__ = namespace["__name__"]


class Attributes:
    """Receives the attributes of a private object in an old pickle. `Kernel` migrates them."""


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        package = self.__name__.rpartition(".")[0]
        if package == "adbridge.compiler" and name in _FORMAT_1_KERNEL_PARTS:
            return Attributes
        name = _FORMAT_1_NAMES.get(name, name)
        if not name.startswith("_"):  # tools probe every module for `__file__` and the like
            for module in map(import_module, [package, "adbridge.adapter"]):
                if name in module.__all__:
                    return getattr(module, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def keep_old_pickles_loading() -> None:
    """Pickle imports `adbridge` first, and then finds the old module in `sys.modules`."""
    for name in _FORMAT_1_MODULES:
        sys.modules[f"adbridge.{name}"] = _MovedModule(f"adbridge.{name}")
