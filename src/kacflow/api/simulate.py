"""Solving with a classical solver."""

from dataclasses import replace
from typing import Any

import numpy as np

from kacflow.api.arguments import (
    ArraySource,
    ProblemLike,
    Times,
    as_points,
    as_problem,
    as_times,
    check_output_size,
    paths_in,
)
from kacflow.api.sample import default_points
from kacflow.api.solution import Solution, SolutionBatch
from kacflow.api.tally import Tally
from kacflow.errors import InputError, suggest, warn_failure
from kacflow.files.naming import Hints
from kacflow.inputs.reader import SampleReader
from kacflow.inputs.user_arrays import ResampledInputs, resample_inputs
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Tolerance, read_tolerance
from kacflow.solvers import SCHEMES, default_scheme
from kacflow.solvers.solve import resampling_error, solve
from kacflow.solvers.well_posed import check_fully_specified
from kacflow.spaces.boundary import DirichletNodes
from kacflow.spaces.norms import FAILURE_THRESHOLD
from kacflow.spaces.points import Points
from kacflow.stochastic import monte_carlo

SOLVER_CHECKS = {name: scheme.check for name, scheme in SCHEMES.items()} | {
    monte_carlo.NAME: monte_carlo.check
}
_DEFAULT_PARTICLE_STEPS, _MAX_PARTICLE_STEPS = (
    2e8,
    2e9,
)  # walkers' steps for one input, without and with a tolerance


def simulate(
    problem: ProblemLike,
    inputs: ArraySource | None = None,
    *,
    times: Times = None,
    at: ArraySource | None = None,
    solver: str | None = None,
    tolerance: str | float | None = None,
    seed: int = 0,
    hints: Hints | None = None,
) -> Solution:
    """Solve for each input, refining until the tolerance is met or the work limit is reached.

    `notes["tolerance_met"]` says which. Either way, `NAME_error` states the error. Only the
    particles use the `seed`.
    """
    hints = hints or Hints()
    problem = as_problem(problem, hints.encoding)
    check_fully_specified(problem)
    solver = _resolve_solver(problem, solver)
    if inputs is None and problem.random:
        raise InputError(
            f"The problem has random values ({', '.join(problem.random)}), so it needs an input. "
            "`kacflow sample` draws some."
        )
    if seed < 0:
        raise InputError("The seed must be at least 0.")
    share = 2e-2 if solver == monte_carlo.NAME else 1e-4 if len(problem.domain.axes) == 1 else 1e-3
    aim = Tolerance(share, {}) if tolerance is None else read_tolerance(tolerance, problem.fields)
    aim = replace(aim, relative=aim.relative or share)
    members = SampleReader.from_source(problem, inputs or {}, hints)
    given = resample_inputs(problem, members.read())
    times = as_times(times, problem)
    points = (
        as_points(at, problem.domain, hints, members) or given.points or default_points(problem)[0]
    )
    check_output_size(given.inputs.count, len(times), len(problem.result_names), *points.shape)
    if solver == monte_carlo.NAME:
        return (
            _simulate_particles(
                given,
                times,
                points,
                aim,
                _DEFAULT_PARTICLE_STEPS if tolerance is None else _MAX_PARTICLE_STEPS,
                seed,
            )
            .with_labels(members.labels())
            .add_sources(paths_in(inputs, at))
        )
    answers = solve(SCHEMES[solver], given, times, points, aim)
    notes: dict[str, Any] = {
        "solver": solver,
        "grid": list(answers.finest.shape),
        "tolerance_met": answers.converged,
    }
    notes |= {} if problem.domain.steady else {"steps": answers.finest.steps}
    if answers.relative_error > FAILURE_THRESHOLD and not answers.converged:
        notes["failure"] = (
            f"At its limit on work, the solver's error is {answers.relative_error:.0%} of how the solution "
            "varies. Widen the problem's thinnest features, or shorten its span of time."
        )
        warn_failure(notes["failure"])
    trusted = np.ones(given.inputs.count, bool)
    batch = SolutionBatch(problem, points, times, answers.values, answers.errors, trusted)
    return (
        Solution.of(batch, _batch_notes(batch) | notes)
        .with_labels(members.labels())
        .add_sources(paths_in(inputs, at))
    )


def _batch_notes(batch: SolutionBatch) -> dict[str, object]:
    tally = Tally()
    tally.add(batch)
    return tally.notes()


def _resolve_solver(problem: Problem, asked: str | None) -> str:
    name, usual = asked or default_scheme(problem).name, default_scheme(problem)
    if name not in SOLVER_CHECKS:
        raise InputError(f"There is no solver '{name}'. {suggest(name, SOLVER_CHECKS)}")
    try:
        SOLVER_CHECKS[name](problem)
    except InputError as objection:
        usual.check(problem)  # if the fault is in the problem, that is what to say
        raise InputError(
            f"The {name} solver does not apply. {objection} Use --solver {usual.name}."
        ) from None
    return name


def _simulate_particles(
    given: ResampledInputs,
    times: np.ndarray,
    points: Points,
    aim: Tolerance,
    most_work: float,
    seed: int,
) -> Solution:
    inputs, problem, discretisation = (
        given.inputs,
        given.inputs.problem,
        given.inputs.discretisation,
    )
    shape = discretisation.fit_shape(
        discretisation.shape_for_counts((16,) * len(problem.domain.axes))
    )
    default_scheme(problem).check_inputs(inputs, shape)
    estimate, error, met = monte_carlo.adaptive_estimate(
        inputs, times, points, aim, most_work, seed
    )
    layout = (inputs.count, len(times), 1, *points.shape)
    values = inputs.apply_dirichlet(
        estimate.values.reshape(layout), times, DirichletNodes.from_points(points, problem)
    )
    errors = np.hypot(
        error[..., None], resampling_error(given, inputs.initial_field(shape)[:, None])
    )
    notes = {
        "solver": monte_carlo.NAME,
        "walkers": estimate.particle_count,
        "steps": estimate.steps,
        "tolerance_met": met,
    }
    batch = SolutionBatch(problem, points, times, values, errors, np.ones(inputs.count, bool))
    noise = batch.data_vars("_standard_error", estimate.standard_errors.reshape(layout))
    return Solution.of(batch, _batch_notes(batch) | notes, noise)
