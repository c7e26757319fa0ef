"""The user's own inputs and solutions, as training data."""

import numpy as np

from kacflow.data.generate import SolvedBatch
from kacflow.data.pilot import PilotStudy
from kacflow.errors import InputError
from kacflow.files.axes import Dataset
from kacflow.files.naming import Hints
from kacflow.inputs.reader import SampleReader, open_columns
from kacflow.inputs.resampling import interpolate_to_space
from kacflow.inputs.user_arrays import ResampledInputs, resample_inputs
from kacflow.problem.problem import Problem
from kacflow.spaces.field import Field, Space
from kacflow.spaces.grid import Shape
from kacflow.spaces.points import check_times

_MIN_SAMPLES = 10
_MAX_HELD_OUT = 200


def read_user_data(survey: PilotStudy) -> tuple[SolvedBatch, SolvedBatch]:
    """Those to train on, and the fifth that is held out."""
    problem, settings, hints = survey.problem, survey.problem.settings, Hints()
    members = SampleReader.from_source(problem, problem.folder / str(settings.inputs), hints)
    if members.count < _MIN_SAMPLES:
        raise InputError(
            f"{members.file.source} has {members.count} inputs, and training needs at least "
            f"{_MIN_SAMPLES}."
        )
    columns = open_columns(problem.folder / str(settings.solutions), problem, hints, problem.fields)
    solutions = members.match_solutions(columns, hints)
    given = resample_inputs(problem, members.with_points_of(solutions).read(), survey.shape)
    times, values = _resample_solutions(given, solutions, survey.shape)
    order = np.random.default_rng(0).permutation(given.inputs.count)
    solution = Field(Space(survey.discretisation, survey.shape), np.concatenate(values, axis=2))
    solved = SolvedBatch(given.inputs[order], times, solution[order])
    held = min(given.inputs.count // 5, _MAX_HELD_OUT)
    return solved[held:], solved[:held]


def _resample_solutions(
    given: ResampledInputs, solutions: Dataset, shape: Shape
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The times, and (N, times, 1, *shape) for each field."""
    problem, points, count = given.inputs.problem, given.points, given.inputs.count
    domain, discretisation = problem.domain, given.inputs.discretisation
    assert points is not None
    times, values = _snapshot_times(problem, solutions), []
    for field in problem.fields:
        array = solutions.read(field)
        lifted = interpolate_to_space(
            array.reshape(-1, *points.shape),
            points,
            discretisation,
            f"the solution '{field}'",
            None,
            shape,
        ).values
        values.append(discretisation.resize(lifted, shape).reshape(count, len(times), 1, *shape))
    if times[0] == domain.time.low:
        initial = given.inputs.initial_field(shape)
        start = initial.with_coefficients(np.concatenate(values, axis=2)[:, 0])
        if np.median(start.distance(initial) / (initial.rms() + start.rms() + 1e-300)) > 0.1:
            raise InputError(
                f"The first frames in {solutions.source} are not the inputs' initial values. Are "
                "they in the same order?"
            )
        times, values = times[1:], [array[:, 1:] for array in values]
    return times, values


def _snapshot_times(problem: Problem, solutions: Dataset) -> np.ndarray:
    span = problem.domain.time
    if problem.domain.steady:
        return np.array([span.high])
    times = solutions.coordinates["t"]
    check_times(times, problem.domain)
    if (np.diff(times) <= 0).any() or times[-1] < span.high - 1e-6 * span.length:
        raise InputError(
            f"The times in {solutions.source} must rise, and reach the problem's last, t = "
            f"{span.high:g}."
        )
    return times
