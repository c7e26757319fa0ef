"""Solving at any points with sampled particles, and no mesh."""

import math
from dataclasses import dataclass

import jax
import numpy as np

from kacflow.cores import thread_map
from kacflow.errors import InputError, SolveError
from kacflow.inputs.batch import Inputs
from kacflow.inputs.events import fixed_events, input_events
from kacflow.inputs.length_scales import find_feature_scales
from kacflow.problem.domain import Interval
from kacflow.problem.forms.properties import needs_flux_form
from kacflow.problem.language.symbolic import names_in
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Tolerance
from kacflow.solvers import default_scheme
from kacflow.spaces.evaluate import Evaluator
from kacflow.spaces.norms import allowed_error
from kacflow.spaces.points import Points
from kacflow.stochastic.paths import WEIGHT_CUTOFF, ParticleState, process_of, simulate_paths

NAME = "particles"
_BATCH_SIZE = 2**14
_MIN_PARTICLES, _MIN_STEPS = 256, 8
_MAX_CROSSINGS = (
    400  # of the domain, after which a steady problem's walkers must have been absorbed
)


@dataclass(frozen=True, eq=False)
class MonteCarloEstimate:
    values: np.ndarray  # (N, times, points)
    standard_errors: np.ndarray
    particle_count: int
    steps: int

    @property
    def rms_standard_error(self) -> np.ndarray:
        return np.asarray(np.sqrt(np.mean(self.standard_errors**2, axis=-1)))


def check(problem: Problem) -> None:
    process_of(problem)
    if problem.outputs:
        raise InputError("Particles give values at single points, and no [outputs].")
    if needs_flux_form(problem):
        default_scheme(problem).check(problem)


