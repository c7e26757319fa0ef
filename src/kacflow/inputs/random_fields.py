"""Sampling scalars, functions and time series from the families that a problem declares."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from kacflow.defaults import inputs as defaults
from kacflow.inputs.eigenfunctions import sample_laplacian_field
from kacflow.inputs.history import TimeSeries, knot_times
from kacflow.inputs.resampling import interpolate_to_space
from kacflow.problem.domain import Domain, Interval
from kacflow.problem.families import (
    EmpiricalFamily,
    GaussianField,
    LaplacianField,
    Normal,
    SineSeries,
    Uniform,
)
from kacflow.problem.problem import Problem
from kacflow.spaces.choice import discretise
from kacflow.spaces.discretisation import Discretisation
from kacflow.spaces.distributions import sample_scalars
from kacflow.spaces.fourier.discretisation import FourierDiscretisation
from kacflow.spaces.grid import Grid, Shape
from kacflow.spaces.points import Points, read_points


def sample_input(
    problem: Problem, name: str, shape: Shape, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample one random input: scalars (count,), or functions (count, ...) for this level.

    On a Fourier grid, a function has a single point along any axis that it does not depend on.
    """
    family = problem.random[name].family
    axes = problem.random[name].axes
    discretisation = discretise(problem)
    match family:
        case Uniform() | Normal():
            return sample_scalars(family, count, rng)
        case EmpiricalFamily():
            examples = discretisation.resize(_examples(problem, name), shape)
            return _smoothed_bootstrap(examples, discretisation, count, rng)
        case LaplacianField() if not discretisation.is_spectral:
            field = problem.fields.index(name) if name in problem.fields else 0
            return sample_laplacian_field(family, problem, field, axes, shape, count, rng)
        case SineSeries():
            amplitudes = rng.random((count, family.modes))
            return np.tensordot(amplitudes, sine_basis(problem, name, shape), 1)
    points = discretisation.points(shape).with_domain(problem.domain.sub_box(axes))
    if discretisation.is_spectral:
        values = _sample_on_grid(family, Grid.from_domain(points.domain, points.shape), count, rng)
    else:
        assert isinstance(family, GaussianField)
        values = _sample_at_points(family, points, count, rng)
    return values if points.scattered else discretisation.extend(values, axes, shape)


def sample_time_series(
    problem: Problem, name: str, count: int, rng: np.random.Generator
) -> TimeSeries:
    """Sample one random function of time, at the problem's `knot_times`."""
    family = problem.random[name].family
    span = problem.domain.time
    times = knot_times(problem)
    line = Points(Domain({"t": span}, span, ()), {"t": problem.domain.clock(times)})
    if isinstance(family, EmpiricalFamily):
        examples = TimeSeries.read(family.coordinates["t"], family.values, name, span)
        examples.check_covers(span.high, name)
        values = examples.at(problem.domain.clock(times))
        return TimeSeries(times, _smoothed_bootstrap(values, None, count, rng))
    if isinstance(family, SineSeries):
        amplitudes = rng.random((count, family.modes))
        return TimeSeries(times, amplitudes @ _sines(family, line, aliases=True))
    assert isinstance(family, GaussianField)
    return TimeSeries(times, _sample_at_points(family, line, count, rng))


def sine_basis(problem: Problem, name: str, shape: Shape) -> np.ndarray:
    """Return (modes, *shape): the functions of which a `sines` family takes random sums."""
    family, axes = problem.random[name].family, problem.random[name].axes
    discretisation = discretise(problem)
    assert isinstance(family, SineSeries)
    points = discretisation.points(shape).with_domain(problem.domain.sub_box(axes))
    waves = _sines(family, points, aliases=not discretisation.is_spectral)
    return waves if points.scattered else discretisation.extend(waves, axes, shape)


def _sines(family: SineSeries, points: Points, aliases: bool) -> np.ndarray:
    """Return sin(2πkx) along the first axis, for each of the family's modes k.

    Without `aliases`, a mode that a uniform grid of these points cannot hold is zero.
    """
    phases, *_ = points.unit_coordinates()
    modes = np.arange(1, 1 + family.modes)[:, None]
    along = np.sin(2 * np.pi * modes * phases) * (aliases | (2 * modes < len(phases)))
    return np.broadcast_to(
        along.reshape(len(modes), -1, *[1] * (len(points.shape) - 1)), (len(modes), *points.shape)
    )


