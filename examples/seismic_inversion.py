"""Recover the speed of sound under the ground from echoes at the surface.

`wave.cu` has one step of the wave equation, and no adjoint. `adbridge.scan` runs it through time,
in PyTorch or in JAX, and SciPy's L-BFGS follows the derived gradient.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage, optimize

import adbridge

HEIGHT, WIDTH, MARGIN, SHOTS, STEPS = 64, 128, 12, 6, 520
"""The margin absorbs waves. Sources and receivers lie just below it."""
PERIODS = 70, 45, 28
"""Of the pulses, in steps. Long waves come first, as short ones alone lead to a wrong minimum."""
GROUND = np.s_[MARGIN : HEIGHT - MARGIN, MARGIN : WIDTH - MARGIN]
Misfit = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[Any, Any]]
"""From the speeds, a pulse and its echoes, to the value and the gradient."""

wave_step = adbridge.cuda_kernel(
    Path(__file__).with_name("wave.cu"),
    "wave_step",
    nondiff=("damping", "pulse"),
    out=lambda now, *_: now,
    values=lambda now, *_: {"height": now.shape[1], "width": now.shape[2], "depth": MARGIN},
    grid=lambda now, *_: (-(-now.shape[2] // 32), -(-now.shape[1] // 8), now.shape[0]),
    block=(32, 8),
)


def echoes(xp: Any, speed: Any, pulse: Any, memory: int | None = None) -> Any:
    """What each receiver hears of each shot, in each step. `xp` is torch, jax.numpy or NumPy."""
    inward = (np.minimum(np.arange(n), np.arange(n)[::-1]) for n in (HEIGHT, WIDTH))
    damping = 0.2 * (1 - np.minimum.outer(*inward) / MARGIN).clip(0) ** 2
    damping = xp.asarray(damping.astype("float32"))
    sources = xp.asarray(np.linspace(MARGIN + 4, WIDTH - MARGIN - 5, SHOTS).astype("int32"))

    def step(fields: Any, loudness: Any) -> Any:
        new = wave_step(*fields, speed, damping, loudness, sources)
        return (new, fields[0]), new[:, MARGIN, MARGIN:-MARGIN]

    still = xp.zeros((SHOTS, HEIGHT, WIDTH), dtype=xp.float32)
    return adbridge.scan(step, (still, still), pulse, memory=memory)[1]


def in_torch(memory: int | None) -> Misfit:
    import torch

    def misfit(*arrays: np.ndarray) -> tuple[Any, Any]:
        speed, pulse, heard = map(torch.from_numpy, arrays)
        value = (echoes(torch, speed.requires_grad_(), pulse, memory) - heard).square().sum()
        return value.item(), torch.autograd.grad(value, speed)[0]

    return misfit


def in_jax(memory: int | None) -> Misfit:
    import jax

    def misfit(speed: Any, pulse: Any, heard: Any) -> Any:
        return ((echoes(jax.numpy, speed, pulse, memory) - heard) ** 2).sum()

    return jax.jit(jax.value_and_grad(misfit))


def ricker(period: float) -> np.ndarray:
    phase = (np.pi * (np.arange(STEPS, dtype="float32") / period - 1.1)) ** 2
    return (1 - 2 * phase) * np.exp(-phase)


def true_speeds() -> np.ndarray:
    """Folded layers, cut by a fault, around a slow pocket. In cells for each step."""
    y, x = np.indices((HEIGHT, WIDTH))
    depth = y + 3 * np.sin(x / 14) - 5 * (x > 60 + y / 2)
    speed = 0.36 + 0.05 * np.digitize(depth, [22, 31, 40])
    return np.where(np.hypot((x - 45) / 2, y - 29) < 4, 0.33, speed).astype("float32")


def invert(misfit: Misfit, truth: np.ndarray, speed: np.ndarray, iterations: int) -> np.ndarray:
    """Echoes from deep down are faint, so the unknowns there take larger steps."""
    weights = np.arange(HEIGHT)[:, None].clip(MARGIN, HEIGHT - MARGIN) / 3000 - (MARGIN - 2) / 3000
    weights, started = weights * np.ones(WIDTH), time.perf_counter()
    for period in PERIODS:
        heard = echoes(np, truth, pulse := ricker(period))

        def objective(flat: np.ndarray, pulse: Any = pulse, heard: Any = heard) -> Any:
            value, slope = misfit(
                (flat.reshape(truth.shape) * weights).astype("float32"), pulse, heard
            )
            return float(value), (np.asarray(slope) * weights).ravel()

        bounds = optimize.Bounds(*(limit / weights.ravel() for limit in (0.25, 0.65)))  # stable
        start, options = (speed / weights).ravel(), {"maxiter": iterations}
        found = optimize.minimize(objective, start, jac=True, bounds=bounds, options=options)
        speed = found.x.reshape(truth.shape) * weights
        print(f"{time.perf_counter() - started:4.0f} s: period {period}: {error(speed, truth)}")
    return speed


def error(speed: np.ndarray, truth: np.ndarray) -> str:
    return f"error {np.linalg.norm((speed - truth)[GROUND]) / np.linalg.norm(truth[GROUND]):.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", nargs="?", choices=["torch", "jax"], default="torch")
    parser.add_argument("--output", type=Path, default="seismic.png", help="the picture")
    parser.add_argument("--iterations", type=int, default=30, help="for each pulse; default: 30")
    parser.add_argument("--memory", type=int, default=256, help="in MiB; default: 256")
    options = parser.parse_args()
    if options.iterations < 1 or options.memory < 1:
        parser.error("--iterations and --memory must be 1 or more")
    if not options.output.parent.is_dir() or options.output.suffix.lower() != ".png":
        parser.error("--output must be a .png file in a folder that exists")
    truth = true_speeds()
    guess = ndimage.gaussian_filter(truth, (6, 60), mode="nearest")
    print(f"At the start: {error(guess, truth)}")
    misfit = (in_torch if options.framework == "torch" else in_jax)(options.memory << 20)
    found = invert(misfit, truth, guess, options.iterations)
    figure = Figure(figsize=(11, 1.9), layout="constrained")
    pictures = {"the first guess": guess, "recovered": found, "the truth": truth}
    for axes, (title, speed) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
        axes.imshow(speed[GROUND], vmin=truth.min(), vmax=truth.max())
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(options.output)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    try:
        main()
    except (adbridge.Error, OSError) as fault:
        sys.exit(f"seismic_inversion: {fault}")
