"""What is left of a tree without its leaves. `_frameworks/trees.py` takes a tree apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Container(NamedTuple):
    """One level of a tree."""

    labels: Sequence[str]
    """Each child's step of its path, such as `[0]` or `.weight`."""
    children: Sequence[Any]
    rebuild: Callable[[list[Any]], Any]
    """From new children. It must not keep the old ones alive."""
    metadata: Any = None
    """With the type and the labels, all that `rebuild` depends on. It is compared, not hashed."""


@dataclass(frozen=True)
class Branch:
    kind: type
    labels: tuple[str, ...]
    children: tuple[Branch | Static | None, ...]
    """`None` is the place of a leaf."""
    metadata: Any = field(hash=False)
    rebuild: Callable[[list[Any]], Any] = field(compare=False)


@dataclass(frozen=True)
class Static:
    key: Any
    value: Any = field(compare=False)


class Structure:
    """A tree's containers and static values. Equal structures rebuild equal trees."""

    def __init__(
        self,
        root: Branch | Static | None,
        paths: Sequence[str],
        statics: Sequence[tuple[str, Any]],
        is_plain: bool,
    ) -> None:
        self.root = root
        self.paths = paths
        """Of the leaves, such as `['layers'][0].weight`."""
        self.statics = statics
        """Each static value but `None`, after its path."""
        self.is_plain = is_plain
        """Whether its containers are all Python's own."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and (other is self or other.root == self.root)

    def __hash__(self) -> int:
        return hash(self.root)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        return _rebuilt(self.root, iter(leaves))


def _rebuilt(node: Branch | Static | None, leaves: Iterator[Any]) -> Any:
    if node is None:
        return next(leaves)
    if isinstance(node, Static):
        return node.value
    return node.rebuild([_rebuilt(child, leaves) for child in node.children])
