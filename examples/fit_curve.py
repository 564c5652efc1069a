"""Fit a damped oscillation with scipy.optimize, using the tape's first and second derivatives."""

from typing import Any

import numpy as np
from scipy import optimize

from adbridge import tape

NAMES = ("amplitude", "decay", "frequency", "phase")
TRUE = np.array([2.0, 0.3, 4.0, 0.7])
NOISE = 0.1


def model(params: Any, t: Any) -> Any:
    amplitude, decay, frequency, phase = params
    return amplitude * np.exp(-decay * t) * np.cos(frequency * t + phase)


def main() -> None:
    t = np.linspace(0, 10, 500)
    data = model(TRUE, t) + np.random.default_rng(0).normal(0, NOISE, t.size)

    def misfit(params: Any) -> Any:
        return np.sum(((model(params, t) - data) / NOISE) ** 2) / 2

    def hessian_times(params: Any, direction: Any) -> Any:
        return tape.jvp(tape.grad(misfit), (params,), (direction,))[1]

    start = np.array([1.0, 0.5, 3.8, 0.0])
    fit = optimize.minimize(
        tape.value_and_grad(misfit), start, jac=True, hessp=hessian_times, method="trust-ncg"
    )
    hessian = np.array([hessian_times(fit.x, unit) for unit in np.eye(len(start))])
    errors = np.sqrt(np.diag(np.linalg.inv(hessian)))
    print(f"{fit.message} ({fit.nit} steps)")
    for name, value, error, true in zip(NAMES, fit.x, errors, TRUE, strict=True):
        print(f"{name:10} {value:7.4f} +- {error:.4f}   true {true}")


if __name__ == "__main__":
    main()
