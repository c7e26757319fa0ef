"""Drawing from the families that a problem declares."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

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

_BOOTSTRAP_NOISE = 0.5  # the share of a user's example that each draw replaces with noise like it
_MAX_POINTS = {1: 2**14, 2: 512, 3: 96}  # along an axis of a Gaussian field's own grid


def sample_input(
    problem: Problem, name: str, shape: Shape, count: int, rng: np.random.Generator
) -> np.ndarray:
    """(count,) numbers, or functions of this shape."""
    family = problem.random[name].family
    of = problem.random[name].axes
    discretisation = discretise(problem)
    match family:
        case Uniform() | Normal():
            return sample_scalars(family, count, rng)
        case EmpiricalFamily():
            return _smoothed_bootstrap(
                discretisation.resize(_examples(problem, name), shape), discretisation, count, rng
            )
        case LaplacianField() if not discretisation.is_spectral:
            field = problem.fields.index(name) if name in problem.fields else 0
            return sample_laplacian_field(family, problem, field, of, shape, count, rng)
        case SineSeries():
            return np.tensordot(
                rng.random((count, family.modes)), sine_basis(problem, name, shape), 1
            )
    points = discretisation.points(shape).with_domain(problem.domain.sub_box(of))
    if discretisation.is_spectral:
        values = _sample_on_grid(family, Grid.from_domain(points.domain, points.shape), count, rng)
    else:
        assert isinstance(family, GaussianField)
        box, grid = _padded_box(family, points)
        values = FourierDiscretisation(box).interpolate(
            _sample_on_grid(family, grid, count, rng), points.with_domain(box)
        )
    return values if points.scattered else discretisation.extend(values, of, shape)


def sample_time_series(
    problem: Problem, name: str, count: int, rng: np.random.Generator
) -> TimeSeries:
    family = problem.random[name].family
    span = problem.domain.time
    times = knot_times(problem)
    line = Points(Domain({"t": span}, span, ()), {"t": times})
    if isinstance(family, EmpiricalFamily):
        examples = TimeSeries.read(family.coordinates["t"], family.values, name, span)
        examples.check_covers(span.high, name)
        return TimeSeries(times, _smoothed_bootstrap(examples.at(times), None, count, rng))
    if isinstance(family, SineSeries):
        return TimeSeries(
            times, rng.random((count, family.modes)) @ _sines(family, line, aliases=True)
        )
    assert isinstance(family, GaussianField)
    box, grid = _padded_box(family, line)
    return TimeSeries(
        times,
        FourierDiscretisation(box).interpolate(
            _sample_on_grid(family, grid, count, rng), line.with_domain(box)
        ),
    )


def sine_basis(problem: Problem, name: str, shape: Shape) -> np.ndarray:
    """(modes, *shape): the functions that a `sines` family weighs."""
    family, of, discretisation = (
        problem.random[name].family,
        problem.random[name].axes,
        discretise(problem),
    )
    assert isinstance(family, SineSeries)
    points = discretisation.points(shape).with_domain(problem.domain.sub_box(of))
    waves = _sines(family, points, aliases=not discretisation.is_spectral)
    return waves if points.scattered else discretisation.extend(waves, of, shape)


def _sines(family: SineSeries, points: Points, aliases: bool) -> np.ndarray:
    """An even grid drops the modes that it cannot hold. Elements take the values at their nodes."""
    phases, *_ = points.unit_coordinates()
    modes = np.arange(1, 1 + family.modes)[:, None]
    along = np.sin(2 * np.pi * modes * phases) * (aliases | (2 * modes < len(phases)))
    return np.broadcast_to(
        along.reshape(len(modes), -1, *[1] * (len(points.shape) - 1)), (len(modes), *points.shape)
    )


def _padded_box(family: GaussianField, points: Points) -> tuple[Domain, Grid]:
    """A periodic box so much larger than the domain that its far sides are not correlated."""
    domain, smooth = points.domain, family.smoothness is None
    spans, sizes = {}, []
    for index, (axis, span) in enumerate(domain.intervals.items()):
        length = family.lengths[axis]
        padding = 0 if axis in domain.periodic else (6 if smooth else 12) * length
        spans[axis] = Interval(span.low, span.high + padding)
        given = 2 * math.sqrt(points.shape[0]) if points.scattered else points.shape[index]
        density = min(given / span.length, 2.5 / length if smooth else math.inf)
        sizes.append(
            min(2 * math.ceil(density * spans[axis].length / 2) + 3, _MAX_POINTS[len(domain.axes)])
        )
    box = replace(domain, intervals=spans, periodic=domain.axes)
    return box, Grid.from_domain(box, tuple(sizes))


def _sample_on_grid(
    family: GaussianField | LaplacianField, grid: Grid, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Stationary Gaussian fields, from the variance that each complex Fourier mode adds."""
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
    def density(on: Grid) -> np.ndarray:
        pairs = zip(on.axes, on.wavenumbers(), strict=True)
        squared = np.asarray(sum((family.lengths[axis] * k) ** 2 for axis, k in pairs))
        if family.smoothness is None:
            return np.exp(-squared / 2)
        power = family.smoothness + len(on.shape) / 2
        return (1 + squared / (2 * family.smoothness)) ** -power

    # Normalised on one dense grid, so that a coarse grid's draws are a fine grid's, truncated.
    dimensions = len(grid.shape)
    dense = density(replace(grid, shape=(_MAX_POINTS[dimensions],) * dimensions))
    return family.std**2 * density(grid) / (2 * dense.sum() - dense[..., 0].sum())


