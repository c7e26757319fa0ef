"""Solving with a classical solver."""

from dataclasses import replace
from typing import Any

import numpy as np

from kacflow.api.arguments import (
    Arrays,
    ProblemLike,
    Times,
    as_points,
    as_problem,
    as_times,
    check_output_size,
    files_among,
)
from kacflow.api.sample import natural_points
from kacflow.api.solution import Batch, Solution
from kacflow.api.tally import Tally
from kacflow.errors import InputError, note_failure, suggest
from kacflow.files.naming import Hints
from kacflow.problem.problem import Problem
from kacflow.problem.settings import Tolerance, read_tolerance
from kacflow.solvers import SCHEMES, default_scheme, particles
from kacflow.solvers.family import check_stated
from kacflow.solvers.solve import resampling_error, solve
from kacflow.space.given import Given, read_given
from kacflow.space.measures import FAILED
from kacflow.space.members import Members
from kacflow.space.points import Points
from kacflow.space.walls import Pins

SOLVER_CHECKS = {name: scheme.check for name, scheme in SCHEMES.items()} | {
    particles.NAME: particles.check
}
_USUAL_WALKING, _MOST_WALKING = (
    2e8,
    2e9,
)  # walkers' steps for one input, without and with a tolerance


def simulate(
    problem: ProblemLike,
    inputs: Arrays | None = None,
    *,
    times: Times = None,
    at: Arrays | None = None,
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
    check_stated(problem)
    solver = _checked_solver(problem, solver)
    if inputs is None and problem.random:
        raise InputError(
            f"The problem has random values ({', '.join(problem.random)}), so it needs an input. "
            "`kacflow sample` draws some."
        )
    if seed < 0:
        raise InputError("The seed must be at least 0.")
    share = 2e-2 if solver == particles.NAME else 1e-4 if len(problem.domain.axes) == 1 else 1e-3
    aim = Tolerance(share, {}) if tolerance is None else read_tolerance(tolerance, problem.fields)
    aim = replace(aim, share=aim.share or share)
    members = Members.of(problem, inputs or {}, hints)
    given = read_given(problem, members.read())
    times = as_times(times, problem)
    points = as_points(at, members, hints) or given.points or natural_points(problem)[0]
    check_output_size(given.inputs.count, len(times), len(problem.answers), *points.shape)
    if solver == particles.NAME:
        return (
            _by_particles(
                given,
                times,
                points,
                aim,
                _USUAL_WALKING if tolerance is None else _MOST_WALKING,
                seed,
            )
            .labelled(members.labels())
            .read_from(files_among(inputs, at))
        )
    answers = solve(SCHEMES[solver], given, times, points, aim)
    notes: dict[str, Any] = {
        "solver": solver,
        "grid": list(answers.finest.shape),
        "tolerance_met": answers.met,
    }
    notes |= {} if problem.domain.steady else {"steps": answers.finest.steps}
    if answers.share > FAILED and not answers.met:
        notes["failure"] = (
            f"At its limit on work, the solver's error is {answers.share:.0%} of how the solution "
            "varies. Widen the problem's thinnest features, or shorten its span of time."
        )
        note_failure(notes["failure"])
    trusted = np.ones(given.inputs.count, bool)
    batch = Batch(problem, points, times, answers.values, answers.errors, trusted)
    return (
        Solution.of(batch, _tallied(batch) | notes)
        .labelled(members.labels())
        .read_from(files_among(inputs, at))
    )


def _tallied(batch: Batch) -> dict[str, object]:
    tally = Tally()
    tally.add(batch)
    return tally.notes()


def _checked_solver(problem: Problem, asked: str | None) -> str:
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


def _by_particles(
    given: Given,
    times: np.ndarray,
    points: Points,
    aim: Tolerance,
    most_work: float,
    seed: int,
) -> Solution:
    inputs, problem, space = given.inputs, given.inputs.problem, given.inputs.space
    shape = space.fit(space.noticing((16,) * len(problem.domain.axes)))
    default_scheme(problem).check_inputs(inputs, shape)
    estimate, error, met = particles.refined_estimate(inputs, times, points, aim, most_work, seed)
    layout = (inputs.count, len(times), 1, *points.shape)
    values = inputs.pinned(estimate.values.reshape(layout), times, Pins.among(points, problem))
    errors = np.hypot(error[..., None], resampling_error(given, inputs.initial(shape)[:, None]))
    notes = {
        "solver": particles.NAME,
        "walkers": estimate.walkers,
        "steps": estimate.steps,
        "tolerance_met": met,
    }
    batch = Batch(problem, points, times, values, errors, np.ones(inputs.count, bool))
    noise = batch.named("_standard_error", estimate.standard_errors.reshape(layout))
    return Solution.of(batch, _tallied(batch) | notes, noise)
