"""Points that follow the residual."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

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

_OVERSAMPLING = 4
_BATCH_SIZE = 128
_UNIFORM_FRACTION, _STEEP_FRACTION = 0.4, 0.2  # of the points; the rest follow the residual


class CollocationPoints(NamedTuple):
    """For each of a window's demands: its places and their weights. The inside comes first."""

    point_sets: list[PointSet]
    weights: list[np.ndarray]
    strata: Strata
    multipliers: tuple[np.ndarray, ...] = ()  # of the conditions, in an augmented Lagrangian


def resample_points(
    window: TimeWindow,
    old: CollocationPoints | None,
    count: int,
    residuals: Callable[[list[PointSet]], list[np.ndarray]],
    rng: np.random.Generator,
) -> tuple[CollocationPoints, float]:
    """New points, with `count` inside; and the root mean square residual on fresh ones."""
    domain, others = window.formulation.window_domain(window.span), window.residual_terms[1:]
    even = rng.random((4 * count, len(domain.coordinates)))
    strata = (
        old.strata
        if old
        else Strata.from_masses(
            even, np.ones(len(even)), math.ceil(count / volume_fraction(domain))
        )
    )
    inside, volumes, unit = _sample_strata(window, strata, _OVERSAMPLING, rng)
    counts = [_point_count(window, demand, count) for demand in others]
    candidates = [
        _sample_surface(window, d, n * (1 if d.kind == GAUGE else _OVERSAMPLING), rng)
        for d, n in zip(others, counts, strict=True)
    ]
    candidates = list(map(concat_points, candidates, old.point_sets[1:])) if old else candidates
    within, *beside = (
        np.nan_to_num(sizes, posinf=0) + 1e-100 for sizes in residuals([inside, *candidates])
    )

    masses = _UNIFORM_FRACTION * volumes + (1 - _UNIFORM_FRACTION) * volumes * within / (
        volumes @ within
    )
    if window.steep_points is not None:
        steep = np.column_stack(
            [(window.steep_points[n] - s.low) / s.length for n, s in domain.spans.items()]
        )
        unit = np.vstack([unit, steep])
        masses = np.append(masses, np.full(len(steep), _STEEP_FRACTION / len(steep)))
    strata = Strata.from_masses(unit, masses, count)
    places, weights, _ = _sample_strata(window, strata, 1, rng)
    surfaces = [_gumbel_top_k(*each, rng) for each in zip(candidates, beside, counts, strict=True)]
    evenly = [np.full(count_points(own), 1 / (count_points(own) or 1)) for own in surfaces]
    size = math.sqrt(
        volumes @ within**2 + sum(np.sum(sizes**2) / (len(sizes) or 1) for sizes in beside)
    )
    return CollocationPoints([places, *surfaces], [weights, *evenly], strata), size


def mini_batch(
    window: TimeWindow, drawn: CollocationPoints, step: int, rng: np.random.Generator
) -> CollocationPoints:
    """Some of the points inside, and all those of the conditions."""
    settings, places, weights = (
        window.formulation.problem.settings,
        drawn.point_sets[0],
        drawn.weights[0],
    )
    size = settings.batch_size or _BATCH_SIZE
    if settings.batches == "fresh":
        places = window.formulation.sample(window.residual_terms[0], window.span, size, rng)
        weights = np.ones(count_points(places))
    else:
        rows = batch_indices(str(settings.batches), len(weights), size, step, settings.seed)
        rows = np.random.default_rng(0).permutation(len(weights))[rows]  # strata come in order
        places, weights = select_points(places, rows), weights[rows]
    return drawn._replace(
        point_sets=[places, *drawn.point_sets[1:]],
        weights=[weights / weights.sum(), *drawn.weights[1:]],
    )


def _sample_strata(
    window: TimeWindow, strata: Strata, each: int, rng: np.random.Generator
) -> tuple[PointSet, np.ndarray, np.ndarray]:
    domain = window.formulation.window_domain(window.span)
    unit, volumes = strata.sample(each, rng)
    places = {
        name: span.low + span.length * along
        for (name, span), along in zip(domain.spans.items(), unit.T, strict=True)
    }
    inside = is_inside(domain, places)
    return select_points(places, inside), volumes[inside] / volumes[inside].sum(), unit[inside]


def _point_count(window: TimeWindow, demand: ResidualTerm, inside: int) -> int:
    statement = window.formulation
    dimensions = statement.dimensions(demand)
    whole = len(statement.problem.domain.coordinates)
    if demand.kind == GAUGE or dimensions == 0:
        return 1 + 11 * dimensions + 15 * (demand.kind != GAUGE)
    return math.ceil(
        min(
            0.3 * inside,
            10 * inside ** (dimensions / whole) / math.sqrt(len(statement.boundary) or 1),
        )
    )


def _sample_surface(
    window: TimeWindow, demand: ResidualTerm, count: int, rng: np.random.Generator
) -> PointSet:
    """Mostly evenly, and partly at the places or times where the solution will be steep."""
    places = window.formulation.sample(demand, window.span, count, rng)
    if window.steep_points is None or demand.kind not in (INITIAL, BOUNDARY):
        return places
    some = select_points(
        window.steep_points, rng.choice(count_points(window.steep_points), count // 4)
    )
    copied = [name for name in some if (name == "t") == (demand.kind == BOUNDARY)]
    return places | {name: np.append(some[name], places[name][count // 4 :]) for name in copied}


def _gumbel_top_k(
    candidates: PointSet, sizes: np.ndarray, count: int, rng: np.random.Generator
) -> PointSet:
    chances = np.log(sizes) + rng.gumbel(size=len(sizes))
    chances[
        rng.permutation(min(len(sizes), count * _OVERSAMPLING))[: int(_UNIFORM_FRACTION * count)]
    ] = np.inf
    return select_points(candidates, np.argsort(-chances)[:count])
