"""One step of the sampler, with its noise on a randomly shifted lattice.

The particles sit on a lattice that covers the noise's range, and carry its density as weights. The
shift makes the weighted sum unbiased, as a mean over independent particles is. For a smooth
function, its noise falls faster than any power of the number of particles.
"""

import itertools
import math
from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kacflow.defaults import particles as defaults
from kacflow.stochastic.boundaries import RadialSymmetry
from kacflow.stochastic.noise import stable_log_variance_density
from kacflow.stochastic.particles import ParticleState, Rule
from kacflow.stochastic.process import Coefficients, ConstantProcess, LevyJumps
from kacflow.stochastic.sampler import Sampler

# The periods by which a particle's images lie off, as far as their densities matter.
_IMAGES = list(range(-5, 6))


def lattice_step(
    motion: Coefficients,
    rules: tuple[Rule, ...],
    starts: Array,
    dt: Array,
    key: Array,
    count: int,
    periods: tuple[float, ...] | None = None,
) -> ParticleState:
    """Return the particles (count + 1, ...) after a step. Their *sum* estimates the expectation.

    The last particle has no noise, and takes whatever weight the others lack, so that a constant
    is kept exactly.

    Args:
        motion: The coefficients, which hold for the whole step.
        rules: The sampler's.
        starts: Where the particles start, (..., axes). All these points share the lattice.
        dt: The step's length, which broadcasts against (...).
        key: It gives the shift.
        count: The lattice's points.
        periods: The sides of a box that is periodic along every axis, which jumps need. A lattice
            that would be wider than the box then covers it once, evenly.
    """
    axes, jumps = starts.shape[-1], len(motion.jumps)
    hidden = sum(rule.hidden_axes for rule in rules if isinstance(rule, RadialSymmetry))
    shift_key, step_key = jax.random.split(key)
    cube = shifted_lattice(shift_key, count, jumps + axes + hidden)
    cube = cube.reshape(count, *[1] * (starts.ndim - 1), -1)
    weights = jnp.full(cube.shape[:-1], 1 / count, cube.dtype)

    # Given its random variance, a stable jump is one more diffusion.
    diffusivity = jnp.asarray(0.0 if motion.diffusivity is None else motion.diffusivity)
    for index, jump in enumerate(motion.jumps):
        assert periods is not None
        variance, density = jump_variance(cube[..., index], jump, dt, max(periods))
        weights, diffusivity = weights * density, diffusivity + (variance / (2 * dt))[..., None]

    # The width at which the tails that are left out cost as much as the spacing does.
    balanced = math.sqrt(4 * math.pi * count ** (1 / cube.shape[-1]))
    width, images = jnp.asarray(np.clip(balanced, *defaults.LATTICE_WIDTHS), cube.dtype), [0]
    if periods is not None:
        in_sigmas = np.array(periods, "f4") / jnp.sqrt(2 * dt[..., None] * diffusivity)
        width, images = jnp.minimum(width, in_sigmas), _IMAGES
        # From a spread of one period, the wrapped density is uniform to 1e-8.
        diffusivity *= jnp.minimum(in_sigmas, 1) ** 2
        width = jnp.maximum(width, 1)
    normals = width * (cube[..., jumps:] - 0.5)
    densities = sum(jnp.exp(-((normals + image * width) ** 2) / 2) for image in images)
    weights *= jnp.prod(width / math.sqrt(2 * math.pi) * densities, axis=-1)

    normals = _with_last(normals, 0)
    diffusivity = _with_last(diffusivity, 0) if jumps else diffusivity
    rules = tuple(
        replace(rule, normals=lambda *_: normals[..., axes:])
        if isinstance(rule, RadialSymmetry)
        else rule
        for rule in rules
    )
    process = ConstantProcess(motion._replace(diffusivity=diffusivity, jumps=()))
    sampler = Sampler(process, rules, lambda *_: normals[..., :axes])
    end = sampler.step(ParticleState.at(starts[None]), jnp.zeros(()), dt, step_key)
    weights = _with_last(weights, 1 - weights.sum(axis=0))
    return ParticleState(end.position, weights * end.weight, weights * end.accumulated)


def shifted_lattice(key: Array, count: int, dimensions: int) -> Array:
    """Return (count, dimensions): a rank-1 lattice in the unit cube, each point of it uniform."""
    points = np.outer(np.arange(count), _generator(count, dimensions)) % count / count
    return (points.astype("f4") + jax.random.uniform(key, (dimensions,), jnp.float32)) % 1


@cache
def _generator(count: int, dimensions: int) -> np.ndarray:
    """Return Korobov's vector (1, a, a², ...) whose dual lattice's shortest vector is longest.

    The rule takes a wave for a constant only if its wave vector is in the dual lattice.
    """
    if dimensions == 1:
        return np.ones(1, int)
    reach = math.ceil(1.25 * count ** (1 / dimensions))
    waves = np.array(list(itertools.product(range(-reach, reach + 1), repeat=dimensions - 1)))
    waves = waves[len(waves) // 2 + 1 :]  # one of each opposite pair, and not zero
    powers = np.arange(1, count // 2 + 2)[:, None] ** np.arange(dimensions) % count
    first = (powers[:, 1:] @ waves.T + count // 2) % count - count // 2
    return np.asarray(powers[np.argmax(np.min(first**2 + np.sum(waves**2, axis=1), axis=1))])


def jump_variance(uniform: Array, jump: LevyJumps, dt: Array, period: float) -> tuple[Array, Array]:
    """Map uniform variables to a jump's variance, and return their weights too.

    They spread over its logarithm, so that the rare long jumps, which do most of the mixing, have
    about as many particles as the short ones. A sinh crowds them at the density's narrow edge.
    None is wider than the longest `period`: it would land anywhere with equal chance all the same.
    """
    alpha = jnp.minimum(jump.alpha, defaults.MAX_LATTICE_ALPHA)
    width = 2 / alpha - 1
    edge = jnp.log(alpha) + width * jnp.log1p(-alpha / 2)
    low, high = -math.asinh(3), jnp.arcsinh(2 * defaults.JUMP_TAIL_FOLDS / (alpha * width))
    stretched = low + (high - low) * uniform
    logarithm = edge + width * jnp.sinh(stretched)
    slope = width * jnp.cosh(stretched) * (high - low)
    scaled = logarithm + 2 / alpha * jnp.log(jump.rate * dt)
    variance = jnp.exp(jnp.minimum(scaled, 2 * math.log(period)))
    return variance, slope * stable_log_variance_density(logarithm, alpha)


def _with_last(values: Array, last: Array | float) -> Array:
    return jnp.concatenate([values, jnp.broadcast_to(last, (1, *values.shape[1:]))])
