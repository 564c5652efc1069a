"""Align two photographs by gradient descent through one kernel, from PyTorch, JAX and the tape.

With no files, it uses a sample photo and a copy that is rotated and shifted by a known amount.
"""

import argparse
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import adbridge
import bilinear_warp
import photos

KNOWN = {"degrees": 8.0, "right": 13.4, "down": -7.7}
LEVELS = (32, 64, 128, 256, 512)  # the fixed photo's longer side, coarse to fine
STEPS = (80, 60, 50, 40, 30)

Loss = Callable[..., Any]
Gradient = Callable[..., tuple[Any, tuple[Any, ...]]]


def choose_warp(kernel: str) -> adbridge.Op:
    """The CUDA C++ kernel if its derivative can be compiled here, else the Python rule."""
    if kernel == "cuda":
        print("Compiling bilinear_warp.cu and its derivative", flush=True)
        try:
            warp = bilinear_warp.cuda_warp()
            image, coords = np.zeros((2, 2, 1, 1), np.float32)
            adbridge.tape.grad(lambda image: warp(image, coords).sum())(image)
        except adbridge.Error as error:
            print(f"The compiler cannot run here: {error}")
        else:
            print("Kernel: bilinear_warp.cu, with its derived gradient")
            return warp
    print("Kernel: the NumPy/CuPy rule in bilinear_warp.py, with its hand-written gradient")
    return bilinear_warp.warp


def coordinates(pose: Any, basis: Any, centre: Any) -> Any:
    """Where each fixed pixel lies in the moving photo, for (s cos a, s sin a, down, right)."""
    return (pose[:, None, None, None] * basis).sum(0) + centre


def mismatch(warp: adbridge.Op, pose: Any, moving: Any, fixed: Any, basis: Any, centre: Any) -> Any:
    """One minus the photos' correlation where they overlap. Each framework runs this same code."""
    warped = warp(moving, coordinates(pose, basis, centre))
    weight = warped[1] * fixed[1]
    weight = weight / (weight.sum() + 1e-6)
    a, b = warped[0] / (warped[1] + 1e-6), fixed[0] / (fixed[1] + 1e-6)
    a, b = a - (weight * a).sum(), b - (weight * b).sum()
    spread = (weight * a * a).sum() * (weight * b * b).sum()
    return 1 - (weight * a * b).sum() / (spread + 1e-12) ** 0.5


def with_torch(loss: Loss, count: int) -> Gradient:
    import torch

    def gradient(*args: Any) -> tuple[Any, tuple[Any, ...]]:
        leaves = [x.detach().requires_grad_() for x in args[:count]]
        value = loss(*leaves, *args[count:])
        return value, torch.autograd.grad(value, leaves)

    return gradient


def with_jax(loss: Loss, count: int) -> Gradient:
    import jax

    return jax.jit(jax.value_and_grad(loss, tuple(range(count))))


def with_tape(loss: Loss, count: int) -> Gradient:
    return adbridge.tape.value_and_grad(loss, tuple(range(count)))


@dataclass(frozen=True)
class Framework:
    name: str
    library: str
    differentiate: Callable[[Loss, int], Gradient]
    """Gives the value, and the gradients of the first `count` arguments."""
    on_gpu: bool

    def put(self, arrays: Any) -> Any:
        return adbridge.convert(
            adbridge.convert(arrays, "cupy") if self.on_gpu else arrays, self.library
        )


def frameworks(use_gpu: bool) -> list[Framework]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # they share one GPU
    import jax
    import torch

    try:
        import cupy

        use_gpu = use_gpu and cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        use_gpu = False
    return [
        Framework("PyTorch", "torch", with_torch, use_gpu and torch.cuda.is_available()),
        Framework("JAX (jit)", "jax", with_jax, use_gpu and jax.default_backend() == "gpu"),
        Framework("tape", "cupy" if use_gpu else "numpy", with_tape, use_gpu),
    ]


