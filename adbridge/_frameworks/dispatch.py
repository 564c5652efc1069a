"""How an adapter is found. Only this module knows which frameworks have one built in."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from .adapter import Adapter

_BUILT_IN = {
    "numpy": "adbridge_cupy",
    "cupy": "adbridge_cupy",
    "adbridge": "adbridge_cupy",
    "torch": "adbridge_torch",
    "jax": "adbridge_jax",
    "jaxlib": "adbridge_jax",
}
"""From the top-level package that defines an array type to the module that has its `adapter`."""
_tracing_packages = [("torch", "adapter_for_torch")]
"""Those whose adapter `traces_bytecode`, each with the attribute of this module that loads it. A
plug-in's joins when its adapter is first loaded."""
_by_type: dict[type, Adapter | None] = {}


def adapter_of(x: object) -> Adapter | None:
    kind = type(x)
    try:
        return _by_type[kind]
    except KeyError:
        packages = (base.__module__.partition(".")[0] for base in kind.__mro__[:-1])
        adapters = (adapter_named(p) for p in packages if p != "builtins")
        found = _by_type[kind] = next((a for a in adapters if a and a.owns(kind)), None)
        return found


def adapter_named(package: str) -> Adapter | None:
    found: Any = None
    if package in _BUILT_IN:
        found = import_module(_BUILT_IN[package]).adapter
    elif package in _plugins():
        found = _plugins()[package].load()
        entry = package, f"adapter_for_{package}"
        if getattr(found, "traces_bytecode", False) and entry not in _tracing_packages:
            _tracing_packages.append(entry)
    return found


def kernel_adapter() -> Adapter:
    """That of NumPy and CuPy arrays, whose engine is the tape."""
    adapter = adapter_named("numpy")
    assert adapter is not None
    return adapter


def installed_adapters() -> Iterator[Adapter]:
    """One for each framework that is installed, the `kernel_adapter` first."""
    seen = []
    for package in [*_BUILT_IN, *_plugins()]:
        is_installed = package in sys.modules or find_spec(package)
        if is_installed and (adapter := adapter_named(package)) and adapter not in seen:
            seen.append(adapter)
            yield adapter


def loaded_adapters() -> Iterator[Adapter]:
    """Those of the frameworks that the program has imported."""
    for package in "jax", "torch", *_plugins():
        if package in sys.modules and (adapter := getattr(_this_module, f"adapter_for_{package}")):
            yield adapter


@cache
def _plugins() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group="adbridge.adapters")}


def tracing_adapter() -> Adapter | None:
    """The adapter whose framework is interpreting this very code, if one is."""
    for package, attribute in _tracing_packages:
        if package in sys.modules:
            adapter: Adapter | None = getattr(_this_module, attribute)
            if adapter is not None and adapter.is_tracing():
                return adapter
    return None


def __getattr__(name: str) -> Adapter | None:
    """`adapter_for_<package>` loads that adapter. An op's first call may already be traced, and a
    tracer that cannot follow an import by name still evaluates a module's attribute for real."""
    package = name.removeprefix("adapter_for_")
    if package == name:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    adapter = None
    # A release that is too old for its adapter fails only when one of its arrays is passed.
    with suppress(ImportError, AttributeError):
        adapter = adapter_named(package)
    globals()[name] = adapter
    return adapter


_this_module = sys.modules[__name__]
