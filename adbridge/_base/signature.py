"""The parameters of a user's function: inputs, buffers and static values."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from keyword import iskeyword
from typing import Any

from .errors import ArgumentError, RuleError

REQUIRED = inspect.Parameter.empty
_BUFFERS = ("out", "saved")


def place_of(function: Callable[..., Any]) -> str:
    """The file and line that define a function."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


@dataclass(frozen=True)
class Signature:
    """`inputs` and `static` map each name to its default, or to `REQUIRED`."""

    inputs: Mapping[str, Any]
    static: Mapping[str, Any]
    buffers: tuple[str, ...] = ()
    rest: str | None = None
    any_static: bool = False
    order: tuple[str, ...] | None = None
    """The positional parameters, when a buffer stands before an input."""

    @classmethod
    def of(cls, function: Callable[..., Any], owner: str) -> Signature:
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise RuleError(
                f"{owner}: cannot read the parameters of {function!r}. Wrap it in a `def`."
            ) from None
        inputs, static, order = {}, {}, []
        buffers: list[str] = []
        rest, any_static, ordered = None, False, False
        for p in parameters:
            if p.kind is p.VAR_POSITIONAL:
                rest, ordered = p.name, ordered or bool(buffers)
            elif p.kind is p.VAR_KEYWORD:
                any_static = True
            elif p.name in _BUFFERS:
                buffers.append(p.name)
                ordered = ordered or p.kind is p.POSITIONAL_ONLY
            elif p.kind is p.KEYWORD_ONLY:
                static[p.name] = p.default
            else:
                inputs[p.name] = p.default
                ordered = ordered or bool(buffers)
            if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD):
                order.append(p.name)
        positional = tuple(order) if ordered else None
        return cls(inputs, static, tuple(buffers), rest, any_static, positional)

    def names(self, count: int) -> tuple[str, ...]:
        """What to call each of `count` inputs."""
        extra = (f"{self.rest}[{i}]" for i in range(count - len(self.inputs)))
        return (*self.inputs, *extra)[:count]

    def caller(self, function: Callable[..., Any], static: Mapping[str, Any]) -> Callable[..., Any]:
        """`function` with the static values that it asks for; it takes the buffers by keyword."""
        if chosen := {k: v for k, v in static.items() if self.any_static or k in self.static}:
            function = partial(function, **chosen)
        if (order := self.order) is None:
            return function

        def in_order(*inputs: Any, **buffers: Any) -> Any:
            supply = iter(inputs)
            leading = [buffers.pop(n) if n in buffers else next(supply) for n in order]
            return function(*leading, *supply, **buffers)

        return in_order

    def bind(
        self, owner: str, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """A call's inputs in order and its static values, with the defaults filled in."""
        given = dict(keywords)
        inputs = list(args)
        names = list(self.inputs)
        if len(args) > len(names) and self.rest is None:
            raise self._misuse(owner, f"got {len(args)} inputs")
        for name in names[len(args) :]:
            inputs.append(given.pop(name, self.inputs[name]))
            if inputs[-1] is REQUIRED:
                raise self._misuse(owner, f"input '{name}' is missing")
        static = {name: given.pop(name, default) for name, default in self.static.items()}
        for name in given:
            if name in self.inputs:
                raise self._misuse(owner, f"input '{name}' is given twice")
            if name in _BUFFERS:
                raise self._misuse(owner, f"'{name}' is allocated for you, and cannot be passed")
            if not self.any_static:
                raise self._misuse(owner, f"there is no parameter '{name}'")
        for name, value in static.items():
            if value is REQUIRED:
                raise self._misuse(owner, f"static argument '{name}' is missing")
        return inputs, static | given

    def as_python(self, defaults: Mapping[str, Any]) -> inspect.Signature:
        """How a call is written. A struct's field is no identifier, so it is among the `**`."""
        kind = inspect.Parameter
        plain = [
            name
            for name in (*self.inputs, *self.static)
            if name.isidentifier() and not iskeyword(name)
        ]
        has_others = self.any_static or any(name not in plain for name in self.static)
        inputs = [
            kind(
                name if name in plain else f"input_{at}",
                kind.POSITIONAL_OR_KEYWORD,
                default=default,
            )
            for at, (name, default) in enumerate(self.inputs.items())
        ]
        static = ((name, defaults.get(name, x)) for name, x in self.static.items() if name in plain)
        parameters = [
            *inputs,
            *[kind(self.rest or "_", kind.VAR_POSITIONAL)] * bool(self.rest),
            *(kind(name, kind.KEYWORD_ONLY, default=default) for name, default in static),
            *[kind("keywords", kind.VAR_KEYWORD)] * has_others,
        ]
        return inspect.Signature(parameters, __validate_parameters__=False)

    def _misuse(self, owner: str, problem: str) -> ArgumentError:
        rest = [f"*{self.rest}"] if self.rest else []
        usage = ", ".join([*self.inputs, *rest, *(f"{name}=..." for name in self.static)])
        return ArgumentError(f"{owner}: {problem}. Call it as {owner}({usage}).")


class SpecFunction:
    """An option such as `out=`: a function of the inputs' Specs and the static values it names."""

    def __init__(self, function: Callable[..., Any], option: str, owner: str) -> None:
        self.who = f"the {option}= function of {owner}"
        self._function, self._signature = function, Signature.of(function, self.who)

    def static(self, inputs: int) -> dict[str, Any]:
        """Its static parameters. One is apt to write `lambda x, n:` for `lambda x, *, n:`."""
        return dict(list(self._signature.inputs.items())[inputs:]) | dict(self._signature.static)

    def takes(self, keyword: str, inputs: int) -> bool:
        return self._signature.any_static or keyword in self.static(inputs)

    def __call__(self, inputs: Sequence[Any], static: Mapping[str, Any]) -> Any:
        named = self.static(len(inputs))
        given = {k: v for k, v in static.items() if k in named or self._signature.any_static}
        try:
            return self._function(*inputs, **given)
        except Exception as error:
            error.add_note(f"Raised in {self.who}, called with {list(inputs)}.")
            raise
