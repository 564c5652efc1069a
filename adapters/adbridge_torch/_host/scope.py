"""While host code runs, its thread has a scope. Other threads see PyTorch as it is.

What cannot be done for one thread is a *patch*. It is in place while any thread has a scope, and
passes on whatever comes from outside one.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, wraps
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any

import torch

import adbridge

from .addresses import Addresses

Patch = Callable[[Any, ExitStack], None]
"""It changes a module, and leaves on the stack what undoes that."""
_LIBRARIES = frozenset(
    "torch adbridge adbridge_torch adbridge_jax adbridge_cupy cupy numba".split()
)


@dataclass
class Scope:
    device: torch.device
    derives: bool = False
    """Whether a Function's forward is differentiated, in place of its backward."""
    checked: bool | None = None
    arguments: Sequence[Any] = ()
    """Those from which a batch of `vmap` may come."""
    keeps_strides: bool = False
    """Whether a Function's own backward gets its cotangents as PyTorch has them, for a check."""
    addresses: Addresses = field(default_factory=Addresses)
    in_derived_forward: int = 0
    functions: int = 0
    """How many of the code's own Functions have been applied."""
    escapes: int = 0
    """How often a float has left autograd, as by `item` or `detach`."""
    pending: Any = None
    """For the Function that is being applied."""

    def settings(self) -> Scope:
        """For a scope that is entered later. It keeps no tensor alive."""
        return Scope(self.device, self.derives, self.checked, (), self.keeps_strides)


class _Local(threading.local):
    scope: Scope | None = None


local = _Local()


def on_cpu() -> bool:
    return local.scope is not None and local.scope.device.type != "cuda"


def is_users(frame: FrameType | None) -> bool:
    """Only the host code itself is told that the CPU is a GPU. PyTorch's Python needs the truth."""
    return (
        frame is not None
        and frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    )


def replace(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)


def inside_scopes(original: Callable[..., Any], instead: Callable[..., Any]) -> Callable[..., Any]:
    """A method that calls `instead`, with the scope first, where there is one."""

    @wraps(original)
    def method(*args: Any, **keywords: Any) -> Any:
        scope = local.scope
        return instead(scope, *args, **keywords) if scope else original(*args, **keywords)

    return method


def kernel_for(scope: Scope, function: Any) -> Any:
    """Our launcher of a kernel that is written in Python."""
    kernels = vars(function).setdefault("adbridge_kernels", {})
    if scope.checked not in kernels:
        kernels[scope.checked] = adbridge.kernel(function, checked=scope.checked)
    return kernels[scope.checked]


def overlay(names: Mapping[str, Any], applies: Callable[[], bool] = on_cpu) -> Patch:
    """A patch by which host code finds these attributes in a module. Its dict stays as it is."""

    def attribute(name: str) -> property:
        def get(module: ModuleType) -> Any:
            if applies() and is_users(sys._getframe(1)):
                return names[name]
            if name not in vars(module):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return vars(module)[name]

        return property(get, lambda module, value: vars(module).update({name: value}))

    @cache
    def overlaid(base: type) -> type:
        return type("module", (base,), {name: attribute(name) for name in names})

    def patch(module: ModuleType, undo: ExitStack) -> None:
        undo.callback(setattr, module, "__class__", type(module))
        module.__class__ = overlaid(type(module))  # type: ignore[arg-type]

    return patch


class Patches:
    """By the names of their modules. As an import finder, it patches those that come later."""

    def __init__(self, patches: Mapping[str, Patch]) -> None:
        self._patches, self._lock = patches, threading.RLock()
        self._users, self._undo, self._finding = 0, ExitStack(), set[str]()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                if self._users == 1:
                    self._install()
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _install(self) -> None:
        sys.meta_path.insert(0, self)
        self._undo.callback(sys.meta_path.remove, self)
        for name in self._patches.keys() & sys.modules.keys():
            if type(module := sys.modules[name]) is ModuleType:
                self._patches[name](module, self._undo)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """A finder that it asks may ask it in turn, as that of numba-cuda does."""
        if name not in self._patches or name in self._finding:
            return None
        self._finding.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in [*sys.meta_path])
            spec = next(filter(None, specs), None)
        finally:
            self._finding.remove(name)
        if spec and (loader := spec.loader):
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                with self._lock:
                    if self._users:
                        self._patches[name](module, self._undo)

            loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
