"""Points where even ones would be too sparse: at narrow sources, thin layers and corners."""

import numpy as np
from sympy import Expr

from kacflow.methods.collocation.narrow import narrow_features
from kacflow.methods.collocation.statement import Statement
from kacflow.model.taylor import jets_of
from kacflow.networks.jets import Orders
from kacflow.problem.domain import Domain
from kacflow.problem.strong import residual
from kacflow.space.evaluate import Evaluator
from kacflow.space.features import closed_forms
from kacflow.space.places import Places, chosen, count_of, in_domain, is_inside, joined

_WALKERS, _PROBE, _MOVES = 3000, 100_000, 25
_MOST_STEEPNESS = 3000.0  # in spans; a singular feature would draw every point into itself


def steep_places(
    statement: Statement, domain: Domain, features: list[Expr], rng: np.random.Generator
) -> Places | None:
    """`features` are closed forms that are steep wherever the solution will be."""
    problem, probe = statement.problem, in_domain(domain, _PROBE, rng)
    evaluate, parts = Evaluator(probe), []
    for equation in problem.equations:
        for part in closed_forms(residual(equation), problem):
            departure = np.nan_to_num(np.abs(evaluate(part) - np.median(evaluate(part))), posinf=0)
            if 0 < 30 * departure.mean() < departure.max():
                parts.append(_drawn_by(probe, departure, rng))
    if statement.interfaces:  # each stretch between jumps gets its share, however thin it is
        signs = sum((evaluate(level) > 0) * 2**i for i, level in enumerate(statement.interfaces))
        _, owners, counts = np.unique(signs, return_inverse=True, return_counts=True)
        parts.append(_drawn_by(probe, 1 / counts[owners], rng))
    some = chosen(probe, slice(_WALKERS // 3))
    for axis, film in statement.films:
        parts.append(some | {axis: rng.uniform(film.low, film.high, count_of(some))})
    peaks = [p for e in problem.equations for p in narrow_features(residual(e), problem)]
    for peak in peaks:  # the probe may have missed them
        few = chosen(some, slice(1 + count_of(some) // len(peaks)))
        scatter = 2 * rng.standard_normal((len(peak.widths), count_of(few)))
        few |= {
            name: peak.centre[name] + width * own
            for (name, width), own in zip(peak.widths.items(), scatter, strict=True)
        }
        parts.append(chosen(few, is_inside(domain, few)))
    if features:
        parts.append(_climbed(domain, features, chosen(probe, slice(_PROBE // 5)), rng))
    return joined(*parts) if any(map(count_of, parts)) else None


def _drawn_by(places: Places, weights: np.ndarray, rng: np.random.Generator) -> Places:
    return chosen(places, rng.choice(len(weights), _WALKERS, p=weights / weights.sum()))


def _climbed(
    domain: Domain, features: list[Expr], probe: Places, rng: np.random.Generator
) -> Places:
    """Metropolis steps that shorten where a feature is steep, and so gather there."""
    spans = domain.spans
    lengths = np.array([span.length for span in spans.values()])
    orders = Orders.including(map(tuple, np.eye(len(spans), dtype=int).tolist()))

    def steepness(places: Places) -> np.ndarray:
        slopes = np.abs(jets_of(features, places, domain.coordinates, orders)[:, :0:-1]).max(axis=2)
        return np.asarray(1 + np.minimum(np.nan_to_num(slopes * lengths), _MOST_STEEPNESS))

    places = _drawn_by(probe, steepness(probe).max(axis=1), rng)
    here = steepness(places)
    for _ in range(_MOVES):
        steps = lengths * rng.standard_normal(here.shape) / (3 + here)
        moved = {name: places[name] + step for name, step in zip(spans, steps.T, strict=True)}
        there = steepness(moved)
        taken = is_inside(domain, moved) & (
            rng.random(count_of(places)) < there.max(axis=1) / here.max(axis=1)
        )
        places = {name: np.where(taken, moved[name], places[name]) for name in places}
        here = np.where(taken[:, None], there, here)
    return places
