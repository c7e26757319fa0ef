"""The user's own inputs and solutions, as training data."""

import numpy as np

from kacflow.errors import InputError
from kacflow.files.arranged import Arranged
from kacflow.files.naming import Hints
from kacflow.problem.problem import Problem
from kacflow.solvers.bulk import Solved
from kacflow.solvers.survey import Survey
from kacflow.space.given import Given, read_given
from kacflow.space.grid import Shape
from kacflow.space.members import Members, opened
from kacflow.space.points import check_times
from kacflow.space.resample import lift

_FEWEST = 10
_MOST_HELD_OUT = 200


def read_own_solutions(survey: Survey) -> tuple[Solved, Solved]:
    """Those to train on, and the fifth that is held out."""
    problem, settings, hints = survey.problem, survey.problem.settings, Hints()
    members = Members.of(problem, problem.folder / str(settings.inputs), hints)
    if members.count < _FEWEST:
        raise InputError(
            f"{members.file.origin} has {members.count} inputs, and training needs at least "
            f"{_FEWEST}."
        )
    columns = opened(problem.folder / str(settings.solutions), problem, hints, problem.fields)
    solutions = members.beside(columns, hints)
    given = read_given(problem, members.on_the_points_of(solutions).read(), survey.shape)
    times, values = _solutions_for(given, solutions, survey.shape)
    order = np.random.default_rng(0).permutation(given.inputs.count)
    solved = Solved(given.inputs[order], times, np.concatenate(values, axis=2)[order])
    held = min(given.inputs.count // 5, _MOST_HELD_OUT)
    return solved[held:], solved[:held]


def _solutions_for(
    given: Given, solutions: Arranged, shape: Shape
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The times, and (N, times, 1, *shape) for each field."""
    problem, points, count = given.inputs.problem, given.points, given.inputs.count
    domain, space = problem.domain, given.inputs.space
    assert points is not None
    times, values = _times(problem, solutions), []
    for field in problem.fields:
        array = solutions.read(field)
        lifted = lift(
            array.reshape(-1, *points.shape), points, space, f"the solution '{field}'", None, shape
        ).values
        values.append(space.resize(lifted, shape).reshape(count, len(times), 1, *shape))
    if times[0] == domain.time.low:
        start = np.concatenate(values, axis=2)[:, 0]
        initial = given.inputs.initial(shape)
        if (
            np.median(space.rms(start - initial) / (space.rms(initial) + space.rms(start) + 1e-300))
            > 0.1
        ):
            raise InputError(
                f"The first frames in {solutions.origin} are not the inputs' initial values. Are "
                "they in the same order?"
            )
        times, values = times[1:], [array[:, 1:] for array in values]
    return times, values


def _times(problem: Problem, solutions: Arranged) -> np.ndarray:
    span = problem.domain.time
    if problem.domain.steady:
        return np.array([span.high])
    times = solutions.coordinates["t"]
    check_times(times, problem.domain)
    if (np.diff(times) <= 0).any() or times[-1] < span.high - 1e-6 * span.length:
        raise InputError(
            f"The times in {solutions.origin} must rise, and reach the problem's last, t = "
            f"{span.high:g}."
        )
    return times
