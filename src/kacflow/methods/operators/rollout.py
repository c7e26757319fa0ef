"""What the equation and the survey say about hopping: how far, and with what in view."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef

from kacflow.data.pilot import PilotStudy
from kacflow.inputs.batch import Inputs
from kacflow.inputs.eigenfunctions import axis_bc_kinds
from kacflow.methods.operators.time_scales import count_net_turnovers, count_turnovers, pilot_rms
from kacflow.models.reflection import Parities
from kacflow.models.rollout import AuxiliaryInputs
from kacflow.models.scales import Scales
from kacflow.numerics.pod import pod_modes
from kacflow.problem.domain import Interval
from kacflow.problem.forms.properties import has_constant_coefficients, transport_terms
from kacflow.problem.forms.semilinear import semilinear_forms
from kacflow.problem.language.symbolic import base_operand, names_in, quantities, uses_time
from kacflow.problem.problem import Problem
from kacflow.spaces.choice import discretise
from kacflow.spaces.evaluate import SpectralEvaluator
from kacflow.spaces.grid import Grid

_ROLLOUT_STEPS_PER_TURNOVER = 3.0
_MAX_ROLLOUT_STEPS = 24
_MAX_STATIC_CHANNELS = 8


@dataclass(frozen=True)
class RolloutSchedule:
    """Equal hops, each with frames at the same places, so that every frame can start a hop."""

    span: Interval
    rollout_steps: int
    steady: bool = False

    @property
    def snapshots_per_step(self) -> int:
        return 1 if self.steady else max(3, math.ceil(16 / self.rollout_steps))

    @property
    def snapshot_count(self) -> int:
        return 1 + self.rollout_steps * self.snapshots_per_step

    def sample_times(self, rng: np.random.Generator) -> np.ndarray:
        if self.steady:
            return np.array([self.span.low, self.span.high])
        inner = self.snapshots_per_step - 1
        offsets = (np.arange(inner) + rng.uniform(0.1, 0.9)) / inner
        offsets = np.append(offsets ** (2 if self.rollout_steps == 1 else 1), 1)
        shares = np.append(0, np.arange(self.rollout_steps)[:, None] + offsets) / self.rollout_steps
        return self.span.low + self.span.length * shares


def choose_schedule(survey: PilotStudy, asked: bool = True) -> RolloutSchedule:
    """A few hops for each time that drift and source turn a solution over."""
    problem, span = survey.problem, survey.problem.domain.time
    if problem.domain.steady:
        return RolloutSchedule(span, 1, steady=True)
    if (hops := asked and problem.settings.hops) or has_constant_coefficients(problem):
        return RolloutSchedule(span, hops or 1)
    if not discretise(problem).is_spectral:
        rates = [motion.advection + motion.source for motion in transport_terms(problem)]
    else:
        rates = [form.remainder_rhs for form in semilinear_forms(problem)]
    # Drift and source may be large, and yet all but balance the diffusion.
    count = min(count_turnovers(survey, rates), count_net_turnovers(survey))
    wanted = max(_ROLLOUT_STEPS_PER_TURNOVER * count, survey.solver.features.effective_divisions)
    return RolloutSchedule(span, int(np.clip(round(wanted), 1, _MAX_ROLLOUT_STEPS)))


def choose_displacements(survey: PilotStudy, hops: int) -> tuple[tuple[float, ...], ...]:
    """How far each field is typically carried along each axis in a hop, in spans of it."""
    problem, domain = survey.problem, survey.problem.domain
    hop = 0.0 if has_constant_coefficients(problem) or domain.steady else domain.time.length / hops
    return tuple(
        tuple(
            hop * pilot_rms(survey, drift) / length
            for drift, length in zip(motion.drift, domain.lengths, strict=True)
        )
        for motion in transport_terms(problem)
    )


def choose_parities(problem: Problem) -> tuple[Parities, ...]:
    signs = {("periodic", "periodic"): 0, ("held", "held"): -1}
    return tuple(
        tuple(signs.get(axis_bc_kinds(problem, field, axis), 1) for axis in problem.domain.axes)
        for field in range(len(problem.fields))
    )


def choose_auxiliary_inputs(
    survey: PilotStudy, scales: Scales, rng: np.random.Generator
) -> AuxiliaryInputs:
    problem, grid = survey.problem, Grid.from_domain(survey.problem.domain, survey.shape)
    names = survey.inputs.channel_names
    parts = [part for motion in transport_terms(problem) for part in (*motion.drift, motion.source)]
    sources, filters = [], []
    for quantity in sorted(set().union(*map(quantities, parts)), key=sympy.default_sort_key):
        base = base_operand(quantity)
        if (
            isinstance(base, AppliedUndef)
            and base != quantity
            and not names_in(quantity) & set(problem.scalar_inputs)
            and discretise(problem).is_spectral
        ):
            size = pilot_rms(survey, quantity) or 1
            sources.append(names.index(base.name))
            filters.append(
                SpectralEvaluator(grid, {}).fourier_symbol(quantity)
                * scales.magnitudes[sources[-1]]
                / size
            )
    modes = (*grid.shape[:-1], grid.shape[-1] // 2 + 1)
    stacked = np.reshape([np.broadcast_to(f, modes) for f in filters], (-1, *modes))
    shown = (
        [term.value for e in problem.equations for term in e.terms]
        if not discretise(problem).is_spectral
        else parts
    )
    maps = _static_channels(
        survey, [known for part in shown for known in _known_functions(part, survey)], rng
    )
    timed = any(map(uses_time, problem.terms))
    harmonics = (
        min(2 * survey.solver.features.effective_divisions, _MAX_ROLLOUT_STEPS) if timed else 0
    )
    return AuxiliaryInputs(
        tuple(sources), np.array([stacked.real, stacked.imag], "f4"), maps, harmonics
    )


def _known_functions(expression: Expr, survey: PilotStudy) -> Iterator[Expr]:
    """The largest parts that vary in space, and depend on no channel."""
    problem = survey.problem
    if not names_in(expression) & {*problem.fields, *problem.coefficients}:
        if names_in(expression) & set(problem.domain.axes):
            yield expression
    elif not isinstance(base_operand(expression), AppliedUndef):
        for part in expression.args:
            yield from _known_functions(part, survey)


def _static_channels(survey: PilotStudy, known: list[Expr], rng: np.random.Generator) -> np.ndarray:
    """A constant, and the leading shapes of the known functions over time and the parameters."""
    problem, shape, span = survey.problem, survey.shape, survey.problem.domain.time
    shapes = [np.ones((1, *shape))]
    for axis, indices in zip(problem.domain.axes, np.indices(shape), strict=True):
        if axis not in problem.domain.periodic:  # where a point is, and whether it is by a wall
            near = [np.exp(-distance / 2) for distance in (indices, indices.max() - indices)]
            shapes.append(np.array([2 * indices / indices.max() - 1, *near]))
    if known:
        draws = Inputs.sample(problem, survey.discretisation.coarsest_shape, 32, rng).values
        column = (-1, *[1] * len(shape))
        values = {name: draws[name].reshape(column) for name in problem.scalar_inputs}
        values["t"] = rng.uniform(span.low, span.high, 32).reshape(column)
        evaluate = survey.discretisation.evaluator(shape, values)
        snapshots = [
            np.nan_to_num(np.broadcast_to(evaluate(part), (32, *shape)), posinf=0, neginf=0)
            for part in known
        ]
        snapshots = [s / (np.abs(s).max() or 1) for s in snapshots]
        modes, sizes = pod_modes(np.concatenate(snapshots), _MAX_STATIC_CHANNELS)
        shapes.append(modes[sizes > 1e-3 * sizes[0]].reshape(-1, *shape) * math.prod(shape) ** 0.5)
    return np.concatenate(shapes).astype(np.float32)
