"""Planning a rollout from the equation and the pilot study: its steps, and its network's inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr
from sympy.core.function import AppliedUndef

from kacflow.data.pilot import PilotStudy
from kacflow.defaults import networks as defaults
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


@dataclass(frozen=True)
class RolloutSchedule:
    """Equal rollout steps, with snapshots at the same offsets in each.

    So every snapshot can start a step, which ends at another snapshot.
    """

    span: Interval
    rollout_steps: int
    steady: bool = False

    @property
    def snapshots_per_step(self) -> int:
        """The number of snapshots in a step, counting its end and not its start."""
        if self.steady:
            return 1
        needed = math.ceil(defaults.MIN_SNAPSHOTS / self.rollout_steps)
        return max(defaults.MIN_SNAPSHOTS_PER_STEP, needed)

    @property
    def snapshot_count(self) -> int:
        """The number of snapshots in a trajectory, counting the initial one."""
        return 1 + self.rollout_steps * self.snapshots_per_step

    def sample_times(self, rng: np.random.Generator) -> np.ndarray:
        """Return increasing physical times (snapshot_count,), with a random offset in the steps.

        With a single step, they crowd towards the start.
        """
        if self.steady:
            return np.array([self.span.low, self.span.high])
        inner = self.snapshots_per_step - 1
        offsets = (np.arange(inner) + rng.uniform(0.1, 0.9)) / inner
        offsets = np.append(offsets ** (2 if self.rollout_steps == 1 else 1), 1)
        in_steps = np.append(0, np.arange(self.rollout_steps)[:, None] + offsets)
        fractions = in_steps / self.rollout_steps
        return self.span.low + self.span.length * fractions


def choose_schedule(pilot: PilotStudy, asked: bool = True) -> RolloutSchedule:
    """Take a few rollout steps for each turnover time of the drift and the source.

    If `asked`, the problem's `training.hops` overrides that.
    """
    problem, span = pilot.problem, pilot.problem.domain.time
    if problem.domain.steady:
        return RolloutSchedule(span, 1, steady=True)
    if asked and problem.settings.hops:
        return RolloutSchedule(span, problem.settings.hops)
    if has_constant_coefficients(problem):
        return RolloutSchedule(span, 1)
    if not discretise(problem).is_spectral:
        rates = [motion.advection + motion.source for motion in transport_terms(problem)]
    else:
        rates = [form.remainder_rhs for form in semilinear_forms(problem)]
    # Drift and source may be large, and yet all but balance the diffusion.
    count = min(count_turnovers(pilot, rates), count_net_turnovers(pilot))
    divisions = pilot.solver.features.effective_divisions
    steps = max(defaults.ROLLOUT_STEPS_PER_TURNOVER * count, divisions)
    return RolloutSchedule(span, int(np.clip(round(steps), 1, defaults.MAX_ROLLOUT_STEPS)))


def choose_displacements(pilot: PilotStudy, rollout_steps: int) -> tuple[tuple[float, ...], ...]:
    """Return each field's typical displacement along each axis in a step, as a fraction of it."""
    problem, domain = pilot.problem, pilot.problem.domain
    needs_none = has_constant_coefficients(problem) or domain.steady
    step_duration = 0.0 if needs_none else domain.time.length / rollout_steps
    return tuple(
        tuple(
            step_duration * pilot_rms(pilot, drift) / length
            for drift, length in zip(motion.drift, domain.lengths, strict=True)
        )
        for motion in transport_terms(problem)
    )


def choose_parities(problem: Problem) -> tuple[Parities, ...]:
    """Return how to extend each field past the ends of each axis. See `Parities`."""
    signs = {("periodic", "periodic"): 0, ("dirichlet", "dirichlet"): -1}
    return tuple(
        tuple(signs.get(axis_bc_kinds(problem, field, axis), 1) for axis in problem.domain.axes)
        for field in range(len(problem.fields))
    )


