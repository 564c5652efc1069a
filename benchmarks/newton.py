"""adbridge.newton beside an undamped Newton written with jax.vmap(jax.jacfwd(f)), interleaved."""

import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from closed_orbits import TOLERANCE, closed_orbits, displacement, random_rings


@jax.jit
def by_hand(rings: Any) -> Any:
    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        z, residual = state
        blocks = jax.vmap(jax.jacfwd(displacement))(z, rings)
        z = z - jnp.linalg.solve(blocks, residual[..., None])[..., 0]
        return z, displacement(z, rings)

    z = jnp.zeros((len(rings), 6))
    return jax.lax.while_loop(
        lambda s: abs(s[1]).max() > TOLERANCE, step, (z, displacement(z, rings))
    )[0]


@jax.jit
def with_adbridge(rings: Any) -> Any:
    return closed_orbits(rings, 20).x


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    print("particles  adbridge s  by hand s  ratio (least - most)  adbridge MB")
    for count in 10_000, 100_000:
        rings = random_rings(count)
        np.testing.assert_allclose(with_adbridge(rings), by_hand(rings), atol=1e-8)
        times = np.empty((5, 2))
        for repeat, side in np.ndindex(times.shape):
            started = time.perf_counter()
            (with_adbridge, by_hand)[side](rings).block_until_ready()
            times[repeat, side] = time.perf_counter() - started
        (ours, theirs), ratios = np.median(times, axis=0), times[:, 0] / times[:, 1]
        memory: Any = with_adbridge.lower(rings).compile().memory_analysis()
        print(
            f"{count:9} {ours:11.3f} {theirs:10.3f} {np.median(ratios):6.2f} "
            f"({ratios.min():.2f} - {ratios.max():.2f}) {memory.temp_size_in_bytes / 1e6:13.0f}"
        )


if __name__ == "__main__":
    main()
