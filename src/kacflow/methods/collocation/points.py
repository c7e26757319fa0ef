"""Points that follow the residual."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kacflow.methods.collocation.statement import GAUGE, START, WALL, Demand
from kacflow.methods.collocation.windows import Window
from kacflow.space.places import Places, chosen, count_of, filling, is_inside, joined
from kacflow.space.strata import Strata
from kacflow.training.batches import batch_of

_CANDIDATES = 4
_BATCH = 128
_EVEN_SHARE, _ATTENDED_SHARE = 0.4, 0.2  # of the points; the rest follow the residual


class Drawn(NamedTuple):
    """For each of a window's demands: its places and their weights. The inside comes first."""

    places: list[Places]
    weights: list[np.ndarray]
    strata: Strata
    multipliers: tuple[np.ndarray, ...] = ()  # of the conditions, in an augmented Lagrangian


def redrawn(
    window: Window,
    old: Drawn | None,
    count: int,
    residuals: Callable[[list[Places]], list[np.ndarray]],
    rng: np.random.Generator,
) -> tuple[Drawn, float]:
    """New points, with `count` inside; and the root mean square residual on fresh ones."""
    domain, others = window.statement.during(window.span), window.demands[1:]
    even = rng.random((4 * count, len(domain.coordinates)))
    strata = (
        old.strata
        if old
        else Strata.of(even, np.ones(len(even)), math.ceil(count / filling(domain)))
    )
    inside, volumes, unit = _in_strata(window, strata, _CANDIDATES, rng)
    counts = [_count(window, demand, count) for demand in others]
    candidates = [
        _on_surface(window, d, n * (1 if d.kind == GAUGE else _CANDIDATES), rng)
        for d, n in zip(others, counts, strict=True)
    ]
    candidates = list(map(joined, candidates, old.places[1:])) if old else candidates
    within, *beside = (
        np.nan_to_num(sizes, posinf=0) + 1e-100 for sizes in residuals([inside, *candidates])
    )

    masses = _EVEN_SHARE * volumes + (1 - _EVEN_SHARE) * volumes * within / (volumes @ within)
    if window.attention is not None:
        steep = np.column_stack(
            [(window.attention[n] - s.low) / s.length for n, s in domain.spans.items()]
        )
        unit = np.vstack([unit, steep])
        masses = np.append(masses, np.full(len(steep), _ATTENDED_SHARE / len(steep)))
    strata = Strata.of(unit, masses, count)
    places, weights, _ = _in_strata(window, strata, 1, rng)
    surfaces = [_likeliest(*each, rng) for each in zip(candidates, beside, counts, strict=True)]
    evenly = [np.full(count_of(own), 1 / (count_of(own) or 1)) for own in surfaces]
    size = math.sqrt(
        volumes @ within**2 + sum(np.sum(sizes**2) / (len(sizes) or 1) for sizes in beside)
    )
    return Drawn([places, *surfaces], [weights, *evenly], strata), size


def mini_batch(window: Window, drawn: Drawn, step: int, rng: np.random.Generator) -> Drawn:
    """Some of the points inside, and all those of the conditions."""
    settings, places, weights = window.statement.problem.settings, drawn.places[0], drawn.weights[0]
    size = settings.batch_size or _BATCH
    if settings.batches == "fresh":
        places = window.statement.draw(window.demands[0], window.span, size, rng)
        weights = np.ones(count_of(places))
    else:
        rows = batch_of(str(settings.batches), len(weights), size, step, settings.seed)
        rows = np.random.default_rng(0).permutation(len(weights))[rows]  # strata come in order
        places, weights = chosen(places, rows), weights[rows]
    return drawn._replace(
        places=[places, *drawn.places[1:]], weights=[weights / weights.sum(), *drawn.weights[1:]]
    )


def _in_strata(
    window: Window, strata: Strata, each: int, rng: np.random.Generator
) -> tuple[Places, np.ndarray, np.ndarray]:
    domain = window.statement.during(window.span)
    unit, volumes = strata.draw(each, rng)
    places = {
        name: span.low + span.length * along
        for (name, span), along in zip(domain.spans.items(), unit.T, strict=True)
    }
    inside = is_inside(domain, places)
    return chosen(places, inside), volumes[inside] / volumes[inside].sum(), unit[inside]


def _count(window: Window, demand: Demand, inside: int) -> int:
    statement = window.statement
    dimensions = statement.dimensions(demand)
    whole = len(statement.problem.domain.coordinates)
    if demand.kind == GAUGE or dimensions == 0:
        return 1 + 11 * dimensions + 15 * (demand.kind != GAUGE)
    return math.ceil(
        min(
            0.3 * inside, 10 * inside ** (dimensions / whole) / math.sqrt(len(statement.walls) or 1)
        )
    )


def _on_surface(window: Window, demand: Demand, count: int, rng: np.random.Generator) -> Places:
    """Mostly evenly, and partly at the places or times where the solution will be steep."""
    places = window.statement.draw(demand, window.span, count, rng)
    if window.attention is None or demand.kind not in (START, WALL):
        return places
    some = chosen(window.attention, rng.choice(count_of(window.attention), count // 4))
    copied = [name for name in some if (name == "t") == (demand.kind == WALL)]
    return places | {name: np.append(some[name], places[name][count // 4 :]) for name in copied}


def _likeliest(
    candidates: Places, sizes: np.ndarray, count: int, rng: np.random.Generator
) -> Places:
    chances = np.log(sizes) + rng.gumbel(size=len(sizes))
    chances[rng.permutation(min(len(sizes), count * _CANDIDATES))[: int(_EVEN_SHARE * count)]] = (
        np.inf
    )
    return chosen(candidates, np.argsort(-chances)[:count])
