"""The user's own inputs and solutions, as training data."""

import numpy as np

from kacflow.errors import InputError
from kacflow.files.columns import Columns
from kacflow.files.formats import read_columns
from kacflow.problem.problem import Problem
from kacflow.solvers.bulk import Solved
from kacflow.solvers.survey import Survey
from kacflow.space.choice import space_of
from kacflow.space.given import Given, read_given
from kacflow.space.grid import Shape
from kacflow.space.points import check_times
from kacflow.space.resample import lift

_FEWEST = 10
_MOST_HELD_OUT = 200


def read_own_solutions(survey: Survey) -> tuple[Solved, Solved]:
    """Those to train on, and the fifth that is held out."""
    problem, settings = survey.problem, survey.problem.settings
    inputs, solutions = (
        read_columns(problem.folder / str(name)) for name in (settings.inputs, settings.solutions)
    )
    given = read_given(problem, inputs.arrays, survey.shape)
    if given.inputs.count < _FEWEST:
        raise InputError(
            f"{inputs.origin} has {given.inputs.count} inputs, and training needs at least "
            f"{_FEWEST}."
        )
    times, values = solutions_for(given, solutions, survey.shape)
    order = np.random.default_rng(0).permutation(given.inputs.count)
    solved = Solved(given.inputs[order], times, np.concatenate(values, axis=2)[order])
    held = min(given.inputs.count // 5, _MOST_HELD_OUT)
    return solved[held:], solved[:held]


def solutions_for(
    given: Given, solutions: Columns, shape: Shape
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The times, and (N, times, 1, *shape) for each field."""
    problem, points, count = given.inputs.problem, given.points, given.inputs.count
    domain, space = problem.domain, space_of(problem)
    taken = (*domain.coordinates, *problem.answers)
    if points is None:
        raise InputError("The inputs need the coordinates at which the solutions are given.")
    for axis, span in domain.space.items():
        own = solutions.whole(solutions.find(axis, taken)).ravel()
        if (
            own.shape != points.coordinates[axis].shape
            or np.abs(own - points.coordinates[axis]).max() > 1e-6 * span.length
        ):
            raise InputError(
                f"The coordinate '{axis}' in {solutions.origin} differs from that of the inputs."
            )
    times, values = _times(problem, solutions), []
    for field in problem.fields:
        array = solutions.whole(solutions.find(field, taken))
        if array.shape != (expected := (count, *[len(times)] * (not domain.steady), *points.shape)):
            raise InputError(
                f"'{field}' in {solutions.origin} has shape {array.shape}, and its inputs, times "
                f"and coordinates need {expected}."
            )
        lifted = lift(
            array.reshape(-1, *points.shape), points, space, f"the solution '{field}'", None, shape
        ).values
        values.append(space.resize(lifted, shape).reshape(count, len(times), 1, *shape))
    if times[0] == domain.time.low:
        start, initial = np.concatenate(values, axis=2)[:, 0], given.inputs.initial(shape)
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


def _times(problem: Problem, solutions: Columns) -> np.ndarray:
    span = problem.domain.time
    if problem.domain.steady:
        return np.array([span.high])
    times = solutions.whole(solutions.find("t", problem.answers)).ravel()
    check_times(times, problem.domain)
    if (np.diff(times) <= 0).any() or times[-1] < span.high - 1e-6 * span.length:
        raise InputError(
            f"The times in {solutions.origin} must rise, and reach the problem's last, t = "
            f"{span.high:g}."
        )
    return times