def _sample_at_points(
    family: GaussianField, points: Points, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample a Gaussian field at any points, by embedding their domain in a periodic box."""
    box, grid = _padded_box(family, points)
    values = _sample_on_grid(family, grid, count, rng)
    return FourierDiscretisation(box).interpolate(values, points.with_domain(box))


def _padded_box(family: GaussianField, points: Points) -> tuple[Domain, Grid]:
    """Return a periodic box in which the domain's far sides are uncorrelated, and a grid on it."""
    domain, smooth = points.domain, family.smoothness is None
    padding_lengths = defaults.SMOOTH_PADDING if smooth else defaults.MATERN_PADDING
    spans, sizes = {}, []
    for index, (axis, span) in enumerate(domain.intervals.items()):
        length = family.lengths[axis]
        padding = 0 if axis in domain.periodic else padding_lengths * length
        spans[axis] = Interval(span.low, span.high + padding)
        across = 2 * math.sqrt(points.shape[0]) if points.scattered else points.shape[index]
        max_density = defaults.SMOOTH_POINTS_PER_LENGTH / length if smooth else math.inf
        density = min(across / span.length, max_density)
        size = 2 * math.ceil(density * spans[axis].length / 2) + 3
        sizes.append(min(size, defaults.MAX_FIELD_POINTS[len(domain.axes)]))
    box = replace(domain, intervals=spans, periodic=domain.axes)
    return box, Grid.from_domain(box, tuple(sizes))


def _sample_on_grid(
    family: GaussianField | LaplacianField, grid: Grid, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample a stationary Gaussian field on a periodic grid, by filtering white noise."""
    variances = (
        _gaussian_variances(family, grid)
        if isinstance(family, GaussianField)
        else _laplacian_variances(family, grid)
    )
    white = grid.to_spectrum(rng.standard_normal((count, *grid.shape)))
    return np.asarray(
        getattr(family, "mean", 0) + grid.to_values(white * np.sqrt(variances * grid.size))
    )


def _gaussian_variances(family: GaussianField, grid: Grid) -> np.ndarray:
    """Return each complex mode's variance, for a squared-exponential or Matérn covariance."""

    def density(on: Grid) -> np.ndarray:
        pairs = zip(on.axes, on.wavenumbers(), strict=True)
        squared = np.asarray(sum((family.lengths[axis] * k) ** 2 for axis, k in pairs))
        if family.smoothness is None:
            return np.exp(-squared / 2)
        power = family.smoothness + len(on.shape) / 2
        return (1 + squared / (2 * family.smoothness)) ** -power

    # Normalised on one dense grid, so that a coarse grid's samples are a fine grid's, truncated.
    dimensions = len(grid.shape)
    dense = density(replace(grid, shape=(defaults.MAX_FIELD_POINTS[dimensions],) * dimensions))
    return family.std**2 * density(grid) / (2 * dense.sum() - dense[..., 0].sum())


def _laplacian_variances(family: LaplacianField, grid: Grid) -> np.ndarray:
    """Return each complex mode's variance, for the covariance σ²(-Δ + τ²)^(-α) with no mean."""
    eigenvalues = sum(k**2 for k in grid.wavenumbers())
    shifted = np.where(eigenvalues > 0, eigenvalues + family.tau**2, np.inf)
    return family.sigma**2 * shifted**-family.alpha / math.prod(grid.lengths)


@lru_cache(maxsize=8)
def _examples(problem: Problem, name: str) -> np.ndarray:
    """Return an empirical family's examples, resampled into the problem's discretisation."""
    declared, discretisation = problem.random[name], discretise(problem)
    assert isinstance(declared.family, EmpiricalFamily)
    values, subspace = declared.family.values, discretisation.subspace(declared.axes)
    scattered = values.ndim <= len(declared.axes)
    points = read_points(declared.family.coordinates, subspace.domain, scattered)
    resampled = interpolate_to_space(values, points, subspace, declared.location).values
    return discretisation.extend(resampled, declared.axes, discretisation.coarsest_shape)


def _smoothed_bootstrap(
    examples: np.ndarray,
    discretisation: Discretisation | None,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Sample by a smoothed bootstrap, which keeps the examples' mean, covariance and some shape.

    Further examples would lie outside the span of these. On a periodic box, random fields stand for
    that, with the spectrum of what the others leave unexplained in held-out examples.
    """
    mean, shape = examples.mean(axis=0), examples.shape[1:]
    deviations = (examples - mean).reshape(len(examples), -1)
    held_out = np.arange(len(examples)) % defaults.BOOTSTRAP_HOLDOUT_STRIDE == 0
    weights = np.linalg.lstsq(deviations[~held_out].T, deviations[held_out].T, rcond=1e-6)[0]
    unexplained = (deviations[held_out] - weights.T @ deviations[~held_out]).reshape(-1, *shape)
    noise = defaults.BOOTSTRAP_NOISE
    mixing = noise * rng.standard_normal((count, len(examples))) / math.sqrt(len(examples))
    mixing[np.arange(count), rng.integers(len(examples), size=count)] += math.sqrt(1 - noise**2)
    spanned = mean + (mixing @ deviations).reshape(count, *shape)
    if discretisation is None or not discretisation.is_spectral:
        return spanned
    grid = Grid.from_domain(discretisation.domain, shape)
    spectrum = np.sqrt(np.mean(np.abs(grid.to_spectrum(unexplained)) ** 2, axis=0) / grid.size)
    white = grid.to_spectrum(rng.standard_normal((count, *shape)))
    return np.asarray(spanned + grid.to_values(spectrum * white))
