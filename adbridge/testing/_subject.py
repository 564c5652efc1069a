"""An op and an example call, as a flat function of arrays; and how results are compared."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from .._base.spec import Array, DType, is_inexact
from .._frameworks.convert import convert
from .._frameworks.dispatch import adapter_of
from .._frameworks.trees import flatten
from .._ops.op import Op, definition_of


def epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).eps) if is_inexact(dtype) else 0.0


def wide(x: Array) -> Array:
    x = convert(x, "numpy")
    return x.astype(complex if x.dtype.kind == "c" else float)


def noise(like: Array, rng: np.random.Generator) -> Array:
    """Of either sign and never near zero, so that no term of a rule goes untested."""
    real, imag = rng.uniform(0.5, 1.5, (2, *like.shape)) * rng.choice([-1, 1], (2, *like.shape))
    return np.asarray(real + 1j * imag if like.dtype.kind == "c" else real).astype(like.dtype)


@dataclass
class Tolerance:
    rtol: float | None
    atol: float | None
    """If either is given, the two replace the allowance for rounding."""
    eps: float = 0.0
    """Of the arithmetic inside the op, where that is seen to be coarser than its dtypes."""


@dataclass(frozen=True)
class Subject:
    title: str
    function: Callable[..., Sequence[Array]]
    inputs: list[Array]
    names: list[str]
    varying: list[int]
    """The inputs that have derivatives."""
    tolerance: Tolerance

    @classmethod
    def of(
        cls,
        op: Op,
        args: Sequence[Any],
        static: Mapping[str, Any],
        tolerance: Tolerance,
        stand_in: Callable[..., Any] | None = None,
    ) -> Subject:
        leaves, structure = flatten((tuple(args), dict(static)))
        places = [i for i, x in enumerate(leaves) if adapter_of(x)]
        paths = [structure.paths[i] for i in places]

        def function(*arrays: Array) -> list[Array]:
            given = dict(zip(places, arrays, strict=True))
            positional, named = structure.unflatten(given.get(i, x) for i, x in enumerate(leaves))
            return flatten((stand_in or op)(*positional, **named))[0]

        labels = {
            f"[0][{i}]": name for i, name in enumerate(definition_of(op).signature.names(len(args)))
        }
        labels |= {f"[1][{name!r}]": name for name in static}
        names = [
            next(name + p[len(key) :] for key, name in labels.items() if p.startswith(key))
            for p in paths
        ]
        inputs = [convert(leaves[i], "numpy", copy=True) for i in places]
        varying = [
            i
            for i, x in enumerate(inputs)
            if is_inexact(x.dtype) and names[i] not in definition_of(op).implementation.nondiff
        ]
        return cls(op.name, function, inputs, names, varying, tolerance)

    def of_floats(
        self, inputs: Sequence[Array], varying: Sequence[int]
    ) -> Callable[..., list[Array]]:
        """The outputs that have derivatives, as a function of just these inputs."""

        def restricted(*floats: Array) -> list[Array]:
            given = dict(zip(varying, floats, strict=True))
            results = self.function(*[given.get(i, x) for i, x in enumerate(inputs)])
            return [y for y in results if "float" in str(y.dtype) or "complex" in str(y.dtype)]

        return restricted

    @contextmanager
    def step(self, check: str, where: str) -> Iterator[Report]:
        """Whatever goes wrong in here is a failure of that check."""
        report = Report(f"{self.title}: check '{check}' failed in {where}", self.tolerance)
        try:
            yield report
        except AssertionError:
            raise
        except Exception as error:
            raise AssertionError(f"{report.head}: {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Report:
    head: str
    tolerance: Tolerance

    def within(
        self,
        name: str,
        found: Array,
        expected: Array,
        slack: Any,
        hint: Callable[[], str] = lambda: "",
        index_of: Callable[[int], Any] | None = None,
        doubt: Any = 0,
    ) -> None:
        """`slack` allows for rounding, and `doubt` for the error in `expected`. Where that is not
        finite, nothing is known, and anything passes."""
        rtol, atol = self.tolerance.rtol, self.tolerance.atol
        if rtol is not None or atol is not None:
            slack = (atol or 0) + (rtol or 0) * np.nan_to_num(abs(expected), posinf=0)
        slack = slack + doubt
        if found.shape != expected.shape:
            raise AssertionError(
                f"{self.head}, for '{name}': shape {found.shape}, expected {expected.shape}."
            )
        with np.errstate(all="ignore"):
            excess = np.nan_to_num(abs(found - expected) - slack, nan=np.inf)
        same = (found == expected) | (np.isnan(found) & np.isnan(expected))
        excess = np.where(same | ~np.isfinite(slack), 0, excess).ravel()
        if (excess > 0).any():
            worst = int(excess.argmax())
            index = index_of(worst) if index_of else np.unravel_index(worst, found.shape)
            raise AssertionError(
                f"{self.head}, for '{name}' at index {tuple(map(int, index))}: got "
                f"{found.flat[worst]:.8g}, expected {expected.flat[worst]:.8g}. {hint()}".rstrip()
            )

    def same(
        self,
        names: Sequence[str],
        found: Sequence[Array],
        expected: Sequence[Array],
        hint: str = "",
        exact: bool = False,
    ) -> None:
        """Equal but for rounding, as from another order of summation."""
        for name, a, e in zip(names, found, expected, strict=True):
            scale = np.nan_to_num(abs(wide(e)), posinf=0).max(initial=0)
            eps = epsilon(convert(a, "numpy").dtype)
            report = Report(self.head, Tolerance(0, 0)) if exact or not eps else self
            slack = max(eps, self.tolerance.eps) ** 0.6 * scale
            report.within(name, wide(a), wide(e), slack, lambda: hint)


def output_names(outputs: Sequence[Array]) -> list[str]:
    return ["out"] if len(outputs) == 1 else [f"out[{i}]" for i in range(len(outputs))]
