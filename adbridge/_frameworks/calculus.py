"""What the Jacobian tools need from a framework, beyond running ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from .._base.spec import Array

Function = Callable[[Array], Array]
State = TypeVar("State")


class Calculus(Protocol):
    """A *stack* is an array with one more leading axis, along which the seeds lie."""

    def namespace(self, like: Array) -> Any:
        """A module with the array API's common functions."""

    def constant(self, values: Array, like: Array) -> Array:
        """A NumPy array's values, on the device of `like`."""

    def pushforwards(self, f: Function, x: Array) -> Function:
        """From a stack of tangents of `x` to the stack of those of `f(x)`."""

    def pullbacks(self, f: Function, x: Array) -> tuple[Array, Function]:
        """`f(x)`, computed once, and a function from a stack of cotangents to their gradients."""

    def rehearse(self, f: Function, x: Array) -> None:
        """Raise now what a missing rule would raise only when `f` is compiled."""

    def stop(self, x: Array) -> Array:
        """The values, with no derivative."""

    def varies(self, x: Array) -> bool:
        """Whether a derivative of `x` may be asked for."""

    def vanishing(self, f: Function, x: Array) -> Array:
        """`f(x)`, where the value of that is known to be zero, and only its derivatives matter."""
        return f(x)

    def with_operands(self, change: Function, f: Function, x: Array) -> Array:
        """`f(x)`, where each array that `f` takes from outside goes through `change` first, and
        perhaps each that it makes. The order of those must be the same for every `x`."""
        return f(x)

    def solve(self, a: Array, b: Array) -> Array:
        """A stack of solutions, for matrices and vectors. A singular one's is not finite."""

    def while_loop(
        self, go_on: Callable[[State], Array], step: Callable[[State], State], state: State
    ) -> State:
        while go_on(state):
            state = step(state)
        return state

    def sparse(self, pattern: Any, like: Array) -> Function:
        """From values, in the order of a SciPy CSR pattern, to the framework's sparse matrix."""
