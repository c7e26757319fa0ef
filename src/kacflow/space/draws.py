"""Drawing numbers and functions from the families that a problem declares."""

import math
from dataclasses import replace

import numpy as np

from kacflow.problem.domain import Domain
from kacflow.problem.families import (
    Gaussian,
    Laplacian,
    Normal,
    NumberFamily,
    RandomInput,
    Samples,
    Sines,
    Uniform,
)
from kacflow.space import fourier
from kacflow.space.grid import Grid, Shape
from kacflow.space.resample import lift

NORMAL_REACH = 4.5  # standard deviations; seven draws in a million lie further out
_SAMPLE_BLUR = 0.5  # the share of a user's example that each draw replaces with noise like it


def draw(
    declared: RandomInput, domain: Domain, shape: Shape, count: int, rng: np.random.Generator
) -> np.ndarray:
    """(count,) numbers, or functions on a grid, with one point along the axes that they ignore."""
    family = declared.family
    if isinstance(family, Uniform | Normal):
        uniform = isinstance(family, Uniform)
        standard = rng.uniform(-1, 1, count) if uniform else rng.standard_normal(count)
        centre, spread = centre_and_spread(family)
        return (np.exp if family.logarithmic else np.asarray)(centre + spread * standard)
    sizes = dict(zip(domain.axes, shape, strict=True))
    own = replace(domain, space={axis: domain.space[axis] for axis in declared.of})
    grid = Grid.on(own, tuple(sizes[axis] for axis in declared.of))
    match family:
        case Sines():
            values = _sines(family, grid, count, rng)
        case Gaussian():
            values = family.mean + _stationary(_gaussian_variances(family, grid), grid, count, rng)
        case Laplacian():
            values = _stationary(_laplacian_variances(family, grid), grid, count, rng)
        case Samples():
            examples, _ = lift(family.values, family.coordinates, own, declared.place)
            values = _like_examples(fourier.resize(examples, grid.shape), grid, count, rng)
    return values.reshape(count, *(sizes[a] if a in declared.of else 1 for a in domain.axes))


def centre_and_spread(family: NumberFamily) -> tuple[float, float]:
    """Of the number, or of its logarithm if the family is logarithmic."""
    if isinstance(family, Normal):
        return family.mean, family.std
    low, high = (math.log(e) if family.logarithmic else e for e in (family.low, family.high))
    return (low + high) / 2, (high - low) / 2


def extremes(family: NumberFamily) -> tuple[float, float]:
    """The range that counts as within the family."""
    if isinstance(family, Uniform):
        return family.low, family.high
    low, high = (family.mean + sign * NORMAL_REACH * family.std for sign in (-1, 1))
    return (math.exp(low), math.exp(high)) if family.logarithmic else (low, high)


def _sines(family: Sines, grid: Grid, count: int, rng: np.random.Generator) -> np.ndarray:
    size, *others = grid.shape
    heights = rng.random((count, family.modes))[:, : (size - 1) // 2]
    along = np.fft.irfft(-0.5j * np.pad(heights, [(0, 0), (1, 0)]), size, norm="forward")
    return np.broadcast_to(along.reshape(count, size, *[1] * len(others)), (count, *grid.shape))


def _stationary(
    variances: np.ndarray, grid: Grid, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Gaussian fields to which each complex Fourier mode adds the given variance."""
    white = grid.to_spectrum(rng.standard_normal((count, *grid.shape)))
    return grid.to_values(white * np.sqrt(variances * grid.size))


def _gaussian_variances(family: Gaussian, grid: Grid) -> np.ndarray:
    def density(on: Grid) -> np.ndarray:
        pairs = zip(on.axes, on.wavenumbers(), strict=True)
        squared = np.asarray(sum((family.lengths[axis] * k) ** 2 for axis, k in pairs))
        if family.smoothness is None:
            return np.exp(-squared / 2)
        power = family.smoothness + len(on.shape) / 2
        return (1 + squared / (2 * family.smoothness)) ** -power

    # Normalised on one dense grid, so that a coarse grid's draws are a fine grid's, truncated.
    dimensions = len(grid.shape)
    dense = density(replace(grid, shape=({1: 2**14, 2: 512, 3: 96}[dimensions],) * dimensions))
    return family.std**2 * density(grid) / (2 * dense.sum() - dense[..., 0].sum())


def _laplacian_variances(family: Laplacian, grid: Grid) -> np.ndarray:
    eigenvalues = sum(k**2 for k in grid.wavenumbers())
    shifted = np.where(eigenvalues > 0, eigenvalues + family.tau**2, np.inf)
    return family.sigma**2 * shifted**-family.alpha / math.prod(grid.lengths)


def _like_examples(
    examples: np.ndarray, grid: Grid, count: int, rng: np.random.Generator
) -> np.ndarray:
    """A smoothed bootstrap: it keeps the examples' mean, covariance and some of their shape.

    A stationary part stands for what further examples would have outside the span of these.
    """
    mean = examples.mean(axis=0)
    deviations = (examples - mean).reshape(len(examples), -1)
    held_out = np.arange(len(examples)) % 4 == 0
    weights = np.linalg.lstsq(deviations[~held_out].T, deviations[held_out].T, rcond=1e-6)[0]
    unseen = (deviations[held_out] - weights.T @ deviations[~held_out]).reshape(-1, *grid.shape)
    variances = np.mean(np.abs(grid.to_spectrum(unseen) / grid.size) ** 2, axis=0)

    mixing = _SAMPLE_BLUR * rng.standard_normal((count, len(examples))) / math.sqrt(len(examples))
    mixing[np.arange(count), rng.integers(len(examples), size=count)] += math.sqrt(
        1 - _SAMPLE_BLUR**2
    )
    spanned = (mixing @ deviations).reshape(count, *grid.shape)
    return mean + spanned + _stationary(variances, grid, count, rng)
