"""Find the closed orbit of each of 100,000 particles in a storage ring, with adbridge.newton.

A closed orbit is a fixed point of the map that tracks a particle once around the ring. Each
particle has its own tunes, sextupole strength and misalignments.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import adbridge

TOLERANCE = 1e-10
CELLS = 4


def one_turn(z: Any, ring: Any) -> Any:
    """z is (x, px, y, py, s, delta) along its last axis; `ring` is as `random_rings` makes it."""
    x, px, y, py, s, delta = (z[..., i] for i in range(6))
    cos_x, sin_x, cos_y, sin_y, sextupole, kick_x, kick_y, loss = (ring[..., i] for i in range(8))
    for _ in range(CELLS):
        strength = sextupole / (1 + delta)
        px = px - strength * (x * x - y * y) + kick_x + 0.05 * delta
        py = py + 2 * strength * x * y + kick_y
        x, px = cos_x * x + sin_x * px, cos_x * px - sin_x * x
        y, py = cos_y * y + sin_y * py, cos_y * py - sin_y * y
        s = s - 0.05 * x - 0.2 * delta
    return jnp.stack([x, px, y, py, s, delta + 0.1 * jnp.sin(s) - loss], axis=-1)


def displacement(z: Any, ring: Any) -> Any:
    return one_turn(z, ring) - z


def random_rings(count: int) -> Any:
    rng = np.random.default_rng(0)
    x, y = 2 * np.pi / CELLS * rng.uniform([[0.55], [0.65]], [[0.65], [0.75]], (2, count))
    others = rng.uniform([0.5, -0.05, -0.05, 0.0], [2.0, 0.05, 0.05, 0.05], (count, 4)).T
    return jnp.array(np.stack([np.cos(x), np.sin(x), np.cos(y), np.sin(y), *others], axis=-1))


@jax.jit
def closed_orbits(rings: Any, max_steps: int = 20) -> Any:
    start = jnp.zeros((len(rings), 6))
    return adbridge.newton(displacement, start, rings, tol=TOLERANCE, max_steps=max_steps)


def plot(path: Path, rings: Any, most_steps: int) -> None:
    orbits = (closed_orbits(rings, steps).x for steps in range(most_steps + 1))
    errors = np.array([abs(displacement(z, rings)).max(axis=1) for z in orbits])
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for share, label in (100, "worst particle"), (50, "median particle"):
        axes.semilogy(np.percentile(errors, share, axis=1), "o-", label=label)
    axes.axhline(TOLERANCE, color="grey", linestyle=":", label="tolerance")
    axes.set(xlabel="Newton steps", ylabel="largest residual", xticks=range(most_steps + 1))
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=100_000)
    parser.add_argument("--output", type=Path, default=Path("closed_orbits.png"))
    options = parser.parse_args()
    if options.particles < 1 or not options.output.parent.is_dir():
        parser.error("--particles must be 1 or more, and --output in a folder that exists")
    jax.config.update("jax_enable_x64", True)
    rings = random_rings(options.particles)
    for label in "with compilation", "compiled":
        started = time.perf_counter()
        result = jax.block_until_ready(closed_orbits(rings, 20))
        print(f"{label}: {time.perf_counter() - started:.2f} s", flush=True)
    print(f"converged: {result.converged.sum()} of {len(rings)}, in {result.steps.max()} steps")
    print(f"largest residual: {abs(displacement(result.x, rings)).max():.1e}")
    plot(options.output, rings, int(result.steps.max()))
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
