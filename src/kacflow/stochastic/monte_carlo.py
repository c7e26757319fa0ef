"""The `particles` solver: Monte Carlo estimates of a linear problem at any points, with no mesh."""

import math
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax import Array

from kacflow.cores import thread_map
from kacflow.defaults import particles as defaults
from kacflow.errors import InputError, SolveError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import fixed_events, input_events
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.problem.domain import Interval
from kacflow.problem.evaluate import Evaluator
from kacflow.problem.forms.properties import needs_flux_form
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Tolerance
from kacflow.solvers import default_scheme
from kacflow.spaces.norms import allowed_error
from kacflow.spaces.points import Points
from kacflow.stochastic.equation import generator_of, sampler_of
from kacflow.stochastic.particles import ParticleState

NAME = "particles"
_BATCH_SIZE = 2**14


@dataclass(frozen=True, eq=False)
class MonteCarloEstimate:
    """Means over `particle_count` paths of `steps` steps from each time and point."""

    values: np.ndarray  # (N, times, points)
    standard_errors: np.ndarray  # (N, times, points)
    particle_count: int
    steps: int

    @property
    def rms_standard_error(self) -> np.ndarray:
        """The root mean square of the standard errors over the points, (N, times)."""
        return np.asarray(np.sqrt(np.mean(self.standard_errors**2, axis=-1)))


def check(problem: Problem) -> None:
    """Raise `InputError` if particles cannot solve the problem."""
    generator_of(problem)
    if problem.outputs:
        raise InputError("Particles give values at single points, and no [outputs].")
    if needs_flux_form(problem):
        default_scheme(problem).check(problem)


def estimate(
    inputs: Inputs, times: np.ndarray, points: Points, particles: int, steps: int, seed: int
) -> MonteCarloEstimate:
    """Estimate the solution with a fixed number of particles from each time and point.

    Inputs with the same scalar parameters share their paths. It raises `SolveError` if a value is
    not finite.
    """
    starts = points.to_array()
    sums = np.zeros((2, inputs.count, len(times) * len(starts)))
    # The column of zeros puts inputs that have no parameters into one group.
    distinct, groups = np.unique(
        np.c_[np.zeros(inputs.count), inputs.scalar_parameters()], axis=0, return_inverse=True
    )
    for group, (_, *parameters) in enumerate(distinct):
        sums[:, groups == group] = _moment_sums(
            inputs[groups == group], parameters, times, starts, particles, steps, seed
        )
    means, squares = sums.reshape(2, inputs.count, len(times), len(starts)) / particles
    if not np.isfinite(squares).all():
        raise SolveError("The particles' values are not finite: the solution blows up.")
    standard_errors = np.sqrt(np.maximum(squares - means**2, 0) / (particles - 1))
    return MonteCarloEstimate(means, standard_errors, particles, steps)


def _moment_sums(
    inputs: Inputs,
    parameters: list[float],
    times: np.ndarray,
    starts: np.ndarray,
    particles: int,
    steps: int,
    seed: int,
) -> np.ndarray:
    """Return (2, N, times·points): the sums of the paths' values, and of their squares."""
    total = len(times) * len(starts) * particles
    size = min(_BATCH_SIZE, 2 ** math.ceil(math.log2(total)))

    def sample_batch(first: int) -> tuple[np.ndarray, np.ndarray]:
        queries = np.minimum(first + np.arange(size), total - 1) // particles
        at_time, at_point = np.divmod(queries, len(starts))
        batch_seed = seed, steps, first // size
        ended = simulate_backward(
            inputs.problem, parameters, starts[at_point], times[at_time], steps, batch_seed
        )
        return queries[: total - first], _path_values(inputs, ended)[:, : total - first]

    sums = np.zeros((2, inputs.count, len(times) * len(starts)))
    for queries, values in thread_map(sample_batch, range(0, total, size)):
        firsts = np.flatnonzero(np.diff(queries, prepend=-1))
        for power, moment in enumerate(sums, 1):
            moment[:, queries[firsts]] += np.add.reduceat(values**power, firsts, axis=1)
    return sums


def _path_values(inputs: Inputs, ended: ParticleState) -> np.ndarray:
    """Return (N, M): each path's value for each input."""
    position, weight, accumulated = map(np.asarray, ended)
    values = np.tile(accumulated, (inputs.count, 1))
    if (alive := weight != 0).any() and not inputs.problem.domain.steady:
        values[:, alive] += weight[alive] * _initial_at(inputs, position[alive])
    return values


