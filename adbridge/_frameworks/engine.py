"""A framework as a differentiation engine: for derived rules, foreign functions and `check_op`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from .._base.spec import Array, Spec

Flat: TypeAlias = Callable[..., Sequence[Array]]
"""A function from arrays to a list of arrays."""
Transform: TypeAlias = Callable[[Flat], Flat]
CAPTURED = "_captured"
"""The keyword by which what a function closes over becomes inputs. Saved programs have it."""


class Engine(Protocol):
    """Gradients are in PyTorch's convention."""

    def vjp(self, f: Flat, primals: Sequence[Array], seeds: Sequence[Array]) -> Sequence[Array]: ...
    def jvp(self, f: Flat, primals: Sequence[Array], seeds: Sequence[Array]) -> Sequence[Array]: ...


class Guest(Engine, Protocol):
    """The framework that a function comes from."""

    name: str
    has_state: bool
    """A function may draw from a global generator, or change what it closes over."""

    def captured(self, keywords: Mapping[str, Any]) -> Any:
        """For a caller in this same framework: a tree of the arrays that the function closes over
        and that need a gradient. Unless it is `None`, the function gets it back as `CAPTURED`."""
        return None

    def enter(self, array: Array) -> Array:
        """A NumPy or CuPy array as the framework's, shared where it can be."""

    def leave(self, x: Array) -> Array:
        """The reverse. It is writable only if nothing else will use the memory."""

    def infer(self, f: Callable[..., Any], inputs: Sequence[Spec]) -> Any:
        """What `f` would return, with a Spec for each array."""

    def compiled(self, f: Flat) -> Flat: ...

    def recorder(
        self, f: Flat, inexact: Sequence[bool], wanted: Sequence[bool]
    ) -> Callable[..., Any]:
        """A function that gives `f`'s results, and their pullback to the inexact inputs."""

    def pull_some(
        self, pull: Callable[..., Any], cotangents: Sequence[Array], active: Sequence[bool]
    ) -> Sequence[Array | None]:
        """Runs a pullback from `recorder`. It may give `None` for an input that is not `active`."""
        found: Sequence[Array] = pull(cotangents)
        return found

    def batched(
        self, f: Flat, mapped: Sequence[bool], args: Sequence[Array]
    ) -> Sequence[Array] | None:
        """`f` over the leading axis of the `mapped` arguments, if the framework can do that."""

    def state_bytes(self) -> int:
        """The room that the state needs now. It may grow."""
        return 0

    def state(self, device: str, size: int) -> Array:
        """As bytes on the host. `size` is something that `state_bytes` has given."""
        return np.empty(0, np.uint8)

    def can_replay(self, state: Array) -> bool:
        """False if something has changed since that `state` cannot undo."""
        return True

    def replaying(self, state: Array, device: str) -> AbstractContextManager[None]:
        """Go back to `state`, and return to the present one afterwards."""
        return nullcontext()

    def copies(self) -> Iterator[str]: ...


class Comparison(NamedTuple):
    """Two arrays that `check_op` requires to agree."""

    check: str
    name: str
    found: Array
    expected: Array


class HostFunction(Protocol):
    """Host code with a backward of its own, which an adapter can also derive."""

    name: str
    samples: Callable[[], Iterable[Any]] | None

    def compare_backwards(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Iterator[Comparison]: ...


def host_function_of(x: object) -> HostFunction | None:
    """It may be a model's `forward`."""
    candidates: tuple[Any, ...] = x, x.forward if hasattr(type(x), "forward") else None  # type: ignore[attr-defined]
    return next((f for f in candidates if hasattr(type(f), "compare_backwards")), None)


@dataclass(frozen=True)
class Harness:
    """What `check_op` tries in one framework on one device, beyond values and derivatives."""

    library: str
    """Its name for `adbridge.convert`."""
    transforms: Mapping[str, Transform] = field(default_factory=dict)
    """By name, ways to run a function that must change neither its values nor its derivatives."""
    value_transforms: Mapping[str, Transform] = field(default_factory=dict)
    """The same, where the engine cannot differentiate the transformed function."""
    vmap: Transform | None = None
    strided: Callable[[Array], Array] | None = None
    """Gives the same values in memory that is not contiguous."""
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """It is entered around all checks."""