@dataclass(frozen=True)
class Pair:
    """Poses measure from the photos' centres, in units of half the fixed photo's longer side."""

    fixed: Any
    moving: Any

    @property
    def radius(self) -> float:
        return max(self.fixed.shape[1:]) / 2

    def level(self, size: int, scale: float = 1) -> tuple[Any, ...]:
        """`mismatch`'s arguments after the pose, at one resolution."""
        factor = 2 * self.radius / size
        fixed, moving = (
            photos.shrink(self.fixed, factor),
            photos.shrink(self.moving, factor * scale),
        )
        v, u = np.meshgrid(
            *(
                (np.arange(n) - (n - 1) / 2) * full / n
                for n, full in zip(fixed.shape[1:], self.fixed.shape[1:], strict=True)
            ),
            indexing="ij",
        )
        unit, zero = np.full_like(u, self.radius), np.zeros_like(u)
        small, full = (np.reshape(p.shape[1:], (2, 1, 1)) for p in (moving, self.moving))
        basis = np.array([[v, u], [u, -v], [unit, zero], [zero, unit]]) * small / full
        return moving, fixed, basis.astype(np.float32), ((small - 1) / 2).astype(np.float32)

    def first_guess(self, warp: adbridge.Op) -> Any:
        """The best of a coarse grid. The moving photo may be a crop, or a resized copy."""
        ratio = max(self.moving.shape[1:]) / (2 * self.radius)

        def candidates(scale: float) -> Iterator[tuple[float, Any]]:
            moving, fixed, *grid = level = self.level(24, scale)
            most = min(fixed[1].sum(), moving[1].sum())
            shifts = np.linspace(-0.5, 0.5, 7) * scale
            for angle, down, right in itertools.product(
                np.radians(range(0, 360, 20)), shifts, shifts
            ):
                pose = np.array([scale * np.cos(angle), scale * np.sin(angle), down, right], "f")
                overlap = (warp(moving, coordinates(pose, *grid))[1] * fixed[1]).sum()
                yield (mismatch(warp, pose, *level) if overlap > most / 2 else 2), pose

        scales = [1.0] if abs(ratio - 1) < 0.05 else [1.0, ratio]
        return min(itertools.chain(*map(candidates, scales)), key=lambda found: found[0])[1]

    def describe(self, pose: Any) -> dict[str, float]:
        cos, sin, down, right = map(float, pose)
        return {
            "degrees": math.degrees(math.atan2(sin, cos)),
            "right": right * self.radius,
            "down": down * self.radius,
            "scale": math.hypot(cos, sin),
        }


@dataclass(frozen=True)
class Result:
    pose: Any
    mismatch: float
    seconds: float


def descend(framework: Framework, loss: Loss, levels: list[Any], pose: Any) -> Result:
    """Adam, from coarse to fine, with steps that shrink from half a pixel to nothing."""
    started = time.perf_counter()
    gradient = framework.differentiate(loss, 1)
    scale = math.hypot(*pose[:2])
    for level, steps in zip(levels, STEPS, strict=True):
        arrays, size = framework.put(level), max(level[1].shape[1:])
        mean, square = np.zeros((2, 4), np.float32)
        for step in range(1, steps + 1):
            value, (grad,) = adbridge.convert(gradient(framework.put(pose), *arrays), "numpy")
            mean, square = 0.6 * mean + 0.4 * grad, 0.95 * square + 0.05 * grad**2
            rate = scale * (1 if level is levels[0] else 0.3) / size * (1 - step / (steps + 1))
            pose = pose - rate * mean / (1 - 0.6**step) / np.sqrt(square / (1 - 0.95**step) + 1e-20)
        print(f"  {framework.name:9} {size:4} px, {steps} steps: mismatch {value:.5f}", flush=True)
    return Result(pose, float(value), time.perf_counter() - started)


@adbridge.op(out=lambda image, coords: image)
def idle(image: Any, coords: Any, out: Any) -> None:
    """An op that does no work, so that all its time is the bridge's or the framework's."""


@idle.pullback
def _(image: Any, coords: Any, out: Any) -> None:
    image.grad += out.grad