def simulate_backward(
    problem: Problem,
    parameters: list[float],
    starts: np.ndarray,
    times: np.ndarray,
    steps: int,
    seed: tuple[int, ...],
) -> ParticleState:
    """Follow paths from `starts` (M, axes) at `times` (M,) to the initial time, in float64.

    `parameters` are the problem's scalar inputs. In a steady problem, `steps` steps diffuse across
    the domain, and paths go on until they are absorbed. It raises `SolveError` if too few are.
    """
    domain = problem.domain
    dt = (times - domain.time.low) / steps
    if domain.steady:
        # At unit diffusivity, the mean time to leave a slab of width L from its middle is L²/8.
        dt = np.full(len(times), min(domain.lengths) ** 2 / (8 * steps))
        steps = 8 * defaults.MAX_CROSSINGS * steps
    with jax.enable_x64(True):
        key = jax.random.key(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        named = dict(zip(problem.scalar_inputs, map(float, parameters), strict=True))
        stops = _stop_times(problem, named, float(times.max()), steps)
        ended = _run_backward(problem, named, starts, times, dt, steps, stops, key)
        ended = ParticleState(*jax.device_get(ended))
    if domain.steady and np.abs(ended.weight).mean() > defaults.MAX_SURVIVING_WEIGHT:
        raise SolveError("The boundary absorbs too few of the particles. Use --solver fem.")
    return ended


@partial(jax.jit, static_argnums=0)
def _run_backward(problem: Problem, parameters: dict[str, Array], *paths: Array) -> ParticleState:
    return sampler_of(problem, parameters).run_backward(*paths)


def _stop_times(
    problem: Problem, parameters: dict[str, float], last: float, steps: int
) -> np.ndarray:
    """Return the start and each event, with times between that grow in number as the steps do."""
    span = Interval(problem.domain.time.low, max(last, problem.domain.time.high))
    inputs = Inputs(problem, 1, {name: np.array([value]) for name, value in parameters.items()})
    events = np.union1d(fixed_events(problem, span), input_events(inputs, span)[0])
    if not len(events):
        return events
    ends, parts = np.append(span.low, events), math.ceil(steps / defaults.MIN_STEPS)
    return np.interp(np.arange(len(events) * parts + 1) / parts, np.arange(len(ends)), ends)


def _initial_at(inputs: Inputs, positions: np.ndarray) -> np.ndarray:
    """Return the initial values at `positions` (M, axes). They broadcast to (N, M)."""
    problem, domain = inputs.problem, inputs.problem.domain
    (field,) = problem.fields
    points = Points.from_array(domain, np.clip(positions, *domain.bounds.T))
    expression = problem.field_function(field) if field in inputs.values else problem.initial[field]
    known = {
        name: inputs.discretisation.interpolate(value, points) if value.ndim > 1 else value[:, None]
        for name, value in inputs.values.items()
        if name in names_in(expression)
    }
    return np.asarray(Evaluator(points.meshgrid() | known | {"t": domain.time.low})(expression))


def adaptive_estimate(
    inputs: Inputs,
    times: np.ndarray,
    points: Points,
    tolerance: Tolerance,
    max_work: float,
    seed: int,
) -> tuple[MonteCarloEstimate, np.ndarray, bool]:
    """Add particles or halve the step until the tolerance is met, or `max_work` is reached.

    Work is counted in particle steps, for one input.

    Returns:
        The estimate, its error (N, times), and whether that meets the tolerance. The error is two
        standard errors, plus a multiple of what halving the step changes beyond the noise.
    """
    problem = inputs.problem
    particles = defaults.MIN_PARTICLES
    steps = max(defaults.MIN_STEPS, 2 * find_feature_scales(inputs).time_divisions)
    factor = (
        defaults.STEADY_WORK_FACTOR if problem.domain.steady else defaults.TRANSIENT_WORK_FACTOR
    )
    work_per_step = len(times) * math.prod(points.shape) * factor
    while True:
        coarse = estimate(inputs, times, points, particles, steps, seed)
        fine = estimate(inputs, times, points, particles, 2 * steps, seed)
        noise = fine.rms_standard_error
        bias = defaults.BIAS_SAFETY_FACTOR * _change_beyond_noise(coarse, fine)
        error = defaults.STANDARD_ERRORS * noise + bias
        allowed = _allowed_error(problem, tolerance, fine)
        affordable_growth = max_work / (work_per_step * particles * 2 * steps)
        if (converged := bool((error <= allowed).all())) or affordable_growth < 2:
            return fine, error, converged
        if (bias > np.maximum(allowed / 2, defaults.BIAS_SIGNIFICANCE * noise)).any():
            steps *= 2
        else:
            growth = max(np.max(defaults.TARGET_STANDARD_ERRORS * noise / allowed) ** 2, 2)
            particles = int(
                particles * min(growth, defaults.MAX_PARTICLE_GROWTH, affordable_growth)
            )


def _change_beyond_noise(coarse: MonteCarloEstimate, fine: MonteCarloEstimate) -> np.ndarray:
    """Return (N, times): the RMS difference of two estimates, less what their noise explains."""
    change = np.mean((fine.values - coarse.values) ** 2, axis=-1)
    noise = coarse.rms_standard_error**2 + fine.rms_standard_error**2
    return np.asarray(np.sqrt(np.maximum(change - noise, 0)))


def _allowed_error(problem: Problem, tolerance: Tolerance, fine: MonteCarloEstimate) -> np.ndarray:
    """Return (N, 1). The field's variation counts that among the points and along the paths."""
    along_paths = fine.particle_count * np.mean(fine.rms_standard_error**2, axis=1)
    scale = np.sqrt(fine.values.var(axis=(1, 2)) + along_paths)
    rounding = 1e-7 * np.abs(fine.values).max()
    return np.asarray(allowed_error(tolerance, problem.fields, scale[:, None]) + rounding)
