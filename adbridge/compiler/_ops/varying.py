"""A launch on the CPU for other values of the keywords that are just C scalars."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..._base.static import static_key
from .._runtime.checks.inspection import Alarmed
from .._runtime.families import Family
from .._runtime.numbers import Numbers, Relaunch
from .invocation import Invocation


class VaryingLaunch:
    """A `Varying`. `static` has the keywords that the invocation was made for."""

    def __init__(self, invocation: Invocation, family: Family, static: Mapping[str, Any]) -> None:
        args = enumerate(invocation.program.args)
        free = {arg.name: at for at, arg in args if arg.name in invocation.free}
        self._numbers, self._relaunch = Numbers(invocation.numbers, free, static), Relaunch(family)
        self.key = family, static_key(invocation.program.owner, self._numbers.fixed)

    def __call__(self, keywords: Mapping[str, Any]) -> Callable[..., bool] | None:
        bits = self._numbers.with_values(keywords.items())
        if not (found := bits and self._relaunch(bits)):
            return None

        def tried(*addresses: int) -> bool:
            try:
                found[1](*addresses)
            except Alarmed:  # the usual way looks into it
                return False
            return True

        return tried
