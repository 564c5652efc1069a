"""Rules against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .._base.spec import Array
from ._subject import Report, Subject, epsilon, noise, wide

_MOST_ELEMENTS = 48
"""Of a larger argument, this many are tested singly. A random direction then covers the rest."""
_SINGLE = float(np.finfo(np.float32).eps)


def flat(arrays: Sequence[Array]) -> Array:
    return np.concatenate([wide(x).ravel() for x in arrays])


@dataclass
class Differences:
    subject: Subject
    put: Callable[[Sequence[Array]], list[Array]]
    rng: np.random.Generator

    def __post_init__(self) -> None:
        """Differences are taken in double precision if the op has it."""
        subject = self.subject
        outputs = self._evaluate(subject.inputs)
        self.coarse = max(epsilon(x.dtype) for x in (*subject.inputs, *outputs))
        try:
            self.inputs = [wide(x) if epsilon(x.dtype) else x for x in subject.inputs]
            outputs = self._evaluate(self.inputs)
        except Exception:  # a kernel for one dtype may refuse another in any way
            self.inputs = subject.inputs
        self.eps = max(epsilon(x.dtype) for x in (*self.inputs, *outputs))
        self.centre = flat(outputs)
        if self.eps < _SINGLE and any(map(self._rounds_to_single, subject.varying)):
            self.eps = subject.tolerance.eps = _SINGLE
        self.coarse = max(self.coarse, subject.tolerance.eps)

    def _rounds_to_single(self, argument: int) -> bool:
        """Many kernels compute in float32, whatever they are given. Over so short a way, a smooth
        function's fourth difference is all rounding. It avoids the sample, a possible kink."""
        x, rng = self.inputs[argument], np.random.default_rng(0)
        size = np.nan_to_num(abs(x), posinf=0)
        step = 1e-5 * np.maximum(size, size.mean() if size.any() else 1) * noise(x, rng)
        with np.errstate(all="ignore"):
            try:
                runs = [self._moved(argument, x + k * step) for k in range(3, 8)]
            except Exception:  # the step left the op's domain
                return False
            for values in map(
                np.stack, zip(*([wide(y).ravel() for y in run] for run in runs), strict=True)
            ):
                values = values[:, np.isfinite(values).all(0) & (values != values[0]).any(0)]
                rough = abs(np.diff(values, 4, axis=0)[0]) > 1e-10 * abs(values).max(0, initial=0)
                if 3 * rough.sum() > rough.size:
                    return True
        return False

    def _moved(self, argument: int, x: Array) -> list[Array]:
        moved = list(self.inputs)
        moved[argument] = np.asarray(x).astype(moved[argument].dtype)
        return self._evaluate(moved)

    def _evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        return self.subject.of_floats(self.put(list(inputs)), [])()

    def along(self, argument: int, direction: Array) -> tuple[Array, Array]:
        """The slope of the flat outputs, and how far off it may be.

        One-sided slopes, to each side and over two lengths, bound what a bend, kink or jump does.
        """
        x = self.inputs[argument]
        size = abs(wide(x))[direction != 0].max(initial=0)
        typical = np.nan_to_num(abs(wide(x)), posinf=0).mean()
        step = self.eps**0.4 * (max(size, typical) or 1)
        sides = []
        with np.errstate(all="ignore"):
            for sign in 1, -1, 2:
                try:
                    moved = self._moved(argument, wide(x) + sign * step * direction)
                    sides.append((flat(moved) - self.centre) / (sign * step))
                except Exception:  # the step left the op's domain
                    sides.append(np.full_like(self.centre, np.nan))
            slope = (sides[0] + sides[1]) / 2
            level = np.nan_to_num(abs(self.centre), posinf=0)
            rounding = 8 * self.eps * (level + level.mean()) / step
            rounding = np.where(slope == 0, rounding / slope.size, rounding)
            bend = abs(sides[0] - sides[1]) + 3 * abs(sides[0] - sides[2])
            return slope, bend + rounding + 8 * self.eps**0.6 * abs(slope)

    def check_pullback(
        self, report: Report, argument: int, grad: Array, cotangents: Sequence[Array]
    ) -> None:
        x, seed, grad = self.inputs[argument], flat(cotangents), wide(grad)
        chosen = np.sort(self.rng.permutation(x.size)[:_MOST_ELEMENTS])
        units = (1, 1j) if x.dtype.kind == "c" else (1,)
        columns = np.zeros((len(chosen), len(units), seed.size), complex)
        slack, doubt = np.zeros((2, len(chosen)))
        for k, element in enumerate(chosen):
            for part, unit in enumerate(units):
                direction = np.zeros(x.shape, type(unit * 1.0))
                direction.flat[element] = unit
                columns[k, part], error = self.along(argument, direction)
                slack[k] += self.coarse**0.6 * np.nan_to_num(abs(columns[k, part])) @ abs(seed)
                doubt[k] += _error_of_sum(error * abs(seed))

        def true_for(cotangent: Array) -> Array:
            return (columns @ cotangent.conj()).real @ np.array(units)

        found, true = grad.ravel()[chosen], true_for(seed)
        slack += self.coarse**0.6 * np.nan_to_num(abs(true), posinf=0).max(initial=0)
        guesses = {"A conjugate is missing: use conj(J)ᵀ · out.grad.": true_for(seed.conj()).conj()}
        if len(chosen) == x.size == seed.size:
            guesses["It applies the Jacobian, not its transpose."] = seed @ columns[:, 0]
        if len(chosen) == x.size and x.ndim == 2:
            guesses["It is transposed."] = true.reshape(x.shape).T.ravel()
        name = self.subject.names[argument]
        report.within(
            name,
            found,
            true,
            slack,
            lambda: _hint(found, true, slack + doubt, guesses),
            lambda k: np.unravel_index(chosen[k], x.shape),
            doubt,
        )
        directions = {"along its gradient": np.nan_to_num(np.sign(grad))}  # the terms cannot cancel
        if len(chosen) < x.size:
            directions = {"in a random direction": wide(noise(x, self.rng))} | directions
        for label, direction in directions.items():
            slope, error = self.along(argument, direction)
            terms = np.nan_to_num(abs(grad * direction))
            rounding = np.linalg.norm(terms) if "random" in label else terms.sum()
            ours, true = np.vdot(grad, direction).real, np.vdot(seed, slope).real
            report.within(
                f"{name}, {label}",
                np.asarray(ours),
                np.asarray(true),
                self.coarse**0.6 * (rounding + np.linalg.norm(np.nan_to_num(slope * seed))),
                doubt=_error_of_sum(error * abs(seed)),
            )

    def check_pushforward(
        self, report: Report, argument: int, tangent: Array, found: Sequence[Array]
    ) -> None:
        true, error = self.along(argument, wide(tangent))
        slack = self.coarse**0.6 * np.nan_to_num(abs(true), posinf=0).max(initial=0)
        ours = flat(found)
        places = [index for y in found for index in np.ndindex(y.shape)]
        name = f"the output's tangent from {self.subject.names[argument]}"
        report.within(
            name,
            ours,
            true,
            slack,
            lambda: _hint(ours, true, slack + error, {}),
            places.__getitem__,
            error,
        )


def _error_of_sum(errors: Array) -> Array:
    """The terms have random signs, so many errors mostly cancel."""
    return np.minimum(errors.sum(), 3 * np.linalg.norm(errors))


def _hint(found: Array, true: Array, slack: Array, guesses: dict[str, Array]) -> str:
    def near(guess: Array) -> Array:
        return ~(abs(found - guess) > 10 * slack + 1e-3 * abs(found))

    if not np.isfinite(found).all():
        return "It is not finite: look for 0 * inf or 0 / 0."
    if not found.any():
        return "It is all zeros: is the derivative ever written? `g = ...` rebinds a name."
    factor = np.vdot(true, found).real / (np.vdot(true, true).real or 1)
    guesses = {
        "The sign is wrong.": -true,
        "A conjugate is missing or extra.": true.conj(),
        f"It is off by a constant factor of {factor:.4g}.": factor * true,
        **guesses,
    }
    for text, guess in guesses.items():
        if near(guess).all():
            return text
    if near(true).any():
        return "Some elements are right: look for `=` where repeats need accumulation, or an edge."
    return "Look for a missing term, or a missing factor of out.grad."