def seconds_in_bridge(framework: Framework) -> float:
    """An upper bound for one step. No array is copied, so their size does not matter."""
    gradient = framework.differentiate(lambda *args: idle(*args).sum(), 1)
    args = framework.put([np.zeros(1, np.float32)] * 2)
    times = []
    for _ in range(101):
        started = time.perf_counter()
        adbridge.convert(gradient(*args)[1], "numpy")
        times.append(time.perf_counter() - started)
    return float(np.median(times))


def gradient_gaps(team: list[Framework], loss: Loss, level: Any, pose: Any) -> list[float]:
    """How far each framework's gradients, for pose and pixels, are from the others', relatively."""
    found = [
        adbridge.convert(f.differentiate(loss, 2)(*f.put([pose, *level]))[1], "numpy") for f in team
    ]
    return [
        max(
            abs(a - b).max() / abs(a).max()
            for other in found
            for a, b in zip(mine, other, strict=True)
        )
        for mine in found
    ]


def report(
    pair: Pair, team: list[Framework], results: list[Result], gaps: list[float], known: bool
) -> None:
    print(
        f"\n{'':10}device  degrees  right px  down px   scale  error px  mismatch  seconds"
        "  in bridge  gradient gap"
    )
    for framework, result, gap in zip(team, results, gaps, strict=True):
        found = pair.describe(result.pose)
        error = math.hypot(found["right"] - KNOWN["right"], found["down"] - KNOWN["down"])
        share = seconds_in_bridge(framework) * sum(STEPS) / result.seconds
        print(
            f"{framework.name:10}{'cuda' if framework.on_gpu else 'cpu':6}{found['degrees']:9.3f}"
            f"{found['right']:10.3f}{found['down']:9.3f}{found['scale']:8.4f}"
            f"{f'{error:.3f}' if known else '-':>10}{result.mismatch:10.5f}{result.seconds:9.1f}"
            f"{share:11.1%}{gap:14.1e}"
        )
    if known:
        print(
            f"{'true':16}{KNOWN['degrees']:9.3f}{KNOWN['right']:10.3f}{KNOWN['down']:9.3f}{1:8.4f}"
        )
    if results[-1].mismatch > 0.3:
        print("\nThe photos still differ a lot: they may not show the same scene.")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="the fixed photo, then the moving one")
    parser.add_argument("--output", type=Path, default=Path("aligned.png"), help="the picture")
    parser.add_argument("--cpu", action="store_true", help="do not use a GPU")
    parser.add_argument(
        "--kernel",
        choices=["cuda", "numpy"],
        default="cuda",
        help="bilinear_warp.cu with a derived gradient (the default), or the NumPy/CuPy rule",
    )
    options = parser.parse_args(argv)
    if len(options.files) not in (0, 2):
        parser.error("give two image files, or none")
    if not options.output.parent.is_dir():
        parser.error(f"--output: there is no folder {options.output.parent}")
    if any(options.output.resolve() == path.resolve() for path in options.files):
        parser.error(f"the picture would overwrite {options.output}; choose another --output")
    pair = Pair(
        *(map(photos.read, options.files) if options.files else photos.sample_pair(**KNOWN))
    )
    warp = choose_warp(options.kernel)
    loss = partial(mismatch, warp)
    print("Searching for a starting pose", flush=True)
    start = pair.first_guess(warp)
    scale = math.hypot(*start[:2])
    levels = [pair.level(size, scale) for size in LEVELS]
    team = frameworks(not options.cpu)
    results = [descend(framework, loss, levels, start) for framework in team]
    report(pair, team, results, gradient_gaps(team, loss, levels[2], start), not options.files)
    moving, fixed, *grid = levels[-1]
    poses = np.array([scale, 0, 0, 0], np.float32), results[-1].pose
    photos.draw(options.output, fixed, *(warp(moving, coordinates(p, *grid)) for p in poses))
    print(f"\nSaved {options.output}")


if __name__ == "__main__":
    try:
        main()
    except photos.PhotoError as error:
        sys.exit(f"align_images: {error}")
