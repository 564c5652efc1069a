"""adbridge.newton beside an undamped Newton written with jax.vmap(jax.jacfwd(f))."""

from collections.abc import Iterator
from typing import Any

from harness import Contest, Peer


def contests(scale: int, device: str) -> Iterator[Contest]:
    import jax
    import jax.numpy as jnp

    from closed_orbits import TOLERANCE, closed_orbits, displacement, random_rings

    jax.config.update("jax_enable_x64", True)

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

    ours, rings = jax.jit(lambda rings: closed_orbits(rings, 20).x), random_rings(10_000 * scale)
    peer = Peer("jacfwd by hand", lambda: (by_hand(rings).block_until_ready(),))
    yield Contest("newton, 10,000 systems", lambda: (ours(rings).block_until_ready(),), [peer])


if __name__ == "__main__":
    from run import main

    main(["newton"])
