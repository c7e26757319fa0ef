"""Points where even ones would be too sparse: at narrow sources, thin layers and corners."""

import numpy as np
from sympy import Expr

from kacflow.inputs.length_scales import closed_forms
from kacflow.methods.collocation.narrow_features import narrow_features
from kacflow.methods.collocation.problem import CollocationProblem
from kacflow.models.taylor import expression_jets
from kacflow.networks.jets import MultiIndexSet
from kacflow.problem.domain import Domain
from kacflow.problem.forms.strong import residual
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.sampling import (
    PointSet,
    concat_points,
    count_points,
    is_inside,
    sample_interior,
    select_points,
)

_PARTICLES, _CANDIDATE_POINTS, _METROPOLIS_STEPS = 3000, 100_000, 25
_MAX_STEEPNESS = 3000.0  # in spans; a singular feature would draw every point into itself


def sample_steep_regions(
    statement: CollocationProblem, domain: Domain, features: list[Expr], rng: np.random.Generator
) -> PointSet | None:
    """`features` are closed forms that are steep wherever the solution will be."""
    problem, probe = statement.problem, sample_interior(domain, _CANDIDATE_POINTS, rng)
    evaluate, parts = Evaluator(probe), []
    for equation in problem.equations:
        for part in closed_forms(residual(equation), problem):
            departure = np.nan_to_num(np.abs(evaluate(part) - np.median(evaluate(part))), posinf=0)
            if 0 < 30 * departure.mean() < departure.max():
                parts.append(_resample(probe, departure, rng))
    if statement.interfaces:  # each stretch between jumps gets its share, however thin it is
        signs = sum((evaluate(level) > 0) * 2**i for i, level in enumerate(statement.interfaces))
        _, owners, counts = np.unique(signs, return_inverse=True, return_counts=True)
        parts.append(_resample(probe, 1 / counts[owners], rng))
    some = select_points(probe, slice(_PARTICLES // 3))
    for axis, film in statement.thin_layers:
        parts.append(some | {axis: rng.uniform(film.low, film.high, count_points(some))})
    peaks = [p for e in problem.equations for p in narrow_features(residual(e), problem)]
    for peak in peaks:  # the probe may have missed them
        few = select_points(some, slice(1 + count_points(some) // len(peaks)))
        scatter = 2 * rng.standard_normal((len(peak.widths), count_points(few)))
        few |= {
            name: peak.centre[name] + width * own
            for (name, width), own in zip(peak.widths.items(), scatter, strict=True)
        }
        parts.append(select_points(few, is_inside(domain, few)))
    if features:
        parts.append(
            _metropolis_sample(
                domain, features, select_points(probe, slice(_CANDIDATE_POINTS // 5)), rng
            )
        )
    return concat_points(*parts) if any(map(count_points, parts)) else None


def _resample(places: PointSet, weights: np.ndarray, rng: np.random.Generator) -> PointSet:
    return select_points(places, rng.choice(len(weights), _PARTICLES, p=weights / weights.sum()))


def _metropolis_sample(
    domain: Domain, features: list[Expr], probe: PointSet, rng: np.random.Generator
) -> PointSet:
    """Metropolis steps that shorten where a feature is steep, and so gather there."""
    spans = domain.spans
    lengths = np.array([span.length for span in spans.values()])
    orders = MultiIndexSet.closure(map(tuple, np.eye(len(spans), dtype=int).tolist()))

    def steepness(places: PointSet) -> np.ndarray:
        slopes = np.abs(
            expression_jets(features, places, domain.coordinates, orders)[:, :0:-1]
        ).max(axis=2)
        return np.asarray(1 + np.minimum(np.nan_to_num(slopes * lengths), _MAX_STEEPNESS))

    places = _resample(probe, steepness(probe).max(axis=1), rng)
    here = steepness(places)
    for _ in range(_METROPOLIS_STEPS):
        steps = lengths * rng.standard_normal(here.shape) / (3 + here)
        moved = {name: places[name] + step for name, step in zip(spans, steps.T, strict=True)}
        there = steepness(moved)
        taken = is_inside(domain, moved) & (
            rng.random(count_points(places)) < there.max(axis=1) / here.max(axis=1)
        )
        places = {name: np.where(taken, moved[name], places[name]) for name in places}
        here = np.where(taken[:, None], there, here)
    return places
