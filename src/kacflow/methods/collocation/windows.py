"""Cutting time into windows, and the trial function for each."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import sympy
from sympy import Expr

from kacflow.methods.collocation.attention import steep_places
from kacflow.methods.collocation.built_in import build_in
from kacflow.methods.collocation.corners import at_velocity_jumps, corner_features
from kacflow.methods.collocation.layers import Layers
from kacflow.methods.collocation.sizes import growth_rate
from kacflow.methods.collocation.statement import Demand, Statement
from kacflow.model.patchwork import Trial
from kacflow.networks.mlp import Network
from kacflow.networks.starts import STARTS, Inputs
from kacflow.problem.domain import Interval
from kacflow.problem.strong import pressure_fields
from kacflow.problem.symbolic import ONE, Larger, names_in, symbol
from kacflow.problem.traits import is_linear
from kacflow.space.evaluate import Evaluator
from kacflow.space.events import fixed_events
from kacflow.space.places import Places, chosen, count_of

_GROWTH_IN_A_WINDOW = 1.4  # e-foldings
_TURNING_IN_A_WINDOW = {True: 20.0, False: 6.0}  # radians, by whether the problem is linear
_MOST_WINDOWS = 16
_MOST_HARMONICS = 4


@dataclass(frozen=True, eq=False)
class Window:
    statement: Statement
    span: Interval
    trial: Trial
    frequencies: np.ndarray  # to start each feature's weights at
    steep: list[Expr]  # the features that have layers or singularities
    demands: list[Demand]  # without what is built in

    def examples(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(points, features), at random points inside."""
        places = self.statement.draw(self.demands[0], self.span, count, rng)
        evaluate = Evaluator(chosen(places, np.arange(count) % count_of(places)))
        return np.transpose(np.broadcast_arrays(*map(evaluate, self.trial.features)))

    def first_weights(self, network: Network, rng: np.random.Generator) -> np.ndarray:
        examples = self.examples(500, np.random.default_rng(0))
        scheme = STARTS[self.statement.problem.settings.initialisation or "frequencies"]
        return network.start(
            lambda dense, own: scheme(dense, Inputs(self.frequencies[own], examples[:, own]), rng)
        )

    @cached_property
    def attention(self) -> Places | None:
        """Points where the solution will be steep."""
        return steep_places(
            self.statement, self.statement.during(self.span), self.steep, np.random.default_rng(0)
        )


def choose_windows(statement: Statement, single: bool = False, soft: bool = False) -> list[Window]:
    """A `single` one spans all the time. If `soft`, no condition is built in."""
    problem, sizes = statement.problem, statement.sizes
    layers = Layers(sizes, statement.inside, statement.walls)
    lasting = [*corner_features(problem), *layers.at_walls(), *layers.at_sources()]
    lasting += [_ramp(*film) for film in statement.films if sizes.revision > 1]
    angles, peaked = at_velocity_jumps(problem) if sizes.revision > 1 else ([], ONE)
    lasting += [angle for angle in angles if angle not in lasting]
    shocks, spans = [problem.domain.time.low, problem.domain.time.high], [problem.domain.time]
    if not single:
        shocks = _shock_times(statement)
        spans = [
            window for stretch in pairwise(shocks) for window in _cut(statement, Interval(*stretch))
        ]
    kinks = [
        level
        for level in statement.interfaces
        if (names_in(level) != {"t"} or len(shocks) == 2) and level not in statement.cuts
    ]
    soft |= problem.settings.conditions in ("soft", "augmented-lagrangian")
    sized = [
        Larger(level, -level) / float(np.abs(Evaluator(statement.inside)(level)).max())
        for level in kinks
    ]
    calm = not (
        problem.domain.steady
        or layers.shocked_walls
        or layers.rough_starts
        or list(layers.at_sources())
    )
    start = statement.at_start if calm and len(spans) == 1 and not soft else None
    # Beside a layer or a jump, a factor that vanishes at the wall would need a network that
    # blows up there.
    layered = (
        layers.shocked_walls or list(layers.at_walls()) or angles
    ) and problem.settings.conditions != "exact"
    walls = {} if soft or layered else statement.walls
    built = [build_in(sizes, index, walls, start) for index in range(len(problem.fields))]
    built = [
        replace(own, factor=peaked * own.factor) if field in pressure_fields(problem) else own
        for field, own in zip(problem.fields, built, strict=True)
    ]
    kept = frozenset().union(*(part.kept for part in built))
    windows = list[Window]()
    for span in spans:
        steep = [*lasting, *layers.after(max(time for time in shocks if time <= span.low))]
        waves = _coordinate_features(statement, span)
        trial = Trial(
            problem.domain.coordinates,
            (*waves, *sized, *steep),
            tuple(b.lift for b in built),
            tuple(b.factor for b in built),
            span.high,
        )
        frequencies = np.array(
            [*waves.values(), *[1.0] * len(sized), *[1 / math.sqrt(len(steep) or 1)] * len(steep)]
        )
        demands = [
            replace(d, terms=tuple(t for t in d.terms if (d.piece, t) not in kept))
            for d in statement.demands(later=bool(windows))
        ]
        windows.append(
            Window(statement, span, trial, frequencies, steep, [d for d in demands if d.terms])
        )
    return windows


def _ramp(axis: str, film: Interval) -> Expr:
    """From 0 to 1 across a thin film, over which a field may change as much as elsewhere."""
    return 1 - Larger(1 - Larger((symbol(axis) - film.low) / film.length, 0), 0)


def _shock_times(statement: Statement) -> list[float]:
    """The start, each time at which something switches, and the end."""
    problem, span = statement.problem, statement.problem.domain.time
    switches = fixed_events(problem, span, kinks=False).tolist()
    usable = len(switches) < _MOST_WINDOWS and not problem.observations and statement.determined
    return [span.low, *(sorted(switches) if usable else ()), span.high]


def _cut(statement: Statement, stretch: Interval) -> list[Interval]:
    """Observations tie all times together, so they leave one window."""
    problem, count = statement.problem, 1
    if not problem.domain.steady and not problem.observations and statement.determined:
        turning = statement.sizes.wavenumbers[-1] / _TURNING_IN_A_WINDOW[is_linear(problem)]
        growth = (
            0
            if is_linear(problem)
            else growth_rate(statement.sizes, statement.inside) / _GROWTH_IN_A_WINDOW
        )
        rate = min(max(turning, growth), _MOST_WINDOWS / problem.domain.time.length)
        if problem.settings.windows:
            rate = problem.settings.windows / problem.domain.time.length
        count = max(1, math.ceil(rate * stretch.length - 1e-9))
    return [
        Interval(*ends)
        for ends in pairwise(np.linspace(stretch.low, stretch.high, count + 1).tolist())
    ]


def _coordinate_features(statement: Statement, window: Interval) -> dict[Expr, float]:
    """Each with its frequency. The time comes first. A periodic axis enters only through waves."""
    domain, features = statement.during(window), {}
    for (name, span), k in reversed(
        list(zip(domain.spans.items(), statement.sizes.wavenumbers, strict=True))
    ):
        share = (symbol(name) - span.low) / span.length
        half_waves = float(k * span.length / 2)
        if name not in domain.periodic:
            features[2 * share - 1] = max(1.5, 1.2 * half_waves)
            continue
        harmonics = int(np.clip(round(half_waves / math.pi), 1, _MOST_HARMONICS))
        for n in range(1, harmonics + 1):
            features |= dict.fromkeys(
                (wave(2 * math.pi * n * share) for wave in (sympy.cos, sympy.sin)),
                max(1.5, half_waves / math.pi) / harmonics,
            )
    return features
