"""The adapter protocol: all that is special to one framework."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from .._base.errors import ArgumentError, ConversionError
from .._base.spec import Array, DType, Spec
from .._base.structure import Container
from .._calls.call import FrameworkOps
from .._calls.rule_call import RuleCall
from .calculus import Calculus
from .engine import Engine, Guest, Harness
from .loop import WHO, Leaves, Loop

Shortcut: TypeAlias = Callable[[Sequence[Any]], Any]
"""From an op's arguments to its packed results. It gives `None`, and has done nothing, unless all
is as it was when it was made: the arrays' kinds, the framework's state, and the op's rules."""


class Adapter(FrameworkOps, Protocol):
    """One framework. A method that refuses an array raises `ConversionError` with the reason."""

    name: str
    calculus: Calculus | None = None
    """Without it, ops work, but Jacobians and `newton` do not."""
    immutable: bool = False
    """The framework's arrays never change, so nobody may write to their memory."""
    traces_bytecode: bool = False
    """The framework compiles Python by interpreting its bytecode, and cannot follow `Op.__call__`.
    While it `is_tracing`, every call of an op goes to `trace_call` instead."""

    def owns(self, kind: type) -> bool:
        """Whether this is one of the framework's array types."""

    def describe(self, x: Array) -> tuple[tuple[int, ...], DType, str | None]:
        """Shape, dtype and device, such as "cpu" or "cuda:0"; `None` if it is not settled yet."""

    def spec(self, x: Array) -> Spec:
        return Spec(*self.describe(x)[:2])

    def scalar(self, value: complex, dtype: DType, like: Array) -> Array:
        """A 0-d array on the device of `like`."""

    def default_float(self) -> DType: ...

    def admit(self, x: Array) -> Array | None:
        """Another library's array as an input, if the framework's own ops would take it."""
        return None

    def lend(self, x: Array) -> Array:
        """The values as a NumPy or CuPy array, which is read-only if a write would do harm."""

    def lend_ordinary(self, x: Array) -> Array | None:
        """What `lend` gives, if `x` is a host array with nothing to check or to copy. It only saves
        time, so `None` is always right."""
        return None

    def lend_obstacle(self, x: Array) -> str | None:
        """Why `lend` has to copy."""
        return None

    def adopt(self, array: Array) -> Array:
        """The framework's array on the memory of a NumPy or CuPy array."""

    def adopt_obstacle(self, array: Array) -> str | None:
        """Why `adopt` needs a copy: aligned, writable and C-contiguous."""
        return None

    def duplicate(self, x: Array, copy: bool) -> Array:
        """The values of `x` in the same framework, with no gradient."""

    def move(self, x: Array, device: Any) -> Array:
        """`x` on another device, with a gradient that comes back."""
        raise ConversionError(f"{self.name} arrays cannot be moved by adbridge.")

    def result_obstacle(self, args: Sequence[Array]) -> str | None:
        """Why an array that a kernel returns for these inputs has to be copied."""
        return None

    def shortcut(self, call: RuleCall, args: Sequence[Array]) -> Shortcut | None:
        """For a call that has passed the checks, and that may be repeated with arrays like these.
        It only saves time, so `None` is always right."""
        return None

    def launch(self, kernel: Any, values: Sequence[Any], sizes: tuple[Any, Any, Any]) -> Any:
        """A bare launch on the framework's own arrays, which it updates in place. `kernel` is an
        `InPlaceKernel` of `adbridge.compiler.host_code`, and `sizes` are the grid, the block and
        the shared bytes. It may give the plan that ran and an `OnArrays`, to repeat it quickly."""
        raise ArgumentError(
            f"{kernel.owner}: a bare launch cannot update {self.name} arrays in place. Pass NumPy "
            "or CuPy arrays or PyTorch tensors, or make an op of the kernel."
        )

    def scan(self, loop: Loop) -> tuple[Leaves, Leaves]:
        """The leaves of the last carry, and those of each `y` stacked."""
        raise ArgumentError(f"{WHO}: the adapter of {self.name} has no scan. Write a plain loop.")

    def open_container(self, x: Any) -> Container | None:
        """Its children, if the framework has registered its type as a tree."""
        return None

    def is_tracing(self) -> bool:
        return False

    def trace_call(self, token: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Record a call of `live_ops[token]` in the graph that is being traced."""
        raise TypeError(
            f"The adapter of {self.name} says that it is tracing, but has no trace_call."
        )

    def outside_graph(self, f: Callable[..., Any]) -> Callable[..., Any]:
        """`f`, such that the tracer leaves it to Python."""
        return f

    def engine(self) -> Engine | None:
        """The framework's own differentiation. With it, `check_op` covers the framework."""
        return None

    def harness(self, device: str) -> Harness | None:
        """How `check_op` runs an op on "cpu" or "cuda"; `None` if the framework cannot."""
        return Harness(self.name) if device == "cpu" else None

    def guest(self, f: Any, traceable: bool) -> tuple[Guest, Callable[..., Any]] | None:
        """What makes the framework's function or model `f` an op, and the function to call for it.
        If it is not `traceable`, its shapes depend on data."""
        return None
