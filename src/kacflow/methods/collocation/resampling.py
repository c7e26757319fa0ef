"""Residual-based adaptive sampling of the collocation points.

Interior points are stratified, and weighted by volume so that the loss stays an integral. The
points of the conditions have equal weights, so the loss leans towards their worst violations.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kacflow.defaults import collocation as defaults
from kacflow.methods.collocation.problem import BOUNDARY, GAUGE, INITIAL, ResidualTerm
from kacflow.methods.collocation.trial.windows import TimeWindow
from kacflow.numerics.strata import Strata
from kacflow.spaces.sampling import (
    PointSet,
    concat_points,
    count_points,
    is_inside,
    select_points,
    volume_fraction,
)
from kacflow.training.batches import batch_indices


class CollocationPoints(NamedTuple):
    """Points and weights for each of a window's residual terms, with the interior first."""

    point_sets: list[PointSet]
    weights: list[np.ndarray]  # each sums to one
    strata: Strata  # of the interior
    multipliers: tuple[np.ndarray, ...] = ()  # of the conditions, in an augmented Lagrangian


def resample_points(
    window: TimeWindow,
    old: CollocationPoints | None,
    count: int,
    residual_norms: Callable[[list[PointSet]], list[np.ndarray]],
    rng: np.random.Generator,
) -> tuple[CollocationPoints, float]:
    """Sample new points, more densely where the residual is large or the solution will be steep.

    Args:
        window: Gives the terms and their domain.
        old: The points so far. Those of the conditions are candidates again.
        count: About how many to put in the interior.
        residual_norms: From points for each term, to the size (points,) of its residual there.
        rng: The source of all randomness.

    Returns:
        The points, and the root mean square residual on the candidates for them.
    """
    domain, conditions = window.formulation.window_domain(window.span), window.residual_terms[1:]
    uniform = rng.random((4 * count, len(domain.coordinates)))
    if old:
        strata = old.strata
    else:
        num_strata = math.ceil(count / volume_fraction(domain))
        strata = Strata.from_masses(uniform, np.ones(len(uniform)), num_strata)
    interior, volumes, unit = _sample_strata(window, strata, defaults.OVERSAMPLING, rng)
    counts = [_point_count(window, term, count) for term in conditions]
    candidates = [
        _sample_surface(window, term, n * (1 if term.kind == GAUGE else defaults.OVERSAMPLING), rng)
        for term, n in zip(conditions, counts, strict=True)
    ]
    if old:
        candidates = list(map(concat_points, candidates, old.point_sets[1:]))
    interior_norms, *condition_norms = (
        np.nan_to_num(norms, posinf=0) + 1e-100 for norms in residual_norms([interior, *candidates])
    )

    adaptive = (1 - defaults.UNIFORM_FRACTION) * volumes * interior_norms
    masses = defaults.UNIFORM_FRACTION * volumes + adaptive / (volumes @ interior_norms)
    if window.steep_points is not None:
        steep = np.column_stack(
            [(window.steep_points[n] - span.low) / span.length for n, span in domain.spans.items()]
        )
        unit = np.vstack([unit, steep])
        masses = np.append(masses, np.full(len(steep), defaults.STEEP_FRACTION / len(steep)))
    strata = Strata.from_masses(unit, masses, count)
    points, weights, _ = _sample_strata(window, strata, 1, rng)
    if domain.part and (repeats := round(count / (len(weights) + 1))) > 1:
        # A thin part fills little of each stratum.
        points, weights, _ = _sample_strata(window, strata, repeats, rng)
    surfaces = [
        _gumbel_top_k(*each, rng) for each in zip(candidates, condition_norms, counts, strict=True)
    ]
    equal = [np.full(n, 1 / (n or 1)) for n in map(count_points, surfaces)]
    on_surfaces = sum(np.sum(norms**2) / (len(norms) or 1) for norms in condition_norms)
    rms = math.sqrt(volumes @ interior_norms**2 + on_surfaces)
    return CollocationPoints([points, *surfaces], [weights, *equal], strata), rms


