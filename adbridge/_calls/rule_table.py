"""The rules of an op and of all its derivative ops."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TypeAlias

from .._base.errors import DuplicateError
from .rule import Kind, Rule

RuleKey: TypeAlias = tuple[str, ...]
"""A path, then a kind of rule: `op.vjp_op.pushforward` is `("pullback", "pushforward")`."""
DERIVATIVE_OPS: dict[Kind, str] = {"pullback": "vjp_op", "pushforward": "jvp_op"}


def _outranks(written: RuleKey, key: RuleKey) -> bool:
    """Whether a hand-written rule rules out a default one. In mixed modes that counts on partial
    derivatives commuting, which they need not once any of them is hand-written."""
    if len(set(key)) > 1:
        return written[-1] in DERIVATIVE_OPS and len(written) <= len(key)
    return written == key[: len(written)]


class RuleTable:
    """One op's view of the rules that it shares with its derivative ops.

    A rule is looked up among the hand-written ones, then in the `inherited` table, and then among
    the `defaults`, which the op's implementation brings. `hint` ends the error for a missing rule.
    """

    def __init__(
        self,
        owner: str,
        defaults: Mapping[RuleKey, Rule] | None = None,
        inherited: RuleTable | None = None,
        hint: str = "",
    ) -> None:
        self.path: tuple[Kind, ...] = ()
        """The differentiations that lead from the forward to this op, innermost first."""
        self._owner, self._hint = owner, hint
        self._defaults, self._inherited = defaults or {}, inherited
        self._written: dict[RuleKey, Rule] = {}
        self._attachments: list[RuleKey] = []

    def of_derivative(self, kind: Kind) -> RuleTable:
        """The view of `vjp_op` or `jvp_op`."""
        view = copy.copy(self)
        view.path = (*self.path, kind)
        view._inherited = self._inherited and self._inherited.of_derivative(kind)
        return view

    def attach(self, kind: str, rule: Rule, override: bool = False) -> None:
        if (key := (*self.path, kind)) in self._written and not override:
            raise DuplicateError(
                f"{self._attribute(self._owner, self.path)} already has a {kind} rule, from "
                f"{self._written[key].place}; a second is at {rule.place}. To replace it, say "
                f"@op.{kind}(override=True)."
            )
        self._written[key] = rule
        self._attachments.append(key)

    def revision(self) -> int:
        """It changes whenever a rule does, so it belongs in the key of all that is cached."""
        return len(self._attachments) + (self._inherited.revision() if self._inherited else 0)

    def find(self, kind: str) -> Rule | None:
        key = (*self.path, kind)
        rule = self._written.get(key) or (self._inherited and self._inherited.find(kind))
        return rule or (self._defaults[key] if self.is_default(kind) else None)

    def is_default(self, *kinds: str) -> bool:
        """Whether the implementation's own rule is the one in force. With several `kinds`, that of
        a derivative op."""
        key = (*self.path, *kinds)
        return key in self._defaults and not any(_outranks(own, key) for own in self._written)

    def are_all_default(self) -> bool:
        """Whether nobody wrote a derivative rule, of any order."""
        return not any(key[-1] in DERIVATIVE_OPS for key in self._written)

    def may_derive(self) -> bool:
        """A hand-written rule may differ from the true derivative, so none is derived from it."""
        return not any(self.path[: i + 1] in self._written for i in range(len(self.path)))

    def stands_alone(self, kind: Kind) -> bool:
        """It is hand-written and the other mode's rule is not, so that says nothing about it."""
        written = [k for k in DERIVATIVE_OPS if (*self.path, k) in self._written]
        return written == [kind] and self.may_derive()

    def has_higher_rules(self) -> bool:
        depth = len(self.path)
        written = any(key[:depth] == self.path and len(key) > depth + 1 for key in self._written)
        return written or self.is_default("pullback", "pullback")

    def has_batching_rules(self) -> bool:
        """At any order."""
        inherited = self._inherited is not None and self._inherited.has_batching_rules()
        return inherited or any(key[-1] == "batching" for key in self._written)

    def missing(self, kind: Kind) -> str:
        """Which derivative is missing, and how to add it."""
        path, short = self.path, self._owner.rpartition(".")[2]
        if not path:
            mode = "reverse" if kind == "pullback" else "forward"
            return (
                f"{self._owner} has no {kind}, which {mode}-mode differentiation needs. "
                f"Add one with @{short}.{kind}. {self._hint}"
            ).rstrip()
        is_own = path in self._written and (*path[:-1], "pullback") not in self._written
        if path[-1] != kind and not is_own:  # reverse-over-reverse serves the mixed modes too
            path, kind = (*path[:-1], "pullback"), "pullback"
        order = "second derivative" if len(path) == 1 else f"derivative of order {len(path) + 1}"
        return (
            f"{self._owner} has no rule for this {order}. "
            f"Add one with @{self._attribute(short, path)}.{kind}."
        )

    @staticmethod
    def _attribute(name: str, path: tuple[Kind, ...]) -> str:
        return ".".join([name, *(DERIVATIVE_OPS[kind] for kind in path)])
