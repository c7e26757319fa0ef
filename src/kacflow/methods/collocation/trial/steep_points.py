"""Points where uniform ones would be too sparse: at narrow sources, thin layers and corners."""

import numpy as np
from sympy import Expr

from kacflow.defaults import collocation as defaults
from kacflow.inputs.length_scales import closed_forms
from kacflow.methods.collocation.narrow_features import narrow_features
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.models.taylor import expression_jets
from kacflow.networks.jets import MultiIndexSet
from kacflow.problem.domain import Domain
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.strong import residual
from kacflow.spaces.sampling import (
    PointSet,
    concat_points,
    count_points,
    is_inside,
    sample_interior,
    select_points,
)


def sample_steep_regions(
    formulation: CollocationProblem, domain: Domain, features: list[Expr], rng: np.random.Generator
) -> PointSet | None:
    """Sample where the data or the `features` are steep, or return None if they are so nowhere.

    `features` are closed forms that are steep wherever the solution will be.
    """
    problem, uniform = formulation.problem, sample_interior(domain, defaults.STEEP_CANDIDATES, rng)
    evaluate, parts = Evaluator(uniform), []
    for equation in problem.equations:
        for data in map(evaluate, closed_forms(residual(equation), problem)):
            departure = np.nan_to_num(np.abs(data - np.median(data)), posinf=0)
            if 0 < defaults.PEAK_TO_MEAN * departure.mean() < departure.max():
                parts.append(_resample(uniform, departure, rng))
    if formulation.interfaces:  # each region between jumps gets as many, however thin it is
        regions = sum(
            (evaluate(level) > 0) * 2**i for i, level in enumerate(formulation.interfaces)
        )
        _, owners, counts = np.unique(regions, return_inverse=True, return_counts=True)
        parts.append(_resample(uniform, 1 / counts[owners], rng))
    some = select_points(uniform, slice(defaults.NARROW_FEATURE_POINTS))
    for axis, film in formulation.thin_layers:
        parts.append(some | {axis: rng.uniform(film.low, film.high, count_points(some))})
    peaks = [peak for e in problem.equations for peak in narrow_features(residual(e), problem)]
    for peak in peaks:  # the uniform points may have missed them
        near = select_points(some, slice(1 + count_points(some) // len(peaks)))
        for name, width in peak.widths.items():
            scatter = defaults.PEAK_SCATTER * rng.standard_normal(count_points(near))
            near[name] = peak.centre[name] + width * scatter
        parts.append(select_points(near, is_inside(domain, near)))
    if features:
        starts = select_points(uniform, slice(defaults.METROPOLIS_CANDIDATES))
        parts.append(_metropolis_sample(domain, features, starts, rng))
    return concat_points(*parts) if any(map(count_points, parts)) else None


def _resample(points: PointSet, weights: np.ndarray, rng: np.random.Generator) -> PointSet:
    """Choose among the points with replacement, in proportion to their weights."""
    chosen = rng.choice(len(weights), defaults.STEEP_POINTS, p=weights / weights.sum())
    return select_points(points, chosen)


def _metropolis_sample(
    domain: Domain, features: list[Expr], candidates: PointSet, rng: np.random.Generator
) -> PointSet:
    """Take Metropolis steps that shorten where a feature is steep, and so gather points there."""
    spans = domain.spans
    lengths = np.array([span.length for span in spans.values()])
    orders = MultiIndexSet.closure(map(tuple, np.eye(len(spans), dtype=int).tolist()))

    def steepness(points: PointSet) -> np.ndarray:
        """Return 1 + the largest relative gradient, (points, coordinates)."""
        # A jet lists the first derivatives with the last coordinate's first.
        gradients = expression_jets(features, points, domain.coordinates, orders)[:, :0:-1]
        largest = np.nan_to_num(np.abs(gradients).max(axis=2) * lengths)
        return np.asarray(1 + np.minimum(largest, defaults.MAX_STEEPNESS))

    points = _resample(candidates, steepness(candidates).max(axis=1), rng)
    here = steepness(points)
    for _ in range(defaults.METROPOLIS_STEPS):
        steps = lengths * rng.standard_normal(here.shape) / (defaults.METROPOLIS_DAMPING + here)
        moved = {name: points[name] + step for name, step in zip(spans, steps.T, strict=True)}
        there = steepness(moved)
        ratio = there.max(axis=1) / here.max(axis=1)
        accepted = is_inside(domain, moved) & (rng.random(count_points(points)) < ratio)
        points = {name: np.where(accepted, moved[name], points[name]) for name in points}
        here = np.where(accepted[:, None], there, here)
    return points