def mini_batch(
    window: TimeWindow, full: CollocationPoints, step: int, rng: np.random.Generator
) -> CollocationPoints:
    """Return a step's batch of interior points, with all the points of the conditions."""
    settings = window.formulation.problem.settings
    points, weights = full.point_sets[0], full.weights[0]
    size = settings.batch_size or defaults.BATCH_SIZE
    if settings.batches == "fresh":
        points = window.formulation.sample(window.residual_terms[0], window.span, size, rng)
        weights = np.ones(count_points(points))
    else:
        rows = batch_indices(str(settings.batches), len(weights), size, step, settings.seed)
        rows = np.random.default_rng(0).permutation(len(weights))[rows]  # strata come in order
        points, weights = select_points(points, rows), weights[rows]
    return full._replace(
        point_sets=[points, *full.point_sets[1:]],
        weights=[weights / weights.sum(), *full.weights[1:]],
    )


def _sample_strata(
    window: TimeWindow, strata: Strata, per_stratum: int, rng: np.random.Generator
) -> tuple[PointSet, np.ndarray, np.ndarray]:
    """Return the samples that fall in the domain, their weights, and their unit-box positions."""
    domain = window.formulation.window_domain(window.span)
    unit, volumes = strata.sample(per_stratum, rng)
    points = {
        name: span.low + span.length * along
        for (name, span), along in zip(domain.spans.items(), unit.T, strict=True)
    }
    inside = is_inside(domain, points)
    return select_points(points, inside), volumes[inside] / volumes[inside].sum(), unit[inside]


def _point_count(window: TimeWindow, term: ResidualTerm, interior_count: int) -> int:
    """Return how many points a condition gets, beside so many in the interior."""
    formulation = window.formulation
    dimensions = formulation.dimensions(term)
    if term.kind == GAUGE:
        return defaults.GAUGE_TIMES if dimensions else 1
    if dimensions == 0:
        return defaults.END_POINTS
    spaced_alike = interior_count ** (dimensions / len(formulation.problem.domain.coordinates))
    count = defaults.SURFACE_DENSITY * spaced_alike / math.sqrt(len(formulation.boundary) or 1)
    if term.kind == BOUNDARY and (part := formulation.problem.domain.part):
        # A thin part has more surface than a cube of its volume.
        count *= part.surface.measures.sum() / (6 * part.mesh.measures.sum() ** (2 / 3))
    return math.ceil(min(defaults.MAX_SURFACE_FRACTION * interior_count, count))


def _sample_surface(
    window: TimeWindow, term: ResidualTerm, count: int, rng: np.random.Generator
) -> PointSet:
    """Sample a condition's points, some at the positions or times where the solution is steep."""
    points = window.formulation.sample(term, window.span, count, rng)
    if window.steep_points is None or term.kind not in (INITIAL, BOUNDARY):
        return points
    num_steep = int(defaults.STEEP_SURFACE_FRACTION * count)
    chosen = rng.choice(count_points(window.steep_points), num_steep)
    steep = select_points(window.steep_points, chosen)
    # A boundary point takes only the time, and an initial point only the position.
    copied = [name for name in steep if (name == "t") == (term.kind == BOUNDARY)]
    return points | {name: np.append(steep[name], points[name][num_steep:]) for name in copied}


def _gumbel_top_k(
    candidates: PointSet, norms: np.ndarray, count: int, rng: np.random.Generator
) -> PointSet:
    """Choose without replacement: some fresh ones uniformly, the rest in proportion to `norms`."""
    keys = np.log(norms) + rng.gumbel(size=len(norms))
    fresh = rng.permutation(min(len(norms), count * defaults.OVERSAMPLING))
    keys[fresh[: int(defaults.UNIFORM_FRACTION * count)]] = np.inf
    return select_points(candidates, np.argsort(-keys)[:count])
