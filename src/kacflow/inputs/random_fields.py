"""Sampling scalars, functions and time series from the families that a problem declares."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy.fft import next_fast_len

from kacflow.defaults import inputs as defaults
from kacflow.defaults.files import MIN_EXAMPLES
from kacflow.files.tables.recordings import mirrored
from kacflow.inputs.eigenfunctions import sample_laplacian_field
from kacflow.inputs.history import TimeSeries, knot_times, lagrange_stencils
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
        recorded = family.coordinates["t"]
        first, second = np.sort(recorded)[[0, min(1, len(recorded) - 1)]]
        if first - (second - first) / 2 > span.low:  # a logger's clock may start anywhere
            recorded = recorded - first + span.low
        examples = TimeSeries.read(recorded, family.values, name, span)
        examples.check_covers(span.high, name)
        values = _like_recordings(examples, times, count, rng)
        return TimeSeries(times, values[:, ::-1] if problem.is_backward else values)
    if isinstance(family, SineSeries):
        amplitudes = rng.random((count, family.modes))
        return TimeSeries(times, amplitudes @ _sines(family, line, aliases=True))
    assert isinstance(family, GaussianField)
    spacing = times[1] - times[0]
    size = len(times) + math.ceil(defaults.MATERN_PADDING * family.lengths["t"] / spacing)
    if family.smoothness is None or size > defaults.MAX_FIELD_POINTS[1]:
        return TimeSeries(times, _sample_at_points(family, line, count, rng))
    # Interpolating to a rough history's many knots is slow, so they are the first of a grid's.
    size = next_fast_len(size)
    grid = Grid(("t",), (span.low,), (size * spacing,), (size,))
    return TimeSeries(times, _sample_on_grid(family, grid, count, rng)[:, : len(times)])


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


def _like_recordings(
    recordings: TimeSeries, times: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Sample histories (count, times) at even times, like these recordings and like further ones.

    Recordings that follow one course are mixed. As far as they do not, or are few, a sample is a
    stretch of one from a random start, at a random scale.
    """
    examples, spacing, novelty = recordings.at(times), times[1] - times[0], 1.0
    if len(examples) >= MIN_EXAMPLES:
        deviations = examples - examples.mean(axis=0)
        novelty = np.mean(_unexplained(deviations) ** 2) / (np.mean(deviations**2) or 1)
    length = max(len(times) - 1, int((recordings.times[-1] - times[0]) / spacing))
    starts = rng.integers(2 * length, size=(count, 1))
    stretches = times[0] + spacing * mirrored(starts + np.arange(len(times)), length)
    rows = rng.integers(len(examples), size=(count, 1))
    columns, weights = lagrange_stencils(recordings.times, stretches)
    shifted = np.sum(recordings.values[rows[..., None], columns] * weights, axis=-1)
    mean = recordings.values.mean()
    samples = mean + (shifted - mean) * rng.uniform(*defaults.RECORDING_SCALES, (count, 1))
    if (is_mixed := rng.random(count) >= novelty).any():
        samples[is_mixed] = _smoothed_bootstrap(examples, None, int(is_mixed.sum()), rng)
    # A flow or a coefficient may make no sense below zero.
    return np.asarray(samples.clip(min=0) if recordings.values.min() >= 0 else samples)


def _unexplained(deviations: np.ndarray) -> np.ndarray:
    """Return what the span of most of the rows lacks of the others."""
    held_out = np.arange(len(deviations)) % defaults.BOOTSTRAP_HOLDOUT_STRIDE == 0
    weights = np.linalg.lstsq(deviations[~held_out].T, deviations[held_out].T, rcond=1e-6)[0]
    return np.asarray(deviations[held_out] - weights.T @ deviations[~held_out])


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
    noise = defaults.BOOTSTRAP_NOISE
    mixing = noise * rng.standard_normal((count, len(examples))) / math.sqrt(len(examples))
    mixing[np.arange(count), rng.integers(len(examples), size=count)] += math.sqrt(1 - noise**2)
    spanned = mean + (mixing @ deviations).reshape(count, *shape)
    if discretisation is None or not discretisation.is_spectral:
        return spanned
    grid = Grid.from_domain(discretisation.domain, shape)
    unexplained = _unexplained(deviations).reshape(-1, *shape)
    spectrum = np.sqrt(np.mean(np.abs(grid.to_spectrum(unexplained)) ** 2, axis=0) / grid.size)
    white = grid.to_spectrum(rng.standard_normal((count, *shape)))
    return np.asarray(spanned + grid.to_values(spectrum * white))
