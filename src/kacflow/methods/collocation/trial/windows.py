"""Cutting time into windows, and building the trial function for each."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import sympy
from sympy import Expr

from kacflow.defaults import collocation as defaults
from kacflow.inputs.events import fixed_events
from kacflow.methods.collocation.activation import initialisation
from kacflow.methods.collocation.problem import CollocationProblem, ResidualTerm
from kacflow.methods.collocation.scales import growth_rate
from kacflow.methods.collocation.sources import singular_parts
from kacflow.methods.collocation.trial.boundary_layers import LayerFeatures
from kacflow.methods.collocation.trial.corners import corner_features, velocity_jump_features
from kacflow.methods.collocation.trial.flux_conditions import WallFeatures, exact_conditions
from kacflow.methods.collocation.trial.hard_constraints import (
    EXACT_CONDITIONS,
    HardConstraint,
    clashes_at_a_corner,
    hard_constraint,
)
from kacflow.methods.collocation.trial.steep_points import sample_steep_regions
from kacflow.models.solution import TrialFunction
from kacflow.networks.initialisers import INITIALISERS, FeatureStatistics
from kacflow.networks.mlp import JetNetwork
from kacflow.problem.domain import Interval
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.properties import is_linear
from kacflow.problem.forms.strong import pressure_fields
from kacflow.problem.language.symbolic import ONE, Larger, names_in, symbol
from kacflow.spaces.sampling import PointSet, count_points, select_points


@dataclass(frozen=True, eq=False)
class TimeWindow:
    """A stretch of time with a network of its own. A steady problem has one."""

    formulation: CollocationProblem
    span: Interval
    trial: TrialFunction
    frequencies: np.ndarray  # the scale of each feature's initial weights
    steep_features: list[Expr]  # the features that have layers or singularities
    residual_terms: list[ResidualTerm]  # without what is built in

    def sample_features(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return the features (count, features) at random interior points."""
        points = self.formulation.sample(self.residual_terms[0], self.span, count, rng)
        evaluate = Evaluator(select_points(points, np.arange(count) % count_points(points)))
        return np.transpose(np.broadcast_arrays(*map(evaluate, self.trial.features)))

    def init_weights(self, network: JetNetwork, rng: np.random.Generator) -> np.ndarray:
        """Return a network's initial weights, by the scheme that the settings lead to."""
        examples = self.sample_features(defaults.INITIALISATION_POINTS, np.random.default_rng(0))
        scheme = INITIALISERS[initialisation(self.formulation.problem.settings)]
        return network.init_weights(
            lambda dense, inputs: scheme(
                dense, FeatureStatistics(self.frequencies[inputs], examples[:, inputs]), rng
            )
        )

    @cached_property
    def steep_points(self) -> PointSet | None:
        """Points where the solution will be steep, or None if it is expected to be so nowhere."""
        domain, rng = self.formulation.window_domain(self.span), np.random.default_rng(0)
        return sample_steep_regions(self.formulation, domain, self.steep_features, rng)


def choose_windows(
    formulation: CollocationProblem, single: bool = False, soft: bool = False
) -> list[TimeWindow]:
    """Cut the time into windows, and choose each one's features and built-in conditions.

    Args:
        formulation: The problem.
        single: Make one window for all the time.
        soft: Build in no condition.
    """
    problem, scales = formulation.problem, formulation.scales
    layers = LayerFeatures(scales, formulation.interior, formulation.boundary)
    corners = corner_features(problem, scales.revision)
    lasting = [*corners, *layers.boundary_layers(), *layers.source_layers()]
    lasting += [_ramp(*film) for film in formulation.thin_layers if scales.revision > 1]
    angles, pressure_factor = velocity_jump_features(problem, scales.revision)
    lasting += [angle for angle in angles if angle not in lasting]

    switches, spans = [problem.domain.time.low, problem.domain.time.high], [problem.domain.time]
    if not single:
        switches = _switching_times(formulation)
        stretches = (Interval(*ends) for ends in pairwise(switches))
        spans = [span for stretch in stretches for span in _split_interval(formulation, stretch)]
    kinks = _kink_features(formulation, in_time=len(switches) == 2)
    subtracted, latents = singular_parts(problem), formulation.context.latents.substitutions()
    singular = tuple(part.xreplace(latents) for part in subtracted.by_field)
    kinks += subtracted.features

    soft |= bool(singular)  # the conditions are on the whole fields
    soft |= problem.settings.conditions in ("soft", "augmented-lagrangian")
    constraints, at_walls = _constraints(formulation, layers, soft, len(spans) == 1, bool(angles))
    lifts = tuple(constraint.lift for constraint in constraints)
    factors = tuple(
        (pressure_factor if field in pressure_fields(problem) else ONE) * constraint.factor
        for field, constraint in zip(problem.fields, constraints, strict=True)
    )
    enforced = frozenset().union(*(constraint.enforced for constraint in constraints))

    windows = list[TimeWindow]()
    for span in spans:
        last_switch = max(time for time in switches if time <= span.low)
        steep = [*lasting, *layers.initial_layers(last_switch)]
        smooth = _coordinate_features(formulation, span)
        features, extras = (*smooth, *kinks, *steep), []
        if at_walls:
            extras = at_walls.extras(list(smooth))
            features = (*map(at_walls, features), *extras)
        trial = TrialFunction(
            problem.domain.coordinates, features, lifts, factors, span.high, singular
        )
        steep_frequencies = [1 / math.sqrt(len(steep)) for _ in steep]
        frequencies = np.array(
            [*smooth.values(), *[1.0] * len(kinks), *steep_frequencies, *[1.0] * len(extras)]
        )
        terms = _without(formulation.residual_terms(later=bool(windows)), enforced)
        windows.append(TimeWindow(formulation, span, trial, frequencies, steep, terms))
    return windows


