"""A function of nested containers, seen as a function of their leaves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._base.containers import leaves, map_leaves, with_leaves
from .._base.spec import Array, Spec
from .._frameworks.dispatch import adapter_of
from .._frameworks.engine import Guest

TREE = "_tree"
"""The static argument that holds the containers. Saved programs have this name."""


class Tree:
    """Containers without their leaves, as a static value."""

    def __init__(self, tree: Any) -> None:
        self.skeleton = map_leaves(lambda *_: 0, tree)
        self._text = repr(self.skeleton)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tree) and other._text == self._text


def by_path(tree: Any) -> list[Any]:
    """In an order that does not depend on a dict's, which JAX changes and `out=` may not match."""
    found = leaves(tree)
    return [found[path] for path in sorted(found)]


def flatten_arguments(
    args: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """A keyword that holds arrays is an input, like the positional arguments."""
    named = {k: v for k, v in keywords.items() if any(map(adapter_of, leaves(v).values()))}
    static = {k: v for k, v in keywords.items() if k not in named}
    tree = tuple(args), named
    return list(leaves(tree).values()), static | {TREE: Tree(tree)}


def _call_nested(f: Callable[..., Any], arrays: Sequence[Any], static: Mapping[str, Any]) -> Any:
    args, named = with_leaves(static[TREE].skeleton, arrays)
    return f(*args, **named, **{k: v for k, v in static.items() if k != TREE})


@dataclass(frozen=True)
class NestedFunction:
    guest: Guest
    function: Callable[..., Any]
    out: Callable[..., Any] | None

    def flat(self, /, *arrays: Array, **static: Any) -> list[Array]:
        return by_path(_call_nested(self.function, arrays, static))

    def results(self, specs: Sequence[Spec], static: Mapping[str, Any]) -> Any:
        """What the function returns, with a Spec for each array."""
        if self.out:
            return _call_nested(self.out, specs, static)
        try:
            return self.guest.infer(lambda *x: _call_nested(self.function, x, static), specs)
        except Exception as error:
            error.add_note(
                f"Raised while {self.guest.name} inferred the shapes of an op's results. If they "
                "need data, give out=."
            )
            raise
