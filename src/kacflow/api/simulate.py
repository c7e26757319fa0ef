"""Solving with a classical solver."""

from dataclasses import replace

import numpy as np

from kacflow.api.arguments import (
    Arrays,
    ProblemLike,
    Times,
    as_arrays,
    as_points,
    as_problem,
    as_times,
    check_output_size,
)
from kacflow.api.sample import natural_shape
from kacflow.api.solution import Solution
from kacflow.errors import InputError, suggest
from kacflow.problem.settings import Tolerance, read_tolerance
from kacflow.solvers import SCHEMES
from kacflow.solvers.solve import solve
from kacflow.space.given import read_given


def simulate(
    problem: ProblemLike,
    inputs: Arrays | None = None,
    *,
    times: Times = None,
    at: Arrays | None = None,
    solver: str = "spectral",
    tolerance: str | float | None = None,
) -> Solution:
    """Solve for each input, refining until the tolerance is met or the work limit is reached.

    `notes["tolerance_met"]` says which. Either way, `NAME_error` states the error.
    """
    problem = as_problem(problem)
    if solver not in SCHEMES:
        raise InputError(f"There is no solver '{solver}'. {suggest(solver, SCHEMES)}")
    SCHEMES[solver].expressions(problem)
    if inputs is None and problem.random:
        raise InputError(
            f"The problem has random values ({', '.join(problem.random)}), so it needs an input. "
            "`kacflow sample` draws some."
        )
    share = 1e-4 if len(problem.domain.axes) == 1 else 1e-3
    aim = Tolerance(share, {}) if tolerance is None else read_tolerance(tolerance, problem.fields)
    aim = replace(aim, share=aim.share or share)
    given = read_given(problem, {} if inputs is None else as_arrays(inputs))
    times = as_times(times, problem)
    points = as_points(at, given.points, problem, lambda: natural_shape(problem))
    check_output_size(given.inputs.count, len(times), len(problem.fields), *points.shape)
    answers = solve(SCHEMES[solver], given, times, points, aim)
    notes = {
        "solver": solver,
        "grid": list(answers.finest.shape),
        "steps": answers.finest.steps,
        "tolerance_met": answers.met,
    }
    trusted = np.ones(given.inputs.count, bool)
    return Solution(problem.fields, points, times, answers.values, answers.errors, trusted, notes)