def estimate(
    inputs: Inputs, times: np.ndarray, points: Points, walkers: int, steps: int, seed: int
) -> MonteCarloEstimate:
    """With so many walkers from each point and time, shared by inputs with the same numbers."""
    problem, places = inputs.problem, points.to_array()
    total = len(times) * len(places) * walkers
    size = min(_BATCH_SIZE, 2 ** math.ceil(math.log2(total)))
    sums = np.zeros((2, inputs.count, len(times) * len(places)))
    distinct, owners = np.unique(
        np.c_[np.zeros(inputs.count), inputs.numbers()], axis=0, return_inverse=True
    )
    for group, (_, *numbers) in enumerate(distinct):
        members = inputs[owners == group]

        def values_from(
            first: int, members: Inputs = members, numbers: list[float] = numbers
        ) -> tuple[np.ndarray, np.ndarray]:
            queries = np.minimum(first + np.arange(size), total - 1) // walkers
            at_time, at_point = np.divmod(queries, len(places))
            walked = simulate_backward(
                problem,
                numbers,
                places[at_point],
                times[at_time],
                steps,
                (seed, steps, first // size),
            )
            ends = (
                _initial_at(members, np.asarray(walked.position))
                if walked.weight.any() and not problem.domain.steady
                else 0
            )
            values = np.broadcast_to(
                walked.accumulated + walked.weight * ends, (members.count, size)
            )
            return queries[: total - first], values[:, : total - first]

        for queries, values in thread_map(values_from, range(0, total, size)):
            starts = np.flatnonzero(np.diff(queries, prepend=-1))
            for power, moment in enumerate(sums, 1):
                moment[np.ix_(owners == group, queries[starts])] += np.add.reduceat(
                    values**power, starts, axis=1
                )
    means, squares = sums.reshape(2, inputs.count, len(times), len(places)) / walkers
    if not np.isfinite(squares).all():
        raise SolveError("The particles' values are not finite: the solution blows up.")
    return MonteCarloEstimate(
        means, np.sqrt(np.maximum(squares - means**2, 0) / (walkers - 1)), walkers, steps
    )


def simulate_backward(
    problem: Problem,
    numbers: list[float],
    starts: np.ndarray,
    times: np.ndarray,
    steps: int,
    seed: tuple[int, ...],
) -> ParticleState:
    """To the initial time. In a steady problem `steps` cross the domain, and walls end the walk."""
    domain = problem.domain
    lengths = (times - domain.time.low) / steps
    if domain.steady:
        lengths = np.full(len(times), min(domain.lengths) ** 2 / (8 * steps))
        steps = 8 * _MAX_CROSSINGS * steps
    with jax.enable_x64(True):
        key = jax.random.key(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        named = dict(zip(problem.scalar_inputs, map(float, numbers), strict=True))
        stops = _stop_times(problem, named, float(times.max()), steps)
        ended = simulate_paths(
            process_of(problem), named, starts, times, lengths, steps, key, stops
        )
        walked = ParticleState(*jax.device_get(ended))
    if domain.steady and np.abs(walked.weight).mean() > 100 * WEIGHT_CUTOFF:
        raise SolveError("The walls absorb too few of the particles. Use --solver fem.")
    return walked


def _stop_times(problem: Problem, numbers: dict[str, float], last: float, steps: int) -> np.ndarray:
    """The start and each event, with times between them that grow in number as the steps do."""
    span = Interval(problem.domain.time.low, max(last, problem.domain.time.high))
    inputs = Inputs(problem, 1, {name: np.array([value]) for name, value in numbers.items()})
    events = np.union1d(fixed_events(problem, span), input_events(inputs, span)[0])
    if not len(events):
        return events
    ends, parts = np.append(span.low, events), math.ceil(steps / _MIN_STEPS)
    return np.interp(np.arange(len(events) * parts + 1) / parts, np.arange(len(ends)), ends)


def _initial_at(inputs: Inputs, places: np.ndarray) -> np.ndarray:
    problem, (field,) = inputs.problem, inputs.problem.fields
    domain = problem.domain
    points = Points.from_array(
        domain, np.clip(places, domain.origins, np.add(domain.origins, domain.lengths))
    )
    expression = problem.field_function(field) if field in inputs.values else problem.initial[field]
    used = {name: inputs.values[name] for name in names_in(expression) & set(inputs.values)}
    known = {
        n: inputs.discretisation.interpolate(v, points) if v.ndim > 1 else v[:, None]
        for n, v in used.items()
    }
    return np.asarray(Evaluator(points.meshgrid() | known | {"t": domain.time.low})(expression))


def adaptive_estimate(
    inputs: Inputs,
    times: np.ndarray,
    points: Points,
    tolerance: Tolerance,
    most_work: float,
    seed: int,
) -> tuple[MonteCarloEstimate, np.ndarray, bool]:
    """The estimate, its error (N, times), and whether that meets the tolerance.

    The error is two standard errors, plus what halving the step changes beyond the noise. Work
    is counted in walkers' steps, for one input.
    """
    problem, features = inputs.problem, find_feature_scales(inputs)
    walkers, steps = _MIN_PARTICLES, max(_MIN_STEPS, 2 * features.time_divisions)
    queries = len(times) * math.prod(points.shape) * (12 if problem.domain.steady else 1.5)
    while True:
        coarse, fine = (
            estimate(inputs, times, points, walkers, n, seed) for n in (steps, 2 * steps)
        )
        change = np.mean((fine.values - coarse.values) ** 2, axis=-1)
        bias = np.sqrt(
            np.maximum(change - coarse.rms_standard_error**2 - fine.rms_standard_error**2, 0)
        )
        error = 2 * fine.rms_standard_error + 1.5 * bias
        # How the field varies: among the points and times, and along the particles' paths.
        scale = np.sqrt(
            fine.values.var(axis=(1, 2)) + walkers * np.mean(fine.rms_standard_error**2, axis=1)
        )
        allowed = (
            allowed_error(tolerance, problem.fields, scale[:, None])
            + 1e-7 * np.abs(fine.values).max()
        )
        room = most_work / (queries * walkers * 2 * steps)
        if (met := bool((error <= allowed).all())) or room < 2:
            return fine, error, met
        if np.max(1.5 * bias / np.maximum(allowed / 2, 4 * fine.rms_standard_error + 1e-300)) > 1:
            steps *= 2
        else:
            wanted = np.max(3 * fine.rms_standard_error / allowed) ** 2
            walkers = int(walkers * min(max(wanted, 2), 16, room))