def _laplacian_variances(family: LaplacianField, grid: Grid) -> np.ndarray:
    eigenvalues = sum(k**2 for k in grid.wavenumbers())
    shifted = np.where(eigenvalues > 0, eigenvalues + family.tau**2, np.inf)
    return family.sigma**2 * shifted**-family.alpha / math.prod(grid.lengths)


@lru_cache(maxsize=8)
def _examples(problem: Problem, name: str) -> np.ndarray:
    declared, discretisation = problem.random[name], discretise(problem)
    assert isinstance(declared.family, EmpiricalFamily)
    values, own = declared.family.values, discretisation.subspace(declared.axes)
    points = read_points(declared.family.coordinates, own.domain, values.ndim <= len(declared.axes))
    return discretisation.extend(
        interpolate_to_space(values, points, own, declared.location).values,
        declared.axes,
        discretisation.coarsest_shape,
    )


def _smoothed_bootstrap(
    examples: np.ndarray,
    discretisation: Discretisation | None,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """A smoothed bootstrap: it keeps the examples' mean, covariance and some of their shape.

    Further examples would reach outside the span of these. On a periodic box, random fields with
    the spectrum of what held-out examples leave unexplained stand for that.
    """
    mean, shape = examples.mean(axis=0), examples.shape[1:]
    deviations = (examples - mean).reshape(len(examples), -1)
    held_out = np.arange(len(examples)) % 4 == 0
    weights = np.linalg.lstsq(deviations[~held_out].T, deviations[held_out].T, rcond=1e-6)[0]
    unseen = (deviations[held_out] - weights.T @ deviations[~held_out]).reshape(-1, *shape)
    mixing = (
        _BOOTSTRAP_NOISE * rng.standard_normal((count, len(examples))) / math.sqrt(len(examples))
    )
    mixing[np.arange(count), rng.integers(len(examples), size=count)] += math.sqrt(
        1 - _BOOTSTRAP_NOISE**2
    )
    spanned = mean + (mixing @ deviations).reshape(count, *shape)
    if discretisation is None or not discretisation.is_spectral:
        return spanned
    grid = Grid.from_domain(discretisation.domain, shape)
    spectrum = np.sqrt(np.mean(np.abs(grid.to_spectrum(unseen)) ** 2, axis=0) / grid.size)
    white = grid.to_spectrum(rng.standard_normal((count, *shape)))
    return np.asarray(spanned + grid.to_values(spectrum * white))
