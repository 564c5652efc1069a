"""A function of trees, seen as a function of their leaves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._base.errors import ArgumentError, ConversionError, Error, RuleError
from .._base.spec import Array, Spec
from .._base.static import remember, static_key
from .._base.structure import Structure
from .._frameworks.adapter import Adapter
from .._frameworks.convert import convert
from .._frameworks.dispatch import adapter_of
from .._frameworks.engine import CAPTURED, Guest
from .._frameworks.trees import flatten, hidden_arrays
from ._turns import turn

TREE = "_tree"
"""The static argument that holds the structures. Saved programs have this name."""


@dataclass(frozen=True, repr=False)
class Structures:
    arguments: Structure
    results: Structure | None = None
    """It is known once the inputs' shapes are."""

    def __repr__(self) -> str:
        """What a saved program has: the arguments, with 0 for each array."""
        if not self.arguments.is_plain:
            return "<a dataclass or a registered tree>"
        return repr(self.arguments.unflatten([0] * len(self.arguments.paths)))


class _UnknownShapes(RuleError, RuntimeError, IndexError):
    """It is also of the kind that the framework raised, for callers that catch that."""


def _is_array_there(number: Any, is_in_plain_containers: bool) -> bool:
    return is_in_plain_containers or isinstance(number, np.inexact)


def _is_input(keyword: Any) -> bool:
    arrays = [x for x in flatten(keyword)[0] if adapter_of(x)]
    if arrays and all(type(x) is np.ndarray for x in arrays):
        try:  # an object that hashes by identity, with tables that the function reads as they are
            return not static_key("", {"": keyword})
        except ArgumentError:
            pass
    return bool(arrays)


def _by_path(leaves: Sequence[Any], structure: Structure) -> list[Any]:
    """In an order that does not depend on a dict's, which JAX changes and `out=` may not match."""
    return [leaves[i] for i in _order(structure)]


def _order(structure: Structure) -> list[int]:
    return sorted(range(len(structure.paths)), key=structure.paths.__getitem__)


def pack(results: Sequence[Any], static: Mapping[str, Any]) -> Any:
    structure = static[TREE].results
    found = dict(zip(_order(structure), results, strict=False))
    return structure.unflatten(found[i] for i in range(len(found)))


def _call_nested(f: Callable[..., Any], arrays: Sequence[Any], static: Mapping[str, Any]) -> Any:
    args, named = static[TREE].arguments.unflatten(arrays)
    return f(*args, **named, **{k: v for k, v in static.items() if k != TREE})


