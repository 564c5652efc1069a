"""What `item()` gives host code, for a float that has a derivative."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from adbridge import NoRuleError

from .scope import local

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"


class Reading:
    """It can be printed and compared, as for a log or a test of convergence. To compute with it
    would lose its derivative, and so raises, until the launcher has returned.

    It is no subclass of `float`, since C code reads one of those without asking.
    """

    __slots__ = "_number", "_refusal"
    __array_ufunc__ = None

    def __init__(self, number: float, refusal: str) -> None:
        self._number, self._refusal = number, refusal

    def __float__(self) -> float:
        if local.scope:
            raise NoRuleError(self._refusal)
        return self._number

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def _passed_on(function: Callable[..., Any], is_harmless: bool) -> Callable[..., Any]:
    def plain(x: Any) -> Any:
        return x if not isinstance(x, Reading) else x._number if is_harmless else float(x)

    return lambda *args: function(*map(plain, args))


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x, y: function(y, x)


def _add_methods() -> None:
    harmless: dict[str, Any] = {
        x: getattr(operator, x) for x in ("lt", "le", "eq", "ne", "ge", "gt")
    }
    harmless |= {f.__name__: f for f in (repr, format, hash, bool, int)}
    others: dict[str, Any] = {x: getattr(operator, x) for x in (*_ARITHMETIC, "neg", "abs")}
    others |= {f"r{x}": _reflected(others[x]) for x in _ARITHMETIC} | {"round": round}
    for name, function in (harmless | others).items():
        setattr(Reading, f"__{name}__", _passed_on(function, name in harmless))


_add_methods()