def _kink_features(formulation: CollocationProblem, in_time: bool) -> list[Expr]:
    """Return |level|, scaled to at most 1, for each interface where the solution may have a kink.

    A switch in time alone needs one only if no window ends at it, which `in_time` says.
    """
    return [
        Larger(level, -level) / float(np.abs(Evaluator(formulation.interior)(level)).max())
        for level in formulation.interfaces
        if (in_time or names_in(level) != {"t"}) and level not in formulation.subdomain_cuts
    ]


def _constraints(
    formulation: CollocationProblem,
    layers: LayerFeatures,
    soft: bool,
    one_window: bool,
    velocity_jumps: bool,
) -> tuple[list[HardConstraint], WallFeatures | None]:
    """Build each field's initial and Dirichlet conditions in, where the solution is smooth.

    With `conditions = "exact"` the others are built in too, which also changes the features.
    """
    problem = formulation.problem
    starts_smoothly = not (
        problem.domain.steady
        or layers.incompatible_boundaries
        or layers.initial_singularities
        or list(layers.source_layers())
    )
    initial = formulation.initial_points if starts_smoothly and one_window and not soft else None
    if problem.settings.conditions == "exact" and formulation.revision > 2 and not soft:
        return exact_conditions(formulation, initial)
    # Beside a layer or a jump, a factor that vanishes on the boundary would need a network that
    # blows up there.
    is_layered = layers.incompatible_boundaries or list(layers.boundary_layers()) or velocity_jumps
    soft_boundary = soft or (is_layered and problem.settings.conditions not in EXACT_CONDITIONS)
    boundary = {} if soft_boundary else formulation.boundary
    scales, fields = formulation.scales, range(len(problem.fields))
    held = [hard_constraint(scales, field, boundary, initial) for field in fields]
    is_derived = problem.settings.conditions is None and formulation.revision > 2
    if is_derived and clashes_at_a_corner(scales, held, boundary):
        held = [hard_constraint(scales, field, {}, initial) for field in fields]
    return held, None


def _without(
    terms: list[ResidualTerm], enforced: frozenset[tuple[str, Expr]]
) -> list[ResidualTerm]:
    """Drop the expressions that are built in, and the terms that have no others."""
    return [
        replace(term, expressions=remaining)
        for term in terms
        if (
            remaining := tuple(
                e for e in term.expressions if (term.boundary_name, e) not in enforced
            )
        )
    ]


def _ramp(axis: str, film: Interval) -> Expr:
    """Go from 0 to 1 across a thin film, over which a field may change as much as elsewhere."""
    return 1 - Larger(1 - Larger((symbol(axis) - film.low) / film.length, 0), 0)


def _switching_times(formulation: CollocationProblem) -> list[float]:
    """Return the start, each time at which something switches, and the end."""
    problem, span = formulation.problem, formulation.problem.domain.time
    switches = fixed_events(problem, span, kinks=False).tolist()
    can_march = formulation.determined and not problem.observations
    usable = can_march and len(switches) < defaults.MAX_WINDOWS
    return [span.low, *(sorted(switches) if usable else ()), span.high]


def _split_interval(formulation: CollocationProblem, stretch: Interval) -> list[Interval]:
    """Cut a stretch into equal windows, over which the solution neither turns nor grows much.

    Observations tie all times together, so they leave one window.
    """
    problem, scales, count = formulation.problem, formulation.scales, 1
    if not problem.domain.steady and not problem.observations and formulation.determined:
        if is_linear(problem):
            rate = scales.wavenumbers[-1] / defaults.LINEAR_RADIANS_PER_WINDOW
        else:
            rate = max(
                scales.wavenumbers[-1] / defaults.NONLINEAR_RADIANS_PER_WINDOW,
                growth_rate(scales, formulation.interior) / defaults.GROWTH_PER_WINDOW,
            )
        rate = min(rate, defaults.MAX_WINDOWS / problem.domain.time.length)
        if problem.settings.windows:
            rate = problem.settings.windows / problem.domain.time.length
        count = max(1, math.ceil(rate * stretch.length - 1e-9))
    ends = np.linspace(stretch.low, stretch.high, count + 1).tolist()
    return [Interval(*pair) for pair in pairwise(ends)]


def _coordinate_features(formulation: CollocationProblem, window: Interval) -> dict[Expr, float]:
    """Map each coordinate's features to their frequencies. The time comes first.

    A coordinate is scaled to [-1, 1]. A periodic one enters only through its harmonics.
    """
    domain, features = formulation.window_domain(window), {}
    by_coordinate = zip(domain.spans.items(), formulation.scales.wavenumbers, strict=True)
    for (name, span), wavenumber in reversed(list(by_coordinate)):
        fraction = (symbol(name) - span.low) / span.length
        radians = float(wavenumber * span.length / 2)  # across half the span
        if name not in domain.periodic:
            frequency = defaults.FREQUENCY_MARGIN * radians
            features[2 * fraction - 1] = max(defaults.MIN_FREQUENCY, frequency)
            continue
        harmonics = int(np.clip(round(radians / math.pi), 1, defaults.MAX_HARMONICS))
        frequency = max(defaults.MIN_FREQUENCY, radians / math.pi) / harmonics
        for n in range(1, harmonics + 1):
            phase = 2 * math.pi * n * fraction
            features |= {sympy.cos(phase): frequency, sympy.sin(phase): frequency}
    return features