@dataclass
class NestedFunction:
    source: Adapter
    guest: Guest
    function: Callable[..., Any]
    out: Callable[..., Any] | None
    name: str
    _inferred: dict[Hashable, tuple[list[Spec], Structure]] = field(default_factory=dict)

    def flatten_arguments(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """A keyword that holds arrays is an input, like the positional arguments."""
        arrays = (x for x in flatten((tuple(args), dict(keywords)))[0] if type(x) is not np.ndarray)
        if {*map(adapter_of, arrays)} - {None} == {self.source} and CAPTURED not in keywords:
            with turn(self.guest.has_state):
                captured = self.guest.captured(keywords)
            keywords = keywords if captured is None else {**keywords, CAPTURED: captured}
        named = {k: v for k, v in keywords.items() if _is_input(v)}
        static = {k: v for k, v in keywords.items() if k not in named}
        leaves, structure = flatten((tuple(args), named), _is_array_there)
        if fault := hidden_arrays(structure):
            raise ArgumentError(f"{self.name}: {_in_arguments(fault)}")
        for path, value in structure.statics:
            static_key(self.name, {_in_arguments(path): value})
        return self._as_callers(leaves), static | {TREE: Structures(structure)}

    def _as_callers(self, leaves: list[Any]) -> list[Any]:
        """The source's own constants, such as random keys, join the caller's framework."""
        others = (x for x in leaves if type(x) is not np.ndarray)
        like = next((x for x in others if adapter_of(x) not in (None, self.source)), None)
        caller, calculus = adapter_of(like), self.source.calculus
        if caller is None or calculus is None:
            return leaves

        def joined(x: Any) -> Any:
            if adapter_of(x) is not self.source or calculus.varies(x):
                return x
            try:
                x = convert(x, caller.name)
            except ConversionError as error:
                raise ArgumentError(f"{self.name}: {error}") from None
            here, there = caller.describe(x)[2], caller.describe(like)[2]
            return caller.move(x, there) if here and there and here != there else x

        return [*map(joined, leaves)]

    def flat(self, /, *arrays: Array, **static: Any) -> list[Array]:
        leaves, structure = self._flatten_results(_call_nested(self.function, arrays, static))
        found, expected = dict(structure.statics), dict(static[TREE].results.statics)
        for path in found.keys() | expected.keys():
            value = found.get(path, "an array or nothing")
            if _is_data(value, expected.get(path)) and repr(value) != repr(expected.get(path)):
                raise RuleError(
                    f"{self.name}: result{path} is {value!r}, but was {expected.get(path)!r} when "
                    "the shapes were found. What is not an array is static, so return an array."
                )
        return _by_path(leaves, structure)

    def _flatten_results(self, results: Any) -> tuple[list[Any], Structure]:
        # A framework that compiles the function returns its numbers as arrays.
        makes_arrays = self.source.immutable
        return flatten(results, lambda x, is_plain: makes_arrays and _is_array_there(x, is_plain))

    def with_results(self, specs: Sequence[Spec], static: Mapping[str, Any]) -> Mapping[str, Any]:
        """The static values, with the results' structure."""
        given = static[TREE]  # from a saved program, it is the `repr` read back
        arguments = given.arguments if isinstance(given, Structures) else _read_back(given)
        results = self.results(specs, {**static, TREE: Structures(arguments)})[1]
        return {**static, TREE: Structures(arguments, results)}

    def results(
        self, specs: Sequence[Spec], static: Mapping[str, Any]
    ) -> tuple[list[Spec], Structure]:
        """The Specs of what the function returns, by their paths, and its structure."""
        if out := self.out:

            def declared(*args: Any, **keywords: Any) -> Any:
                return out(*args, **{k: v for k, v in keywords.items() if k != CAPTURED})

            leaves, structure = flatten(_call_nested(declared, specs, static))
            return _by_path(leaves, structure), structure
        shapes = tuple((tuple(map(int, x.shape)), x.dtype) for x in specs)
        key = shapes, static_key(self.name, {**static, TREE: static[TREE].arguments})
        return self._inferred.get(key) or remember(self._inferred, key, self._infer(specs, static))

    def _infer(
        self, specs: Sequence[Spec], static: Mapping[str, Any]
    ) -> tuple[list[Spec], Structure]:
        seen = []

        def flat(*arrays: Array) -> list[Array]:
            leaves, structure = self._flatten_results(_call_nested(self.function, arrays, static))
            seen.append(structure)
            return _by_path(leaves, structure)

        try:
            with turn(self.guest.has_state):
                found = self.guest.infer(flat, specs)
        except Exception as error:
            cure = (
                f"Raised while {self.guest.name} inferred the shapes of the results of "
                f"{self.name}. If the function needs its inputs' values, give out=."
            )
            kinds = RuntimeError, TypeError, ValueError, IndexError
            if isinstance(error, kinds) and not isinstance(error, Error):
                raise _UnknownShapes(f"{type(error).__name__}: {error}\n{cure}") from error
            error.add_note(cure)
            raise
        if fault := hidden_arrays(seen[-1]):
            raise RuleError(f"{self.name}: result{fault}")
        return found, seen[-1]


def _is_data(*values: Any) -> bool:
    """Other static results, such as functions, may be new objects on each run."""
    return any(isinstance(x, int | float | complex | np.generic | str) for x in values)


def _read_back(skeleton: Any) -> Structure:
    return flatten(skeleton, _is_array_there)[1]


def _in_arguments(path: str) -> str:
    return ("args" if path.startswith("[0]") else "keywords") + path[3:]
