"""A function that a user attached to an op."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from .._base.errors import RuleError
from .._base.signature import Signature, place_of

Kind: TypeAlias = Literal["pullback", "pushforward"]
KINDS: tuple[Kind, ...] = ("pullback", "pushforward")


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    signature: Signature
    place: str
    consumes: bool = False
    reads: frozenset[str] | None = None

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        who: str,
        consumes: bool = False,
        reads: Iterable[str] | None = None,
    ) -> Rule:
        signature = Signature.of(function, who)
        names = None if reads is None else frozenset([reads] if isinstance(reads, str) else reads)
        known = [*signature.inputs, *filter(None, [signature.rest]), *signature.buffers]
        if unknown := sorted((names or frozenset()).difference(known)):
            raise RuleError(f"{who}: reads= names {unknown}; choose from {known}.")
        return cls(function, signature, place_of(function), consumes, names)

    def reads_input(self, index: int) -> bool:
        names = list(self.signature.inputs)
        return self.reads_value(names[index] if index < len(names) else self.signature.rest)

    def reads_value(self, name: str | None) -> bool:
        if name == "saved" and name not in self.signature.buffers:
            return False
        return self.reads is None or name in self.reads

    def check_against(self, forward: Signature, who: str, open_ended: bool = False) -> None:
        """Refuse parameters that would receive other values than their names promise."""
        mine, theirs = list(self.signature.inputs), list(forward.inputs)
        fits = (
            len(mine) > len(theirs) if open_ended else len(mine) == len(theirs) and not forward.rest
        )
        if not (fits or self.signature.rest):
            problem = f"takes the inputs {mine}"
        elif any(name in theirs and theirs.index(name) != i for i, name in enumerate(mine)):
            problem = f"takes its inputs in the order {mine}"
        elif "saved" in self.signature.buffers and "saved" not in forward.buffers:
            problem = "takes 'saved', but the forward saves nothing"
        elif not forward.any_static and (extra := self.signature.static.keys() - forward.static):
            problem = f"takes {sorted(extra)}, which the forward does not"
        else:
            return
        rest = [f"*{forward.rest}"] if forward.rest else []
        raise RuleError(
            f"{who} ({self.place}) {problem}. Give it the forward's parameters: "
            f"inputs {theirs + rest}, static {list(forward.static)}."
        )
