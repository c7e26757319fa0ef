"""Randomised quadrature rules for one step's noise: unbiased like independent draws, but quiet."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import particles as defaults


def normal_lattice(key: Array, count: int) -> tuple[Array, Array]:
    """Return the nodes (count,) and weights of a randomly shifted lattice for a standard normal."""
    cells = (np.arange(count, dtype="f4") + jax.random.uniform(key, (), jnp.float32)) / count
    nodes = defaults.LATTICE_WIDTH * (cells - 0.5)
    density = jnp.exp(-(nodes**2) / 2)
    return nodes, density / density.sum()