def choose_auxiliary_inputs(
    pilot: PilotStudy, scales: Scales, rng: np.random.Generator
) -> AuxiliaryInputs:
    """Choose the filtered channels, the static fields and the harmonics that the network takes."""
    problem = pilot.problem
    transported = [p for motion in transport_terms(problem) for p in (*motion.drift, motion.source)]
    if discretise(problem).is_spectral:
        terms = transported
        filter_channels, filters = _choose_filters(pilot, scales, transported)
    else:
        terms = [term.value for equation in problem.equations for term in equation.terms]
        filter_channels, filters = [], []
    modes = (*pilot.shape[:-1], pilot.shape[-1] // 2 + 1)
    stacked = np.reshape([np.broadcast_to(f, modes) for f in filters], (-1, *modes))
    known = [function for term in terms for function in _known_functions(term, pilot)]
    harmonics = 0
    if any(map(uses_time, problem.terms)):
        harmonics = min(2 * pilot.solver.features.effective_divisions, defaults.MAX_ROLLOUT_STEPS)
    return AuxiliaryInputs(
        tuple(filter_channels),
        np.array([stacked.real, stacked.imag], "f4"),
        _static_channels(pilot, known, rng),
        harmonics,
    )


def _choose_filters(
    pilot: PilotStudy, scales: Scales, terms: list[Expr]
) -> tuple[list[int], list[np.ndarray]]:
    """Return the channel and the Fourier multiplier of each linear operator in these terms.

    A multiplier maps the encoded channel to values of unit RMS.
    """
    problem = pilot.problem
    evaluator = SpectralEvaluator(Grid.from_domain(problem.domain, pilot.shape), {})
    channels, filters = [], []
    for quantity in sorted(set().union(*map(quantities, terms)), key=sympy.default_sort_key):
        base = base_operand(quantity)
        has_parameters = names_in(quantity) & set(problem.scalar_inputs)
        if isinstance(base, AppliedUndef) and base != quantity and not has_parameters:
            channel = pilot.inputs.channel_names.index(base.name)
            size = pilot_rms(pilot, quantity) or 1
            channels.append(channel)
            filters.append(evaluator.fourier_symbol(quantity) * scales.magnitudes[channel] / size)
    return channels, filters


def _known_functions(expression: Expr, pilot: PilotStudy) -> Iterator[Expr]:
    """Yield the largest subexpressions that vary in space, and depend on no channel."""
    problem = pilot.problem
    if not names_in(expression) & {*problem.fields, *problem.coefficients}:
        if names_in(expression) & set(problem.domain.axes):
            yield expression
    elif not isinstance(base_operand(expression), AppliedUndef):
        for part in expression.args:
            yield from _known_functions(part, pilot)


def _static_channels(pilot: PilotStudy, known: list[Expr], rng: np.random.Generator) -> np.ndarray:
    """Return (channels, *grid): a constant, position, and the known functions' POD modes.

    The modes are taken over time and the parameters.
    """
    problem, shape, span = pilot.problem, pilot.shape, pilot.problem.domain.time
    channels = [np.ones((1, *shape))]
    for axis, indices in zip(problem.domain.axes, np.indices(shape), strict=True):
        if axis not in problem.domain.periodic:  # position, and nearness to each end
            near = [np.exp(-distance / 2) for distance in (indices, indices.max() - indices)]
            channels.append(np.array([2 * indices / indices.max() - 1, *near]))
    if known:
        count = defaults.STATIC_CHANNEL_SAMPLES
        samples = Inputs.sample(problem, pilot.discretisation.coarsest_shape, count, rng).values
        column = (-1, *[1] * len(shape))
        values = {name: samples[name].reshape(column) for name in problem.scalar_inputs}
        values["t"] = rng.uniform(span.low, span.high, count).reshape(column)
        evaluate = pilot.discretisation.evaluator(shape, values)
        snapshots = [
            np.nan_to_num(np.broadcast_to(evaluate(part), (count, *shape)), posinf=0, neginf=0)
            for part in known
        ]
        snapshots = [s / (np.abs(s).max() or 1) for s in snapshots]
        modes, sizes = pod_modes(np.concatenate(snapshots), defaults.MAX_STATIC_CHANNELS)
        kept = modes[sizes > defaults.STATIC_CHANNEL_RTOL * sizes[0]]
        channels.append(kept.reshape(-1, *shape) * math.prod(shape) ** 0.5)
    return np.concatenate(channels).astype(np.float32)
