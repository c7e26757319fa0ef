"""Cutting time into windows, and the trial function for each."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import sympy
from sympy import Expr

from kacflow.inputs.events import fixed_events
from kacflow.methods.collocation.problem import CollocationProblem, ResidualTerm
from kacflow.methods.collocation.scales import growth_rate
from kacflow.methods.collocation.trial.boundary_layers import LayerFeatures
from kacflow.methods.collocation.trial.corners import corner_features, velocity_jump_features
from kacflow.methods.collocation.trial.hard_constraints import hard_constraint
from kacflow.methods.collocation.trial.steep_points import sample_steep_regions
from kacflow.models.solution import TrialFunction
from kacflow.networks.initialisers import INITIALISERS, FeatureStatistics
from kacflow.networks.mlp import JetNetwork
from kacflow.problem.domain import Interval
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.forms.strong import pressure_fields
from kacflow.problem.language.symbolic import ONE, Larger, names_in, symbol
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.sampling import PointSet, count_points, select_points

_GROWTH_PER_WINDOW = 1.4  # e-foldings
_RADIANS_PER_WINDOW = {True: 20.0, False: 6.0}  # radians, by whether the problem is linear
_MAX_WINDOWS = 16
_MAX_HARMONICS = 4


@dataclass(frozen=True, eq=False)
class TimeWindow:
    formulation: CollocationProblem
    span: Interval
    trial: TrialFunction
    frequencies: np.ndarray  # to start each feature's weights at
    steep_features: list[Expr]  # the features that have layers or singularities
    residual_terms: list[ResidualTerm]  # without what is built in

    def sample_features(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(points, features), at random points inside."""
        places = self.formulation.sample(self.residual_terms[0], self.span, count, rng)
        evaluate = Evaluator(select_points(places, np.arange(count) % count_points(places)))
        return np.transpose(np.broadcast_arrays(*map(evaluate, self.trial.features)))

    def init_weights(self, network: JetNetwork, rng: np.random.Generator) -> np.ndarray:
        examples = self.sample_features(500, np.random.default_rng(0))
        scheme = INITIALISERS[self.formulation.problem.settings.initialisation or "frequencies"]
        return network.init_weights(
            lambda dense, own: scheme(
                dense, FeatureStatistics(self.frequencies[own], examples[:, own]), rng
            )
        )

    @cached_property
    def steep_points(self) -> PointSet | None:
        """Points where the solution will be steep."""
        return sample_steep_regions(
            self.formulation,
            self.formulation.window_domain(self.span),
            self.steep_features,
            np.random.default_rng(0),
        )


