"""Drawing from the families that a problem declares."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from kacflow.problem.domain import Domain, Interval
from kacflow.problem.families import Gaussian, Laplacian, Normal, Samples, Sines, Uniform
from kacflow.problem.problem import Problem
from kacflow.space.base import Space
from kacflow.space.choice import space_of
from kacflow.space.eigenfunctions import draw_between_walls
from kacflow.space.grid import Grid, Shape
from kacflow.space.history import History, knot_times
from kacflow.space.numbers import draw_numbers
from kacflow.space.periodic import Periodic
from kacflow.space.points import Points, read_points
from kacflow.space.resample import lift

_SAMPLE_BLUR = 0.5  # the share of a user's example that each draw replaces with noise like it
_MOST_POINTS = {1: 2**14, 2: 512, 3: 96}  # along an axis of a Gaussian field's own grid


def draw(
    problem: Problem, name: str, shape: Shape, count: int, rng: np.random.Generator
) -> np.ndarray:
    """(count,) numbers, or functions of this shape."""
    family = problem.random[name].family
    of = problem.random[name].of
    space = space_of(problem)
    match family:
        case Uniform() | Normal():
            return draw_numbers(family, count, rng)
        case Samples():
            return _like_examples(space.resize(_examples(problem, name), shape), space, count, rng)
        case Laplacian() if not isinstance(space, Periodic):
            field = problem.fields.index(name) if name in problem.fields else 0
            return draw_between_walls(family, problem, field, of, shape, count, rng)
        case Sines():
            return np.tensordot(
                rng.random((count, family.modes)), sine_waves(problem, name, shape), 1
            )
    points = space.points(shape).within(problem.domain.box_along(of))
    if isinstance(space, Periodic):
        values = _on_grid(family, Grid.on(points.domain, points.shape), count, rng)
    else:
        assert isinstance(family, Gaussian)
        box, grid = _padded(family, points)
        values = Periodic(box).at(_on_grid(family, grid, count, rng), points.within(box))
    return values if points.scattered else space.extend(values, of, shape)


def draw_history(problem: Problem, name: str, count: int, rng: np.random.Generator) -> History:
    family = problem.random[name].family
    span = problem.domain.time
    times = knot_times(problem)
    line = Points(Domain({"t": span}, span, ()), {"t": times})
    if isinstance(family, Samples):
        examples = History.read(family.coordinates["t"], family.values, name, span)
        examples.check_reaches(span.high, name)
        return History(times, _like_examples(examples.at(times), None, count, rng))
    if isinstance(family, Sines):
        return History(
            times, rng.random((count, family.modes)) @ _sines(family, line, aliases=True)
        )
    assert isinstance(family, Gaussian)
    box, grid = _padded(family, line)
    return History(times, Periodic(box).at(_on_grid(family, grid, count, rng), line.within(box)))


def sine_waves(problem: Problem, name: str, shape: Shape) -> np.ndarray:
    """(modes, *shape): the functions that a `sines` family weighs."""
    family, of, space = problem.random[name].family, problem.random[name].of, space_of(problem)
    assert isinstance(family, Sines)
    points = space.points(shape).within(problem.domain.box_along(of))
    waves = _sines(family, points, aliases=not isinstance(space, Periodic))
    return waves if points.scattered else space.extend(waves, of, shape)


def _sines(family: Sines, points: Points, aliases: bool) -> np.ndarray:
    """An even grid drops the modes that it cannot hold. Elements take the values at their nodes."""
    phases, *_ = points.phases()
    modes = np.arange(1, 1 + family.modes)[:, None]
    along = np.sin(2 * np.pi * modes * phases) * (aliases | (2 * modes < len(phases)))
    return np.broadcast_to(
        along.reshape(len(modes), -1, *[1] * (len(points.shape) - 1)), (len(modes), *points.shape)
    )


def _padded(family: Gaussian, points: Points) -> tuple[Domain, Grid]:
    """A periodic box so much larger than the domain that its far sides are not correlated."""
    domain, smooth = points.domain, family.smoothness is None
    spans, sizes = {}, []
    for index, (axis, span) in enumerate(domain.space.items()):
        length = family.lengths[axis]
        padding = 0 if axis in domain.periodic else (6 if smooth else 12) * length
        spans[axis] = Interval(span.low, span.high + padding)
        given = 2 * math.sqrt(points.shape[0]) if points.scattered else points.shape[index]
        density = min(given / span.length, 2.5 / length if smooth else math.inf)
        sizes.append(
            min(2 * math.ceil(density * spans[axis].length / 2) + 3, _MOST_POINTS[len(domain.axes)])
        )
    box = replace(domain, space=spans, periodic=domain.axes)
    return box, Grid.on(box, tuple(sizes))


def _on_grid(
    family: Gaussian | Laplacian, grid: Grid, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Stationary Gaussian fields, from the variance that each complex Fourier mode adds."""
    variances = (
        _gaussian_variances(family, grid)
        if isinstance(family, Gaussian)
        else _laplacian_variances(family, grid)
    )
    white = grid.to_spectrum(rng.standard_normal((count, *grid.shape)))
    return np.asarray(
        getattr(family, "mean", 0) + grid.to_values(white * np.sqrt(variances * grid.size))
    )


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
    dense = density(replace(grid, shape=(_MOST_POINTS[dimensions],) * dimensions))
    return family.std**2 * density(grid) / (2 * dense.sum() - dense[..., 0].sum())


def _laplacian_variances(family: Laplacian, grid: Grid) -> np.ndarray:
    eigenvalues = sum(k**2 for k in grid.wavenumbers())
    shifted = np.where(eigenvalues > 0, eigenvalues + family.tau**2, np.inf)
    return family.sigma**2 * shifted**-family.alpha / math.prod(grid.lengths)


@lru_cache(maxsize=8)
def _examples(problem: Problem, name: str) -> np.ndarray:
    declared, space = problem.random[name], space_of(problem)
    assert isinstance(declared.family, Samples)
    values, own = declared.family.values, space.along(declared.of)
    points = read_points(declared.family.coordinates, own.domain, values.ndim <= len(declared.of))
    return space.extend(
        lift(values, points, own, declared.place).values, declared.of, space.coarsest
    )


def _like_examples(
    examples: np.ndarray, space: Space | None, count: int, rng: np.random.Generator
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
    mixing = _SAMPLE_BLUR * rng.standard_normal((count, len(examples))) / math.sqrt(len(examples))
    mixing[np.arange(count), rng.integers(len(examples), size=count)] += math.sqrt(
        1 - _SAMPLE_BLUR**2
    )
    spanned = mean + (mixing @ deviations).reshape(count, *shape)
    if not isinstance(space, Periodic):
        return spanned
    grid = Grid.on(space.domain, shape)
    spectrum = np.sqrt(np.mean(np.abs(grid.to_spectrum(unseen)) ** 2, axis=0) / grid.size)
    white = grid.to_spectrum(rng.standard_normal((count, *shape)))
    return np.asarray(spanned + grid.to_values(spectrum * white))
