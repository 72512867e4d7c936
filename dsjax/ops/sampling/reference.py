import jax.numpy as jnp
from jax import Array, lax


def find_threshold(weights: Array, targets: Array, *, by_mass: bool) -> Array:
    """Floats from 0 to 1 sort as their 30 bits do, so a bisection on those is exact, and much faster than a sort."""

    def test_bit(step: Array, bits: Array) -> Array:
        trial = bits | jnp.int32(1 << 29) >> step
        masses = jnp.where(weights >= trial.view(jnp.float32)[:, None], weights if by_mass else jnp.float32(1), 0)
        return jnp.where(masses.sum(axis=1) >= targets, trial, bits)

    bits = lax.fori_loop(jnp.int32(0), jnp.int32(30), test_bit, jnp.zeros(len(weights), jnp.int32))
    return jnp.minimum(bits.view(jnp.float32), 1)