def choose_windows(
    statement: CollocationProblem, single: bool = False, soft: bool = False
) -> list[TimeWindow]:
    """A `single` one spans all the time. If `soft`, no condition is built in."""
    problem, sizes = statement.problem, statement.scales
    layers = LayerFeatures(sizes, statement.interior, statement.boundary)
    lasting = [*corner_features(problem), *layers.boundary_layers(), *layers.source_layers()]
    lasting += [_ramp(*film) for film in statement.thin_layers if sizes.revision > 1]
    angles, peaked = velocity_jump_features(problem) if sizes.revision > 1 else ([], ONE)
    lasting += [angle for angle in angles if angle not in lasting]
    shocks, spans = [problem.domain.time.low, problem.domain.time.high], [problem.domain.time]
    if not single:
        shocks = _switching_times(statement)
        spans = [
            window
            for stretch in pairwise(shocks)
            for window in _split_interval(statement, Interval(*stretch))
        ]
    kinks = [
        level
        for level in statement.interfaces
        if (names_in(level) != {"t"} or len(shocks) == 2) and level not in statement.subdomain_cuts
    ]
    soft |= problem.settings.conditions in ("soft", "augmented-lagrangian")
    sized = [
        Larger(level, -level) / float(np.abs(Evaluator(statement.interior)(level)).max())
        for level in kinks
    ]
    calm = not (
        problem.domain.steady
        or layers.incompatible_boundaries
        or layers.initial_singularities
        or list(layers.source_layers())
    )
    start = statement.initial_points if calm and len(spans) == 1 and not soft else None
    # Beside a layer or a jump, a factor that vanishes at the wall would need a network that
    # blows up there.
    layered = (
        layers.incompatible_boundaries or list(layers.boundary_layers()) or angles
    ) and problem.settings.conditions != "exact"
    walls = {} if soft or layered else statement.boundary
    built = [hard_constraint(sizes, index, walls, start) for index in range(len(problem.fields))]
    built = [
        replace(own, factor=peaked * own.factor) if field in pressure_fields(problem) else own
        for field, own in zip(problem.fields, built, strict=True)
    ]
    kept = frozenset().union(*(part.enforced for part in built))
    windows = list[TimeWindow]()
    for span in spans:
        steep = [*lasting, *layers.initial_layers(max(time for time in shocks if time <= span.low))]
        waves = _coordinate_features(statement, span)
        trial = TrialFunction(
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
            replace(
                d, expressions=tuple(t for t in d.expressions if (d.boundary_name, t) not in kept)
            )
            for d in statement.residual_terms(later=bool(windows))
        ]
        windows.append(
            TimeWindow(
                statement, span, trial, frequencies, steep, [d for d in demands if d.expressions]
            )
        )
    return windows


def _ramp(axis: str, film: Interval) -> Expr:
    """From 0 to 1 across a thin film, over which a field may change as much as elsewhere."""
    return 1 - Larger(1 - Larger((symbol(axis) - film.low) / film.length, 0), 0)


def _switching_times(statement: CollocationProblem) -> list[float]:
    """The start, each time at which something switches, and the end."""
    problem, span = statement.problem, statement.problem.domain.time
    switches = fixed_events(problem, span, kinks=False).tolist()
    usable = len(switches) < _MAX_WINDOWS and not problem.observations and statement.determined
    return [span.low, *(sorted(switches) if usable else ()), span.high]


def _split_interval(statement: CollocationProblem, stretch: Interval) -> list[Interval]:
    """Observations tie all times together, so they leave one window."""
    problem, count = statement.problem, 1
    if not problem.domain.steady and not problem.observations and statement.determined:
        turning = statement.scales.wavenumbers[-1] / _RADIANS_PER_WINDOW[is_linear(problem)]
        growth = (
            0
            if is_linear(problem)
            else growth_rate(statement.scales, statement.interior) / _GROWTH_PER_WINDOW
        )
        rate = min(max(turning, growth), _MAX_WINDOWS / problem.domain.time.length)
        if problem.settings.windows:
            rate = problem.settings.windows / problem.domain.time.length
        count = max(1, math.ceil(rate * stretch.length - 1e-9))
    return [
        Interval(*ends)
        for ends in pairwise(np.linspace(stretch.low, stretch.high, count + 1).tolist())
    ]


def _coordinate_features(statement: CollocationProblem, window: Interval) -> dict[Expr, float]:
    """Each with its frequency. The time comes first. A periodic axis enters only through waves."""
    domain, features = statement.window_domain(window), {}
    for (name, span), k in reversed(
        list(zip(domain.spans.items(), statement.scales.wavenumbers, strict=True))
    ):
        share = (symbol(name) - span.low) / span.length
        half_waves = float(k * span.length / 2)
        if name not in domain.periodic:
            features[2 * share - 1] = max(1.5, 1.2 * half_waves)
            continue
        harmonics = int(np.clip(round(half_waves / math.pi), 1, _MAX_HARMONICS))
        for n in range(1, harmonics + 1):
            features |= dict.fromkeys(
                (wave(2 * math.pi * n * share) for wave in (sympy.cos, sympy.sin)),
                max(1.5, half_waves / math.pi) / harmonics,
            )
    return features
