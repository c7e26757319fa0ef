"""Squares, products and polynomials. Their error falls fourfold with each of their `levels`."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from kacflow.constructive.network import (
    Network,
    affine,
    beside,
    check_size,
    compose_with_relu,
    require,
    together,
)
from kacflow.constructive.scaling import rescaled

Powers = Sequence[int]


def square(levels: int, at_once: int = 1, bound: float = 1.0) -> Network:
    """Approximate x² on [0, 1] to 4^-(levels + 1).

    Each layer does `at_once` levels, and has 2^at_once + 1 neurons.
    """
    return rescaled(_square(levels, at_once), bound)


def product(levels: int, size: float = 1.0, bound: float = 1.0) -> Network:
    """Approximate x·y to size²·4^-levels, for |x|, |y| ≤ size. It is 0 where either is."""
    return rescaled(unscaled_product(levels, size), bound)


def monomial(powers: Powers, levels: int, bound: float = 1.0) -> Network:
    """Approximate Πᵢ xᵢ^powers[i] on the cube, to ⌈log₂ degree⌉·4^-(levels + 1)."""
    return rescaled(monomials([powers], levels), bound)


def polynomial(
    coefficients: Mapping[tuple[int, ...], float], levels: int, bound: float = 1.0
) -> Network:
    """Approximate a polynomial on the cube, given the coefficient of each tuple of powers.

    Its error is that of a `monomial`, times the sum of the coefficients' magnitudes.
    """
    weighted_sum = affine(list(coefficients.values()))
    return rescaled(monomials(list(coefficients), levels).merged(weighted_sum), bound)


def monomials(powers: Sequence[Powers], levels: int) -> Network:
    """Return a network with one output for each monomial, and no bound on its weights."""
    are_integers = all(len(term) and all(p == int(p) >= 0 for p in term) for term in powers)
    require(
        powers and are_integers,
        "Give at least one monomial, with a whole power from 0 for each axis.",
    )
    check_size(30.0 * levels * sum(map(sum, powers)))
    return together([_monomial(term, levels) for term in powers])


def _square(levels: int, at_once: int) -> Network:
    """Interpolate x² piecewise linearly. Each layer refines the answer by a sawtooth."""
    require(
        at_once >= 1 and levels >= 1 and levels % at_once == 0,
        "The levels must be a multiple of at_once.",
    )
    check_size(levels / at_once * 4.0 ** min(at_once, 500))
    require(levels <= 26, "More than 26 levels are below the rounding of float64.")
    teeth = np.arange(2**at_once)
    network = affine([[1], [1]])  # the sawtooth, and the answer
    slopes = np.where(teeth, 2.0, 1.0) / len(teeth)
    spread = np.vstack([np.tile([1, 0], (len(teeth), 1)), [0, 1]])
    gathered = affine([[*slopes * (-1) ** teeth, 0], [*slopes - (teeth == 0), 1]])
    for level in range(0, levels, at_once):
        corners = np.append(4.0**-level * teeth / len(teeth), 0)
        network = network.merged(compose_with_relu(affine(spread, -corners), gathered))
    return network.merged(affine([0, 1]))


def unscaled_product(levels: int, size: float) -> Network:
    """Return `product` with no bound on its weights, from 2xy = (x + y)² - x² - y²."""
    require(size > 0, "The size must be positive.")
    sums = np.array([[1, 1], [1, 0], [0, 1]]) / (2 * size)
    magnitudes = compose_with_relu(affine(np.vstack([sums, -sums])), affine(np.tile(np.eye(3), 2)))
    squares = beside([_square(levels, 1)] * 3)
    return magnitudes.merged(squares).merged(affine(2 * size**2 * np.array([1, -1, -1])))


def _monomial(powers: Powers, levels: int) -> Network:
    """Multiply the factors in a binary tree."""
    if not sum(powers):
        return affine(np.zeros(len(powers)), 1)
    network = affine(np.repeat(np.eye(len(powers)), powers, axis=0))
    pair = unscaled_product(levels, 0.5)
    for _ in range(math.ceil(math.log2(sum(powers)))):
        pairs, odd = divmod(network.outputs, 2)
        network = network.merged(beside([pair] * pairs + [affine(1)] * odd))
    return network
